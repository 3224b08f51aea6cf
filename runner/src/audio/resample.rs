//! Brings a stream of samples to [`RATE`], without moving it in time or losing its end.

use rubato::audioadapter_buffers::direct::InterleavedSlice;
use rubato::{Fft, FixedSync, Resampler as _, WindowFunction};

use super::RATE;

pub struct Resampler {
    pub rate: u32,
    /// `None` if the rate is right.
    filter: Option<Fft<f32>>,
    waiting: Vec<f32>,
    /// Of the filter's output, what comes before the first sample.
    to_skip: usize,
    taken: u64,
    given: u64,
}

impl Resampler {
    pub fn new(rate: u32) -> Self {
        // The filter is as long as a chunk.
        let (from, window) = (rate as usize, WindowFunction::BlackmanHarris2);
        let filter = (from != RATE).then(|| Fft::new_custom(from, RATE, from / 20, 1, 1, window, FixedSync::Both));
        let filter = filter.transpose().expect("the rate has been checked");
        Self {
            rate,
            to_skip: filter.as_ref().map_or(0, Fft::output_delay),
            filter,
            waiting: Vec::new(),
            taken: 0,
            given: 0,
        }
    }

    pub fn push(&mut self, samples: impl Iterator<Item = f32>) -> Vec<f32> {
        let before = self.waiting.len();
        self.waiting.extend(samples);
        self.taken += (self.waiting.len() - before) as u64;
        self.convert()
    }

    /// What the filter still holds.
    pub fn finish(mut self) -> Vec<f32> {
        let owed = ((self.taken * RATE as u64).div_ceil(self.rate.into()).saturating_sub(self.given)) as usize;
        let (mut rest, chunk) = (Vec::new(), self.filter.as_ref().map_or(0, Fft::input_frames_next));
        while chunk > 0 && rest.len() < owed {
            self.waiting.resize(chunk, 0.0);
            rest.extend(self.convert());
        }
        rest.truncate(owed);
        rest
    }

    fn convert(&mut self) -> Vec<f32> {
        let Some(filter) = &mut self.filter else { return std::mem::take(&mut self.waiting) };
        let (from, to) = (filter.input_frames_next(), filter.output_frames_next());
        let chunks = self.waiting.len() / from;
        let mut converted = vec![0.0; chunks * to];
        for (input, output) in self.waiting.chunks_exact(from).zip(converted.chunks_exact_mut(to)) {
            let (input, output) = (InterleavedSlice::new(input, 1, from), InterleavedSlice::new_mut(output, 1, to));
            let (input, mut output) = input.ok().zip(output.ok()).expect("each is one chunk long");
            filter.process_into_buffer(&input, &mut output, None).expect("each is one chunk long");
        }
        self.waiting.drain(..chunks * from);
        self.to_skip -= converted.drain(..self.to_skip.min(converted.len())).len();
        self.given += converted.len() as u64;
        converted
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(8), cases: 24, ..ProptestConfig::default() })]

        #[test]
        fn a_tone_keeps_its_length_and_its_phase_at_any_rate(
            rate in prop::sample::select(vec![1000, 8000, 11_025, 16_000, 22_050, 44_100, 44_101, 96_000u32]),
            ms in 0..300u32,
            piece in 1..3000usize,
        ) {
            let tone = |rate: u32, index: usize| (index as f32 / rate as f32 * 50.0 * std::f32::consts::TAU).sin();
            let input = Vec::from_iter((0..(rate * ms / 1000) as usize).map(|index| tone(rate, index)));
            let mut resampler = Resampler::new(rate);
            let mut output = Vec::from_iter(input.chunks(piece).flat_map(|piece| resampler.push(piece.iter().copied())));
            output.extend(resampler.finish());
            prop_assert_eq!(output.len(), (input.len() * RATE).div_ceil(rate as usize));
            for (index, sample) in output.iter().enumerate().take(output.len().saturating_sub(200)).skip(200) {
                prop_assert!((sample - tone(RATE as u32, index)).abs() < 0.02, "{index}: {sample}");
            }
        }
    }
}
