//! Runs the model on one cut of a frame.

use std::ops::Range;
use std::sync::Arc;

use ortyard_shared::{Code, Failure};

use super::options::{Fit, Options};
use super::tensors::{channels, tensor};
use super::tiles::Cut;
use crate::picture::{Depth, FilterType, Picture, Plane, Rect, resize};
use crate::session::Session;

/// All of one size.
pub struct Frame {
    pub picture: Picture,
    pub mask: Option<Plane>,
    /// In the order of the model's.
    pub extras: Vec<Picture>,
    /// Of the output's planes.
    pub depth: Depth,
}

pub struct Piece {
    pub frame: Arc<Frame>,
    pub cut: Cut,
    /// The picture's colours that are run: one at a time for a model that takes grey.
    pub colours: Range<usize>,
}

/// The output for what a piece keeps.
pub struct Patch {
    pub at: Rect,
    pub first_colour: usize,
    pub planes: Vec<Plane>,
}

impl Piece {
    pub fn run(&self, options: &Options, session: &Session) -> Result<Patch, Failure> {
        let output = session.run(&self.inputs(options), &[&options.output.name])?.remove(0);
        let (size, mut channels) = channels(&output, options.layout, options.output.channels)?;
        let expected = self.cut.size.map(|side| side * options.scale);
        if size != expected && options.fit == Fit::Tile {
            let message = format!(
                "for {:?} pixels the model gave {size:?}, and not {expected:?}; add it with another --scale or --multiple",
                self.cut.size
            );
            return Err(Failure::new(Code::ModelFailed, message));
        }
        if options.bgr {
            channels.reverse();
        }
        if let ([red, green, blue], 1) = (&mut channels[..], self.colours.len()) {
            red.iter_mut()
                .zip(green.iter().zip(blue))
                .for_each(|(red, (green, blue))| *red += ((green - *red) + (*blue - *red)) / 3.0);
            channels.truncate(1);
        }
        let planes = channels
            .into_iter()
            .zip(self.colours.clone())
            .map(|(values, colour)| self.plane(options, values, size, colour));
        let (at, first_colour) = (self.cut.keep.scaled(options.scale), self.colours.start);
        Ok(Patch { at, first_colour, planes: planes.collect::<Result<_, _>>()? })
    }

    fn inputs(&self, options: &Options) -> Vec<ortyard_shared::capability::tensor::Tensor> {
        let (Frame { picture, mask, extras, .. }, Cut { read, size, .. }) = (&*self.frame, self.cut);
        let window = |plane: &Plane| resize(plane.window(read), read.size(), size, FilterType::Bilinear);
        // Grey stands for each colour that it lacks.
        let of_planes = |planes: &[Arc<Plane>], count: usize| -> Vec<_> {
            planes.iter().cycle().take(count).map(|plane| window(plane)).collect()
        };
        let mut main = of_planes(&picture.colour[self.colours.clone()], options.input.channels);
        for ((values, mean), std) in main.iter_mut().zip(options.mean).zip(options.std) {
            picture.curve.convert(options.transfer.curve_for(picture.curve), values);
            let (gain, offset) =
                ((options.range.white - options.range.black) / std, (options.range.black - mean) / std);
            if (gain, offset) != (1.0, 0.0) {
                values.iter_mut().for_each(|value| *value = *value * gain + offset);
            }
        }
        if options.bgr {
            main.reverse();
        }
        let mut inputs = Vec::new();
        for (extra, picture) in options.extras.iter().zip(extras) {
            match &extra.port {
                Some(port) => {
                    inputs.push(tensor(port, options.layout, size, &of_planes(&picture.colour, port.channels)))
                }
                None => main.extend(of_planes(&picture.colour, 3)),
            }
        }
        if let Some((port, mask)) = options.mask.as_ref().zip(mask.as_ref()) {
            let on = if port.datatype == ortyard_shared::capability::tensor::Datatype::Uint8 { 255.0 } else { 1.0 };
            let marked: Vec<f32> = window(mask).into_iter().map(|value| if value > 0.0 { on } else { 0.0 }).collect();
            inputs.push(tensor(port, options.layout, size, &vec![marked; port.channels]));
        }
        inputs.push(tensor(&options.input, options.layout, size, &main));
        inputs
    }

    /// What is kept of one of the model's channels, which has `size`, in the values of the file.
    fn plane(&self, options: &Options, values: Vec<f32>, size: [usize; 2], colour: usize) -> Result<Plane, Failure> {
        let Frame { picture, mask, depth, .. } = &*self.frame;
        let [read, keep] = [self.cut.read, self.cut.keep].map(|rect| rect.scaled(options.scale));
        let mut values = resize(values, size, read.size(), FilterType::Bilinear);
        let (mut plane, range) = (Plane::blank(keep.size(), *depth), options.output_range);
        let blend = mask.as_ref().map(|mask| (mask.window(keep), picture.colour[colour].window(keep)));
        for y in 0..keep.height {
            let row = &mut values[(keep.y - read.y + y) * read.width + keep.x - read.x..][..keep.width];
            if range != super::options::Range::UNIT {
                row.iter_mut().for_each(|value| *value = (*value - range.black) / (range.white - range.black));
            }
            if !options.makes_data() {
                options.transfer.curve_for(picture.curve).convert(picture.curve, row);
            }
            if let Some((weights, old)) = &blend {
                for ((new, weight), old) in row.iter_mut().zip(&weights[y * keep.width..]).zip(&old[y * keep.width..]) {
                    *new = match *weight {
                        1.0.. => *new,
                        weight if weight > 0.0 => old + (*new - old) * weight,
                        _ => *old,
                    };
                }
            }
            if row.iter().fold(false, |any, value| any | value.is_nan()) {
                let x = keep.x + row.iter().position(|value| value.is_nan()).unwrap_or(0);
                let message = format!(
                    "the output is NaN at pixel {x},{}; look for NaN or infinity in the input near there",
                    keep.y + y
                );
                return Err(Failure::new(Code::ModelFailed, message));
            }
            plane.write(y * keep.width, row);
        }
        Ok(plane)
    }
}
