//! What a Whisper model's graphs and files say of it.

use std::collections::BTreeMap;

use anyhow::{Context, ensure};
use ortyard_shared::Failure;
use ortyard_shared::capability::tensor::{Datatype, TensorSpec};
use ortyard_shared::failure::quoted;
use ortyard_shared::manifest::GRAPH_FOLDER;
use ortyard_shared::model_source::ModelSource;
use serde::{Deserialize, Serialize};

use super::decoder::{CACHE_POSITION, HIDDEN, IDS, USES_CACHE, cache_names};
use crate::audio::mel::FRAMES;
use crate::capability::text::TOKENIZER_FILE;
use crate::capability::text::config::{self, read_json};
use crate::describe::{Candidate, Paths};

pub const FEATURES: &str = "input_features";
pub const ENCODED: &str = "last_hidden_state";
const DECODER_FOLDER: &str = "decoder";
pub const DECODER_FILE: &str = "decoder/model.onnx";
const GENERATION_FILE: &str = "generation_config.json";
/// How the Hub's names of the two graphs start. Their ends, such as `_quantized.onnx`, match.
const ENCODER_STEM: &str = "encoder_model";
const DECODER_STEM: &str = "decoder_model_merged";

#[derive(Serialize, Deserialize)]
pub struct Options {
    pub bands: usize,
    pub layers: usize,
    pub heads: usize,
    pub head_width: usize,
    /// The decoder has to be told the place of its token.
    pub takes_position: bool,
    pub batch: bool,
    /// In the order of their tokens, which follow the start token. Empty if it knows only English.
    pub languages: Vec<String>,
    pub tokens: Tokens,
}

#[derive(Serialize, Deserialize)]
pub struct Tokens {
    pub start: u32,
    /// Those before it are text.
    pub end: u32,
    pub task: Option<u32>,
    /// Each after it is 20 ms later.
    pub first_time: u32,
    pub suppressed: Vec<u32>,
}

impl Tokens {
    pub fn languages(&self) -> std::ops::Range<u32> {
        self.start.saturating_add(1)..u32::MAX
    }

    pub fn no_speech(&self) -> u32 {
        self.first_time - 2
    }
}

#[derive(Deserialize)]
struct Config {
    d_model: usize,
    decoder_layers: usize,
    decoder_attention_heads: usize,
    num_mel_bins: usize,
    vocab_size: u32,
}

#[derive(Deserialize)]
struct Generation {
    decoder_start_token_id: u32,
    eos_token_id: u32,
    no_timestamps_token_id: u32,
    lang_to_id: Option<BTreeMap<String, u32>>,
    task_to_id: Option<BTreeMap<String, u32>>,
    is_multilingual: Option<bool>,
    suppress_tokens: Option<Vec<u32>>,
}

fn is_whisper(source: &dyn ModelSource) -> anyhow::Result<bool> {
    Ok(read_json(source, "config.json")?["model_type"] == "whisper")
}

pub fn usual_graph(source: &dyn ModelSource, graphs: &[String]) -> anyhow::Result<Option<String>> {
    let usual = [format!("onnx/{ENCODER_STEM}.onnx"), format!("{ENCODER_STEM}.onnx")];
    match usual.into_iter().find(|name| graphs.contains(name)) {
        Some(name) if is_whisper(source)? => Ok(Some(name)),
        _ => Ok(None),
    }
}

fn features<'a>(candidate: &'a Candidate<'_>) -> Option<&'a TensorSpec> {
    let signature = &candidate.graph.signature;
    let encodes = signature.outputs.iter().any(|spec| spec.name == ENCODED);
    signature.inputs.iter().find(|spec| spec.name == FEATURES && encodes)
}

fn decoder_name(candidate: &Candidate<'_>) -> Option<String> {
    let (folder, ending) = candidate.graph_name.rsplit_once(ENCODER_STEM)?;
    Some(format!("{folder}{DECODER_STEM}{ending}"))
}

pub fn recognises(candidate: &Candidate<'_>) -> anyhow::Result<bool> {
    Ok(features(candidate).is_some() && is_whisper(candidate.source)?)
}

impl Options {
    pub fn describe(candidate: &Candidate<'_>, paths: &mut Paths) -> anyhow::Result<Self> {
        let source = candidate.source;
        candidate.wishes.check_not_for_texts()?;
        let (features, decoder) = features(candidate).zip(decoder_name(candidate)).with_context(|| {
            format!("`transcribe` needs Whisper's {ENCODER_STEM}.onnx, with {DECODER_STEM}.onnx beside it; tools/export.py makes them")
        })?;
        let decoder = Candidate::read_named(source, candidate.wishes, decoder)?;
        let config = Config::deserialize(read_json(source, "config.json")?).context("config.json is not Whisper's")?;
        let generation = Generation::deserialize(read_json(source, GENERATION_FILE)?)
            .with_context(|| format!("{source} needs Whisper's {GENERATION_FILE}"))?;

        let inputs = &decoder.graph.signature.inputs;
        let mut wanted = vec![
            (IDS.to_owned(), Datatype::Int64),
            (HIDDEN.into(), Datatype::Fp32),
            (USES_CACHE.into(), Datatype::Bool),
        ];
        ensure!(
            config.decoder_layers < inputs.len() && config.decoder_attention_heads > 0,
            "config.json is not this model's"
        );
        wanted.extend(
            ["decoder", "encoder"]
                .iter()
                .flat_map(|kind| cache_names("past_key_values", kind, config.decoder_layers))
                .map(|name| (name, Datatype::Fp32)),
        );
        for (name, datatype) in &wanted {
            let has = inputs.iter().any(|spec| (&spec.name, spec.datatype) == (name, *datatype));
            ensure!(has, "{} lacks the {datatype} input `{name}`", decoder.graph_name);
        }
        let is_known = |name: &str| name == CACHE_POSITION || wanted.iter().any(|(wanted, _)| wanted == name);
        if let Some(other) = inputs.iter().find(|spec| !spec.optional && !is_known(&spec.name)) {
            anyhow::bail!("{} has the input {other}, which ortyard cannot fill", decoder.graph_name);
        }
        let fits = |shape: &Vec<i64>| {
            shape.len() == 3
                && shape
                    .iter()
                    .zip([1, config.num_mel_bins, FRAMES])
                    .all(|(&has, needs)| has < 0 || has == needs as i64)
        };
        ensure!(
            features.datatype == Datatype::Fp32 && features.shape.as_ref().is_none_or(fits),
            "the encoder takes {features}, and not 30 seconds of {} bands in FP32",
            config.num_mel_bins
        );

        let is_multilingual = generation.is_multilingual.unwrap_or(true);
        let mut languages = Vec::from_iter(generation.lang_to_id.filter(|_| is_multilingual).unwrap_or_default());
        languages.sort_by_key(|(_, id)| *id);
        let tokens = Tokens {
            start: generation.decoder_start_token_id,
            end: generation.eos_token_id,
            task: generation.task_to_id.filter(|_| is_multilingual).and_then(|tasks| tasks.get("transcribe").copied()),
            first_time: generation.no_timestamps_token_id.saturating_add(1),
            suppressed: generation.suppress_tokens.unwrap_or_default(),
        };
        let is_special = |id: &u32| (tokens.end.max(1)..tokens.first_time).contains(id);
        ensure!(
            tokens.first_time < config.vocab_size
                && languages
                    .iter()
                    .zip(tokens.languages())
                    .all(|((_, id), expected)| *id == expected && is_special(id))
                && tokens.task.iter().chain([&tokens.start]).all(is_special)
                && is_multilingual == tokens.task.is_some_and(|_| !languages.is_empty()),
            "{GENERATION_FILE} does not list Whisper's tokens for languages, tasks and times"
        );
        let files = decoder.graph_files()?.into_iter();
        paths.extend(files.map(|(name, path)| (name.replacen(GRAPH_FOLDER, DECODER_FOLDER, 1), path)));
        paths.insert(TOKENIZER_FILE.to_owned(), config::tokenizer(source)?);
        let has_rows = inputs
            .iter()
            .all(|spec| spec.name != IDS || spec.shape.as_ref().is_none_or(|shape| shape.first() < Some(&0)));
        Ok(Self {
            bands: config.num_mel_bins,
            layers: config.decoder_layers,
            heads: config.decoder_attention_heads,
            head_width: config.d_model / config.decoder_attention_heads,
            takes_position: inputs.iter().any(|spec| spec.name == CACHE_POSITION),
            batch: has_rows && !decoder.graph.shares_scales,
            languages: languages.iter().map(|(token, _)| token.trim_matches(['<', '|', '>']).to_owned()).collect(),
            tokens,
        })
    }

    /// The language that a caller has named, or the only one that there is. Of `pt-BR`, `pt` counts.
    pub fn language(&self, given: Option<&str>) -> Result<Option<String>, Failure> {
        let code = given.and_then(|given| given.split(['-', '_']).next()).map(str::to_ascii_lowercase);
        match code.filter(|code| code != "auto") {
            None => Ok(self.languages.is_empty().then(|| "en".to_owned())),
            Some(code) if self.languages.contains(&code) || (self.languages.is_empty() && code == "en") => {
                Ok(Some(code))
            }
            Some(code) => {
                let known = if self.languages.is_empty() { "only en".to_owned() } else { self.languages.join(", ") };
                Err(Failure::invalid(format!("the model has no language {}; it has {known}", quoted(&code))))
            }
        }
    }
}
