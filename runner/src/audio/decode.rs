//! Reads audio a packet at a time.

use std::io::{self, Cursor, Read, Seek};

use ortyard_shared::capability::transcribe::{PCM, TranscribeInput};
use ortyard_shared::limits::{MAX_AUDIO_HOURS, SAMPLE_RATES};
use ortyard_shared::{Code, Failure};
use symphonia::core::codecs::audio::AudioDecoder;
use symphonia::core::errors::Error;
use symphonia::core::formats::{FormatReader, TrackType};
use symphonia::core::io::{MediaSource, MediaSourceStream, ReadOnlySource};

use super::resample::Resampler;
use super::{FORMATS, MP3, RATE, has_signature};
use crate::engine::Source;
use crate::panics;

const SIGNATURE_BYTES: u64 = 8;
const MOST_CHANNELS: u16 = 64;
/// Of raw samples that are read at one go, a second.
const RAW_READS: usize = 50;

pub struct Audio {
    packets: Packets,
    resampler: Option<Resampler>,
    interleaved: Vec<f32>,
    /// How many it has given.
    pub samples: u64,
    pub damaged_packets: u64,
}

enum Packets {
    Raw { source: Box<dyn MediaSource>, rate: u32, channels: usize },
    Coded { format: Box<dyn FormatReader>, track: u32, decoder: Box<dyn AudioDecoder>, last: Option<(u32, usize)> },
    Ended,
}

fn unreadable(cause: impl std::fmt::Display) -> Failure {
    Failure::invalid(format!("the audio cannot be read: {cause}"))
}

fn check_layout(rate: u32, channels: usize) -> Result<(), Failure> {
    if SAMPLE_RATES.contains(&rate) && (1..=MOST_CHANNELS.into()).contains(&channels) {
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
        (Some((rate, channels)), _) => check_layout(rate, channels.into()),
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
            Some((rate, channels)) => {
                check_layout(rate, channels.into())?;
                Packets::Raw { source, rate, channels: channels.into() }
            }
            None => {
                let mut start = Vec::new();
                (&mut source).take(SIGNATURE_BYTES).read_to_end(&mut start).map_err(unreadable)?;
                check_start(input, Some(&start))?;
                match source.is_seekable() {
                    true => source.rewind().map_err(unreadable)?,
                    false => source = Box::new(ReadOnlySource::new(Cursor::new(start).chain(source))),
                }
                guarded(|| open_container(source))?
            }
        };
        Ok(Self { packets, resampler: None, interleaved: Vec::new(), samples: 0, damaged_packets: 0 })
    }

    /// Some more samples, or `None` at the end.
    pub fn read(&mut self) -> Result<Option<Vec<f32>>, Failure> {
        let samples = match guarded(|| self.next_packet())? {
            None => {
                self.packets = Packets::Ended;
                self.resampler.take().map(Resampler::finish)
            }
            Some((rate, channels)) => {
                check_layout(rate, channels)?;
                // Files that were joined may change their rate on the way.
                let before = self.resampler.take_if(|resampler| resampler.rate != rate).map(Resampler::finish);
                let sane = |sample: &f32| if sample.is_finite() { sample.clamp(-1e5, 1e5) } else { 0.0 };
                let mono = self
                    .interleaved
                    .chunks_exact(channels)
                    .map(|frame| frame.iter().map(sane).sum::<f32>() / channels as f32);
                let samples = self.resampler.get_or_insert_with(|| Resampler::new(rate)).push(mono);
                Some(before.map_or_else(|| samples.clone(), |before| [&before[..], &samples].concat()))
            }
        };
        self.samples += samples.as_ref().map_or(0, Vec::len) as u64;
        if self.samples > MAX_AUDIO_HOURS * 3600 * RATE as u64 {
            return Err(Failure::new(
                Code::TooLarge,
                format!("the audio is over the limit of {MAX_AUDIO_HOURS} hours"),
            ));
        }
        Ok(samples)
    }

    /// Fills `interleaved`, and returns its rate and channels.
    fn next_packet(&mut self) -> Result<Option<(u32, usize)>, Failure> {
        self.interleaved.clear();
        let (format, track, decoder, last) = match &mut self.packets {
            Packets::Ended => return Ok(None),
            Packets::Coded { format, track, decoder, last } => (format, track, decoder, last),
            Packets::Raw { source, rate, channels } => {
                let (mut bytes, frame) = (Vec::new(), 2 * *channels);
                source.take((*rate as usize / RAW_READS * frame) as u64).read_to_end(&mut bytes).map_err(unreadable)?;
                self.interleaved
                    .extend(bytes.as_chunks().0.iter().map(|&pair| f32::from(i16::from_le_bytes(pair)) / 32768.0));
                return Ok((!bytes.is_empty()).then_some((*rate, *channels)));
            }
        };
        loop {
            let packet = match format.next_packet() {
                Ok(Some(packet)) if packet.track_id == *track => packet,
                Ok(Some(_)) => continue,
                Err(Error::ResetRequired) => {
                    (*track, *decoder) = decoder_for(&**format)?;
                    continue;
                }
                // A stream does not know its length, and a recording may have been cut off.
                Err(Error::IoError(error)) if error.kind() == io::ErrorKind::UnexpectedEof => break,
                Ok(None) => break,
                Err(error) => return Err(unreadable(format_args!("{error}, after {} s", self.samples / RATE as u64))),
            };
            match decoder.decode(&packet) {
                Ok(decoded) if decoded.frames() == 0 => {}
                Ok(decoded) => {
                    decoded.copy_to_vec_interleaved(&mut self.interleaved);
                    *last = Some((decoded.spec().rate(), decoded.frames()));
                    return Ok(Some((decoded.spec().rate(), decoded.spec().channels().count())));
                }
                Err(Error::DecodeError(_) | Error::IoError(_)) => {
                    self.damaged_packets += 1;
                    if let Some((rate, frames)) = *last {
                        self.interleaved.resize(frames, 0.0);
                        return Ok(Some((rate, 1)));
                    }
                }
                Err(error) => return Err(unreadable(error)),
            }
        }
        if last.is_none() && self.damaged_packets > 0 { Err(unreadable("every packet is damaged")) } else { Ok(None) }
    }
}

fn guarded<T>(read: impl FnOnce() -> Result<T, Failure>) -> Result<T, Failure> {
    panics::contained(read).unwrap_or_else(|| Err(unreadable("it is damaged")))
}

fn open_container(source: Box<dyn MediaSource>) -> Result<Packets, Failure> {
    let stream = MediaSourceStream::new(source, Default::default());
    let format =
        symphonia::default::get_probe().probe(&Default::default(), stream, Default::default(), Default::default());
    let format = format.map_err(|error| unreadable(format_args!("{error}; it has to be {FORMATS}")))?;
    let (track, decoder) = decoder_for(&*format)?;
    Ok(Packets::Coded { format, track, decoder, last: None })
}

fn decoder_for(format: &dyn FormatReader) -> Result<(u32, Box<dyn AudioDecoder>), Failure> {
    let track = format.default_track(TrackType::Audio);
    let track = track.and_then(|track| Some((track.id, track.codec_params.as_ref()?.audio()?)));
    let (id, parameters) = track.ok_or_else(|| unreadable("the file has no audio track"))?;
    let decoder = symphonia::default::get_codecs().make_audio_decoder(parameters, &Default::default());
    let other_codec = |error| unreadable(format_args!("{error}; convert Opus and other codecs to {FORMATS}"));
    Ok((id, decoder.map_err(other_codec)?))
}
