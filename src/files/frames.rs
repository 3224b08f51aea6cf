//! Jobs that name their files, for workers to open: single pictures, and ranges of frames.

use std::collections::{BTreeMap, HashSet};
use std::num::NonZeroUsize;
use std::path::{Component, MAIN_SEPARATOR, Path, PathBuf};

use anyhow::{Context, ensure};
use clap::Args;
use ortyard_runner::picture::Format;
use ortyard_shared::capability::image::{Extra, PathInput};
use ortyard_shared::capability::is_absolute;
use ortyard_shared::sequence::{Frames, Pattern};

use super::inputs::InputFiles;

#[derive(Args, Default, PartialEq)]
#[command(next_help_heading = "Pictures that workers open by path")]
pub struct FrameFlags {
    /// The frames of a FILE with #### or %04d, such as 1001-1240, 1-99x2 or -5,3 [default: those on disk, or those of --after]
    #[arg(long, value_name = "RANGE", allow_hyphen_values = true)]
    frames: Option<Frames>,
    /// For a model that inpaints: white where the picture is to be filled. One file, or one a frame
    #[arg(long, value_name = "FILE")]
    mask: Option<PathBuf>,
    /// The layer of an OpenEXR file to work on [default: its R, G and B]
    #[arg(long, value_name = "NAME")]
    layer: Option<String>,
    /// The file of one of the model's extra inputs, such as albedo [default: the input file]
    #[arg(long, value_name = "INPUT=FILE", value_parser = pair)]
    extra: Vec<(String, String)>,
    /// The layer of one of them [default: in the input file, the layer of its name]
    #[arg(long, value_name = "INPUT=NAME", value_parser = pair)]
    extra_layer: Vec<(String, String)>,
    /// Leave the frames whose output exists
    #[arg(long)]
    skip_existing: bool,
    /// classify: how many labels to give [default: 5]
    #[arg(long, value_name = "N")]
    top: Option<NonZeroUsize>,
}

fn pair(text: &str) -> Result<(String, String), &'static str> {
    text.split_once('=')
        .map(|(name, value)| (name.to_owned(), value.to_owned()))
        .ok_or("write the input's name, `=` and a value")
}

/// A path of another platform is left for the workers to map.
fn absolute(path: &Path) -> anyhow::Result<String> {
    let text =
        |path: &Path| path.to_str().map(String::from).with_context(|| format!("{} is not UTF-8", path.display()));
    if is_absolute(&text(path)?) {
        return text(path);
    }
    // The working folder holds no link, so a leading `..` can be taken off it.
    let (mut folder, mut rest) =
        (std::env::current_dir()?, path.components().filter(|part| *part != Component::CurDir).peekable());
    while rest.next_if_eq(&Component::ParentDir).is_some() {
        folder.pop();
    }
    text(&folder.join(rest.collect::<PathBuf>()))
}

fn is_sequence(path: &Path) -> bool {
    !path.exists() && Format::of_path(path).is_some() && Pattern::in_path(&path.to_string_lossy()).is_some()
}

pub fn is_folder(path: &Path) -> bool {
    path.is_dir() || path.to_string_lossy().ends_with(['/', MAIN_SEPARATOR])
}

fn frames_on_disk(path: &str) -> anyhow::Result<Frames> {
    let (pattern, folder) =
        Pattern::in_path(path).zip(Path::new(path).parent()).context("the path has no place for a frame")?;
    let name =
        Pattern::in_path(&path[pattern.before.rfind(['/', '\\']).map_or(0, |slash| slash + 1)..]).unwrap_or(pattern);
    let entries = folder.read_dir().with_context(|| format!("cannot list {}; give --frames", folder.display()))?;
    let names: Vec<_> = entries.map(|entry| entry.map(|entry| entry.file_name())).collect::<Result<_, _>>()?;
    let mut frames: Vec<i32> = names.iter().filter_map(|found| name.frame_of(found.to_str()?)).collect();
    ensure!(
        !frames.is_empty(),
        "no file matches {path}; each # is one digit, and --frames names frames that are yet to come"
    );
    frames.sort();
    Ok(Frames(frames))
}

impl FrameFlags {
    /// Whether the command has workers open its files. Otherwise it sends their bytes.
    pub fn apply_to(&self, inputs: &InputFiles, out: Option<&Path>) -> bool {
        let is_of_pictures =
            inputs.files.iter().all(|file| Format::of_path(file).is_some() || file.to_string_lossy().ends_with('*'));
        *self != Self::default()
            || inputs.files.iter().any(|file| is_sequence(file))
            || (is_of_pictures && out.is_some_and(is_folder))
    }

    /// `out` is where pictures go. A range that `follows` another job may take its frames from that.
    pub fn jobs(
        &self,
        inputs: &mut InputFiles,
        out: Option<&Path>,
        overwrite: bool,
        follows: bool,
    ) -> anyhow::Result<Vec<PathInput>> {
        inputs.expand(is_sequence)?;
        let mut extras: BTreeMap<String, Extra> = BTreeMap::new();
        for (name, file) in &self.extra {
            extras.entry(name.clone()).or_default().path = Some(absolute(file.as_ref())?);
        }
        for (name, layer) in &self.extra_layer {
            extras.entry(name.clone()).or_default().layer = Some(layer.clone());
        }
        let Self { frames, layer, skip_existing, top, .. } = self;
        let mask = self.mask.as_deref().map(absolute).transpose()?;
        let shared = PathInput {
            mask,
            layer: layer.clone(),
            extras,
            overwrite,
            skip_existing: *skip_existing,
            top: *top,
            ..PathInput::default()
        };
        let job = |file: &PathBuf| {
            let path = absolute(file)?;
            let frames = match frames {
                None if is_sequence(file) && !follows => Some(frames_on_disk(&path)?),
                given => given.clone(),
            };
            let out =
                out.map(
                    |out| if is_folder(out) { out.join(file.file_name().unwrap_or_default()) } else { out.to_owned() },
                );
            anyhow::Ok(PathInput { path, frames, out: out.as_deref().map(absolute).transpose()?, ..shared.clone() })
        };
        let jobs: Vec<PathInput> = inputs.files.iter().map(job).collect::<Result<_, _>>()?;
        let mut taken: HashSet<&String> = jobs.iter().flat_map(PathInput::inputs).collect();
        for out in jobs.iter().filter_map(|job| job.out.as_ref()) {
            ensure!(
                taken.insert(out),
                "{out} would be an input too, or the output of several; give --out another name, or a folder"
            );
        }
        Ok(jobs)
    }
}
