//! Runs the model on one cut of a frame, and puts the result into the frame's output.

use std::borrow::Cow;
use std::ops::Range;
use std::sync::{Arc, Mutex};

use ortyard_shared::capability::tensor::Datatype;
use ortyard_shared::{Code, Failure};

use super::options::{self, Fit, Options};
use super::tensors::{channels, tensor};
use super::tiles::Cut;
use crate::picture::{Depth, FilterType, Picture, Plane, resize};
use crate::session::{Floats, Session};

pub struct Frame {
    pub picture: Picture,
    pub mask: Option<Plane>,
    /// In the order of the model's.
    extras: Vec<Picture>,
    /// No two pieces write the same pixel.
    output: Vec<Mutex<Plane>>,
}

impl Frame {
    /// All are of one size. `depth` is that of the output.
    pub fn new(options: &Options, picture: Picture, mask: Option<Plane>, extras: Vec<Picture>, depth: Depth) -> Self {
        let start = |old: &Arc<Plane>| match &mask {
            Some(_) if old.depth == depth => Plane::clone(old),
            Some(_) => Plane::of_floats(old.size(), depth, &old.floats()),
            None => Plane::blank(old.size().map(|side| side * options.scale), depth),
        };
        let output =
            picture.colour.iter().take(if options.makes_data() { 1 } else { 3 }).map(start).map(Mutex::new).collect();
        Self { picture, mask, extras, output }
    }

    pub fn take_output(&self) -> Vec<Plane> {
        let take = |plane: &Mutex<Plane>| {
            std::mem::replace(&mut *plane.lock().expect("a panic ends the runner"), Plane::blank([0, 0], Depth::U8))
        };
        self.output.iter().map(take).collect()
    }
}

pub struct Piece {
    pub frame: Arc<Frame>,
    pub cut: Cut,
    /// The picture's colours that are run: one at a time for a model that takes grey.
    pub colours: Range<usize>,
}

impl Piece {
    pub fn run(&self, options: &Options, session: &Session) -> Result<(), Failure> {
        session.run_floats(&self.inputs(options), &options.output.name, |output| {
            let (size, mut channels) = channels(&output, options.layout, options.output.channels)?;
            let expected = self.cut.size.map(|side| side * options.scale);
            if size != expected && options.fit == Fit::Tile {
                let advice = "add it with another --scale or --multiple, or export it with padding";
                let message =
                    format!("for {:?} pixels the model gave {size:?}, and not {expected:?}; {advice}", self.cut.size);
                return Err(Failure::new(Code::ModelFailed, message));
            }
            if options.bgr {
                channels.reverse();
            }
            if let ([red, green, blue], 1) = (&channels[..], self.colours.len()) {
                let grey = red
                    .iter()
                    .zip(green.iter().zip(blue.iter()))
                    .map(|(red, (green, blue))| red + ((green - red) + (blue - red)) / 3.0);
                channels = vec![grey.collect()];
            }
            channels
                .into_iter()
                .zip(self.colours.clone())
                .try_for_each(|(values, colour)| self.keep(options, values, size, colour))
        })?
    }

    /// Adds `count` channels to `planar`. Grey stands for each colour that it lacks.
    fn append(&self, planes: &[impl std::borrow::Borrow<Plane>], count: usize, planar: &mut Vec<f32>) {
        let Cut { read, size, .. } = self.cut;
        planar.reserve(count * size[0] * size[1]);
        for plane in planes.iter().cycle().take(count).map(|plane| plane.borrow()) {
            match read.size() == size {
                true => plane.append_window(read, planar),
                false => planar.extend(resize(&plane.window(read), read.size(), size, FilterType::Bilinear)),
            }
        }
    }

    fn inputs<'a>(&self, options: &'a Options) -> Vec<Floats<'a>> {
        let (Frame { picture, mask, extras, .. }, size) = (&*self.frame, self.cut.size);
        let (mut colours, mut main, mut inputs) =
            (Vec::from_iter(self.colours.clone().cycle().zip(0..options.input.channels)), Vec::new(), Vec::new());
        if options.bgr {
            colours.reverse();
        }
        main.reserve(colours.len() * size[0] * size[1]);
        for (plane, colour) in colours {
            let (first, options::Range { black, white }) = (main.len(), options.range);
            self.append(&picture.colour[plane..=plane], 1, &mut main);
            picture.curve.convert(options.transfer.curve_for(picture.curve), &mut main[first..]);
            let (gain, offset) =
                ((white - black) / options.std[colour], (black - options.mean[colour]) / options.std[colour]);
            if (gain, offset) != (1.0, 0.0) {
                main[first..].iter_mut().for_each(|value| *value = *value * gain + offset);
            }
        }
        for (extra, picture) in options.extras.iter().zip(extras) {
            let mut own = Vec::new();
            match &extra.port {
                None => self.append(&picture.colour, 3, &mut main),
                Some(port) => {
                    self.append(&picture.colour, port.channels, &mut own);
                    inputs.push(tensor(port, options.layout, size, own));
                }
            }
        }
        if let Some((port, mask)) = options.mask.as_ref().zip(mask.as_ref()) {
            let (on, mut marked) = (if port.datatype == Datatype::Uint8 { 255.0 } else { 1.0 }, Vec::new());
            self.append(&[mask], port.channels, &mut marked);
            marked.iter_mut().for_each(|value| *value = if *value > 0.0 { on } else { 0.0 });
            inputs.push(tensor(port, options.layout, size, marked));
        }
        inputs.push(tensor(&options.input, options.layout, size, main));
        inputs
    }

    /// Writes what is kept of one of the model's channels, which has `size`, in the values of the file.
    fn keep(&self, options: &Options, values: Cow<'_, [f32]>, size: [usize; 2], colour: usize) -> Result<(), Failure> {
        let Frame { picture, mask, output, .. } = &*self.frame;
        let [read, keep] = [self.cut.read, self.cut.keep].map(|rect| rect.scaled(options.scale));
        let values =
            if size == read.size() { values } else { resize(&values, size, read.size(), FilterType::Bilinear).into() };
        let (mut row, range) = (vec![0.0; keep.width], options.output_range);
        let blend = mask.as_ref().map(|mask| (mask.window(keep), picture.colour[colour].window(keep)));
        for y in 0..keep.height {
            row.copy_from_slice(&values[(keep.y - read.y + y) * read.width + keep.x - read.x..][..keep.width]);
            if range != options::Range::UNIT {
                row.iter_mut().for_each(|value| *value = (*value - range.black) / (range.white - range.black));
            }
            if !options.makes_data() {
                options.transfer.curve_for(picture.curve).convert(picture.curve, &mut row);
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
            // Unlike `any`, this vectorises.
            if row.iter().fold(false, |any, value| any | value.is_nan()) {
                let x = keep.x + row.iter().position(|value| value.is_nan()).unwrap_or(0);
                let message = format!(
                    "the output is NaN at pixel {x},{}; look for NaN or infinity in the input near there",
                    keep.y + y
                );
                return Err(Failure::new(Code::ModelFailed, message));
            }
            let mut plane = output[colour].lock().expect("a panic ends the runner");
            let first = (keep.y + y) * plane.width + keep.x;
            plane.write(first, &row);
        }
        Ok(())
    }
}
