//! Recognises an embedding model and works out its options.

use anyhow::{Context, anyhow, bail, ensure};
use ortyard_shared::capability::tensor::{Signature, TensorSpec};

use super::options::{DenseLayer, Options, Pooling};
use super::recipe::{Layer, Recipe};
use crate::capability::text::TOKENIZER_FILE;
use crate::capability::text::config::{self, float_outputs};
use crate::describe::{Candidate, Paths};

pub fn recognises(candidate: &Candidate<'_>) -> anyhow::Result<bool> {
    let signature = &candidate.graph.signature;
    Ok(pooled_output(signature).or(token_output(signature)).is_some() && config::reads_text(candidate)?)
}

pub fn options(
    candidate @ Candidate { source, graph, wishes, .. }: &Candidate<'_>,
    paths: &mut Paths,
) -> anyhow::Result<Options> {
    let inputs = config::token_inputs(&graph.signature)?;
    paths.insert(TOKENIZER_FILE.to_owned(), config::tokenizer(*source)?);
    let recipe = match Recipe::read(*source)? {
        None if wishes.pooling.is_none() || wishes.max_tokens.is_none() => Recipe::of_base_model(*source)?,
        own => own,
    };
    let max_tokens = config::token_limit(candidate, recipe.as_ref().and_then(|recipe| recipe.max_tokens), &inputs[0])?;
    let (lowercase, mut prompts) =
        recipe.as_ref().map(|recipe| (recipe.lowercase, recipe.prompts.clone())).unwrap_or_default();
    prompts.query = wishes.query_prefix.clone().unwrap_or(prompts.query);
    prompts.passage = wishes.passage_prefix.clone().unwrap_or(prompts.passage);
    let pools_without_prompt =
        recipe.as_ref().is_some_and(|recipe| !recipe.pools_prompt) && prompts.all().any(|prompt| !prompt.is_empty());
    let normalise = recipe.as_ref().is_none_or(|recipe| recipe.normalise);
    let distance = recipe.as_ref().and_then(|recipe| recipe.distance.clone()).unwrap_or_else(|| "cosine".to_owned());
    let (pooling, layers) = pooling_and_layers(candidate, recipe)?;
    ensure!(
        !(pools_without_prompt && pooling == Pooling::Graph),
        "{source} leaves its prompts out of pooling, which its graph cannot do"
    );
    let output = match pooling {
        Pooling::Graph => pooled_output(&graph.signature).or(float_outputs(&graph.signature, 2).next()),
        _ => token_output(&graph.signature).or(float_outputs(&graph.signature, 3).next()),
    };
    let output = output.context("the graph has no output of floats that fits this pooling")?;
    let width = output.shape.as_ref().and_then(|shape| usize::try_from(*shape.last()?).ok());
    let dimensions = layers.last().map_or(width, |layer| layer.outputs);
    let stored = |(Layer { weights, activation, .. }, number): (Layer, u32)| {
        let file = format!("dense-{number}.safetensors");
        paths.insert(file.clone(), weights);
        DenseLayer { file, activation }
    };
    Ok(Options {
        pooling,
        normalise,
        distance,
        max_tokens,
        dimensions,
        lowercase,
        prompts,
        int8: false,
        batch: config::may_batch(candidate, &inputs[0])?,
        inputs,
        output: output.name.clone(),
        pools_without_prompt,
        dense: layers.into_iter().zip(1..).map(stored).collect(),
    })
}

/// Not BERT's `pooler_output`, which is trained for another task.
fn pooled_output(signature: &Signature) -> Option<&TensorSpec> {
    float_outputs(signature, 2).find(|spec| matches!(spec.name.as_str(), "sentence_embedding" | "text_embeds"))
}

fn token_output(signature: &Signature) -> Option<&TensorSpec> {
    float_outputs(signature, 3).find(|spec| matches!(spec.name.as_str(), "last_hidden_state" | "token_embeddings"))
}

/// A pooling that the user or the graph gives is the whole of it: no layer follows.
fn pooling_and_layers(candidate: &Candidate<'_>, recipe: Option<Recipe>) -> anyhow::Result<(Pooling, Vec<Layer>)> {
    match (candidate.wishes.pooling, pooled_output(&candidate.graph.signature), recipe) {
        (Some(wished), ..) => Ok((wished, Vec::new())),
        (None, Some(_), _) => Ok((Pooling::Graph, Vec::new())),
        (None, None, Some(recipe)) => {
            recipe.pooling.and_then(|pooling| Ok((pooling, recipe.dense?))).map_err(|error| {
                anyhow!("{error:#}; export the whole model, with a `sentence_embedding` output, or give --pooling")
            })
        }
        (None, None, None) => bail!(
            "{} does not say how to pool its tokens into one vector; give --pooling mean, cls, max or last",
            candidate.source
        ),
    }
}
