//! Channels of floats, to and from a model's tensors.

use half::f16;
use half::slice::HalfFloatSliceExt;
use ortyard_shared::capability::tensor::{Datatype, Elements, Tensor};
use ortyard_shared::{Code, Failure};

use super::options::{Layout, Port};

/// `channels` holds the channels of one or more pictures, one after another.
pub fn tensor(port: &Port, layout: Layout, [width, height]: [usize; 2], channels: &[Vec<f32>]) -> Tensor {
    let (shape, values) = match layout {
        Layout::Nchw => (vec![1, channels.len(), height, width], channels.concat()),
        Layout::Nhwc => {
            let pixels = (0..width * height).flat_map(|pixel| channels.iter().map(move |channel| channel[pixel]));
            (vec![1, height, width, channels.len()], pixels.collect())
        }
    };
    let bytes = match port.datatype {
        Datatype::Uint8 => values.iter().map(|value| value.round() as u8).collect(),
        Datatype::Fp16 => {
            let mut halves = vec![f16::ZERO; values.len()];
            halves.convert_from_f32_slice(&values);
            bytemuck::cast_slice(&halves).to_vec()
        }
        _ => bytemuck::cast_slice(&values).to_vec(),
    };
    Tensor { name: port.name.clone(), datatype: port.datatype, shape, data: Elements::Packed(bytes) }
}

pub fn floats(Tensor { datatype, data, .. }: &Tensor) -> Vec<f32> {
    let Elements::Packed(bytes) = data else { return Vec::new() };
    match datatype {
        Datatype::Uint8 => bytes.iter().copied().map(f32::from).collect(),
        Datatype::Fp16 => bytemuck::pod_collect_to_vec::<u8, f16>(bytes).to_f32_vec(),
        _ => bytemuck::pod_collect_to_vec(bytes),
    }
}

/// With the picture's size.
pub fn channels(tensor: &Tensor, layout: Layout, count: usize) -> Result<([usize; 2], Vec<Vec<f32>>), Failure> {
    let (width, height, is_interleaved) = match tensor.shape[..] {
        [1, height, width] if count == 1 => (width, height, false),
        [1, height, width, found] if found == count && layout == Layout::Nhwc => (width, height, true),
        [1, found, height, width] if found == count => (width, height, false),
        _ => (0, 0, false),
    };
    if width * height == 0 {
        let message = format!("the output has the shape {:?}, which is no picture of {count} channels", tensor.shape);
        return Err(Failure::new(Code::ModelFailed, message));
    }
    let values = floats(tensor);
    let channel = |index: usize| match is_interleaved {
        true => values[index..].iter().step_by(count).copied().collect(),
        false => values[index * width * height..][..width * height].to_vec(),
    };
    Ok(([width, height], (0..count).map(channel).collect()))
}
