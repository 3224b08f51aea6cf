//! All that decides an `image` model's pictures, besides its weights.

use std::num::NonZeroUsize;
use std::str::FromStr;

use ortyard_shared::capability::tensor::Datatype;
use serde::{Deserialize, Serialize};

use crate::picture::Curve;

#[derive(Serialize, Deserialize)]
pub struct Options {
    pub input: Port,
    pub output: Port,
    pub mask: Option<Port>,
    /// Further pictures, such as albedo and normals, which go in as they are stored.
    pub extras: Vec<ExtraInput>,
    pub layout: Layout,
    /// Blue comes first.
    pub bgr: bool,
    pub transfer: Transfer,
    /// The input's value for black, and for white.
    pub range: Range,
    pub output_range: Range,
    /// Of each colour, taken off the input and divided into it, after `range`.
    pub mean: [f32; 3],
    pub std: [f32; 3],
    pub scale: usize,
    pub fit: Fit,
    pub tile: Tile,
    /// The model takes no other size than the tile's.
    pub fixed: bool,
    /// The pixels along each inner edge of a tile that are read and not kept.
    pub overlap: usize,
    /// Tiles start at, and are as large as, a multiple of this.
    pub multiple: usize,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct Port {
    pub name: String,
    pub datatype: Datatype,
    pub channels: usize,
}

#[derive(Serialize, Deserialize)]
pub struct ExtraInput {
    pub name: String,
    /// `None` for three more channels of the main input.
    pub port: Option<Port>,
}

impl Options {
    /// Whether it makes a matte or a depth, and not colours.
    pub fn makes_data(&self) -> bool {
        self.output.channels < self.input.channels
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Layout {
    Nchw,
    Nhwc,
}

/// The curve that the model's values follow.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Transfer {
    Srgb,
    Linear,
    /// Whichever the file has.
    None,
}

impl Transfer {
    pub fn curve_for(self, file: Curve) -> Curve {
        match self {
            Self::Srgb => Curve::Srgb,
            Self::Linear => Curve::Linear,
            Self::None => file,
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Fit {
    Tile,
    /// For a model that has to see the whole picture, which is resized to one tile and back.
    Resize,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Range {
    pub black: f32,
    pub white: f32,
}

impl Range {
    pub const UNIT: Self = Self { black: 0.0, white: 1.0 };
    pub const BYTE: Self = Self { black: 0.0, white: 255.0 };
    pub const SIGNED: Self = Self { black: -1.0, white: 1.0 };
}

impl FromStr for Range {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let number = |text: &str| text.trim().parse().ok().filter(|number: &f32| number.is_finite());
        let ends = text.split_once([':', ',']).or_else(|| text.split_once("..")).or_else(|| text.rsplit_once('-'));
        match ends.and_then(|(black, white)| number(black).zip(number(white))) {
            Some((black, white)) if black != white => Ok(Self { black, white }),
            _ => Err("write the values for black and white, such as 0:1, 0:255 or -1:1"),
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Tile {
    pub width: usize,
    pub height: usize,
}

impl Tile {
    pub const LARGEST: usize = 8192;

    pub fn size(self) -> [usize; 2] {
        [self.width, self.height]
    }
}

impl FromStr for Tile {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let side = |text: &str| text.trim().parse().ok().filter(|side| (1..=Self::LARGEST).contains(side));
        let (width, height) = text.split_once(['x', 'X']).unwrap_or((text, text));
        side(width)
            .zip(side(height))
            .map(|(width, height)| Self { width, height })
            .ok_or("write 512 or 640x360, up to 8192")
    }
}

/// What the user says of a model that reads pictures.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct ImageWishes {
    pub scale: Option<NonZeroUsize>,
    pub range: Option<Range>,
    pub output_range: Option<Range>,
    pub transfer: Option<Transfer>,
    pub bgr: bool,
    pub fit: Option<Fit>,
    pub tile: Option<Tile>,
    pub overlap: Option<usize>,
    pub multiple: Option<NonZeroUsize>,
    pub extra_inputs: Vec<String>,
}
