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

    fn shape(&self) -> Vec<usize> {
        self.0.shape().iter().map(|&size| size as usize).collect()
    }

    /// These rows of some float tensors, as one.
    pub fn of_rows<'a>(rows: impl IntoIterator<Item = (&'a Self, usize)>) -> Result<Self, Failure> {
        let (mut shape, mut values, mut count) = (Vec::new(), Vec::new(), 0);
        for (tensor, row) in rows {
            shape = tensor.shape();
            let width: usize = shape[1..].iter().product();
            values.extend_from_slice(&tensor.floats()?[row * width..][..width]);
            count += 1;
        }
        shape[0] = count;
        Self::new(&shape, values)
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
