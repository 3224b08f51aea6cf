//! Reads the files in which sentence-transformers says how a model's vectors are made.

use std::path::PathBuf;

use anyhow::{Context, bail, ensure};
use ortyard_shared::model_source::ModelSource;
use serde_json::Value;

use super::dense::Activation;
use super::options::{Pooling, Prompts};
use crate::capability::text::config::{read_json, read_text};

pub struct Recipe {
    /// An error if it is one that only the graph could do.
    pub pooling: anyhow::Result<Pooling>,
    pub pools_prompt: bool,
    /// The layers after the pooling, or an error if only the graph could do them.
    pub dense: anyhow::Result<Vec<Layer>>,
    pub normalise: bool,
    pub max_tokens: Option<usize>,
    pub lowercase: bool,
    pub distance: Option<String>,
    pub prompts: Prompts,
}

pub struct Layer {
    pub weights: PathBuf,
    pub activation: Activation,
    pub outputs: Option<usize>,
}

fn kind(module: &Value) -> &str {
    module["type"].as_str().and_then(|path| path.rsplit('.').next()).unwrap_or("")
}

fn dense_layers(source: &dyn ModelSource, modules: &[Value]) -> anyhow::Result<Vec<Layer>> {
    let modules = modules.split_last().filter(|(last, _)| kind(last) == "Normalize").map_or(modules, |(_, rest)| rest);
    let layer = |module: &Value| {
        ensure!(kind(module) == "Dense", "{source} has a {} layer that is not in its graph", kind(module));
        let folder = module["path"].as_str().unwrap_or_default();
        let weights = source.file(&format!("{folder}/model.safetensors"))?;
        let weights =
            weights.with_context(|| format!("the Dense layer of {source} has no {folder}/model.safetensors"))?;
        let config = read_json(source, &format!("{folder}/config.json"))?;
        let name = config["activation_function"].as_str().and_then(|path| path.rsplit('.').next()).unwrap_or("Tanh");
        let activation =
            serde_json::from_value(name.into()).with_context(|| format!("cannot use the Dense layer of {source}"))?;
        ensure!(config["use_residual"] != true, "the Dense layer of {source} has a residual connection");
        Ok(Layer { weights, activation, outputs: config["out_features"].as_u64().map(|outputs| outputs as usize) })
    };
    modules.iter().filter(|module| !matches!(kind(module), "Transformer" | "Pooling")).map(layer).collect()
}

impl Recipe {
    /// The recipe in `source`, if it has one.
    pub fn read(source: &dyn ModelSource) -> anyhow::Result<Option<Self>> {
        let modules = read_json(source, "modules.json")?;
        let listed = modules.as_array().map(Vec::as_slice).unwrap_or_default();
        let folder = listed.iter().find(|module| kind(module) == "Pooling").and_then(|module| module["path"].as_str());
        let pooling = read_json(source, &format!("{}/config.json", folder.unwrap_or("1_Pooling")))?;
        if pooling.is_null() {
            return Ok(None);
        }
        let model = read_json(source, "sentence_bert_config.json")?;
        let usage = read_json(source, "config_sentence_transformers.json")?;
        let prompt = |name: &str| usage["prompts"][name].as_str().map(str::to_owned);
        let default = usage["default_prompt_name"].as_str().and_then(prompt).unwrap_or_default();
        let prompts = Prompts {
            query: prompt("query").unwrap_or_else(|| default.clone()),
            passage: ["document", "passage", "corpus"].into_iter().find_map(prompt).unwrap_or_else(|| default.clone()),
            default,
        };
        Ok(Some(Self {
            pooling: pooling_mode(&pooling).with_context(|| format!("cannot use the pooling of {source}")),
            pools_prompt: pooling["include_prompt"] != false,
            dense: dense_layers(source, listed),
            normalise: modules.is_null() || listed.iter().any(|module| kind(module) == "Normalize"),
            max_tokens: model["max_seq_length"].as_u64().map(|limit| limit as usize),
            lowercase: model["do_lower_case"] == true,
            distance: usage["similarity_fn_name"].as_str().map(str::to_owned),
            prompts,
        }))
    }

    /// The recipe of the model that `source` says it was converted from.
    pub fn of_base_model(source: &dyn ModelSource) -> anyhow::Result<Option<Self>> {
        let exported_from = read_json(source, "config.json")?["_name_or_path"].as_str().map(str::to_owned);
        for name in base_in_model_card(source)?.into_iter().chain(exported_from) {
            let looked_up = source.repository(&name).with_context(|| {
                format!("cannot read the pooling of the base model {name}; to do without it, give --pooling and --max-tokens")
            });
            if let Some(recipe) = looked_up?.map(|base| Self::read(&*base)).transpose()?.flatten() {
                return Ok(Some(recipe));
            }
        }
        Ok(None)
    }
}

fn base_in_model_card(source: &dyn ModelSource) -> anyhow::Result<Option<String>> {
    let card = read_text(source, "README.md")?.unwrap_or_default();
    let front_matter = card.strip_prefix("---").and_then(|rest| rest.split("\n---").next()).unwrap_or_default();
    let documents = yaml_rust2::YamlLoader::load_from_str(front_matter).unwrap_or_default();
    let base = documents.first().map(|card| &card["base_model"]);
    Ok(base.and_then(|base| base.as_str().or(base[0].as_str())).map(str::to_owned))
}

fn pooling_mode(config: &Value) -> anyhow::Result<Pooling> {
    let switches = config.as_object().into_iter().flatten().filter(|(_, on)| **on == true);
    let switched_on = switches.filter_map(|(key, _)| key.strip_prefix("pooling_mode_"));
    let modes: Vec<&str> = config["pooling_mode"].as_str().into_iter().chain(switched_on).collect();
    match modes[..] {
        [mode] => Ok(mode.trim_end_matches("_tokens").trim_end_matches("_token").parse()?),
        _ => bail!("it names {} modes, not one", modes.len()),
    }
}
