//! A text's rows of a model's output to one vector.

use std::ops::Range;

use super::options::Pooling;

/// `row` has `width` floats for each token and its padding. Only `tokens` count in a mean or a maximum.
pub fn pool(pooling: Pooling, row: &[f32], tokens: Range<usize>, width: usize) -> Vec<f32> {
    fn fold(tokens: &[f32], width: usize, start: f32, step: impl Fn(f32, f32) -> f32) -> Vec<f32> {
        let mut folded = vec![start; width];
        for token in tokens.chunks(width) {
            folded.iter_mut().zip(token).for_each(|(so_far, &value)| *so_far = step(*so_far, value));
        }
        folded
    }
    let counted = || &row[tokens.start * width..tokens.end * width];
    match pooling {
        Pooling::Graph | Pooling::Cls => row[..width].to_vec(),
        Pooling::Last => row[(tokens.end - 1) * width..][..width].to_vec(),
        // `f32::max` would hide a NaN.
        Pooling::Max => {
            fold(counted(), width, f32::MIN, |most, value| if most.is_nan() || most > value { most } else { value })
        }
        Pooling::Mean => fold(counted(), width, 0.0, |sum, value| sum + value)
            .into_iter()
            .map(|sum| sum / tokens.len() as f32)
            .collect(),
    }
}

pub fn normalise(vector: &mut [f32]) {
    let norm = vector.iter().map(|&value| f64::from(value).powi(2)).sum::<f64>().sqrt().max(1e-12);
    vector.iter_mut().for_each(|value| *value = (f64::from(*value) / norm) as f32);
}
