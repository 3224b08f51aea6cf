//! The log-mel spectrogram that Whisper reads.

use std::f64::consts::TAU;
use std::sync::Arc;

use realfft::{RealFftPlanner, RealToComplex};

use super::RATE;
use super::windows::WINDOW_SAMPLES;

const FFT: usize = 400;
const HOP: usize = 160;
pub const FRAMES: usize = WINDOW_SAMPLES / HOP;
/// In powers of ten: the least that there is, and how far below the loudest value the others may be.
const FLOOR: f32 = -10.0;
const RANGE: f32 = 8.0;

pub struct LogMel {
    fft: Arc<dyn RealToComplex<f32>>,
    hann: Vec<f32>,
    /// For each band, the bins that it covers, with their weights.
    bands: Vec<Vec<(usize, f32)>>,
}

/// Slaney's scale is linear up to 1 kHz, which is 15, and logarithmic above.
fn hertz(mel: f64) -> f64 {
    if mel < 15.0 { mel * 200.0 / 3.0 } else { 1000.0 * 6.4f64.powf((mel - 15.0) / 27.0) }
}

impl LogMel {
    pub fn new(bands: usize) -> Self {
        let top = 15.0 + 27.0 * (RATE as f64 / 2000.0).log(6.4);
        let band = |index: usize| {
            let [low, middle, high] = [0, 1, 2].map(|edge| hertz(top * (index + edge) as f64 / (bands + 1) as f64));
            let weight = |bin: usize| {
                let frequency = (bin * RATE) as f64 / FFT as f64;
                let height = ((frequency - low) / (middle - low)).min((high - frequency) / (high - middle));
                (height > 0.0).then(|| (bin, (height * 2.0 / (high - low)) as f32))
            };
            (0..=FFT / 2).filter_map(weight).collect()
        };
        Self {
            fft: RealFftPlanner::new().plan_fft_forward(FFT),
            hann: (0..FFT).map(|index| (0.5 - 0.5 * (TAU * index as f64 / FFT as f64).cos()) as f32).collect(),
            bands: (0..bands).map(band).collect(),
        }
    }

    /// A row of [`FRAMES`] for each band. Silence fills the window after `samples`.
    pub fn of(&self, samples: &[f32]) -> Vec<f32> {
        let (mut frame, mut spectrum) = (self.fft.make_input_vec(), self.fft.make_output_vec());
        let (mut scratch, mut features) = (self.fft.make_scratch_vec(), vec![FLOOR; self.bands.len() * FRAMES]);
        for time in 0..FRAMES.min((samples.len() + FFT / 2).div_ceil(HOP)) {
            for (index, (value, weight)) in frame.iter_mut().zip(&self.hann).enumerate() {
                // Frames are centred on their time, and the window is mirrored at both ends.
                let place = (time * HOP + index).abs_diff(FFT / 2);
                *value = samples.get(place.min(2 * (WINDOW_SAMPLES - 1) - place)).unwrap_or(&0.0) * weight;
            }
            self.fft.process_with_scratch(&mut frame, &mut spectrum, &mut scratch).expect("it made the buffers");
            for (row, band) in features.as_chunks_mut::<FRAMES>().0.iter_mut().zip(&self.bands) {
                let power: f32 = band.iter().map(|&(bin, weight)| spectrum[bin].norm_sqr() * weight).sum();
                row[time] = power.log10().max(FLOOR);
            }
        }
        let least = features.iter().copied().fold(FLOOR, f32::max) - RANGE;
        features.iter_mut().for_each(|value| *value = (value.max(least) + 4.0) / 4.0);
        features
    }
}
