//! What a Piper voice's graph, and the JSON file beside it, say of it.

use std::collections::BTreeMap;

use anyhow::{Context, ensure};
use ortyard_shared::Failure;
use ortyard_shared::failure::quoted;
use ortyard_shared::limits::SAMPLE_RATES;
use serde::{Deserialize, Serialize};
use unicode_normalization::UnicodeNormalization;

use crate::capability::text::config::read_json;
use crate::describe::{Candidate, Paths};

pub const INPUTS: [&str; 3] = ["input", "input_lengths", "scales"];
pub const SPEAKER: &str = "sid";
pub const VOICE_FILE: &str = "voice.json";
const PAD: &str = "_";
const START: &str = "^";
const END: &str = "$";

#[derive(Serialize, Deserialize)]
pub struct Options {
    pub sample_rate: u32,
    /// As espeak-ng names it.
    pub language: String,
    /// Of the noise, of each phoneme's length, and of the noise in that.
    pub scales: [f64; 3],
    /// By their numbers. Empty if the graph has only one.
    pub speakers: Vec<String>,
    pub output: String,
}

#[derive(Deserialize)]
struct Config {
    audio: Audio,
    espeak: Espeak,
    #[serde(default)]
    inference: BTreeMap<String, serde_json::Value>,
    phoneme_type: Option<String>,
    #[serde(default)]
    speaker_id_map: BTreeMap<String, usize>,
    #[serde(flatten)]
    alphabet: Alphabet,
}

#[derive(Deserialize)]
struct Audio {
    sample_rate: u32,
}

#[derive(Deserialize)]
struct Espeak {
    voice: String,
}

#[derive(Deserialize)]
pub struct Alphabet {
    phoneme_id_map: BTreeMap<String, Vec<i64>>,
    #[serde(default)]
    phoneme_map: BTreeMap<String, Vec<String>>,
}

fn config_name(candidate: &Candidate<'_>) -> String {
    format!("{}.json", candidate.graph_name)
}

fn has_input(candidate: &Candidate<'_>, name: &str) -> bool {
    candidate.graph.signature.inputs.iter().any(|spec| spec.name == name)
}

pub fn recognises(candidate: &Candidate<'_>) -> anyhow::Result<bool> {
    Ok(INPUTS.iter().all(|name| has_input(candidate, name))
        && candidate.source.file(&config_name(candidate))?.is_some())
}

impl Options {
    pub fn describe(candidate: &Candidate<'_>, paths: &mut Paths) -> anyhow::Result<Self> {
        candidate.wishes.check_not_for_texts()?;
        let (source, name) = (candidate.source, config_name(candidate));
        ensure!(
            recognises(candidate)?,
            "`speak` needs a Piper voice, with the inputs {} and {name} beside it",
            INPUTS.join(", ")
        );
        let config =
            Config::deserialize(read_json(source, &name)?).with_context(|| format!("{name} is not a Piper voice's"))?;
        let (language, phonemes) = (config.espeak.voice, config.phoneme_type.as_deref().unwrap_or("espeak"));
        ensure!(
            phonemes.to_lowercase().ends_with("espeak")
                && config.alphabet.phoneme_id_map.keys().all(|phoneme| phoneme.chars().count() == 1),
            "the voice's phonemes are not the single ones of espeak-ng; add it with --capability tensor"
        );
        ensure!(
            language.starts_with(char::is_alphabetic)
                && language.chars().all(|part| part.is_ascii_alphanumeric() || "-_+".contains(part)),
            "{} is not the name of a language in espeak-ng",
            quoted(&language)
        );
        ensure!(SAMPLE_RATES.contains(&config.audio.sample_rate), "{name} has no usable sample_rate");
        ensure!(
            [PAD, START, END].iter().all(|mark| config.alphabet.phoneme_id_map.contains_key(*mark)),
            "{name} lacks ids for _, ^ and $"
        );
        let mut speakers = Vec::from_iter(config.speaker_id_map.into_iter().filter(|_| has_input(candidate, SPEAKER)));
        speakers.sort_by_key(|(_, number)| *number);
        ensure!(
            speakers.iter().map(|(_, number)| *number).eq(0..speakers.len())
                && speakers.is_empty() != has_input(candidate, SPEAKER),
            "{name} does not number the voice's speakers from 0"
        );
        let scale =
            |(name, usual): (&str, f64)| config.inference.get(name).and_then(|scale| scale.as_f64()).unwrap_or(usual);
        paths.extend(source.file(&name)?.map(|path| (VOICE_FILE.to_owned(), path)));
        Ok(Self {
            sample_rate: config.audio.sample_rate,
            language,
            scales: [("noise_scale", 0.667), ("length_scale", 1.0), ("noise_w", 0.8)].map(scale),
            speakers: speakers.into_iter().map(|(name, _)| name).collect(),
            output: candidate.graph.signature.outputs.first().context("the graph has no output")?.name.clone(),
        })
    }

    /// `None` if the voice has no choice of them.
    pub fn speaker(&self, given: Option<&str>) -> Result<Option<i64>, Failure> {
        let Some(given) = given else { return Ok((!self.speakers.is_empty()).then_some(0)) };
        let known = if self.speakers.is_empty() { "only one".to_owned() } else { self.speakers.join(", ") };
        let number = self.speakers.iter().position(|speaker| speaker == given);
        let unknown = || Failure::invalid(format!("the voice has no speaker {}; it has {known}", quoted(given)));
        number.map(|number| Some(number as i64)).ok_or_else(unknown)
    }
}

impl Alphabet {
    /// As in training, a phoneme that the voice lacks is left out.
    pub fn ids(&self, phonemes: &str) -> Vec<i64> {
        let own = |phoneme: String| self.phoneme_map.get(&phoneme).cloned().unwrap_or(vec![phoneme]);
        let phonemes = [START.to_owned()].into_iter().chain(phonemes.nfd().map(String::from).flat_map(own));
        let known = phonemes.filter_map(|phoneme| self.phoneme_id_map.get(&phoneme));
        known
            .flat_map(|ids| [ids, &self.phoneme_id_map[PAD]])
            .chain([&self.phoneme_id_map[END]])
            .flatten()
            .copied()
            .collect()
    }
}
