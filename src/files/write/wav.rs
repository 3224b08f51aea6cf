//! Speech as one WAV file, written as it comes.

use std::fs::File;
use std::io::{Seek, Write};

use anyhow::{Context, ensure};
use ortyard_shared::capability::speak::{Sentence, wav_header, wav_parts};

use super::Sink;

pub struct Wav {
    sink: Sink,
    /// What the sink writes to, unless that is a pipe, whose header cannot be given its length.
    file: Option<File>,
    sample_rate: Option<u32>,
    bytes: u64,
}

impl Wav {
    pub fn new(sink: Sink, file: Option<File>) -> Self {
        Self { sink, file, sample_rate: None, bytes: 0 }
    }

    pub fn write_chunk(&mut self, chunk: &[u8]) -> anyhow::Result<()> {
        let Sentence { sample_rate, audio, .. } = serde_json::from_slice(chunk)?;
        self.write(sample_rate, &audio)
    }

    pub fn write_output(&mut self, output: &[u8]) -> anyhow::Result<()> {
        let (sample_rate, audio) = wav_parts(output).context("the job's output is not audio")?;
        self.write(sample_rate, audio)
    }

    fn write(&mut self, sample_rate: u32, audio: &[u8]) -> anyhow::Result<()> {
        match self.sample_rate.replace(sample_rate) {
            None => self.sink.write_all(&wav_header(sample_rate, None))?,
            Some(before) => ensure!(before == sample_rate, "one file cannot hold voices of different sample rates"),
        }
        self.bytes += audio.len() as u64;
        self.sink.write_all(audio)?;
        Ok(self.sink.flush()?)
    }

    pub fn finish(self) -> anyhow::Result<()> {
        let sample_rate = self.sample_rate.filter(|_| self.bytes > 0).context("the text has nothing to speak")?;
        if let Some(mut file) = self.file {
            file.rewind()?;
            file.write_all(&wav_header(sample_rate, self.bytes.try_into().ok()))?;
        }
        Ok(())
    }
}
