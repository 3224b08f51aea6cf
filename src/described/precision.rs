//! `--precision int8`: a model with a rewritten graph, which is only taken if its vectors are near the original's.

use std::path::Path;

use anyhow::{Context, ensure};
use ortyard_provision::Home;
use ortyard_provision::install::{Sources, onnxruntime};
use ortyard_runner::describe::{Paths, in_int8};
use ortyard_shared::caller::json;
use ortyard_shared::capability::embed::EmbedInput;
use ortyard_shared::capability::text::LongTexts;
use ortyard_shared::lane::Flavour;
use ortyard_shared::manifest::Manifest;
use serde::Deserialize;
use tokio::task::spawn_blocking;

/// Of the cosines between the two vectors of each probe.
const LEAST_MEAN: f64 = 0.985;
const LEAST: f64 = 0.95;
const PROBES: [&str; 16] = [
    "Yes.",
    "render farm",
    "How do I reset my password?",
    "A man is slicing a tomato on a wooden board.",
    "The invoice for 1,284.50 euros was due on 3 March, and has not been paid.",
    "error: connection refused (os error 111) while reading /var/run/app.sock",
    "for item in items: total += item.price * item.count",
    "WHY IS NOBODY ANSWERING THE PHONE?!",
    "I loved the first half of the film, but the ending made no sense at all.",
    "Take two tablets a day after meals, and do not drive if they make you drowsy.",
    "Der Zug nach Hamburg fährt heute von Gleis sieben ab.",
    "¿Dónde está la farmacia más cercana?",
    "明日の天気は晴れのち曇りでしょう。",
    "The tenant shall give three months' notice in writing before the end of any calendar year.",
    "Glaciers store most of the planet's fresh water. As they melt, rivers first swell and then shrink, so towns that \
     depend on them face floods in one generation and drought in the next. Few have planned for both.",
    "ok thx, c u at 8 👍",
];

#[derive(Deserialize)]
struct Vectors {
    items: Vec<Vector>,
}

#[derive(Deserialize)]
struct Vector {
    vector: Vec<f64>,
}

/// The new graph is written into `scratch`.
pub async fn to_int8(
    original: (Manifest, Paths),
    scratch: &Path,
    sources: Sources,
) -> anyhow::Result<(Manifest, Paths)> {
    let folder = scratch.to_owned();
    let prepare = move || {
        let smaller = in_int8(&original.0, &original.1, &folder.join("int8.onnx"))?;
        let install = || onnxruntime::install(&Home::from_environment()?, Flavour::Cpu, &sources);
        lay_out(&original.1, &folder.join("original"))?;
        lay_out(&smaller.1, &folder.join("int8"))?;
        anyhow::Ok((original.0, smaller, onnxruntime::given_library().map_or_else(install, Ok)?))
    };
    let (original, smaller, library) = spawn_blocking(prepare).await??;
    let vectors = async |manifest: &Manifest, folder: &str| {
        let input = EmbedInput {
            texts: PROBES.map(Into::into).into(),
            long: Some(LongTexts::Truncate),
            ..EmbedInput::default()
        };
        let output = ortyard_worker::run_once(&library, manifest, scratch.join(folder), json(&input)).await?;
        let vectors: Vectors =
            serde_json::from_slice(&output).with_context(|| format!("the {folder} model fails on a probe text"))?;
        anyhow::Ok(vectors.items)
    };
    let (before, after) = (vectors(&original, "original").await?, vectors(&smaller.0, "int8").await?);
    let cosines = Vec::from_iter(before.iter().zip(&after).map(|(one, other)| cosine(&one.vector, &other.vector)));
    let (mean, least) =
        (cosines.iter().sum::<f64>() / cosines.len() as f64, cosines.iter().copied().fold(1.0, f64::min));
    let found = format!(
        "in int8, the cosine to the original on {} probe texts is {mean:.4} on average and {least:.4} at worst",
        PROBES.len()
    );
    ensure!(
        mean >= LEAST_MEAN && least >= LEAST,
        "{found}, and has to be {LEAST_MEAN} and {LEAST}; add the model without --precision"
    );
    eprintln!("{found}");
    Ok(smaller)
}

/// As a worker has a model's files.
fn lay_out(paths: &Paths, folder: &Path) -> std::io::Result<()> {
    paths.iter().try_for_each(|(name, path)| {
        let to = folder.join(name);
        std::fs::create_dir_all(to.parent().unwrap_or(folder))?;
        std::fs::copy(path, to).map(drop)
    })
}

fn cosine(one: &[f64], other: &[f64]) -> f64 {
    let dot = |one: &[f64], other: &[f64]| one.iter().zip(other).map(|(one, other)| one * other).sum::<f64>();
    dot(one, other) / (dot(one, one) * dot(other, other)).sqrt()
}
