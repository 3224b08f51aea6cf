//! Where a job's input is: in memory, in a file, or still on its way.

use std::fs::File;
use std::io::{self, Read, Seek};
use std::sync::Mutex;
use std::sync::mpsc::Receiver;

use bytes::{Buf, Bytes};
use ortyard_shared::Failure;
use ortyard_shared::frames::JobOrder;
use ortyard_shared::limits::MIB;

use crate::files::map_file;

pub enum Source {
    Body(Bytes),
    File(File),
    Live(Feed),
}

/// The body to split. For a model that `streams`, that is only the start of a large one.
pub fn open(order: &JobOrder, body: Bytes, streams: bool) -> Result<(Bytes, Source), Failure> {
    let Some(path) = &order.file else { return Ok((body.clone(), Source::Body(body))) };
    let open = || {
        let (mut file, mut start) = (File::open(path)?, Vec::new());
        let body = match streams {
            true => (&file).take(MIB as u64).read_to_end(&mut start).map(|_| start.into())?,
            false => map_file(path)?,
        };
        file.rewind()?;
        io::Result::Ok((body, Source::File(file)))
    };
    open().map_err(|error| Failure::unavailable("read the input from the worker's disk", error))
}

/// The pieces of a live job as one stream. Reading waits for the next.
pub struct Feed {
    /// In a lock only because decoders want a source that is `Sync`.
    pieces: Mutex<Receiver<Bytes>>,
    /// `None` after the last.
    unread: Option<Bytes>,
    on_taken: Box<dyn Fn() + Send + Sync>,
}

impl Feed {
    pub(super) fn new(pieces: Receiver<Bytes>, on_taken: impl Fn() + Send + Sync + 'static) -> Self {
        Self { pieces: pieces.into(), unread: Some(Bytes::new()), on_taken: Box::new(on_taken) }
    }
}

impl Read for Feed {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        if self.unread.as_ref().is_some_and(Bytes::is_empty) {
            let piece = self.pieces.get_mut().expect("it is never locked").recv().map_err(io::Error::other)?;
            (self.on_taken)();
            self.unread = Some(piece).filter(|piece| !piece.is_empty());
        }
        self.unread.as_mut().map_or(Ok(0), |unread| unread.reader().read(buffer))
    }
}
