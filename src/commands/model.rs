use clap::Subcommand;
use indicatif::HumanBytes;
use ortyard_shared::Name;
use ortyard_shared::capability::tensor::TensorSpec;
use ortyard_shared::limits::MAX_MODEL_SLOTS;
use ortyard_shared::manifest::{ModelInfo, ModelList};
use ortyard_shared::model_store::ModelStore;
use ortyard_shared::operator::Order;
use serde::Deserialize;
use serde_json::Value;

use super::orders;
use crate::described::Described;
use crate::flags::{Global, ModelFlags, slots_up_to};
use crate::print;

#[derive(Subcommand)]
pub enum Model {
    /// Store a model in the farm
    Add {
        /// A Hugging Face name such as Xenova/all-MiniLM-L6-v2, a folder, or an .onnx file
        source: String,
        /// The name that jobs use [default: the last part of the source]
        #[arg(long)]
        name: Option<Name>,
        /// Point the name at this model even if it is taken
        #[arg(long)]
        replace: bool,
        #[command(flatten)]
        flags: ModelFlags,
    },
    /// List the models
    List,
    /// Show what a model takes and gives
    Show { name: Name },
    /// Load a model now, or change its slots once its running jobs are done
    Load {
        name: Name,
        /// A worker's id, or a host's name [default: every worker]
        #[arg(long)]
        worker: Option<String>,
        /// Limit the model to this many of a worker's slots, from 1 to 16
        #[arg(long, value_name = "N", value_parser = slots_up_to(MAX_MODEL_SLOTS))]
        slots: Option<usize>,
    },
    /// Free a model's memory once its running jobs are done. Its next job loads it again
    Unload {
        name: Name,
        /// A worker's id, or a host's name [default: every worker]
        #[arg(long)]
        worker: Option<String>,
    },
    /// Free a name. Jobs that were already admitted still run
    Remove { name: Name },
}

impl Model {
    pub async fn execute(self, global: &Global) -> anyhow::Result<()> {
        let client = global.client().await?;
        match self {
            Self::Add { source, name, replace, flags } => {
                let model = Described::read(&source, name, flags.wishes()).await?.in_precision(&flags, global).await?;
                show(global, &model.store(&client, replace).await?)
            }
            Self::List => list(global, client.models().await?),
            Self::Show { name } => show(global, &client.model(&name).await?),
            Self::Load { name, worker, slots } => {
                orders::execute(global, &client, worker.as_deref(), Order::Load { model: name, slots }).await
            }
            Self::Unload { name, worker } => {
                orders::execute(global, &client, worker.as_deref(), Order::Unload { model: name }).await
            }
            Self::Remove { name } => ModelStore::new(client.connection()).remove(&name).await,
        }
    }
}

fn list(global: &Global, models: Vec<ModelInfo>) -> anyhow::Result<()> {
    if global.json {
        return print::json(&ModelList { models });
    }
    let row = |model: &ModelInfo| {
        let source = model.source.clone().unwrap_or_default();
        [
            model.name.to_string(),
            model.capability.to_string(),
            model.digest.short().to_owned(),
            HumanBytes(model.size).to_string(),
            source,
        ]
    };
    print::table(Some(["NAME", "CAPABILITY", "DIGEST", "SIZE", "SOURCE"]), models.iter().map(row))
}

fn show(global: &Global, model: &ModelInfo) -> anyhow::Result<()> {
    if global.json {
        return print::json(model);
    }
    let mut rows = vec![
        ["name".to_owned(), model.name.to_string()],
        ["capability".to_owned(), model.capability.to_string()],
        ["digest".to_owned(), model.digest.to_string()],
        ["revision".to_owned(), model.revision.clone()],
        ["size".to_owned(), HumanBytes(model.size).to_string()],
    ];
    rows.extend(model.source.iter().map(|source| ["source".to_owned(), source.clone()]));
    rows.extend(model.allow_tf32.then(|| ["allow_tf32", "true"].map(String::from)));
    add_options(&mut rows, "", &model.options);
    print::table(None, rows)
}

fn add_options(rows: &mut Vec<[String; 2]>, label: &str, value: &Value) {
    match (value, TensorSpec::deserialize(value)) {
        // A picture's tensor has channels in place of a shape.
        (_, Ok(tensor)) if value.get("channels").is_none() => rows.push([label.to_owned(), tensor.to_string()]),
        (Value::Object(fields), _) => {
            fields.iter().for_each(|(key, value)| add_options(rows, format!("{label} {key}").trim(), value));
        }
        (Value::Array(values), _) if values.iter().all(Value::is_number) && !values.is_empty() => {
            rows.push([label.to_owned(), value.to_string()])
        }
        (Value::Array(values), _) if values.iter().all(Value::is_string) && !values.is_empty() => {
            rows.push([label.to_owned(), Vec::from_iter(values.iter().filter_map(Value::as_str)).join(", ")])
        }
        (Value::Array(values), _) => values.iter().for_each(|value| add_options(rows, label, value)),
        (Value::String(text), _) => rows.extend((!text.is_empty()).then(|| [label.to_owned(), text.clone()])),
        (Value::Null, _) => {}
        (other, _) => rows.push([label.to_owned(), other.to_string()]),
    }
}
