//! Channels of floats, to and from a model's tensors.

use std::borrow::Cow;

use ortyard_shared::{Code, Failure};

use super::options::{Layout, Port};
use crate::session::Floats;

/// `planar` holds whole channels, one after another.
pub fn tensor(port: &Port, layout: Layout, [width, height]: [usize; 2], planar: Vec<f32>) -> Floats<'_> {
    let (pixels, channels) = (width * height, planar.len() / (width * height));
    let (shape, values) = match layout {
        Layout::Nchw => (vec![1, channels, height, width], planar),
        Layout::Nhwc => {
            let interleaved = (0..pixels).flat_map(|pixel| planar[pixel..].iter().step_by(pixels).copied());
            (vec![1, height, width, channels], interleaved.collect())
        }
    };
    Floats { name: &port.name, datatype: port.datatype, shape, values: values.into() }
}

/// The picture's size, and each of its channels.
pub type Channels<'a> = ([usize; 2], Vec<Cow<'a, [f32]>>);

pub fn channels<'a>(
    Floats { shape, values, .. }: &'a Floats<'_>,
    layout: Layout,
    count: usize,
) -> Result<Channels<'a>, Failure> {
    let (width, height, is_interleaved) = match shape[..] {
        [1, height, width] if count == 1 => (width, height, false),
        [1, height, width, found] if found == count && layout == Layout::Nhwc => (width, height, true),
        [1, found, height, width] if found == count => (width, height, false),
        _ => (0, 0, false),
    };
    if width * height == 0 {
        let message = format!("the output has the shape {shape:?}, which is no picture of {count} channels");
        return Err(Failure::new(Code::ModelFailed, message));
    }
    let channel = |index: usize| match is_interleaved {
        true => values[index..].iter().step_by(count).copied().collect(),
        false => Cow::from(&values[index * width * height..][..width * height]),
    };
    Ok(([width, height], (0..count).map(channel).collect()))
}
