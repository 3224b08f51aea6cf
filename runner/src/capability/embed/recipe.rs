//! Reads the files in which sentence-transformers says how a model's vectors are made.

use anyhow::{Context, bail, ensure};
use ortyard_shared::model_source::ModelSource;
use serde_json::Value;

use super::options::{Pooling, Prompts};

pub struct Recipe {
    /// An error if it is a pooling, or is followed by a layer, that only the graph could do.
    pub pooling: anyhow::Result<Pooling>,
    pub normalise: bool,
    pub max_tokens: Option<usize>,
    pub lowercase: bool,
    pub distance: Option<String>,
    pub prompts: Prompts,
}

fn read_text(source: &dyn ModelSource, name: &str) -> anyhow::Result<Option<String>> {
    let read = |path| {
        let mut decoder =
            encoding_rs_io::DecodeReaderBytesBuilder::new().strip_bom(true).build(std::fs::File::open(path)?);
        std::io::read_to_string(&mut decoder)
    };
    source.file(name)?.map(read).transpose().with_context(|| format!("cannot read {name} in {source}"))
}

/// `null` if the source lacks the file.
pub fn read_json(source: &dyn ModelSource, name: &str) -> anyhow::Result<Value> {
    let parsed = read_text(source, name)?.map_or(Ok(Value::Null), |text| serde_json::from_str(&text));
    parsed.with_context(|| format!("{name} in {source} is not JSON"))
}

impl Recipe {
    /// The recipe in `source`, if it has one.
    pub fn read(source: &dyn ModelSource) -> anyhow::Result<Option<Self>> {
        let modules = read_json(source, "modules.json")?;
        let listed = modules.as_array().map(Vec::as_slice).unwrap_or_default();
        let kind =
            |module: &Value| module["type"].as_str().and_then(|path| path.rsplit('.').next()).unwrap_or("").to_owned();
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
        let prompted = [&prompts.default, &prompts.query, &prompts.passage].iter().any(|prompt| !prompt.is_empty());
        ensure!(
            !prompted || pooling["include_prompt"] != false,
            "{source} leaves its prompts out of pooling, which ortyard cannot do"
        );
        let extra =
            listed.iter().map(kind).find(|kind| !matches!(kind.as_str(), "Transformer" | "Pooling" | "Normalize"));
        Ok(Some(Self {
            pooling: match extra {
                Some(layer) => Err(anyhow::anyhow!("{source} has a {layer} layer that is not in its graph")),
                None => pooling_mode(&pooling).with_context(|| format!("cannot use the pooling of {source}")),
            },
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
