//! OpenAI's `/v1/embeddings` and `/v1/models`, and `/v1/rerank` as Cohere and Jina have it.

use std::borrow::Cow;
use std::sync::Arc;

use axum::Router;
use axum::extract::{Path, State as Shared};
use axum::response::Response;
use axum::routing::{get, post};
use ortyard_shared::capability::Input;
use ortyard_shared::capability::embed::{EmbedInput, TextKind, VectorEncoding};
use ortyard_shared::capability::text::LongTexts;
use ortyard_shared::manifest::ModelInfo;
use ortyard_shared::model_store::unknown_model;
use ortyard_shared::{Failure, caller};
use serde::{Deserialize, Serialize};
use serde_json::value::RawValue;
use serde_json::{Value, json};

use super::Farm;
use super::exchange::{Asked, Refusal, json, model_for, own_name};
use crate::State;

pub fn routes() -> Router<Arc<State>> {
    Router::new()
        .route("/v1/embeddings", post(embeddings))
        .route("/v1/rerank", post(rerank))
        .route("/v1/models", get(models))
        .route("/v1/models/{model}", get(model))
        .route("/v1/models/{model}/{repository}", get(model))
}

fn described(model: ModelInfo) -> Value {
    let ModelInfo { name, capability, digest, revision, source, size, .. } = model;
    json!({
        "id": name, "object": "model", "created": 0, "owned_by": "ortyard",
        "name": name, "capability": capability, "digest": digest, "revision": revision, "source": source, "size": size,
    })
}

async fn models(Shared(state): Farm) -> Result<Response, Refusal> {
    let data = Vec::from_iter(state.models.list().await?.models.into_iter().map(described));
    Ok(json(json!({"object": "list", "data": data}).to_string()))
}

async fn model(Shared(state): Farm, Path(parts): Path<Vec<String>>) -> Result<Response, Refusal> {
    let name = own_name(&parts.join("/"));
    let found = state.models.list().await?.models.into_iter().find(|model| model.name.as_str() == name);
    Ok(json(described(found.ok_or_else(|| unknown_model(&name))?).to_string()))
}

fn unreadable(error: serde_json::Error) -> Failure {
    Failure::unavailable("read the model's output", error)
}

/// These APIs have no way to fail one text alone.
fn of_text(index: usize, failure: Failure) -> Failure {
    Failure { message: format!("input {index}: {failure}"), ..failure }
}

#[derive(Deserialize)]
struct EmbeddingRequest<'a> {
    model: String,
    #[serde(borrow)]
    input: &'a RawValue,
    encoding_format: Option<VectorEncoding>,
    dimensions: Option<usize>,
    kind: Option<TextKind>,
    truncate: Option<bool>,
}

#[derive(Deserialize)]
struct Embedded<'a> {
    #[serde(borrow)]
    items: Vec<Item<'a>>,
    dimensions: Option<usize>,
    tokens: usize,
}

#[derive(Deserialize)]
struct Item<'a> {
    #[serde(borrow)]
    vector: Option<&'a RawValue>,
    error: Option<Failure>,
}

#[derive(Serialize)]
struct Embedding<'a> {
    object: &'static str,
    index: usize,
    embedding: Option<&'a RawValue>,
}

#[derive(Serialize)]
struct Embeddings<'a> {
    object: &'static str,
    data: Vec<Embedding<'a>>,
    model: &'a str,
    usage: Value,
}

fn long(truncate: Option<bool>) -> Option<LongTexts> {
    Some(if truncate == Some(true) { LongTexts::Truncate } else { LongTexts::Refuse })
}

async fn embeddings(asked: Asked) -> Result<Response, Refusal> {
    let body = asked.body.clone();
    let request: EmbeddingRequest = Input::json(&body).parse_json(r#"{"model": "…", "input": ["…"]}"#)?;
    let input = request.input.get();
    if input.trim_start_matches(['[', ' ', '\n', '\r', '\t']).starts_with(|first: char| first.is_ascii_digit()) {
        let advice = "send text: in LangChain, set check_embedding_ctx_length=False";
        return Err(Failure::invalid(format!(
            "`input` holds token ids, which are of another model's tokenizer; {advice}"
        ))
        .into());
    }
    let texts: Result<Vec<Cow<str>>, _> = if input.starts_with('"') {
        serde_json::from_str(input).map(|text| vec![text])
    } else {
        serde_json::from_str(input)
    };
    let texts =
        texts.map_err(|error| Failure::invalid(format!("`input` is not a text or a list of texts: {error}")))?;
    if texts.is_empty() {
        return Err(Failure::invalid("`input` is empty").into());
    }
    let job = EmbedInput {
        texts,
        kind: request.kind,
        long: long(request.truncate),
        encoding: request.encoding_format,
        echo: None,
    };
    let model = model_for(&asked.state, &request.model, "embed").await?;
    let (_, output) = asked.run(model.record.name.as_str(), caller::json(&job)).await?;
    let Embedded { items, dimensions, tokens } = serde_json::from_slice(&output).map_err(unreadable)?;
    let data = items.into_iter().enumerate().map(|(index, Item { vector, error })| {
        error.map_or(Ok(Embedding { object: "embedding", index, embedding: vector }), |failure| {
            Err(of_text(index, failure))
        })
    });
    let data = data.collect::<Result<_, _>>()?;
    if let Some((wanted, given)) = request.dimensions.zip(dimensions).filter(|(wanted, given)| wanted != given) {
        return Err(Failure::invalid(format!(
            "the model gives {given} dimensions and not {wanted}; leave out `dimensions`"
        ))
        .into());
    }
    let usage = json!({"prompt_tokens": tokens, "total_tokens": tokens});
    Ok(json(caller::json(&Embeddings { object: "list", data, model: model.record.name.as_str(), usage })))
}

#[derive(Deserialize)]
struct RerankRequest {
    model: String,
    query: String,
    #[serde(alias = "texts")]
    documents: Vec<Document>,
    top_n: Option<usize>,
    return_documents: Option<bool>,
    truncate: Option<bool>,
}

#[derive(Deserialize)]
#[serde(untagged, expecting = "a document is a text, or has a `text`")]
enum Document {
    Text(String),
    Object { text: String },
}

#[derive(Deserialize)]
struct Ranked {
    ranks: Vec<Rank>,
    #[serde(default)]
    errors: Vec<Unranked>,
}

#[derive(Deserialize)]
struct Rank {
    index: usize,
    score: f64,
}

#[derive(Deserialize)]
struct Unranked {
    index: usize,
    #[serde(flatten)]
    failure: Failure,
}

async fn rerank(asked: Asked) -> Result<Response, Refusal> {
    let request: RerankRequest =
        Input::json(&asked.body).parse_json(r#"{"model": "…", "query": "…", "documents": ["…"]}"#)?;
    let texts = Vec::from_iter(request.documents.iter().map(|(Document::Text(text) | Document::Object { text })| text));
    let job = json!({"query": request.query, "texts": texts, "long": long(request.truncate)});
    let model = model_for(&asked.state, &request.model, "rerank").await?;
    let (result, output) = asked.run(model.record.name.as_str(), caller::json(&job)).await?;
    let Ranked { ranks, errors } = serde_json::from_slice(&output).map_err(unreadable)?;
    if let Some(Unranked { index, failure }) = errors.into_iter().next() {
        return Err(of_text(index, failure).into());
    }
    let described = |Rank { index, score }| {
        let mut rank = json!({"index": index, "relevance_score": score});
        if request.return_documents == Some(true) {
            rank["document"] = json!({"text": texts.get(index)});
        }
        rank
    };
    let results = Vec::from_iter(ranks.into_iter().take(request.top_n.unwrap_or(usize::MAX)).map(described));
    Ok(json(json!({"id": result.id, "model": model.record.name, "results": results}).to_string()))
}
