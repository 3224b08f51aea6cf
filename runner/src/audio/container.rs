//! The packets of a file of audio, with silence in place of what is damaged.

use std::io::ErrorKind;

use ortyard_shared::Failure;
use symphonia::core::codecs::audio::AudioDecoder;
use symphonia::core::errors::Error;
use symphonia::core::formats::{FormatReader, TrackType};
use symphonia::core::io::{MediaSource, MediaSourceStream};
use symphonia::core::packet::Packet;

use super::FORMATS;
use super::decode::{Layout, unreadable};

/// In seconds. A smaller gap between two packets is rounding, and a larger one a wrong time.
const GAPS: std::ops::Range<f64> = 0.02..60.0;

pub struct Container {
    format: Box<dyn FormatReader>,
    track: Track,
    /// It follows a gap that has just been filled.
    waiting: Option<Packet>,
    next_time: Option<i64>,
    /// Of the last packet that was whole.
    last: Option<(u32, usize)>,
    pub damaged_packets: u64,
}

struct Track {
    id: u32,
    decoder: Box<dyn AudioDecoder>,
    seconds_a_tick: f64,
}

impl Track {
    fn of(format: &dyn FormatReader) -> Result<Self, Failure> {
        let track = format.default_track(TrackType::Audio);
        let track = track.and_then(|track| Some((track, track.codec_params.as_ref()?.audio()?)));
        let (track, parameters) = track.ok_or_else(|| unreadable("the file has no audio track"))?;
        let decoder = symphonia::default::get_codecs().make_audio_decoder(parameters, &Default::default());
        Ok(Self {
            id: track.id,
            decoder: decoder
                .map_err(|error| unreadable(format_args!("{error}; convert Opus and other codecs to {FORMATS}")))?,
            seconds_a_tick: track
                .time_base
                .map_or(0.0, |base| f64::from(base.numer.get()) / f64::from(base.denom.get())),
        })
    }

    /// `None` if the packet is damaged.
    fn decode(&mut self, packet: &Packet, samples: &mut Vec<f32>) -> Result<Option<Layout>, Failure> {
        match self.decoder.decode(packet) {
            Ok(decoded) => {
                decoded.copy_to_vec_interleaved(samples);
                Ok(Some((decoded.spec().rate(), decoded.spec().channels().count())))
            }
            Err(Error::DecodeError(_) | Error::IoError(_)) => Ok(None),
            Err(error) => Err(unreadable(error)),
        }
    }
}

impl Container {
    pub fn open(source: Box<dyn MediaSource>) -> Result<Self, Failure> {
        let advice = if source.is_seekable() { "" } else { ", and an M4A has to be a file" };
        let stream = MediaSourceStream::new(source, Default::default());
        let format =
            symphonia::default::get_probe().probe(&Default::default(), stream, Default::default(), Default::default());
        let format = format.map_err(|error| unreadable(format_args!("{error}; it has to be {FORMATS}{advice}")))?;
        Ok(Self { track: Track::of(&*format)?, format, waiting: None, next_time: None, last: None, damaged_packets: 0 })
    }

    /// Fills `samples`, which is empty, with the channels in turn.
    pub fn read(&mut self, samples: &mut Vec<f32>) -> Result<Option<Layout>, Failure> {
        while let Some(mut packet) = self.next_packet()? {
            let gap = self
                .next_time
                .take()
                .map_or(0.0, |next| packet.pts.get().saturating_sub(next) as f64 * self.track.seconds_a_tick);
            if let Some((rate, _)) = self.last.filter(|_| GAPS.contains(&gap)) {
                (self.waiting, self.damaged_packets) = (Some(packet), self.damaged_packets + 1);
                samples.resize((gap * f64::from(rate)) as usize, 0.0);
                return Ok(Some((rate, 1)));
            }
            self.next_time = packet.pts.get().checked_add_unsigned(packet.block_dur().get());
            // Of joined files, all that follows the first is marked as its padding.
            if packet.dur.get() == 0 && packet.trim_start.get() == 0 {
                packet.trim_end = 0u64.into();
            }
            let mut layout = self.track.decode(&packet, samples)?;
            // A decoder refuses a joined file that has another layout.
            if layout.is_none() {
                self.track = Track::of(&*self.format)?;
                layout = self.track.decode(&packet, samples)?;
            }
            self.damaged_packets += u64::from(layout.is_none());
            match (layout, self.last) {
                (Some((rate, channels)), _) if !samples.is_empty() => {
                    self.last = Some((rate, samples.len() / channels));
                    return Ok(layout);
                }
                (None, Some((rate, frames))) => {
                    samples.resize(frames, 0.0);
                    return Ok(Some((rate, 1)));
                }
                _ => {}
            }
        }
        if self.last.is_none() && self.damaged_packets > 0 {
            Err(unreadable("every packet is damaged"))
        } else {
            Ok(None)
        }
    }

    fn next_packet(&mut self) -> Result<Option<Packet>, Failure> {
        while self.waiting.is_none() {
            match self.format.next_packet() {
                Ok(Some(packet)) => self.waiting = Some(packet).filter(|packet| packet.track_id == self.track.id),
                Err(Error::ResetRequired) => (self.track, self.next_time) = (Track::of(&*self.format)?, None),
                // A stream does not know its length, and a recording may have been cut off.
                Err(Error::IoError(error)) if error.kind() == ErrorKind::UnexpectedEof => break,
                Ok(None) => break,
                Err(error) => return Err(unreadable(format_args!("{error}; it is damaged or cut short"))),
            }
        }
        Ok(self.waiting.take())
    }
}
