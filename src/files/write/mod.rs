//! Writes a row for each record, in input order, in the format that the output's name asks for.

mod jsonl;
mod npy;
mod parquet;
pub mod staged;
mod tally;
mod transcript;
mod wav;

use std::fs::File;
use std::io::{self, BufWriter, IsTerminal, Write};
use std::path::{Path, PathBuf};

use anyhow::{Context, bail, ensure};
use clap::Args;
use ortyard_runner::capability::FileForm;
use ortyard_runner::{audio, picture};
use ortyard_shared::Failure;
use ortyard_shared::capability::embed::{Floats, Window};
use ortyard_shared::capability::scoring::Label;
use ortyard_shared::capability::speak::WAV;
use ortyard_shared::capability::tensor::SAFETENSORS;
use ortyard_shared::capability::text::Items;
use ortyard_shared::capability::transcribe::TranscriptFormat;
use serde::{Deserialize, Serialize};
use serde_json::value::RawValue;
use staged::Staged;
pub use tally::Tally;

use super::{Record, has_extension};

const NOT_WRITTEN: [&str; 6] = ["csv", "tsv", "npz", "xlsx", "arrow", "gz"];

type Sink = BufWriter<Box<dyn Write + Send>>;

#[derive(Args)]
pub struct OutputFlags {
    /// .jsonl, .parquet, .npy for embed, .safetensors for one tensor job, .wav for speak, .txt, .srt, .vtt or .json for transcribe, or for pictures a file, a folder or a name with #### [default: stdout]
    #[arg(short, long, value_name = "FILE")]
    out: Option<PathBuf>,
    /// Replace the output file if it exists
    #[arg(long)]
    pub overwrite: bool,
    /// transcribe: text, srt, vtt or json [default: by the output's name, or text]
    #[arg(long, value_name = "FORMAT")]
    to: Option<TranscriptFormat>,
}

/// What a text was given.
#[derive(Default, Serialize, Deserialize)]
struct Answer<'a> {
    #[serde(skip_serializing_if = "Option::is_none")]
    vector: Option<Floats>,
    #[serde(skip_serializing_if = "Option::is_none")]
    windows: Option<Vec<Window<Floats>>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    labels: Option<Vec<Label<'a>>>,
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    truncated: bool,
    /// As it came, with any counts of tokens.
    #[serde(borrow, skip_serializing_if = "Option::is_none")]
    error: Option<&'a RawValue>,
}

struct Row<'a> {
    index: usize,
    record: &'a Record,
    answer: Answer<'a>,
    failure: Option<Failure>,
}

enum Writer {
    Jsonl(Sink),
    Npy(Box<npy::Matrix>),
    Parquet(Box<parquet::Table>),
    /// The output of one job, as it came.
    Binary(Sink),
    Wav(wav::Wav),
    Cues(transcript::Cues),
}

/// Opened before any work, so that a name that cannot be written is told of at once.
pub struct Destination {
    path: Option<PathBuf>,
    to: Option<TranscriptFormat>,
    /// `--json` was given.
    wants_rows: bool,
    sink: Sink,
    staged: Vec<Staged>,
}

pub struct Output {
    writer: Writer,
    pub form: FileForm,
    staged: Vec<Staged>,
    pub tally: Tally,
    pub has_chunks: bool,
}

fn sink(writer: impl Write + Send + 'static) -> Sink {
    BufWriter::with_capacity(256 << 10, Box::new(writer))
}

impl OutputFlags {
    /// `None` for stdout.
    pub fn path(&self) -> Option<&Path> {
        self.out.as_deref().filter(|path| *path != Path::new("-"))
    }

    pub fn is_given(&self) -> bool {
        self.out.is_some()
    }

    /// The path, unless it is a pipe or a device.
    pub fn file(&self) -> Option<&Path> {
        self.path().filter(|path| path.metadata().ok().is_none_or(|found| found.is_file()))
    }

    /// The file, and any that is written beside it.
    pub fn files(&self) -> Vec<PathBuf> {
        let beside = self
            .file()
            .filter(|file| has_extension(file, &["npy"]))
            .map(|file| file.with_added_extension(npy::ROWS_EXTENSION));
        self.file().map(PathBuf::from).into_iter().chain(beside).collect()
    }

    /// The media type of the file, if it takes a job's output as it comes.
    pub fn binary_type(&self) -> Option<&'static str> {
        let path = self.path()?;
        picture::Format::of_path(path)
            .map(picture::Format::media_type)
            .or(has_extension(path, &["safetensors"]).then_some(SAFETENSORS))
    }

    pub fn open(&self, wants_rows: bool) -> anyhow::Result<Destination> {
        let path = self.path();
        if let Some(path) = path.filter(|path| has_extension(path, &NOT_WRITTEN)) {
            bail!("cannot write {} in that format; name it .jsonl, .parquet or .npy", path.display());
        }
        let staged: Vec<Staged> =
            self.files().iter().map(|file| Staged::create(file, self.overwrite)).collect::<Result<_, _>>()?;
        let sink = match (path, staged.last()) {
            (_, Some(last)) => sink(last.file.try_clone()?),
            (Some(pipe), _) => sink(
                File::options().write(true).open(pipe).with_context(|| format!("cannot write {}", pipe.display()))?,
            ),
            _ => sink(io::stdout()),
        };
        Ok(Destination { path: path.map(PathBuf::from), to: self.to, wants_rows, sink, staged })
    }
}

impl Destination {
    pub fn of(self, form: FileForm) -> anyhow::Result<Output> {
        let Self { path, to, wants_rows, sink, staged } = self;
        ensure!(to.is_none() || form == FileForm::Transcripts, "--to is for `transcribe` models");
        let is = |extensions: &[&str]| path.as_ref().is_some_and(|path| has_extension(path, extensions));
        let is_picture = path.as_ref().is_some_and(|path| picture::Format::of_path(path).is_some());
        let is_audio = path.as_deref().and_then(audio::media_type).is_some();
        let named = path.as_ref().and_then(|path| path.extension()?.to_str()?.parse().ok());
        let wants_rows = is(&["jsonl", "ndjson"]) || (wants_rows && path.is_none());
        let writer = match (form, &staged[..]) {
            (FileForm::Speech, [file]) if path.as_deref().and_then(audio::media_type) == Some(WAV) => {
                Writer::Wav(wav::Wav::new(sink, Some(file.file.try_clone()?)))
            }
            (FileForm::Speech, []) if path.is_some() || !io::stdout().is_terminal() => {
                Writer::Wav(wav::Wav::new(sink, None))
            }
            (FileForm::Speech, _) => bail!("this model makes audio; give -o a .wav file, or pipe it to a player"),
            _ if is_audio => bail!("this model makes no audio; name the output .jsonl"),
            (FileForm::Pictures, _) if is_picture => Writer::Binary(sink),
            (FileForm::Pictures, _) => {
                bail!("this model makes a picture; give -o a file in {}, or a folder", picture::FORMATS)
            }
            _ if is_picture => {
                bail!("this model makes no picture; if it should, add it again with --capability image --replace")
            }
            (FileForm::Vectors, [matrix, _]) => {
                Writer::Npy(Box::new(npy::Matrix::new(matrix.file.try_clone()?, sink)?))
            }
            (FileForm::Vectors | FileForm::Labels, _) if is(&["parquet", "pq"]) => {
                Writer::Parquet(Box::new(parquet::Table::new(sink, form)?))
            }
            (FileForm::Bodies, _) if is(&["safetensors"]) => Writer::Binary(sink),
            _ if is(&["npy", "parquet", "pq", "safetensors"]) => {
                bail!("this model's results cannot be written in that format; name the output .jsonl")
            }
            (FileForm::Transcripts, _) if to.is_some() || !wants_rows => {
                Writer::Cues(transcript::Cues::new(sink, to.or(named).unwrap_or(TranscriptFormat::Text))?)
            }
            _ => Writer::Jsonl(sink),
        };
        Ok(Output { writer, form, staged, tally: Tally::default(), has_chunks: false })
    }
}

impl Output {
    /// Says how many inputs there are, and returns whether their chunks can be written as they come.
    pub fn expect(&mut self, inputs: usize) -> anyhow::Result<bool> {
        Ok(match &mut self.writer {
            Writer::Cues(cues) if inputs > 1 => {
                cues.check_takes_several()?;
                cues.has_titles = true;
                false
            }
            writer => matches!(writer, Writer::Wav(_)) || (self.form == FileForm::Transcripts && inputs == 1),
        })
    }

    /// Only a live job's chunks are rows.
    pub fn write_chunk(&mut self, chunk: &[u8], is_live: bool) -> anyhow::Result<()> {
        self.has_chunks = true;
        match &mut self.writer {
            Writer::Wav(wav) => wav.write_chunk(chunk),
            Writer::Cues(cues) => cues.write_chunk(chunk),
            Writer::Jsonl(sink) if is_live => {
                Ok(sink.write_all(&[chunk, b"\n"].concat()).and_then(|()| sink.flush())?)
            }
            _ => Ok(()),
        }
    }

    /// Writes the rows of one job.
    pub fn write(&mut self, records: &[Record], output: Result<&[u8], &Failure>) -> anyhow::Result<()> {
        if !self.form.is_text() {
            return self.write_body(&records[0], records[0].problem.as_ref().map_or(output, Err));
        }
        let items = output.ok().map(serde_json::from_slice::<Items>).transpose()?;
        let mut items = items.map(|output| output.items).unwrap_or_default().into_iter();
        for record in records {
            let (answer, failure) = match record.problem.as_ref().or(output.err()) {
                Some(failure) => (Answer::default(), Some(failure.clone())),
                None => {
                    let answer: Answer =
                        serde_json::from_str(items.next().context("a result has too few items")?.get())?;
                    let failure = answer.error.map(|error| serde_json::from_str(error.get())).transpose()?;
                    (answer, failure)
                }
            };
            let row = Row { index: self.tally.rows, record, answer, failure };
            let failure = row.failure.clone();
            match &mut self.writer {
                Writer::Npy(matrix) => matrix.write(row)?,
                Writer::Parquet(table) => table.write(row)?,
                Writer::Jsonl(sink) => jsonl::write(sink, &row)?,
                _ => unreachable!("those are not for texts"),
            }
            self.tally.count(record, failure);
        }
        Ok(())
    }

    fn write_body(&mut self, record: &Record, output: Result<&[u8], &Failure>) -> anyhow::Result<()> {
        match &mut self.writer {
            Writer::Binary(sink) => {
                ensure!(
                    self.tally.rows == 0,
                    "that file holds the output of one job; name the output .jsonl, or a folder for pictures"
                );
                sink.write_all(output.map_err(Failure::clone)?)?;
            }
            Writer::Jsonl(sink) => jsonl::write_body(sink, self.tally.rows, record, output)?,
            Writer::Wav(wav) => wav.write_output(output.map_err(Failure::clone)?)?,
            Writer::Cues(cues) => match output {
                Err(failure) if cues.has_titles => tracing::warn!(file = &*record.file, %failure, "not transcribed"),
                output => cues.write_output(&record.file, output.map_err(Failure::clone)?)?,
            },
            _ => unreachable!("those are only for texts"),
        }
        self.tally.count(record, output.err().cloned());
        Ok(())
    }

    pub fn finish(self) -> anyhow::Result<Tally> {
        match self.writer {
            Writer::Jsonl(mut sink) | Writer::Binary(mut sink) => sink.flush()?,
            Writer::Wav(wav) => wav.finish()?,
            Writer::Cues(cues) => cues.finish()?,
            Writer::Npy(matrix) => matrix.finish()?,
            Writer::Parquet(table) => table.finish()?,
        }
        // The file that was asked for appears last.
        self.staged.into_iter().rev().try_for_each(Staged::commit).map(|()| self.tally)
    }
}
