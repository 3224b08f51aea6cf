//! `run` with a model of speech, whose chunks are written as they come.

use std::io::Read;
use std::path::Path;
use std::sync::mpsc;
use std::time::Duration;

use anyhow::Context;
use bytes::Bytes;
use futures_util::{Stream, StreamExt, stream};
use ortyard_runner::capability::FileForm;
use ortyard_shared::client::{Body, Client, Finished};
use ortyard_shared::options::{Options, Switch};
use ortyard_shared::{Failure, Name};

use crate::files::Record;
use crate::files::inputs::InputFiles;
use crate::files::read;
use crate::files::write::Output;
use crate::signals::Signals;

/// As much as a pipe holds.
const READ_BYTES: usize = 64 << 10;
/// In the channel, with the reader, and in the pipe.
const PIECES_ON_THEIR_WAY: usize = 3;
const LAST_PIECE_WAIT: Duration = Duration::from_millis(100);

pub struct Streaming<'a> {
    pub client: &'a Client,
    pub model: &'a Name,
    pub inputs: &'a InputFiles,
    pub options: Options,
    pub signals: &'a Signals,
}

impl Streaming<'_> {
    pub async fn run(mut self, mut output: Output) -> anyhow::Result<()> {
        self.options.stream = Some(Switch::On);
        for path in self.inputs.paths() {
            let run = async {
                match output.form {
                    FileForm::Speech => self.signals.unless_stopped(self.speak(path, output)).await,
                    _ => self.transcribe(path, output).await,
                }
            };
            output = run.await.with_context(|| path.display().to_string())?;
        }
        output.finish()?.verdict()
    }

    async fn speak(&self, path: &Path, mut output: Output) -> anyhow::Result<Output> {
        let (flags, file) = (self.inputs.speech.clone(), path.to_owned());
        for body in tokio::task::spawn_blocking(move || flags.bodies(read::open(&file)?, false)).await?? {
            let job = async |on_chunk| {
                self.client.run_streaming(self.model, Bytes::from(body), &self.options, on_chunk).await
            };
            let (rest, ended) = written(output, false, job).await?;
            output = ended.map(|_| rest)?;
        }
        Ok(output)
    }

    async fn transcribe(&self, path: &Path, output: Output) -> anyhow::Result<Output> {
        let Self { client, model, inputs, signals, .. } = self;
        let options = Options { content_type: Some(inputs.speech.content_type(path)), ..self.options.clone() };
        let (mut output, transcript) = if path != Path::new("-") && path.is_file() {
            let job =
                async |on_chunk| client.run_streaming(model, Body::File(path.to_owned()), &options, on_chunk).await;
            signals.unless_stopped(written(output, false, job)).await?
        } else {
            // Ctrl-C is how a recording ends, so the last words are waited for.
            let (options, mut fault) = (Options { idle: inputs.speech.idle, ..options }, None);
            let pieces = until_stopped(pieces_of(path), signals);
            let pieces = pieces.filter_map(|piece| std::future::ready(piece.map_err(|error| fault = Some(error)).ok()));
            let live = written(output, true, async |on_chunk| client.run_live(model, pieces, &options, on_chunk).await);
            let ended = signals.out_of_time.run_until_cancelled(live).await.context("stopped")?;
            match (ended?, fault) {
                ((output, Ok(transcript)), None) => (output, Ok(transcript)),
                ((output, Err(failure)), None) => return Err(keep(output, failure.into())),
                ((output, _), Some(fault)) => return Err(keep(output, fault)),
            }
        };
        output.write(&[Record::of_file(path.to_string_lossy().into())], transcript.as_deref())?;
        Ok(output)
    }
}

/// What was said cannot be sent again, so the segments that came before `error` are kept.
fn keep(output: Output, error: anyhow::Error) -> anyhow::Error {
    if output.has_chunks
        && let Err(also) = output.finish()
    {
        tracing::warn!("the segments so far are lost: {also:#}");
    }
    error
}

/// After a signal, only what had been read, or was in the pipe, by then.
fn until_stopped<T>(pieces: impl Stream<Item = T> + Unpin, signals: &Signals) -> impl Stream<Item = T> {
    stream::unfold((pieces, PIECES_ON_THEIR_WAY), async |(mut pieces, left): (_, usize)| {
        match signals.stop.run_until_cancelled(pieces.next()).await {
            Some(piece) => Some((piece?, (pieces, left))),
            None => Some((
                tokio::time::timeout(LAST_PIECE_WAIT, pieces.next()).await.ok()??,
                (pieces, left.checked_sub(1)?),
            )),
        }
    })
}

/// On a thread that nobody waits for, because a pipe may never end.
fn pieces_of(path: &Path) -> impl Stream<Item = anyhow::Result<Bytes>> {
    let ((pieces, mut read), path) = (tokio::sync::mpsc::channel(1), path.to_owned());
    std::thread::spawn(move || {
        let copy = || {
            let (mut pipe, mut buffer) = (read::open(&path)?, vec![0; READ_BYTES]);
            while let size @ 1.. = pipe.read(&mut buffer)?
                && pieces.blocking_send(Ok(Bytes::copy_from_slice(&buffer[..size]))).is_ok()
            {}
            Ok(())
        };
        copy().unwrap_or_else(|error| drop(pieces.blocking_send(Err(error))));
    });
    stream::poll_fn(move |context| read.poll_recv(context))
}

/// Returns the job's output. Its chunks are written on another thread, because a player takes them at its own pace.
async fn written(
    mut output: Output,
    is_live: bool,
    job: impl AsyncFnOnce(Box<dyn FnMut(Bytes)>) -> Result<Finished, Failure>,
) -> anyhow::Result<(Output, Result<Bytes, Failure>)> {
    let (chunks, to_write) = mpsc::channel::<Bytes>();
    let write = tokio::task::spawn_blocking(move || {
        to_write.iter().try_for_each(|chunk| output.write_chunk(&chunk, is_live)).map(|()| output)
    });
    let run = async {
        let finished = job(Box::new(move |chunk| drop(chunks.send(chunk)))).await;
        Ok(finished.and_then(|Finished { result, output }| result.error.map_or(Ok(output), Err)))
    };
    tokio::try_join!(async { write.await? }, run)
}
