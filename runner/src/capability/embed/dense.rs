//! A dense layer that sentence-transformers applies after pooling, outside the graph.

use std::path::Path;

use anyhow::{Context, bail, ensure};
use ortyard_shared::{Code, Failure};
use safetensors::tensor::TensorView;
use safetensors::{Dtype, SafeTensors};
use serde::{Deserialize, Serialize};

/// Sums this many products side by side, so that the compiler may use vector instructions.
const LANES: usize = 16;

/// By their names in `torch.nn`.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub enum Activation {
    Identity,
    Tanh,
    ReLU,
    Sigmoid,
}

pub struct Dense {
    /// A row of `width` for each output.
    weights: Vec<f32>,
    width: usize,
    bias: Vec<f32>,
    activation: Activation,
}

impl Dense {
    pub fn load(path: &Path, activation: Activation) -> Result<Self, Failure> {
        let read = || {
            let bytes = std::fs::read(path)?;
            let file = SafeTensors::deserialize(&bytes)?;
            let weights = file.tensor("linear.weight")?;
            let &[outputs @ (1..), width @ (1..)] = weights.shape() else { bail!("its weights are not a matrix") };
            let bias = file.tensor("linear.bias").map_or_else(|_| Ok(vec![0.0; outputs]), |bias| floats(&bias))?;
            ensure!(bias.len() == outputs, "its bias does not fit its weights");
            ensure!(file.names().iter().all(|name| name.starts_with("linear.")), "it has more than weights and a bias");
            Ok(Self { weights: floats(&weights)?, width, bias, activation })
        };
        read()
            .context("cannot use a dense layer")
            .map_err(|error| Failure::new(Code::ModelFailed, format!("{error:#}")))
    }

    pub fn apply(&self, vector: &[f32]) -> Result<Vec<f32>, Failure> {
        if vector.len() != self.width {
            let message = format!("a dense layer takes {} numbers and was given {}", self.width, vector.len());
            return Err(Failure::new(Code::ModelFailed, message));
        }
        let sums = self.weights.chunks(self.width).zip(&self.bias).map(|(row, bias)| dot(row, vector) + bias);
        let activate = |sum: f32| match self.activation {
            Activation::Identity => sum,
            Activation::Tanh => sum.tanh(),
            // `f32::max` would hide a NaN.
            Activation::ReLU => {
                if sum < 0.0 {
                    0.0
                } else {
                    sum
                }
            }
            Activation::Sigmoid => 1.0 / (1.0 + (-sum).exp()),
        };
        Ok(sums.map(activate).collect())
    }
}

fn dot(a: &[f32], b: &[f32]) -> f32 {
    let ((a_blocks, a_rest), (b_blocks, b_rest)) = (a.as_chunks::<LANES>(), b.as_chunks::<LANES>());
    let mut sums = [0.0; LANES];
    for (a, b) in a_blocks.iter().zip(b_blocks) {
        (0..LANES).for_each(|lane| sums[lane] += a[lane] * b[lane]);
    }
    sums.into_iter().chain(a_rest.iter().zip(b_rest).map(|(a, b)| a * b)).sum()
}

fn floats(tensor: &TensorView<'_>) -> anyhow::Result<Vec<f32>> {
    let halves = tensor.data().as_chunks().0.iter().copied();
    Ok(match tensor.dtype() {
        Dtype::F32 => bytemuck::pod_collect_to_vec(tensor.data()),
        Dtype::F16 => halves.map(|pair| half::f16::from_le_bytes(pair).to_f32()).collect(),
        Dtype::BF16 => halves.map(|pair| half::bf16::from_le_bytes(pair).to_f32()).collect(),
        other => bail!("its numbers are {other}, not floats"),
    })
}
