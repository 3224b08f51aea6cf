//! Reads audio a packet at a time.

use std::io::{Cursor, Read, Seek};

use ortyard_shared::capability::transcribe::{PCM, TranscribeInput};
use ortyard_shared::limits::{MAX_AUDIO_HOURS, SAMPLE_RATES};
use ortyard_shared::{Code, Failure};
use symphonia::core::io::{MediaSource, ReadOnlySource};

use super::container::Container;
use super::resample::Resampler;
use super::{FORMATS, MP3, RATE, has_signature, wav};
use crate::engine::Source;
use crate::panics;

/// Enough for a usual header.
const START_BYTES: u64 = 4608;
const MOST_CHANNELS: usize = 64;
/// Of raw samples that are read at one go, a second.
const RAW_READS: usize = 50;
/// Channels whose mean has less of their power than this are each other's opposites.
const CANCELLED: f32 = 0.005;

/// A rate, and a number of channels.
pub type Layout = (u32, usize);

pub struct Audio {
    packets: Packets,
    has_ended: bool,
    resampler: Option<Resampler>,
    /// How many it has given.
    pub samples: u64,
}

enum Packets {
    Raw(Box<dyn MediaSource>, Layout),
    Coded(Box<Container>),
}

pub fn unreadable(cause: impl std::fmt::Display) -> Failure {
    Failure::invalid(format!("the audio cannot be read: {cause}"))
}

fn check_layout((rate, channels): Layout) -> Result<(), Failure> {
    if SAMPLE_RATES.contains(&rate) && (1..=MOST_CHANNELS).contains(&channels) {
        return Ok(());
    }
    let (least, most) = SAMPLE_RATES.into_inner();
    Err(Failure::invalid(format!(
        "the audio has {channels} channels at {rate} Hz; the limits are 1 to {MOST_CHANNELS} and {least} to {most}"
    )))
}

/// A decoder would search anything for what looks like a frame of MP3, and may find one.
pub fn check_start(input: &TranscribeInput, start: Option<&[u8]>) -> Result<(), Failure> {
    match (input.pcm, start) {
        (Some((rate, channels)), _) => check_layout((rate, channels.into())),
        (_, Some([])) => Err(Failure::invalid("there is no audio: the input is empty")),
        (_, Some(start)) if !has_signature(start) && input.media_type != MP3 => Err(Failure::invalid(format!(
            "the input is not {FORMATS}; for raw 16-bit samples give --rate, or `Content-Type: {PCM}; rate=16000`"
        ))),
        _ => Ok(()),
    }
}

impl Audio {
    pub fn open(input: &TranscribeInput, source: Source) -> Result<Self, Failure> {
        let mut source: Box<dyn MediaSource> = match source {
            Source::Body(bytes) => Box::new(Cursor::new(bytes)),
            Source::File(file) => Box::new(file),
            Source::Live(feed) => Box::new(ReadOnlySource::new(feed)),
        };
        let packets = match input.pcm {
            Some((rate, channels)) => Packets::Raw(source, (rate, channels.into())),
            None => {
                let mut start = Vec::new();
                (&mut source).take(START_BYTES).read_to_end(&mut start).map_err(unreadable)?;
                check_start(input, Some(&start))?;
                match wav::mend(&mut start) || !source.is_seekable() {
                    true => source = Box::new(ReadOnlySource::new(Cursor::new(start).chain(source))),
                    false => source.rewind().map_err(unreadable)?,
                }
                Packets::Coded(Box::new(guarded(|| Container::open(source))?))
            }
        };
        Ok(Self { packets, has_ended: false, resampler: None, samples: 0 })
    }

    /// Some more samples, or `None` at the end.
    pub fn read(&mut self) -> Result<Option<Vec<f32>>, Failure> {
        let mut interleaved = Vec::new();
        let layout = if self.has_ended { None } else { guarded(|| self.packets.read(&mut interleaved))? };
        self.has_ended = layout.is_none();
        // Files that were joined may change their rate on the way.
        let done = self.resampler.take_if(|resampler| layout.is_none_or(|(rate, _)| resampler.rate != rate));
        let mut samples = done.map(Resampler::finish);
        if let Some((rate, channels)) = layout {
            check_layout((rate, channels))?;
            let resampler = self.resampler.get_or_insert_with(|| Resampler::new(rate));
            samples.get_or_insert_default().extend(resampler.push(mono(interleaved, channels).into_iter()));
        }
        self.samples += samples.as_ref().map_or(0, Vec::len) as u64;
        if self.samples > MAX_AUDIO_HOURS * 3600 * RATE as u64 {
            return Err(Failure::new(
                Code::TooLarge,
                format!("the audio is over the limit of {MAX_AUDIO_HOURS} hours"),
            ));
        }
        Ok(samples)
    }

    pub fn damaged_packets(&self) -> u64 {
        if let Packets::Coded(container) = &self.packets { container.damaged_packets } else { 0 }
    }
}

impl Packets {
    fn read(&mut self, samples: &mut Vec<f32>) -> Result<Option<Layout>, Failure> {
        match self {
            Self::Coded(container) => container.read(samples),
            Self::Raw(source, (rate, channels)) => {
                let mut bytes = Vec::new();
                source
                    .take((*rate as usize / RAW_READS * 2 * *channels) as u64)
                    .read_to_end(&mut bytes)
                    .map_err(unreadable)?;
                samples.extend(bytes.as_chunks().0.iter().map(|&pair| f32::from(i16::from_le_bytes(pair)) / 32768.0));
                Ok((!bytes.is_empty()).then_some((*rate, *channels)))
            }
        }
    }
}

fn mono(mut samples: Vec<f32>, channels: usize) -> Vec<f32> {
    samples.iter_mut().for_each(|sample| *sample = if sample.is_finite() { sample.clamp(-1e5, 1e5) } else { 0.0 });
    if channels == 1 {
        return samples;
    }
    let mean = Vec::from_iter(samples.chunks_exact(channels).map(|frame| frame.iter().sum::<f32>() / channels as f32));
    let power = |samples: &[f32]| samples.iter().map(|sample| sample * sample).sum::<f32>() / samples.len() as f32;
    if power(&mean) < CANCELLED * power(&samples) { samples.into_iter().step_by(channels).collect() } else { mean }
}

fn guarded<T>(read: impl FnOnce() -> Result<T, Failure>) -> Result<T, Failure> {
    panics::contained(read).unwrap_or_else(|| Err(unreadable("it is damaged")))
}
