//! A model's output to one vector a text.

use ortyard_shared::capability::tensor::{Datatype, Elements, Tensor};
use ortyard_shared::{Code, Failure};

use super::options::{Options, Pooling};

/// `counts` has each text's number of tokens; the rest of its row is padding.
pub fn vectors(options: &Options, output: &Tensor, counts: &[usize], length: usize) -> Result<Vec<Vec<f32>>, Failure> {
    let tokens_a_row = if options.pooling == Pooling::Graph { None } else { Some(length) };
    let expected: Vec<usize> = [counts.len()].into_iter().chain(tokens_a_row).collect();
    let (Some((&width @ 1.., leading)), Elements::Packed(bytes)) = (output.shape.split_last(), &output.data) else {
        return Err(misshapen(output));
    };
    if leading != expected {
        return Err(misshapen(output));
    }
    let floats: Vec<f32> = match output.datatype {
        Datatype::Fp16 => bytes.as_chunks().0.iter().map(|&pair| half::f16::from_le_bytes(pair).to_f32()).collect(),
        _ => bytemuck::pod_collect_to_vec(bytes),
    };
    let vector = |(row, &count): (&[f32], &usize)| {
        let mut vector = pool(options.pooling, row, count, width);
        if options.normalise {
            let norm = vector.iter().map(|&value| f64::from(value).powi(2)).sum::<f64>().sqrt().max(1e-12);
            vector.iter_mut().for_each(|value| *value = (f64::from(*value) / norm) as f32);
        }
        vector
    };
    Ok(floats.chunks(tokens_a_row.unwrap_or(1) * width).zip(counts).map(vector).collect())
}

fn misshapen(output: &Tensor) -> Failure {
    Failure::new(
        Code::ModelFailed,
        format!("the output `{}` has the shape {:?}, which its pooling cannot use", output.name, output.shape),
    )
}

fn pool(pooling: Pooling, row: &[f32], count: usize, width: usize) -> Vec<f32> {
    fn fold(tokens: &[f32], width: usize, start: f32, step: impl Fn(f32, f32) -> f32) -> Vec<f32> {
        let mut folded = vec![start; width];
        for token in tokens.chunks(width) {
            folded.iter_mut().zip(token).for_each(|(so_far, &value)| *so_far = step(*so_far, value));
        }
        folded
    }
    match pooling {
        Pooling::Graph | Pooling::Cls => row[..width].to_vec(),
        Pooling::Last => row[(count - 1) * width..][..width].to_vec(),
        // `f32::max` would hide a NaN.
        Pooling::Max => {
            fold(
                &row[..count * width],
                width,
                f32::MIN,
                |most, value| if most.is_nan() || most > value { most } else { value },
            )
        }
        Pooling::Mean => fold(&row[..count * width], width, 0.0, |sum, value| sum + value)
            .into_iter()
            .map(|sum| sum / count as f32)
            .collect(),
    }
}
