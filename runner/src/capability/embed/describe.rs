//! Recognises an embedding model and works out its options.

use anyhow::{Context, anyhow, bail, ensure};
use ortyard_shared::capability::tensor::{Datatype, Signature, TensorSpec};

use super::options::{Options, Pooling, TOKENIZER_FILE};
use super::recipe::{Recipe, read_json};
use super::tokens::INPUT_NAMES;
use crate::describe::{Candidate, Paths};

/// Tokenizers without a limit state a huge one.
const LARGEST_REAL_LIMIT: u64 = 1 << 24;

pub fn recognises(Candidate { source, graph, .. }: &Candidate<'_>) -> anyhow::Result<bool> {
    let signature = &graph.signature;
    let has_vectors = pooled_output(signature).or(token_output(signature)).is_some();
    Ok(token_inputs(signature).is_ok() && has_vectors && source.file(TOKENIZER_FILE)?.is_some())
}

pub fn options(
    candidate @ Candidate { source, graph, wishes, .. }: &Candidate<'_>,
    paths: &mut Paths,
) -> anyhow::Result<Options> {
    ensure!(!wishes.batch_rows, "--batch-rows is for `tensor` models and this is an `embed` model");
    let inputs = token_inputs(&graph.signature)?;
    let tokenizer = source
        .file(TOKENIZER_FILE)?
        .with_context(|| format!("`embed` needs a {TOKENIZER_FILE}, and {source} has none"))?;
    let recipe = match Recipe::read(*source)? {
        None if wishes.pooling.is_none() || wishes.max_tokens.is_none() => Recipe::of_base_model(*source)?,
        own => own,
    };
    let max_tokens = token_limit(candidate, recipe.as_ref(), &inputs[0])?;
    let (lowercase, prompts) =
        recipe.as_ref().map(|recipe| (recipe.lowercase, recipe.prompts.clone())).unwrap_or_default();
    let normalise = recipe.as_ref().is_none_or(|recipe| recipe.normalise);
    let distance = recipe.as_ref().and_then(|recipe| recipe.distance.clone()).unwrap_or_else(|| "cosine".to_owned());
    let (pooling, output) = pooling_and_output(candidate, recipe)?;
    let options = Options {
        pooling,
        normalise,
        distance,
        max_tokens,
        dimensions: output.shape.as_ref().and_then(|shape| usize::try_from(*shape.last()?).ok()),
        lowercase,
        prompts,
        batch: !graph.shares_scales && inputs[0].shape.as_ref().is_none_or(|shape| shape[0] < 0),
        inputs,
        output: output.name.clone(),
    };

    paths.insert(TOKENIZER_FILE.to_owned(), tokenizer);
    Ok(options)
}

/// The inputs to fill, with `input_ids` first.
fn token_inputs(signature: &Signature) -> anyhow::Result<Vec<TensorSpec>> {
    let fillable = |spec: &TensorSpec| {
        INPUT_NAMES.contains(&spec.name.as_str())
            && matches!(spec.datatype, Datatype::Int32 | Datatype::Int64)
            && spec.shape.as_ref().is_none_or(|shape| shape.len() == 2)
    };
    if let Some(other) = signature.inputs.iter().find(|spec| !spec.optional && !fillable(spec)) {
        bail!("`embed` cannot fill the input {other}; it fills {}", INPUT_NAMES.join(", "));
    }
    let mut inputs: Vec<TensorSpec> = signature.inputs.iter().filter(|spec| fillable(spec)).cloned().collect();
    inputs.sort_by_key(|spec| spec.name != INPUT_NAMES[0]);
    ensure!(
        inputs.first().is_some_and(|spec| spec.name == INPUT_NAMES[0]),
        "`embed` needs an input named {}",
        INPUT_NAMES[0]
    );
    Ok(inputs)
}

fn float_outputs(signature: &Signature, rank: usize) -> impl Iterator<Item = &TensorSpec> {
    signature.outputs.iter().filter(move |spec| {
        matches!(spec.datatype, Datatype::Fp32 | Datatype::Fp16)
            && spec.shape.as_ref().is_none_or(|shape| shape.len() == rank)
    })
}

/// Not BERT's `pooler_output`, which is trained for another task.
fn pooled_output(signature: &Signature) -> Option<&TensorSpec> {
    float_outputs(signature, 2).find(|spec| matches!(spec.name.as_str(), "sentence_embedding" | "text_embeds"))
}

fn token_output(signature: &Signature) -> Option<&TensorSpec> {
    float_outputs(signature, 3).find(|spec| matches!(spec.name.as_str(), "last_hidden_state" | "token_embeddings"))
}

fn pooling_and_output<'a>(
    candidate: &'a Candidate<'_>,
    recipe: Option<Recipe>,
) -> anyhow::Result<(Pooling, &'a TensorSpec)> {
    let signature = &candidate.graph.signature;
    let pooling = match (candidate.wishes.pooling, pooled_output(signature), recipe) {
        (Some(wished), ..) => wished,
        (None, Some(_), _) => Pooling::Graph,
        (None, None, Some(recipe)) => recipe.pooling.map_err(|error| {
            anyhow!("{error:#}; export the whole model, with a `sentence_embedding` output, or give --pooling")
        })?,
        (None, None, None) => bail!(
            "{} does not say how to pool its tokens into one vector; give --pooling mean, cls, max or last",
            candidate.source
        ),
    };
    let output = match pooling {
        Pooling::Graph => pooled_output(signature).or(float_outputs(signature, 2).next()),
        _ => token_output(signature).or(float_outputs(signature, 3).next()),
    };
    Ok((pooling, output.context("the graph has no output of floats that fits this pooling")?))
}

/// The length that the model was trained for, if it says so, and never more than it can take.
/// The truncation in tokenizer.json is only what its last user left there.
fn token_limit(
    Candidate { source, wishes, .. }: &Candidate<'_>,
    recipe: Option<&Recipe>,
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
    let trained = recipe.and_then(|recipe| recipe.max_tokens).or(stated("tokenizer_config.json", "model_max_length")?);
    trained
        .into_iter()
        .chain(most)
        .min()
        .with_context(|| format!("{source} does not say how many tokens it reads; give --max-tokens"))
}
