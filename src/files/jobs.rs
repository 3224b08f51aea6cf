//! Cuts users' files into jobs, in bounded memory however large the files are.

use std::io::Read;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Context, ensure};
use bytes::Bytes;
use clap::Args;
use futures_util::{Stream, stream};
use ortyard_runner::capability::{self, FileForm};
use ortyard_shared::Failure;
use ortyard_shared::blobs::check_size;
use ortyard_shared::capability::embed::{EmbedInput, LongTexts, TextKind};
use ortyard_shared::capability::tensor::SAFETENSORS;
use ortyard_shared::limits::{MAX_BLOB_BYTES, MAX_TEXT_BYTES, MIB};
use ortyard_shared::manifest::ModelInfo;
use tokio::sync::{OwnedSemaphorePermit, Semaphore, mpsc};

use super::lines::{self, Line};

/// Enough to sort by length, and few enough to spread a file over workers.
const TEXTS_A_JOB: usize = 128;
const TEXT_BYTES_A_JOB: usize = 256 << 10;
const BYTES_IN_FLIGHT: usize = 256 * MIB;
/// Read a line at a time, these would give a vector for each header and each row of markup.
const NOT_PLAIN_TEXT: [&str; 10] = ["csv", "tsv", "json", "jsonl", "ndjson", "parquet", "xlsx", "docx", "pdf", "gz"];

#[derive(Args, Clone)]
pub struct InputFiles {
    /// For embed, text with one text a line. For tensor, .json or .safetensors with one job, or
    /// .jsonl with one a line. `-` is stdin
    #[arg(required = true, value_name = "FILE")]
    files: Vec<PathBuf>,
    /// embed: query or passage, for models that tell them apart
    #[arg(long, env = "ORTYARD_JOB_KIND", value_parser = keyword::<TextKind>)]
    kind: Option<TextKind>,
    /// embed: refuse or truncate a text that is longer than the model reads [default: refuse]
    #[arg(long, env = "ORTYARD_JOB_LONG", value_parser = keyword::<LongTexts>)]
    long: Option<LongTexts>,
}

fn keyword<T: serde::de::DeserializeOwned>(word: &str) -> Result<T, serde_json::Error> {
    serde_json::from_value(word.to_ascii_lowercase().into())
}

/// A line or a whole file, which becomes one row of output.
pub struct Record {
    pub file: Arc<str>,
    pub line: Option<usize>,
    pub text: Option<String>,
    /// Why it could not be read. It is then not in its job's body.
    pub problem: Option<Failure>,
}

pub struct FileJob {
    pub records: Vec<Record>,
    /// `None` if every record has a problem.
    pub body: Option<Bytes>,
    pub content_type: Option<String>,
    /// Drop it when the job is done, so that more is read.
    pub room: OwnedSemaphorePermit,
}

pub fn has_extension(path: &Path, wanted: &[&str]) -> bool {
    path.extension().is_some_and(|found| wanted.iter().any(|wanted| found.eq_ignore_ascii_case(wanted)))
}

impl InputFiles {
    /// Fails early, before anything slow, if a file is missing.
    pub fn check(&self) -> anyhow::Result<()> {
        // Opening a pipe to try it would use it up.
        let mut not_pipes =
            self.files.iter().filter(|path| path.metadata().ok().is_none_or(|found| found.is_file() || found.is_dir()));
        not_pipes.try_for_each(|path| lines::open(path).map(drop))
    }

    pub fn contains(&self, other: &Path) -> bool {
        other
            .canonicalize()
            .is_ok_and(|other| self.files.iter().any(|file| file.canonicalize().is_ok_and(|file| file == other)))
    }

    /// Reads on a thread of its own, because a pipe can block.
    pub fn jobs(
        &self,
        model: &ModelInfo,
    ) -> anyhow::Result<(FileForm, impl Stream<Item = anyhow::Result<FileJob>> + use<>)> {
        let form = capability::find(&model.capability)?.file_form();
        if let Some(path) =
            self.files.iter().find(|path| form == FileForm::Texts && has_extension(path, &NOT_PLAIN_TEXT))
        {
            anyhow::bail!(
                "`{}` reads plain text, one text a line, and {} is not that; save the texts as .txt",
                model.name,
                path.display()
            );
        }
        ensure!(
            form == FileForm::Texts || (self.kind, self.long) == (None, None),
            "--kind and --long are for models that read text"
        );
        let (jobs, mut read) = mpsc::channel(16);
        let reader = Reader { inputs: self.clone(), jobs, room: Arc::new(Semaphore::new(BYTES_IN_FLIGHT)) };
        tokio::task::spawn_blocking(move || {
            if let Err(error) = reader.read_all(form) {
                let _ = reader.jobs.blocking_send(Err(error));
            }
        });
        Ok((form, stream::poll_fn(move |context| read.poll_recv(context))))
    }
}

struct Reader {
    inputs: InputFiles,
    jobs: mpsc::Sender<anyhow::Result<FileJob>>,
    room: Arc<Semaphore>,
}

impl Reader {
    fn read_all(&self, form: FileForm) -> anyhow::Result<()> {
        let (mut texts, mut text_bytes, mut any) = (Vec::new(), 0, false);
        for path in &self.inputs.files {
            let (file, bytes): (Arc<str>, _) = (path.to_string_lossy().into(), lines::open(path)?);
            let unreadable = || format!("cannot read {file}");
            if form == FileForm::Bodies && !has_extension(path, &["jsonl", "ndjson"]) {
                let binary = has_extension(path, &["safetensors"]);
                let mut body = Vec::new();
                let bytes = if binary { bytes } else { Box::new(lines::decoded(bytes)) };
                bytes.take(MAX_BLOB_BYTES as u64 + 1).read_to_end(&mut body).with_context(unreadable)?;
                any = true;
                self.send_body(
                    &file,
                    None,
                    check_size("file", body.len() as u64).map(|()| body),
                    binary.then_some(SAFETENSORS),
                )?;
                continue;
            }
            for line in lines::lines(bytes, if form == FileForm::Texts { MAX_TEXT_BYTES } else { MAX_BLOB_BYTES }) {
                let Line { number, text } = line.with_context(unreadable)?;
                any = true;
                if form == FileForm::Bodies {
                    self.send_body(&file, Some(number), text.map(String::into_bytes), None)?;
                    continue;
                }
                text_bytes += text.as_ref().map_or(0, String::len);
                texts.push(Record {
                    file: file.clone(),
                    line: Some(number),
                    problem: text.as_ref().err().cloned(),
                    text: text.ok(),
                });
                if texts.len() == TEXTS_A_JOB || text_bytes >= TEXT_BYTES_A_JOB {
                    text_bytes = 0;
                    self.send_texts(std::mem::take(&mut texts))?;
                }
            }
        }
        ensure!(any, "there is nothing to run: the input is empty");
        if texts.is_empty() { Ok(()) } else { self.send_texts(texts) }
    }

    fn send_texts(&self, records: Vec<Record>) -> anyhow::Result<()> {
        let texts: Vec<_> = records.iter().filter_map(|record| Some(record.text.as_deref()?.into())).collect();
        let input = EmbedInput { texts, kind: self.inputs.kind, long: self.inputs.long, encoding: None };
        let body = (!input.texts.is_empty()).then(|| serde_json::to_vec(&input)).transpose()?;
        self.send(records, body, None)
    }

    fn send_body(
        &self,
        file: &Arc<str>,
        line: Option<usize>,
        body: Result<Vec<u8>, Failure>,
        content_type: Option<&str>,
    ) -> anyhow::Result<()> {
        let record = Record { file: file.clone(), line, text: None, problem: body.as_ref().err().cloned() };
        self.send(vec![record], body.ok(), content_type)
    }

    fn send(&self, records: Vec<Record>, body: Option<Vec<u8>>, content_type: Option<&str>) -> anyhow::Result<()> {
        let bytes = body.as_ref().map_or(0, Vec::len).min(BYTES_IN_FLIGHT);
        let room = tokio::runtime::Handle::current().block_on(self.room.clone().acquire_many_owned(bytes as u32))?;
        let job = FileJob { records, body: body.map(Bytes::from), content_type: content_type.map(str::to_owned), room };
        self.jobs.blocking_send(Ok(job)).ok().context("nobody reads on")
    }
}
