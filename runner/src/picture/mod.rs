//! Picture files, read into planes and written back with all that a model does not touch.

mod exr;
mod plane;
mod raster;

use std::path::Path;
use std::sync::Arc;

use anyhow::Context;
use bytes::Bytes;
pub use fast_image_resize::FilterType;
use ortyard_shared::limits::{MAX_PICTURE_BYTES, MAX_PIXELS};
use ortyard_shared::{Code, Failure};
pub use plane::{Depth, Plane, Rect, resize};

/// A matte may overshoot a little.
const NEARLY_UNIT: std::ops::RangeInclusive<f32> = -0.25..=1.25;
pub const FORMATS: &str = "PNG, JPEG, TIFF, WebP or OpenEXR";

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Format {
    Png,
    Jpeg,
    Tiff,
    WebP,
    Exr,
}

impl Format {
    pub fn of_bytes(bytes: &[u8]) -> Option<Self> {
        Self::of(image::guess_format(bytes).ok()?)
    }

    pub fn of_path(path: impl AsRef<Path>) -> Option<Self> {
        Self::of(image::ImageFormat::from_path(path).ok()?)
    }

    pub fn of_media_type(media_type: &str) -> Option<Self> {
        Self::of(image::ImageFormat::from_mime_type(media_type.trim().to_ascii_lowercase())?)
    }

    pub fn media_type(self) -> &'static str {
        self.codec().to_mime_type()
    }

    fn of(codec: image::ImageFormat) -> Option<Self> {
        [Self::Png, Self::Jpeg, Self::Tiff, Self::WebP, Self::Exr].into_iter().find(|format| format.codec() == codec)
    }

    fn codec(self) -> image::ImageFormat {
        match self {
            Self::Png => image::ImageFormat::Png,
            Self::Jpeg => image::ImageFormat::Jpeg,
            Self::Tiff => image::ImageFormat::Tiff,
            Self::WebP => image::ImageFormat::WebP,
            Self::Exr => image::ImageFormat::OpenExr,
        }
    }

    /// The nearest that it can hold.
    fn depth_for(self, depth: Depth) -> Depth {
        match (self, depth) {
            (Self::Jpeg | Self::WebP, _) | (Self::Png | Self::Tiff, Depth::U8) => Depth::U8,
            (Self::Png, _) | (Self::Tiff, Depth::U16) => Depth::U16,
            (Self::Exr, Depth::U8 | Depth::F16) => Depth::F16,
            (Self::Tiff | Self::Exr, _) => Depth::F32,
        }
    }
}

/// Floats are taken to hold light, and whole numbers to be ready for a display.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Curve {
    Linear,
    Srgb,
}

impl Curve {
    fn of(depth: Depth) -> Self {
        if depth.is_float() { Self::Linear } else { Self::Srgb }
    }

    /// The curve goes on above 1 and is mirrored below 0, so nothing is clamped.
    pub fn convert(self, to: Self, values: &mut [f32]) {
        let mut apply =
            |curve: fn(f32) -> f32| values.iter_mut().for_each(|value| *value = curve(value.abs()).copysign(*value));
        match (self, to) {
            (Self::Linear, Self::Srgb) => {
                apply(|x| if x <= 0.003_130_8 { 12.92 * x } else { 1.055 * x.powf(1.0 / 2.4) - 0.055 })
            }
            (Self::Srgb, Self::Linear) => {
                apply(|x| if x <= 0.040_45 { x / 12.92 } else { ((x + 0.055) / 1.055).powf(2.4) })
            }
            _ => {}
        }
    }
}

/// One layer of a file, upright.
#[derive(Clone)]
pub struct Picture {
    /// Grey, or red, green and blue.
    pub colour: Vec<Arc<Plane>>,
    pub alpha: Option<Arc<Plane>>,
    pub curve: Curve,
    pub is_premultiplied: bool,
    /// Where the planes lie in the frame that is shown, which is another size only in OpenEXR.
    pub origin: [i64; 2],
    pub frame: [usize; 2],
}

impl Picture {
    pub fn plain(colour: Vec<Arc<Plane>>, alpha: Option<Arc<Plane>>) -> Self {
        let (curve, frame) = (Curve::of(colour[0].depth), colour[0].size());
        Self { colour, alpha, curve, is_premultiplied: false, origin: [0, 0], frame }
    }

    pub fn size(&self) -> [usize; 2] {
        self.colour[0].size()
    }

    /// The same picture on planes that lie elsewhere in its frame.
    pub fn laid_at(self, origin: [i64; 2], size: [usize; 2]) -> Self {
        if (self.origin, self.size()) == (origin, size) {
            return self;
        }
        let moved = |plane: &Arc<Plane>| {
            let mut moved = Plane::blank(size, plane.depth);
            moved.paste(plane, [0, 1].map(|axis| self.origin[axis] - origin[axis]));
            Arc::new(moved)
        };
        Self { colour: self.colour.iter().map(moved).collect(), alpha: self.alpha.as_ref().map(moved), origin, ..self }
    }

    /// As it is shown: its whole frame, in this depth and the curve that goes with it.
    pub fn shown(self, depth: Depth, is_premultiplied: bool, is_data: bool) -> Self {
        let frame = self.frame;
        let (picture, curve) = (self.laid_at([0, 0], frame), Curve::of(depth));
        let changes_alpha =
            !is_data && (picture.is_premultiplied != is_premultiplied || (is_premultiplied && picture.curve != curve));
        let alpha = picture.alpha.as_ref().filter(|_| changes_alpha).map(|alpha| alpha.floats());
        let convert = |plane: &Arc<Plane>, is_colour: bool| {
            if plane.depth == depth && !(is_colour && (picture.curve != curve || alpha.is_some())) {
                return plane.clone();
            }
            let mut values = plane.floats();
            if is_colour {
                // Each file's alpha applies to its values as they are stored.
                let alphas = |applies: bool| alpha.iter().filter(move |_| applies).flatten();
                values
                    .iter_mut()
                    .zip(alphas(picture.is_premultiplied))
                    .filter(|(_, alpha)| **alpha > 0.0)
                    .for_each(|(value, alpha)| *value /= alpha);
                picture.curve.convert(curve, &mut values);
                values.iter_mut().zip(alphas(is_premultiplied)).for_each(|(value, alpha)| *value *= alpha);
            }
            Arc::new(Plane::of_floats(frame, depth, &values))
        };
        let colour = picture.colour.iter().map(|plane| convert(plane, !is_data)).collect();
        Self { is_premultiplied, ..Self::plain(colour, picture.alpha.as_ref().map(|alpha| convert(alpha, false))) }
    }
}

/// Refuses a size before any memory is taken for it.
pub fn check_size([width, height]: [usize; 2], bytes_a_pixel: usize) -> Result<(), Failure> {
    let pixels = width.saturating_mul(height);
    let message = match pixels {
        0 => return Err(Failure::invalid("the picture has no pixels")),
        _ if pixels > MAX_PIXELS => {
            format!("{width}x{height} is over the limit of {MAX_PIXELS} pixels; cut the picture up")
        }
        _ if pixels as u64 * bytes_a_pixel as u64 > MAX_PICTURE_BYTES => {
            format!(
                "{width}x{height} with all its channels is over the limit of {MAX_PICTURE_BYTES} bytes; leave out layers"
            )
        }
        _ => return Ok(()),
    };
    Err(Failure::new(Code::TooLarge, message))
}

/// Keeps a failure's own code, and takes any other error for a fault of the picture.
pub fn blame(doing: &str, error: anyhow::Error) -> Failure {
    let code = error.downcast_ref::<Failure>().map_or(Code::InvalidInput, |failure| failure.code);
    Failure::new(code, format!("cannot {doing}: {error:#}"))
}

/// What a model has made of a layer.
pub struct Change {
    /// Its colour is new, and `scale` times as large as the rest.
    pub colour: Vec<Plane>,
    pub scale: usize,
    /// A matte or a depth, to which no curve or profile applies.
    pub is_data: bool,
}

pub struct Document {
    pub format: Format,
    content: Content,
}

enum Content {
    Exr(exr::File),
    Raster(Picture, raster::Metadata),
}

impl Document {
    pub fn decode(bytes: Bytes) -> anyhow::Result<Self> {
        let format = Format::of_bytes(&bytes).with_context(|| format!("it is not {FORMATS}"))?;
        let content = match format {
            Format::Exr => Content::Exr(exr::File::read(&bytes)?),
            _ => raster::read(bytes, format).map(|(picture, metadata)| Content::Raster(picture, metadata))?,
        };
        Ok(Self { format, content })
    }

    pub fn of(picture: Picture) -> Self {
        Self { format: Format::Png, content: Content::Raster(picture, raster::Metadata::default()) }
    }

    pub fn picture(&mut self, layer: Option<&str>) -> anyhow::Result<Picture> {
        match (&mut self.content, layer) {
            (Content::Exr(file), _) => file.picture(layer),
            (Content::Raster(picture, _), None) => Ok(picture.clone()),
            (_, Some(layer)) => anyhow::bail!("only OpenEXR has layers, so there is none named {layer:?}"),
        }
    }

    /// Refuses an output that would be too large, before the work of making it.
    pub fn check_scaled(&self, scale: usize) -> Result<(), Failure> {
        match &self.content {
            Content::Exr(file) => file.check_size(scale),
            Content::Raster(picture, _) => check_size(picture.size().map(|side| side * scale), 4 * Depth::F32.bytes()),
        }
    }

    /// The file with one layer changed. In another format, it is that layer alone.
    pub fn encode(mut self, layer: Option<&str>, change: Change, format: Format) -> anyhow::Result<Vec<u8>> {
        let (before, Change { colour, scale, is_data }) = (self.picture(layer)?, change);
        let size = colour[0].size();
        let holds_floats = is_data && matches!(format, Format::Exr | Format::Tiff);
        let depth = if holds_floats { Depth::F32 } else { format.depth_for(before.colour[0].depth) };
        if is_data
            && !holds_floats
            && let Some(value) = colour[0].floats().into_iter().find(|value| !NEARLY_UNIT.contains(value))
        {
            anyhow::bail!(
                "the model gave {value}, and {format:?} holds 0 to 1; write OpenEXR or TIFF, or add the model with another --output-range"
            );
        }
        let picture = Picture {
            colour: colour.into_iter().map(Arc::new).collect(),
            alpha: before
                .alpha
                .map(|alpha| if scale == 1 { alpha } else { alpha.resized(size, FilterType::Bilinear).into() }),
            origin: before.origin.map(|start| start * scale as i64),
            frame: before.frame.map(|side| side * scale),
            ..before
        };
        let (is_same, is_premultiplied) = (format == self.format, picture.is_premultiplied);
        match (self.content, format) {
            (Content::Exr(file), Format::Exr) => file.with_layer(layer, picture, scale, is_data)?.write(),
            (_, Format::Exr) => exr::File::of(picture.shown(depth, true, is_data)).write(),
            (content, _) => {
                check_size(picture.frame, 0)?;
                let picture = picture.shown(depth, is_premultiplied && format == Format::Tiff, is_data);
                let mut metadata =
                    if let Content::Raster(_, metadata) = content { metadata } else { Default::default() };
                metadata.keep_only(is_same, !is_data && picture.curve == before.curve);
                raster::write(&picture, metadata, format)
            }
        }
    }
}
