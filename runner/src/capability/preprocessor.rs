//! What a model's preprocessor_config.json says is to be done to a picture, as `transformers` reads it.

use anyhow::{Context, bail, ensure};
use ortyard_shared::model_source::ModelSource;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::image::options::Tile;
use super::text::config::read_json;
use crate::picture::{Depth, FilterType, Picture, Plane, Rect};

pub const FILE: &str = "preprocessor_config.json";
/// From this size on, ConvNeXt's processor stretches a picture and does not crop it.
const CONVNEXT_STRETCHES: usize = 384;

pub struct Preprocessor(Value);

#[derive(Serialize, Deserialize)]
pub struct Preparation {
    /// The shorter side is resized to this, and the other alike. Without it, the picture is stretched to `resize`.
    shortest_edge: Option<usize>,
    resize: Tile,
    filter: Filter,
    /// Taken from the middle.
    pub crop: Tile,
    /// Of values from 0 to 1.
    mean: [f32; 3],
    std: [f32; 3],
}

#[derive(Clone, Copy, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
enum Filter {
    Bilinear,
    Bicubic,
    Lanczos,
}

fn side(value: &Value) -> Option<usize> {
    value.as_u64().map(|side| side as usize).filter(|side| (1..=Tile::LARGEST).contains(side))
}

fn sides(value: &Value) -> Option<[usize; 2]> {
    side(value).map(|side| [side, side]).or(side(&value["width"]).zip(side(&value["height"])).map(Into::into))
}

impl Preprocessor {
    pub fn read(source: &dyn ModelSource) -> anyhow::Result<Option<Self>> {
        Ok(Some(read_json(source, FILE)?).filter(Value::is_object).map(Self))
    }

    fn does(&self, step: &str) -> Option<bool> {
        self.0[format!("do_{step}")].as_bool()
    }

    pub fn size(&self) -> Option<[usize; 2]> {
        sides(&self.0["size"])
    }

    /// For values from 0 to 1. `usual` is for a file that normalises and does not say how.
    pub fn normalisation(&self, usual: Option<f32>) -> anyhow::Result<([f32; 3], [f32; 3])> {
        let three = |key: &str, unchanged: f32| match (&self.0[key], self.does("normalize")) {
            (_, Some(false)) => Ok([unchanged; 3]),
            (Value::Null, _) => Ok([usual.unwrap_or(unchanged); 3]),
            (Value::Number(all), _) => Ok([all.as_f64().unwrap_or_default() as f32; 3]),
            (each, _) => <[f32; 3]>::deserialize(each).with_context(|| format!("{key} in {FILE} is not three numbers")),
        };
        let (mean, std) = (three("image_mean", 0.0)?, three("image_std", 1.0)?);
        let factor = if self.does("rescale") == Some(false) {
            1.0
        } else {
            self.0["rescale_factor"].as_f64().unwrap_or(1.0 / 255.0)
        };
        let white = (factor * 255.0) as f32;
        ensure!(white > 0.0 && std.iter().all(|std| *std > 0.0), "{FILE} would divide by nothing");
        Ok((mean.map(|mean| mean / white), std.map(|std| std / white)))
    }

    pub fn preparation(&self) -> anyhow::Result<Preparation> {
        for step in ["rescale_offset", "include_top", "do_flip_channel_order", "do_flip_channels", "do_pad"] {
            ensure!(
                self.0[step] != true,
                "{FILE} asks for {step}, which ortyard does not do; add the model with --capability tensor"
            );
        }
        ensure!(self.does("resize") != Some(false), "{FILE} does not resize; add the model with --capability tensor");
        let class =
            self.0["image_processor_type"].as_str().or(self.0["feature_extractor_type"].as_str()).unwrap_or_default();
        let is = |starts: &[&str]| starts.iter().any(|start| class.starts_with(start));
        let size = &self.0["size"];
        let is_shortest = is(&["ConvNext", "Bit", "CLIP", "MobileNet"]);
        ensure!(
            !is(&["PoolFormer", "Levit"]),
            "{class} resizes in a way of its own; add the model with --capability tensor"
        );
        let shortest = side(&size["shortest_edge"]).or(side(size).filter(|_| is_shortest));
        let crop = sides(&self.0["crop_size"]).filter(|_| self.does("center_crop").unwrap_or(is_shortest));
        let (shortest_edge, resize, crop) = match (shortest, sides(size), crop) {
            (Some(side @ ..CONVNEXT_STRETCHES), ..) if is(&["ConvNext"]) => {
                let share = self.0["crop_pct"].as_f64().unwrap_or(0.875).clamp(0.1, 1.0);
                (Some((side as f64 / share) as usize), [side, side], [side, side])
            }
            (Some(side), ..) if is(&["ConvNext"]) => (None, [side, side], [side, side]),
            (Some(side), _, Some(crop)) => (Some(side), [side, side], crop),
            (None, Some(size), crop) => (None, size, crop.unwrap_or(size)),
            _ => bail!("{FILE} gives pictures no one size; add the model with --capability tensor"),
        };
        ensure!(crop[0] <= resize[0] && crop[1] <= resize[1], "{FILE} crops more than it keeps");
        // Pillow's numbers.
        let filter =
            match self.0["resample"].as_u64().unwrap_or(if is(&["Bit", "CLIP", "DeiT", "Beit"]) { 3 } else { 2 }) {
                1 => Filter::Lanczos,
                2 => Filter::Bilinear,
                3 => Filter::Bicubic,
                other => bail!("{FILE} asks for the filter {other}, and ortyard has 1, 2 and 3"),
            };
        let ((mean, std), tile) =
            (self.normalisation(Some(0.5))?, |[width, height]: [usize; 2]| Tile { width, height });
        Ok(Preparation { shortest_edge, resize: tile(resize), filter, crop: tile(crop), mean, std })
    }
}

impl Preparation {
    /// Red, green and blue, each of the crop's size.
    pub fn apply(&self, picture: Picture) -> Result<Vec<f32>, ortyard_shared::Failure> {
        crate::picture::check_size(picture.frame, 0)?;
        let (size, is_premultiplied) = (picture.frame, picture.is_premultiplied);
        let resized =
            self.shortest_edge.map_or(self.resize.size(), |short| size.map(|side| short * side / size[0].min(size[1])));
        // A sliver of a picture grows very long.
        crate::picture::check_size([resized[0], resized[1].max(size[1])], 0)?;
        let filter = match self.filter {
            Filter::Bilinear => FilterType::Bilinear,
            Filter::Bicubic => FilterType::CatmullRom,
            Filter::Lanczos => FilterType::Lanczos3,
        };
        let Tile { width, height } = self.crop;
        let crop = Rect { x: (resized[0] - width) / 2, y: (resized[1] - height) / 2, width, height };
        let colour = Picture { alpha: None, ..picture }.shown(Depth::U8, is_premultiplied, false).colour;
        let small: Vec<Plane> = colour.iter().map(|plane| plane.resized(resized, filter)).collect();
        let normalised = |(plane, index): (&Plane, usize)| {
            plane.window(crop).into_iter().map(move |value| (value - self.mean[index]) / self.std[index])
        };
        Ok(small.iter().cycle().zip(0..3).flat_map(normalised).collect())
    }
}
