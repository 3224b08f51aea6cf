//! `transcribe`: audio in, timed text out.

use std::fmt;
use std::ops::Not;
use std::str::FromStr;

use serde::{Deserialize, Serialize};

use super::{Input, check_path};
use crate::Failure;
use crate::failure::quoted;
use crate::lane::keywords;

/// Little-endian 16-bit samples without a header.
pub const PCM: &str = "audio/pcm";
/// Languages that put no space between sentences.
const UNSPACED: [&str; 3] = ["ja", "zh", "yue"];

#[derive(Debug, Default, PartialEq)]
pub struct TranscribeInput {
    /// Otherwise the audio is the body, or comes live.
    pub path: Option<String>,
    pub language: Option<String>,
    /// Of the audio, in lower case.
    pub media_type: String,
    /// The rate and the channels of [`PCM`].
    pub pcm: Option<(u32, u16)>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct ByPath {
    path: String,
    language: Option<String>,
}

impl TranscribeInput {
    /// A body that is audio has no room for options, so they are parameters of its `Content-Type`.
    pub fn parse(input: Input<'_>) -> Result<Self, Failure> {
        let content_type = input.content_type.unwrap_or_default().to_ascii_lowercase();
        let mut parts = content_type.split(';').map(str::trim);
        let mut parsed = Self { media_type: parts.next().unwrap_or_default().to_owned(), ..Self::default() };
        let (mut rate, mut channels) = (None, 1);
        for part in parts.filter(|part| !part.is_empty()) {
            let (name, value) = part.split_once('=').unwrap_or((part, ""));
            let value = value.trim_matches([' ', '"']);
            let not_a_count = |_| Failure::invalid(format!("Content-Type has {}, which is not a count", quoted(part)));
            match name.trim() {
                "language" => parsed.language = Some(value.to_owned()),
                "rate" => rate = Some(value.parse().map_err(not_a_count)?),
                "channels" => channels = value.parse().map_err(not_a_count)?,
                "codecs" | "charset" => {}
                _ => {
                    let message = format!("Content-Type has {}; it takes language, rate and channels", quoted(part));
                    return Err(Failure::invalid(message));
                }
            }
        }
        if parsed.media_type == PCM {
            let rate =
                rate.ok_or_else(|| Failure::invalid(format!("give the samples' rate, as in `{PCM}; rate=16000`")))?;
            parsed.pcm = Some((rate, channels));
        } else if input.json_object().is_some() {
            let ByPath { path, language } = input.parse_json(r#"{"path": "…"} or the bytes of audio"#)?;
            check_path(&path)?;
            (parsed.path, parsed.language) = (Some(path), language.or(parsed.language));
        }
        Ok(parsed)
    }

    /// The opposite of [`Self::parse`], for audio that is sent.
    pub fn content_type(&self) -> String {
        let pcm = self.pcm.map(|(rate, channels)| format!("{PCM}; rate={rate}; channels={channels}"));
        let language = self.language.as_ref().map(|language| format!("; language={language}"));
        pcm.unwrap_or_else(|| self.media_type.clone()) + &language.unwrap_or_default()
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Segment {
    /// In seconds.
    pub start: f64,
    pub end: f64,
    pub text: String,
    /// The model went on repeating itself here, and was stopped.
    #[serde(default, skip_serializing_if = "Not::not")]
    pub looped: bool,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct SegmentChunk {
    #[serde(flatten)]
    pub segment: Segment,
    pub language: Option<String>,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Transcript {
    pub text: String,
    pub segments: Vec<Segment>,
    /// `None` if none was given, and nothing was said.
    pub language: Option<String>,
    /// In seconds.
    pub duration: f64,
    /// Packets that could not be decoded, and were taken for silence.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub damaged_packets: Option<u64>,
}

pub fn chunks(segments: &[Segment], language: Option<&str>) -> Vec<Vec<u8>> {
    let chunk = |segment: &Segment| SegmentChunk { segment: segment.clone(), language: language.map(String::from) };
    segments.iter().map(|segment| serde_json::to_vec(&chunk(segment)).expect("chunks are plain data")).collect()
}

pub fn joined(segments: &[Segment], language: Option<&str>) -> String {
    let space = if language.is_some_and(|language| UNSPACED.contains(&language)) { "" } else { " " };
    Vec::from_iter(segments.iter().map(|segment| segment.text.as_str())).join(space)
}

keywords!(TranscriptFormat, "transcript format", { Text = "text", Json = "json", Srt = "srt", Vtt = "vtt" });

impl TranscriptFormat {
    pub fn accepted(accept: Option<&str>) -> Result<Self, Failure> {
        let wanted = accept.and_then(|accept| accept.split([';', ',']).next()).unwrap_or("*/*").trim();
        match wanted.to_ascii_lowercase().as_str() {
            "application/json" | "*/*" => Ok(Self::Json),
            "text/plain" => Ok(Self::Text),
            "application/x-subrip" => Ok(Self::Srt),
            "text/vtt" => Ok(Self::Vtt),
            _ => Err(Failure::invalid(format!(
                "a transcript cannot be {}; Accept is application/json, text/plain, application/x-subrip or text/vtt",
                quoted(wanted)
            ))),
        }
    }

    /// What comes before the segments.
    pub fn preamble(self) -> &'static str {
        if self == Self::Vtt { "WEBVTT\n\n" } else { "" }
    }

    /// A segment with its number, counted from 1. JSON has none, because it is written whole.
    pub fn cue(self, number: usize, Segment { start, end, text, .. }: &Segment) -> String {
        let times = |point: char| [start, end].map(|seconds| clock_time(*seconds, point)).join(" --> ");
        let text = Vec::from_iter(text.split_whitespace()).join(" ");
        match self {
            Self::Json => String::new(),
            Self::Text => text + "\n",
            // SubRip has no escapes.
            Self::Srt => format!("{number}\n{}\n{}\n\n", times(','), text.replace('<', "‹").replace('>', "›")),
            Self::Vtt => {
                format!("{}\n{}\n\n", times('.'), text.replace('&', "&amp;").replace('<', "&lt;").replace('>', "&gt;"))
            }
        }
    }

    pub fn write(self, transcript: &Transcript) -> Vec<u8> {
        if self == Self::Json {
            return serde_json::to_vec(transcript).expect("outputs are plain data");
        }
        let cues = transcript.segments.iter().zip(1..).map(|(segment, number)| self.cue(number, segment));
        cues.fold(self.preamble().to_owned(), |written, cue| written + &cue).into()
    }
}

fn clock_time(seconds: f64, point: char) -> String {
    let ms = (seconds * 1000.0).round() as u64;
    format!("{:02}:{:02}:{:02}{point}{:03}", ms / 3_600_000, ms / 60_000 % 60, ms / 1000 % 60, ms % 1000)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn what_was_said_stays_text_in_subtitles() {
        let segment = Segment { start: 59.9996, end: 3725.5, text: "a <b> &\n\n--> c".into(), looped: false };
        assert_eq!(TranscriptFormat::Srt.cue(7, &segment), "7\n00:01:00,000 --> 01:02:05,500\na ‹b› & --› c\n\n");
        assert_eq!(
            TranscriptFormat::Vtt.cue(7, &segment),
            "00:01:00.000 --> 01:02:05.500\na &lt;b&gt; &amp; --&gt; c\n\n"
        );
    }

    #[test]
    fn options_are_read_from_the_content_type_in_any_case() {
        let parse =
            |content_type| TranscribeInput::parse(Input { content_type: Some(content_type), ..Input::json(b"{x") });
        let parsed = parse(r#"Audio/PCM;Rate=8000; language="DE";"#).unwrap();
        assert_eq!(parsed.content_type(), "audio/pcm; rate=8000; channels=1; language=de");
        assert!(parse("audio/pcm").unwrap_err().message.contains("rate=16000"));
        assert!(parse("audio/wav; langauge=de").unwrap_err().message.contains("`langauge=de`"));
    }
}
