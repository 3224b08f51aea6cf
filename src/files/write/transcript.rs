//! Transcripts as text or subtitles, written as their segments come.

use std::io::Write;

use anyhow::{Context, ensure};
use ortyard_shared::capability::transcribe::{Segment, Transcript, TranscriptFormat, joined};

use super::Sink;

pub struct Cues {
    sink: Sink,
    format: TranscriptFormat,
    /// Of the current job.
    segments: Vec<Segment>,
    jobs: usize,
    /// Each transcript gets its file's name above it.
    pub has_titles: bool,
}

impl Cues {
    pub fn new(mut sink: Sink, format: TranscriptFormat) -> anyhow::Result<Self> {
        sink.write_all(format.preamble().as_bytes())?;
        Ok(Self { sink, format, segments: Vec::new(), jobs: 0, has_titles: false })
    }

    pub fn check_takes_several(&self) -> anyhow::Result<()> {
        let format = self.format;
        ensure!(
            format == TranscriptFormat::Text,
            "{format} holds the transcript of one file; name the output .jsonl or .txt"
        );
        Ok(())
    }

    pub fn write_chunk(&mut self, chunk: &[u8]) -> anyhow::Result<()> {
        self.write(&serde_json::from_slice(chunk)?)?;
        Ok(self.sink.flush()?)
    }

    fn write(&mut self, segment: &Segment) -> anyhow::Result<()> {
        if segment.looped {
            tracing::warn!(
                "the model looped from {} to {} s, so the text there may be wrong",
                segment.start,
                segment.end
            );
        }
        self.segments.push(segment.clone());
        Ok(self.sink.write_all(self.format.cue(self.segments.len(), segment).as_bytes())?)
    }

    /// Writes what of it has not come as chunks.
    pub fn write_output(&mut self, title: &str, output: &[u8]) -> anyhow::Result<()> {
        let transcript: Transcript =
            serde_json::from_slice(output).context("the job's output is not a transcript in JSON")?;
        if self.jobs > 0 {
            self.check_takes_several()?;
        }
        if self.has_titles {
            writeln!(self.sink, "{}==> {} <==", if self.jobs > 0 { "\n" } else { "" }, title.escape_debug())?;
        }
        transcript.segments.iter().skip(self.segments.len()).try_for_each(|segment| self.write(segment))?;
        if self.format == TranscriptFormat::Json {
            self.sink.write_all(&[output, b"\n"].concat())?;
        }
        if let Some(count) = transcript.damaged_packets {
            tracing::warn!(file = title, "{count} packets of the audio are damaged, and were taken for silence");
        }
        (self.segments, self.jobs) = (Vec::new(), self.jobs + 1);
        Ok(self.sink.flush()?)
    }

    /// JSON is written whole, so that of a job that has failed is made of its segments.
    pub fn finish(mut self) -> anyhow::Result<()> {
        if let Some(duration) =
            self.segments.last().map(|last| last.end).filter(|_| self.format == TranscriptFormat::Json)
        {
            let text = joined(&self.segments, None);
            self.sink.write_all(&self.format.write(&Transcript {
                text,
                segments: self.segments,
                language: None,
                duration,
                damaged_packets: None,
            }))?;
        }
        Ok(self.sink.flush()?)
    }
}
