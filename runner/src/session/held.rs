//! Tensors that stay with ONNX Runtime from one run to the next, as a decoder's cache does.

use ort::AsPointer;
use ort::memory::Allocator;
use ort::value::{DynValue, PrimitiveTensorElementType, Tensor};
use ortyard_shared::Failure;

use super::Session;
use crate::device;

pub struct Held(DynValue);

fn blame(error: ort::Error) -> Failure {
    device::blame(ort::ErrorCode::GenericFailure, error.message(), false)
}

impl Held {
    pub fn new<T: PrimitiveTensorElementType + Clone + std::fmt::Debug + 'static>(
        shape: &[usize],
        values: Vec<T>,
    ) -> Result<Self, Failure> {
        let tensor = match values.is_empty() {
            true => Tensor::<T>::new(&Allocator::default(), shape),
            false => Tensor::from_array((shape, values)),
        };
        tensor.map(|tensor| Self(tensor.into_dyn())).map_err(blame)
    }

    pub fn floats(&self) -> Result<&[f32], Failure> {
        self.0.try_extract_tensor().map(|(_, values)| values).map_err(blame)
    }

    /// Float tensors of one row each, as one.
    pub fn stacked(mut rows: Vec<Self>) -> Result<Self, Failure> {
        if rows.len() == 1 {
            return Ok(rows.remove(0));
        }
        let shape =
            Vec::from_iter([rows.len()].into_iter().chain(rows[0].0.shape().iter().skip(1).map(|&size| size as usize)));
        Self::new(&shape, rows.iter().map(Self::floats).collect::<Result<Vec<_>, _>>()?.concat())
    }
}

impl Session {
    pub fn run_held<'a>(
        &self,
        inputs: impl IntoIterator<Item = (&'a str, &'a Held)>,
        outputs: &[&'a str],
    ) -> Result<Vec<Held>, Failure> {
        let inputs = inputs.into_iter().map(|(name, tensor)| (name, tensor.0.ptr()));
        let values = self.call(inputs, outputs, &Allocator::default()).map_err(|error| self.blame(&error))?;
        Ok(values.into_iter().map(Held).collect())
    }
}
