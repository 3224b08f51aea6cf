//! Which channels of an OpenEXR file make the layer that a job means.

use std::collections::BTreeMap;

use anyhow::bail;
use exr::meta::header::Header;

const COLOURS: [&[&str]; 4] = [&["r", "g", "b"], &["red", "green", "blue"], &["x", "y", "z"], &["y"]];
const ALPHAS: [&str; 2] = ["a", "alpha"];
/// As Nuke, most renderers and Blender call the picture itself.
const MAIN: [&str; 3] = ["rgba", "beauty", "combined"];
const MOST_NAMED: usize = 30;

pub struct Layer {
    pub part: usize,
    /// Its channels' prefix, or else its part's name.
    name: String,
    has_prefix: bool,
    /// Among its part's channels.
    pub colour: Vec<usize>,
    pub alpha: Option<usize>,
}

fn layers<'a>(headers: impl Iterator<Item = &'a Header>) -> Vec<Layer> {
    let mut layers = Vec::new();
    for (part, header) in headers.enumerate() {
        let mut by_prefix: BTreeMap<String, BTreeMap<String, usize>> = BTreeMap::new();
        for (index, channel) in header.channels.list.iter().enumerate() {
            let name = String::from_utf8_lossy(channel.name.as_slice());
            let (prefix, last) = name.rsplit_once('.').unwrap_or(("", &name));
            by_prefix.entry(prefix.to_owned()).or_default().insert(last.to_lowercase(), index);
        }
        for (prefix, mut channels) in by_prefix {
            let mut alpha = ALPHAS.iter().find_map(|name| channels.remove(*name));
            let named =
                COLOURS.iter().find_map(|names| names.iter().map(|name| channels.get(*name).copied()).collect());
            let colour = match (named, channels.len()) {
                (Some(colour), _) => colour,
                (_, 0) => alpha.take().into_iter().collect(),
                (_, 1) => channels.into_values().collect(),
                _ => continue,
            };
            let of_part = header
                .own_attributes
                .layer_name
                .as_ref()
                .map(|name| String::from_utf8_lossy(name.as_slice()).into_owned());
            let has_prefix = !prefix.is_empty();
            layers.push(Layer {
                part,
                name: if has_prefix { prefix } else { of_part.unwrap_or_default() },
                has_prefix,
                colour,
                alpha,
            });
        }
    }
    layers
}

/// Without a name: the first part's own red, green and blue, or else a usual name, or the only layer.
pub fn find<'a>(headers: impl Iterator<Item = &'a Header>, wanted: Option<&str>) -> anyhow::Result<Layer> {
    let mut layers = layers(headers);
    let only = |fits: &dyn Fn(&Layer) -> bool| {
        let mut found = (0..layers.len()).filter(|index| fits(&layers[*index]));
        found.next().filter(|_| found.next().is_none())
    };
    let is_own = |layer: &Layer| layer.part == 0 && !layer.has_prefix && layer.colour.len() == 3;
    let named = |wanted: &str| {
        only(&|layer| layer.name == wanted).or_else(|| only(&|layer| layer.name.eq_ignore_ascii_case(wanted))).or_else(
            || only(&|layer| layer.name.rsplit('.').next().is_some_and(|last| last.eq_ignore_ascii_case(wanted))),
        )
    };
    let found = match wanted {
        None => only(&is_own).or_else(|| MAIN.into_iter().find_map(named)).or_else(|| only(&|_| true)),
        Some(wanted) => named(wanted).or_else(|| only(&|layer| is_own(layer) && wanted.eq_ignore_ascii_case(MAIN[0]))),
    };
    let names: Vec<&String> = layers.iter().map(|layer| &layer.name).take(MOST_NAMED).collect();
    match (found, wanted) {
        (Some(index), _) => Ok(layers.swap_remove(index)),
        (_, Some(wanted)) => bail!("it has no one layer named {wanted:?}; its layers are {names:?}"),
        (_, None) => bail!("it has no main layer; choose one of {names:?} with --layer"),
    }
}
