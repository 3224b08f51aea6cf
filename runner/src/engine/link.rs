//! The runner's end of the pipes to its worker.

use std::fs::File;
use std::io::{self, BufWriter, Read, Write};
use std::sync::Mutex;
use std::sync::mpsc::{self, RecvTimeoutError};

use bytes::{Bytes, BytesMut};
use ortyard_shared::frames::{self, FromRunner, ToRunner};
use ortyard_shared::limits::HEARTBEAT;

const BUFFER_BYTES: usize = 64 << 10;

pub struct Link {
    pub orders: Orders,
    pub outbox: Outbox,
}

impl Link {
    pub fn to_parent() -> io::Result<Self> {
        // `Stdout` itself would cut the frames at every byte that looks like a line end.
        #[cfg(unix)]
        let stdout = std::os::fd::AsFd::as_fd(&io::stdout()).try_clone_to_owned()?;
        #[cfg(windows)]
        let stdout = std::os::windows::io::AsHandle::as_handle(&io::stdout()).try_clone_to_owned()?;
        Ok(Self {
            orders: Orders { buffer: BytesMut::new(), scratch: vec![0; BUFFER_BYTES] },
            outbox: Outbox(Mutex::new((BufWriter::with_capacity(BUFFER_BYTES, stdout.into()), Vec::new()))),
        })
    }
}

pub struct Orders {
    buffer: BytesMut,
    scratch: Vec<u8>,
}

impl Orders {
    /// Waits for an order. `None` once the worker is gone.
    pub fn next(&mut self) -> io::Result<Option<(ToRunner, Bytes)>> {
        loop {
            if let Some(order) = self.buffered()? {
                return Ok(Some(order));
            }
            match io::stdin().read(&mut self.scratch)? {
                0 => return Ok(None),
                read => self.buffer.extend_from_slice(&self.scratch[..read]),
            }
        }
    }

    /// An order that has already been read, if there is one.
    pub fn buffered(&mut self) -> io::Result<Option<(ToRunner, Bytes)>> {
        frames::decode(&mut self.buffer)
    }
}

/// Collects frames until a slot is about to run or wait, so that a batch costs one write.
pub struct Outbox(Mutex<(BufWriter<File>, Vec<u8>)>);

impl Outbox {
    pub fn send(&self, message: &FromRunner, payload: &[u8]) {
        let (pipe, head) = &mut *self.0.lock().expect("a panic ends the runner");
        frames::encode_head(message, payload.len(), head);
        exit_if_broken(pipe.write_all(head).and_then(|()| pipe.write_all(payload)));
    }

    /// Tells the worker that this process lives, during `work` that leaves its pings unread.
    pub fn with_heartbeat<T>(&self, work: impl FnOnce() -> T) -> T {
        std::thread::scope(|scope| {
            let (_working, over) = mpsc::channel::<()>();
            scope.spawn(move || {
                while over.recv_timeout(HEARTBEAT) == Err(RecvTimeoutError::Timeout) {
                    self.send(&FromRunner::Pong, &[]);
                    self.flush();
                }
            });
            work()
        })
    }

    pub fn flush(&self) {
        exit_if_broken(self.0.lock().expect("a panic ends the runner").0.flush());
    }
}

fn exit_if_broken(written: io::Result<()>) {
    if written.is_err() {
        super::exit_now(1);
    }
}
