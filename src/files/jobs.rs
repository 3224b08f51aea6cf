//! Cuts users' files into jobs, in bounded memory however large the files are.

use std::cell::Cell;
use std::io::{self, Read};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::path::Path;
use std::sync::Arc;

use anyhow::{Context, anyhow, ensure};
use bytes::Bytes;

use flate2::read::MultiGzDecoder;
use futures_util::{Stream, stream};
use ortyard_runner::capability::FileForm;
use ortyard_runner::picture;
use ortyard_shared::blobs::check_size;
use ortyard_shared::capability::embed::{EmbedInput, VectorEncoding};
use ortyard_shared::capability::tensor::SAFETENSORS;
use ortyard_shared::limits::{MAX_BLOB_BYTES, MAX_TEXT_BYTES, MIB};
use ortyard_shared::{Code, Failure};
use tokio::sync::{OwnedSemaphorePermit, Semaphore, mpsc};

use super::inputs::{Format, InputFiles};
use super::read::{self, Row, Rows, lines};
use super::{Record, has_extension};

/// Enough to sort by length, and few enough to spread a file over workers.
const TEXTS_A_JOB: usize = 128;
const TEXT_BYTES_A_JOB: usize = 256 << 10;
const BODY_BYTES_IN_FLIGHT: usize = 256 * MIB;
/// Their vectors are larger than they are.
const TEXT_BYTES_IN_FLIGHT: usize = 16 * MIB;

pub struct FileJob {
    pub records: Vec<Record>,
    pub input: JobInput,
    /// How many bytes of the files have been read.
    pub position: u64,
    /// Known only of texts.
    pub is_last: bool,
    /// Drop it when the job is done, so that more is read.
    pub room: OwnedSemaphorePermit,
}

pub enum JobInput {
    /// Of the records that have no problem.
    Texts(Vec<String>),
    Body {
        bytes: Bytes,
        content_type: Option<String>,
    },
}

impl InputFiles {
    /// Reads on a thread of its own, because a pipe can block.
    pub fn jobs(&self, form: FileForm) -> anyhow::Result<impl Stream<Item = anyhow::Result<FileJob>> + use<>> {
        self.check_for(form)?;
        let (jobs, mut read) = mpsc::channel(16);
        let most = if !form.is_text() { BODY_BYTES_IN_FLIGHT } else { TEXT_BYTES_IN_FLIGHT };
        let reader = Reader {
            inputs: self.clone(),
            jobs,
            most,
            room: Arc::new(Semaphore::new(most)),
            position: Cell::default(),
            any: Cell::default(),
        };
        tokio::task::spawn_blocking(move || {
            // A reader that only stopped would pass for the end of the input.
            let read = catch_unwind(AssertUnwindSafe(|| reader.read_all(form)));
            if let Err(error) =
                read.unwrap_or_else(|_| Err(anyhow!("an input is damaged, or of a kind that cannot be read")))
            {
                let _ = reader.jobs.blocking_send(Err(error));
            }
        });
        Ok(stream::poll_fn(move |context| read.poll_recv(context)))
    }

    /// A job's body and its content type. `classify` takes the same as `embed`, without an encoding.
    pub fn body(
        &self,
        input: JobInput,
        encoding: Option<VectorEncoding>,
        echo: Option<&[Record]>,
    ) -> anyhow::Result<(Bytes, Option<String>)> {
        let texts = match input {
            JobInput::Texts(texts) => texts,
            JobInput::Body { bytes, content_type } => return Ok((bytes, content_type)),
        };
        let echo = echo.map(serde_json::value::to_raw_value).transpose()?;
        // A job needs a text, even if it only carries the problems of its records.
        let texts = if texts.is_empty() { vec!["".into()] } else { texts.into_iter().map(Into::into).collect() };
        let input = EmbedInput { texts, kind: self.kind, long: self.long, encoding, echo: echo.as_deref() };
        Ok((serde_json::to_vec(&input)?.into(), None))
    }
}

struct Reader {
    inputs: InputFiles,
    jobs: mpsc::Sender<anyhow::Result<FileJob>>,
    most: usize,
    room: Arc<Semaphore>,
    position: Cell<f64>,
    any: Cell<bool>,
}

struct Counted<'a>(Box<dyn Read>, &'a Cell<f64>);

impl Read for Counted<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        self.0.read(buffer).inspect(|read| self.1.update(|position| position + *read as f64))
    }
}

#[derive(Default)]
struct Batch {
    records: Vec<Record>,
    texts: Vec<String>,
    bytes: usize,
}

impl Reader {
    fn read_all(&self, form: FileForm) -> anyhow::Result<()> {
        let mut batch = Batch::default();
        for path in &self.inputs.files {
            let file: Arc<str> = path.to_string_lossy().into();
            let read = if !form.is_text() {
                self.read_bodies(path, &file, form)
            } else {
                self.read_texts(path, &file, &mut batch)
            };
            read.with_context(|| format!("cannot read {file}"))?;
        }
        if !batch.records.is_empty() {
            self.send_batch(batch, true)?;
        }
        ensure!(self.any.get(), "there is nothing to run: the input is empty");
        Ok(())
    }

    fn open(&self, path: &Path) -> anyhow::Result<Box<dyn Read + '_>> {
        let bytes = Counted(read::open(path)?, &self.position);
        Ok(if has_extension(path, &["gz"]) { Box::new(MultiGzDecoder::new(bytes)) } else { Box::new(bytes) })
    }

    fn read_texts(&self, path: &Path, file: &Arc<str>, batch: &mut Batch) -> anyhow::Result<()> {
        let (format, fields) = (self.inputs.format_of(path), self.inputs.fields());
        let rows: Rows<'_> = match format {
            Format::Lines => Box::new(lines::lines(self.open(path)?, MAX_TEXT_BYTES).map(|line| Ok(line?.into()))),
            Format::Files => Box::new(std::iter::once(Ok(lines::whole(self.open(path)?, MAX_TEXT_BYTES)?))),
            Format::Jsonl => read::jsonl::rows(self.open(path)?, fields, self.any.get() || !batch.texts.is_empty())?,
            Format::Csv => read::csv::rows(self.open(path)?, fields)?,
            Format::Parquet => {
                read::parquet::rows(path, fields, |bytes| self.position.update(|position| position + bytes))?
            }
        };
        for row in rows {
            let Row { line, id, text } = row?;
            if batch.records.len() == TEXTS_A_JOB || batch.bytes >= TEXT_BYTES_A_JOB {
                self.send_batch(std::mem::take(batch), false)?;
            }
            let too_large = |size| {
                Failure::new(
                    Code::TooLarge,
                    format!("the text is {size} bytes and the limit is {MAX_TEXT_BYTES}; split it"),
                )
            };
            let text =
                text.and_then(|text| if text.len() > MAX_TEXT_BYTES { Err(too_large(text.len())) } else { Ok(text) });
            let shown = text.as_ref().ok().filter(|_| format == Format::Lines).cloned();
            batch.bytes += text.as_ref().map_or(0, String::len) + id.as_ref().map_or(0, |id| id.get().len());
            batch.records.push(Record {
                id,
                file: file.clone(),
                line,
                text: shown,
                problem: text.as_ref().err().cloned(),
            });
            batch.texts.extend(text);
        }
        Ok(())
    }

    fn read_bodies(&self, path: &Path, file: &Arc<str>, form: FileForm) -> anyhow::Result<()> {
        let send = |line, body: Result<Vec<u8>, Failure>, content_type: Option<&str>| {
            let record = Record { line, problem: body.as_ref().err().cloned(), ..Record::of_file(file.clone()) };
            let (bytes, content_type) = (Bytes::from(body.unwrap_or_default()), content_type.map(String::from));
            self.send(vec![record], bytes.len(), JobInput::Body { bytes, content_type }, false)
        };
        let audio =
            (form == FileForm::Transcripts).then(|| self.inputs.speech.content_type(super::inputs::unpacked(path)));
        if self.inputs.format_of(path) == Format::Jsonl {
            return lines::lines(self.open(path)?, MAX_BLOB_BYTES).try_for_each(|line| {
                let Row { line, text, .. } = line?.into();
                send(line, text.map(String::into_bytes), audio.as_deref())
            });
        }
        if form == FileForm::Speech {
            return self
                .inputs
                .speech
                .bodies(self.open(path)?, true)?
                .into_iter()
                .try_for_each(|body| send(None, Ok(body), None));
        }
        let size = path.metadata().map_or(0, |file| file.len()).min(MAX_BLOB_BYTES as u64);
        let (name, mut body) = (super::inputs::unpacked(path), Vec::with_capacity(size as usize + 1));
        let binary =
            picture::Format::of_path(name)
                .map(picture::Format::media_type)
                .or(has_extension(name, &["safetensors"]).then_some(SAFETENSORS));
        let binary = audio.as_deref().or(binary);
        let bytes = if binary.is_some() { self.open(path)? } else { Box::new(read::decoded(self.open(path)?)) };
        bytes.take(MAX_BLOB_BYTES as u64 + 1).read_to_end(&mut body)?;
        send(None, check_size("file", body.len() as u64).map(|()| body), binary)
    }

    fn send_batch(&self, Batch { records, texts, bytes }: Batch, is_last: bool) -> anyhow::Result<()> {
        self.send(records, bytes, JobInput::Texts(texts), is_last)
    }

    fn send(&self, records: Vec<Record>, bytes: usize, input: JobInput, is_last: bool) -> anyhow::Result<()> {
        let room = tokio::runtime::Handle::current()
            .block_on(self.room.clone().acquire_many_owned(bytes.min(self.most) as u32))?;
        self.any.set(true);
        let job = FileJob { records, input, position: self.position.get() as u64, is_last, room };
        self.jobs.blocking_send(Ok(job)).ok().context("nobody reads on")
    }
}
