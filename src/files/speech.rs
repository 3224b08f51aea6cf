//! Users' texts and recordings as jobs for `speak` and `transcribe`.

use std::io::Read;
use std::path::Path;

use anyhow::ensure;
use clap::Args;
use ortyard_runner::audio;
use ortyard_runner::capability::FileForm;
use ortyard_runner::capability::speak::sentences;
use ortyard_shared::capability::speak::SpeakInput;
use ortyard_shared::capability::transcribe::TranscribeInput;
use ortyard_shared::limits::{MAX_SPOKEN_BYTES, MIB};
use ortyard_shared::options::Span;

use super::read::lines;

/// Days of speech.
const MOST_TEXT_BYTES: usize = 16 * MIB;

#[derive(Args, Clone, Default, PartialEq)]
#[command(next_help_heading = "Speech")]
pub struct SpeechFlags {
    /// speak: one of the voice's speakers [default: its first]
    #[arg(long, value_name = "NAME")]
    speaker: Option<String>,
    /// speak: from 0.5 to 3 [default: 1]
    #[arg(long, value_name = "FACTOR")]
    speed: Option<f32>,
    /// transcribe: the audio's language, such as de [default: that of its start]
    #[arg(long, value_name = "CODE", value_parser = word)]
    language: Option<String>,
    /// transcribe: the audio has no header, and is little-endian 16-bit samples at this rate
    #[arg(long, value_name = "HZ")]
    rate: Option<u32>,
    /// transcribe: how many channels those samples have [default: 1]
    #[arg(long, value_name = "N", requires = "rate")]
    channels: Option<u16>,
    /// transcribe: how long a pipe may be silent before its session ends [default: 30s]
    #[arg(long, value_name = "TIME")]
    pub idle: Option<Span>,
}

/// It goes into a header.
fn word(text: &str) -> Result<String, &'static str> {
    let is_plain = text.chars().all(|part| part.is_ascii_alphanumeric() || "-_".contains(part));
    is_plain.then(|| text.to_owned()).ok_or("write a code such as en or pt-BR")
}

impl SpeechFlags {
    pub fn check_for(&self, form: FileForm) -> anyhow::Result<()> {
        let speaks = self.speaker.is_some() || self.speed.is_some();
        ensure!(form == FileForm::Speech || !speaks, "--speaker and --speed are for `speak` models");
        let listens = self.language.is_some() || self.rate.is_some() || self.idle.is_some();
        ensure!(form == FileForm::Transcripts || !listens, "--language, --rate and --idle are for `transcribe` models");
        Ok(())
    }

    pub fn content_type(&self, file: &Path) -> String {
        let media_type = audio::media_type(file).unwrap_or("application/octet-stream").to_owned();
        let pcm = self.rate.map(|rate| (rate, self.channels.unwrap_or(1)));
        TranscribeInput { path: None, language: self.language.clone(), media_type, pcm }.content_type()
    }

    /// A text that is too long for one job is cut between sentences.
    pub fn bodies(&self, file: impl Read, wants_wav: bool) -> anyhow::Result<Vec<Vec<u8>>> {
        let text = lines::whole(file, MOST_TEXT_BYTES)?.text?;
        let mut texts = vec![String::new()];
        for sentence in if text.len() > MAX_SPOKEN_BYTES { sentences::of(&text) } else { vec![text] } {
            match texts.last_mut().filter(|last| last.is_empty() || last.len() + sentence.len() + 2 <= MAX_SPOKEN_BYTES)
            {
                Some(last) => last.extend([if last.is_empty() { "" } else { "\n\n" }, &sentence]),
                None => texts.push(sentence),
            }
        }
        let body = |text: String| {
            let (speaker, wav) = (self.speaker.as_deref().map(Into::into), (!wants_wav).then_some(false));
            Ok(serde_json::to_vec(&SpeakInput { text: text.into(), speaker, speed: self.speed, wav })?)
        };
        texts.into_iter().map(body).collect()
    }
}
