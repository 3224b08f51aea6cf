//! `speak`: text in, audio out.

use std::borrow::Cow;
use std::ops::RangeInclusive;

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use serde::{Deserialize, Serialize};

use super::Input;
use crate::limits::MAX_SPOKEN_BYTES;
use crate::{Code, Failure};

pub const WAV: &str = "audio/wav";
pub const WAV_HEADER_BYTES: usize = 44;
const SPEEDS: RangeInclusive<f32> = 0.5..=3.0;

#[derive(Debug, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct SpeakInput<'a> {
    #[serde(borrow)]
    pub text: Cow<'a, str>,
    /// Of a voice that has several.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub speaker: Option<Cow<'a, str>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub speed: Option<f32>,
    /// `false` if the chunks are all that the caller wants of the audio.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub wav: Option<bool>,
}

impl<'a> SpeakInput<'a> {
    pub fn parse(input: Input<'a>) -> Result<Self, Failure> {
        let parsed: Self = input.parse_json(r#"{"text": "…"}"#)?;
        if parsed.text.len() > MAX_SPOKEN_BYTES {
            let size = parsed.text.len();
            let message = format!("the text is {size} bytes and the limit is {MAX_SPOKEN_BYTES}; split it");
            return Err(Failure::new(Code::TooLarge, message));
        }
        let problem = match () {
            () if parsed.text.trim().is_empty() => "`text` is empty".to_owned(),
            () if parsed.speed.is_some_and(|speed| !SPEEDS.contains(&speed)) => {
                format!("`speed` is from {} to {}", SPEEDS.start(), SPEEDS.end())
            }
            () if input.accept.is_some_and(|accept| {
                accept.starts_with("audio/") && !accept.contains("wav") && accept != "audio/*"
            }) =>
            {
                format!("a voice gives {WAV}; leave out Accept")
            }
            () => return Ok(parsed),
        };
        Err(Failure::invalid(problem))
    }
}

/// A chunk.
#[derive(Debug, Serialize, Deserialize)]
pub struct Sentence {
    pub text: String,
    pub sample_rate: u32,
    /// One channel of little-endian 16-bit samples.
    #[serde(serialize_with = "to_base64", deserialize_with = "from_base64")]
    pub audio: Vec<u8>,
}

fn to_base64<S: serde::Serializer>(bytes: &[u8], serializer: S) -> Result<S::Ok, S::Error> {
    serializer.serialize_str(&STANDARD.encode(bytes))
}

fn from_base64<'de, D: serde::Deserializer<'de>>(deserializer: D) -> Result<Vec<u8>, D::Error> {
    STANDARD.decode(<&str>::deserialize(deserializer)?).map_err(serde::de::Error::custom)
}

/// The output in place of a WAV file.
#[derive(Debug, Serialize)]
pub struct Spoken {
    pub sentences: usize,
    pub sample_rate: u32,
}

/// For one channel of 16-bit samples. Players read on to the end if the size is the largest there is.
pub fn wav_header(sample_rate: u32, data_bytes: Option<u32>) -> Vec<u8> {
    let data_bytes = data_bytes.unwrap_or(u32::MAX);
    let [file, format, rate, bytes_a_second, data] =
        [data_bytes.saturating_add(36), 16, sample_rate, 2 * sample_rate, data_bytes].map(u32::to_le_bytes);
    let (mono_pcm, sixteen_bits) = ([1, 0, 1, 0], [2, 0, 16, 0]);
    [*b"RIFF", file, *b"WAVE", *b"fmt ", format, mono_pcm, rate, bytes_a_second, sixteen_bits, *b"data", data].concat()
}

/// The sample rate and the samples, if this is the output of a `speak` job.
pub fn wav_parts(output: &[u8]) -> Option<(u32, &[u8])> {
    let (header, audio) = output.split_at_checked(WAV_HEADER_BYTES)?;
    let rate = u32::from_le_bytes(*header[24..].first_chunk()?);
    (rate < u32::MAX / 2 && header == wav_header(rate, Some(audio.len() as u32))).then_some((rate, audio))
}
