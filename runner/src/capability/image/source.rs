//! Reads the pictures that a job names.

use anyhow::anyhow;
use bytes::Bytes;
use ortyard_shared::Failure;
use ortyard_shared::capability::Input;
use ortyard_shared::capability::image::{PathInput, would_replace_input};
use ortyard_shared::frames::PathRules;

use crate::files::Place;
use crate::panics;
use crate::picture::{Depth, Document, FORMATS, Format, Picture, Plane, blame};

/// `None` for a picture in the body.
pub fn parse(input: Input<'_>) -> Result<Option<PathInput>, Failure> {
    match PathInput::parse(input)? {
        None if Format::of_bytes(input.body).is_none() => {
            Err(Failure::invalid(format!(r#"expected {{"path": "…"}}, or the bytes of a picture in {FORMATS}"#)))
        }
        parsed => Ok(parsed),
    }
}

/// The files of one job.
pub struct Reader<'a> {
    pub job: &'a PathInput,
    pub rules: &'a PathRules,
    pub output: Option<&'a Place>,
}

impl Reader<'_> {
    pub fn place(&self, path: &str) -> Result<Place, Failure> {
        if self.job.is_range() {
            return Err(Failure::invalid("a range goes in a request's body, of up to 512 KiB, and not in an object"));
        }
        let place = Place::of(self.job.numbered(path), self.rules)?;
        match self.output {
            Some(output) if output.is_same_file(&place) => Err(would_replace_input(&output.path)),
            _ => Ok(place),
        }
    }

    pub fn read(&self, path: &str, layer: Option<&str>) -> Result<(Document, Picture), Failure> {
        let place = self.place(path)?;
        decode(place.read()?, layer, &format!("{:?}", place.path))
    }
}

pub fn decode(bytes: Bytes, layer: Option<&str>, name: &str) -> Result<(Document, Picture), Failure> {
    let decode =
        || Document::decode(bytes).and_then(|mut document| document.picture(layer).map(|picture| (document, picture)));
    let decoded = panics::contained(decode)
        .unwrap_or_else(|| Err(anyhow!("it is damaged, or laid out in a way that its decoder fails on")));
    decoded.map_err(|error| blame(&format!("read {name}"), error))
}

/// A mask or an extra input, on the same pixels as the main picture.
pub fn aligned(other: Picture, main: &Picture, what: &str) -> Result<Picture, Failure> {
    let ([width, height], [main_width, main_height]) = (other.frame, main.frame);
    if other.frame != main.frame {
        return Err(Failure::invalid(format!(
            "the {what} is {width}x{height} and the picture {main_width}x{main_height}; make them alike"
        )));
    }
    Ok(other.laid_at(main.origin, main.size()))
}

/// How much of each pixel is to be replaced: its brightest colour, times its alpha. A mask with no
/// colour at all, as a roto shape has none, is its alpha, unless that is only an opaque background.
pub fn weights(mask: &Picture) -> Plane {
    let brighter = |a: Vec<f32>, b: Vec<f32>| a.iter().zip(b).map(|(a, b)| a.max(b)).collect();
    let mut weights = mask.colour.iter().map(|plane| plane.floats()).reduce(brighter).unwrap_or_default();
    match mask.alpha.as_ref().map(|alpha| alpha.floats()) {
        Some(alpha) if weights.iter().all(|weight| *weight <= 0.0) && alpha.iter().any(|alpha| *alpha < 1.0) => {
            weights = alpha
        }
        Some(alpha) if !mask.is_premultiplied => {
            weights.iter_mut().zip(alpha).for_each(|(weight, alpha)| *weight *= alpha)
        }
        _ => {}
    }
    // A label, or a colour such as dark red, marks as white does.
    let brightest = weights.iter().copied().fold(0.0, f32::max);
    if weights.iter().all(|weight| *weight <= 0.0 || *weight == brightest) {
        weights.iter_mut().for_each(|weight| *weight = if *weight > 0.0 { 1.0 } else { 0.0 });
    }
    Plane::of_floats(mask.size(), Depth::F32, &weights)
}
