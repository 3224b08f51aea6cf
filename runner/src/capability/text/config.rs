//! Reads what a text model's graph and files say of its inputs and their length.

use std::path::PathBuf;

use anyhow::{Context, bail, ensure};
use ortyard_shared::capability::tensor::{Datatype, Signature, TensorSpec};
use ortyard_shared::model_source::ModelSource;
use serde_json::Value;

use super::TOKENIZER_FILE;
use super::tokens::INPUT_NAMES;
use crate::describe::Candidate;

/// Tokenizers without a limit state a huge one.
const LARGEST_REAL_LIMIT: u64 = 1 << 24;

pub fn read_decoded(path: PathBuf) -> std::io::Result<String> {
    std::io::read_to_string(
        encoding_rs_io::DecodeReaderBytesBuilder::new().strip_bom(true).build(std::fs::File::open(path)?),
    )
}

pub fn read_text(source: &dyn ModelSource, name: &str) -> anyhow::Result<Option<String>> {
    source.file(name)?.map(read_decoded).transpose().with_context(|| format!("cannot read {name} in {source}"))
}

/// `null` if the source lacks the file.
pub fn read_json(source: &dyn ModelSource, name: &str) -> anyhow::Result<Value> {
    let parsed = read_text(source, name)?.map_or(Ok(Value::Null), |text| serde_json::from_str(&text));
    parsed.with_context(|| format!("{name} in {source} is not JSON"))
}

pub fn tokenizer(source: &dyn ModelSource) -> anyhow::Result<PathBuf> {
    source
        .file(TOKENIZER_FILE)?
        .with_context(|| format!("a model that reads text needs a {TOKENIZER_FILE}, and {source} has none"))
}

pub fn reads_text(Candidate { source, graph, .. }: &Candidate<'_>) -> anyhow::Result<bool> {
    Ok(token_inputs(&graph.signature).is_ok() && source.file(TOKENIZER_FILE)?.is_some())
}

/// Whether texts may share a run.
pub fn may_batch(candidate: &Candidate<'_>, ids: &TensorSpec) -> anyhow::Result<bool> {
    ensure!(!candidate.wishes.batch_rows, "--batch-rows is for `tensor` models, and this one reads text");
    Ok(!candidate.graph.shares_scales && ids.shape.as_ref().is_none_or(|shape| shape[0] < 0))
}

/// The inputs to fill, with `input_ids` first.
pub fn token_inputs(signature: &Signature) -> anyhow::Result<Vec<TensorSpec>> {
    let fillable = |spec: &TensorSpec| {
        INPUT_NAMES.contains(&spec.name.as_str())
            && matches!(spec.datatype, Datatype::Int32 | Datatype::Int64)
            && spec.shape.as_ref().is_none_or(|shape| shape.len() == 2)
    };
    if let Some(other) = signature.inputs.iter().find(|spec| !spec.optional && !fillable(spec)) {
        bail!("a text cannot fill the input {other}; it fills {}", INPUT_NAMES.join(", "));
    }
    let mut inputs: Vec<TensorSpec> = signature.inputs.iter().filter(|spec| fillable(spec)).cloned().collect();
    inputs.sort_by_key(|spec| spec.name != INPUT_NAMES[0]);
    ensure!(
        inputs.first().is_some_and(|spec| spec.name == INPUT_NAMES[0]),
        "a model that reads text needs an input named {}",
        INPUT_NAMES[0]
    );
    Ok(inputs)
}

pub fn float_outputs(signature: &Signature, rank: usize) -> impl Iterator<Item = &TensorSpec> {
    signature.outputs.iter().filter(move |spec| {
        matches!(spec.datatype, Datatype::Fp32 | Datatype::Fp16)
            && spec.shape.as_ref().is_none_or(|shape| shape.len() == rank)
    })
}

/// The length that the model was trained for, if it says so, and never more than it can take.
/// The truncation in tokenizer.json is only what its last user left there.
pub fn token_limit(
    Candidate { source, wishes, .. }: &Candidate<'_>,
    trained: Option<usize>,
    ids: &TensorSpec,
) -> anyhow::Result<usize> {
    let stated = |file: &str, key: &str| {
        anyhow::Ok(
            read_json(*source, file)?[key]
                .as_u64()
                .filter(|&limit| limit < LARGEST_REAL_LIMIT)
                .map(|limit| limit as usize),
        )
    };
    let fixed = ids.shape.as_ref().and_then(|shape| usize::try_from(shape[1]).ok());
    let most = stated("config.json", "max_position_embeddings")?.into_iter().chain(fixed).min();
    if let Some(wished) = wishes.max_tokens {
        ensure!(
            wished <= most.unwrap_or(wished),
            "--max-tokens is {wished} but the model takes at most {}",
            most.unwrap_or(0)
        );
        return Ok(wished);
    }
    let trained = trained.or(stated("tokenizer_config.json", "model_max_length")?);
    trained
        .into_iter()
        .chain(most)
        .min()
        .with_context(|| format!("{source} does not say how many tokens it reads; give --max-tokens"))
}
