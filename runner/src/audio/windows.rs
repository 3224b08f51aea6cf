//! Cuts audio into windows at its pauses.
//!
//! Only the samples decide where, so windows can run side by side, and are the same however the
//! audio arrived and whichever worker reads it.

use std::ops::Range;

use super::RATE;

pub const WINDOW_SAMPLES: usize = 30 * RATE;
/// Loudness is measured over so many samples.
const FRAME: usize = RATE / 50;
const SECOND: usize = RATE / FRAME;
/// The mean square of a frame in which nothing can be heard: -70 dB.
const SILENT: f32 = 1e-7;
/// Against the loudest frame: a pause is 25 dB below it, and speech no more than 15.
const PAUSE: f32 = 0.003;
const SPEECH: f32 = 0.03;
/// What is kept of the silence around a window's sound.
const MARGIN: usize = SECOND / 2;
/// The length of the stretches among which the quietest is looked for.
const STRETCH: usize = SECOND / 5;

/// In frames, where a window ends. Whisper takes speech that runs up to its 30 seconds for cut off.
const RECORDED: Range<usize> = 21 * SECOND..28 * SECOND;
const LIVE: Range<usize> = 7 * SECOND..15 * SECOND;
/// A live window ends sooner at a pause. In frames: from this length on, one of this length will do.
const LIVE_PAUSES: [(usize, usize); 2] = [(0, SECOND), (4 * SECOND, SECOND / 4)];

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Window {
    /// In samples from the start of the audio.
    pub start: u64,
    pub samples: Vec<f32>,
}

fn power(frame: &[f32]) -> f32 {
    // An offset from zero makes no sound.
    let mean = frame.iter().sum::<f32>() / frame.len() as f32;
    frame.iter().map(|sample| (sample - mean) * (sample - mean)).sum::<f32>() / frame.len() as f32
}

fn loudest(powers: &[f32]) -> f32 {
    powers.iter().copied().fold(0.0, f32::max)
}

/// The middle of the quietest stretch, or of the last of several.
fn quietest(powers: &[f32], within: Range<usize>) -> usize {
    let stretches = powers[within.clone()].windows(STRETCH).map(|stretch| stretch.iter().sum::<f32>());
    let found = stretches.enumerate().rev().min_by(|(_, one), (_, other)| one.total_cmp(other));
    within.start + found.map_or(0, |(first, _)| first + STRETCH / 2)
}

impl Window {
    pub fn end(&self) -> u64 {
        self.start + self.samples.len() as u64
    }

    fn powers(&self) -> Vec<f32> {
        self.samples.chunks(FRAME).map(power).collect()
    }

    pub fn part(&self, within: Range<usize>) -> Self {
        Self { start: self.start + within.start as u64, samples: self.samples[within].to_vec() }
    }

    /// `None` if it is all silence.
    pub fn trimmed(&self) -> Option<Self> {
        let (powers, is_heard) = (self.powers(), |power: &f32| *power > SILENT);
        let (first, last) = (powers.iter().position(is_heard)?, powers.iter().rposition(is_heard)?);
        Some(self.part(first.saturating_sub(MARGIN) * FRAME..self.samples.len().min((last + 1 + MARGIN) * FRAME)))
    }

    /// The last sample after which so many more are loud enough to be speech, or 0.
    pub fn last_speech(&self, samples: usize) -> usize {
        let powers = self.powers();
        let least = (loudest(&powers) * SPEECH).max(SILENT);
        (0..powers.len()).rev().filter(|frame| powers[*frame] > least).nth(samples / FRAME).unwrap_or(0) * FRAME
    }

    /// As hiss and hum are, and speech is not.
    pub fn is_steady(&self) -> bool {
        let (stretches, _) = self.samples.as_chunks::<{ STRETCH * FRAME }>();
        let mut powers = Vec::from_iter(stretches.iter().map(|stretch| power(stretch)).filter(|power| *power > SILENT));
        powers.sort_by(f32::total_cmp);
        powers.last().is_none_or(|loudest| *loudest < 2.0 * powers[powers.len() / 4])
    }

    /// The model's times are often late, and a cut there would lose a word. It is never less than half of `sample`.
    pub fn pause_near(&self, sample: usize) -> usize {
        let (powers, frame) = (self.powers(), sample / FRAME);
        let around = frame.saturating_sub(SECOND * 3 / 4).max(frame.div_ceil(2))..powers.len().min(frame + STRETCH);
        if sample == 0 || around.len() < STRETCH { sample } else { quietest(&powers, around) * FRAME }
    }

    /// Cut at the quietest place near its middle.
    pub fn halves(&self) -> [Self; 2] {
        let powers = self.powers();
        let cut = quietest(&powers, powers.len() / 4..powers.len() * 3 / 4) * FRAME;
        [self.part(0..cut), self.part(cut..self.samples.len())]
    }
}

pub struct Cutter {
    is_live: bool,
    rest: Window,
    /// Of the frames of `rest` that have been looked at.
    powers: Vec<f32>,
}

impl Cutter {
    pub fn new(is_live: bool) -> Self {
        Self { is_live, rest: Window::default(), powers: Vec::new() }
    }

    pub fn push(&mut self, samples: &[f32]) -> Vec<Window> {
        self.rest.samples.extend_from_slice(samples);
        let mut windows = Vec::new();
        // A frame is looked at once a sample follows it, so audio that fits one window is not cut.
        while self.rest.samples.len() > (self.powers.len() + 1) * FRAME {
            self.powers.push(power(&self.rest.samples[self.powers.len() * FRAME..][..FRAME]));
            if let Some(cut) = self.cut() {
                self.powers.drain(..cut);
                windows
                    .push(Window { start: self.rest.start, samples: self.rest.samples.drain(..cut * FRAME).collect() });
                self.rest.start += (cut * FRAME) as u64;
            }
        }
        windows
    }

    pub fn finish(self) -> Window {
        self.rest
    }

    fn cut(&self) -> Option<usize> {
        let (ends, frames) = (if self.is_live { LIVE } else { RECORDED }, self.powers.len());
        if frames >= ends.end {
            return Some(quietest(&self.powers, ends));
        }
        let (_, pause) = LIVE_PAUSES.into_iter().rfind(|(length, _)| self.is_live && frames >= *length)?;
        let (before, last) = self.powers.split_at(frames.checked_sub(pause)?);
        let (voice, floor) = (loudest(before), self.powers.iter().copied().fold(f32::MAX, f32::min));
        // In a noisy room a pause is as loud as the room.
        let quiet = (voice * PAUSE).max((4.0 * floor).min(voice * SPEECH));
        (voice > SILENT && loudest(last) < quiet).then_some(frames - pause / 2)
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    fn cut(audio: &[f32], piece: usize, is_live: bool) -> Vec<Window> {
        let mut cutter = Cutter::new(is_live);
        let windows = Vec::from_iter(audio.chunks(piece).flat_map(|piece| cutter.push(piece)));
        [windows, vec![cutter.finish()]].concat()
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(9), cases: 6, ..ProptestConfig::default() })]

        #[test]
        fn windows_cover_the_audio_end_in_pauses_and_do_not_depend_on_its_pieces(
            phrases in prop::collection::vec((RATE / 2..6 * RATE, RATE / 2..2 * RATE), 8..16),
            piece in 1..5000usize,
            is_live: bool,
        ) {
            let phrase = |&(sound, pause): &(usize, usize)| (0..sound).map(|index| [0.3, -0.3][index % 2]).chain(vec![0.0; pause]);
            let audio: Vec<f32> = phrases.iter().flat_map(phrase).collect();
            let windows = cut(&audio, piece, is_live);
            prop_assert!(windows == cut(&audio, audio.len(), is_live));
            prop_assert!(Vec::from_iter(windows.iter().flat_map(|window| window.samples.clone())) == audio);
            prop_assert!(windows.windows(2).all(|pair| pair[0].end() == pair[1].start && pair[1].samples[0] == 0.0));
            prop_assert!(windows.iter().all(|window| window.samples.len() <= WINDOW_SAMPLES));
        }
    }
}
