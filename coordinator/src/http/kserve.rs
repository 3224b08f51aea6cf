//! KServe v2 REST for `tensor` models, with the extension for binary tensors.

use std::sync::Arc;

use axum::extract::{Path, State as Shared};
use axum::http::header;
use axum::response::{IntoResponse, Response};
use axum::routing::{get, post};
use axum::{Extension, Router};
use ortyard_shared::capability::tensor::{self, Datatype, InferRequest, SAFETENSORS, Signature, TensorSpec};
use ortyard_shared::failure::quoted;
use ortyard_shared::{Code, Failure, VERSION};
use serde::Deserialize;
use serde_json::json;

use super::Farm;
use super::exchange::{Asked, Refusal, json, model_for, status_of};
use crate::State;
use crate::models::Model;

const JSON_LENGTH: &str = "inference-header-content-length";
/// Binary outputs are not cached, so small ones are asked for as JSON.
const WORTH_BINARY: usize = 256 << 10;

/// KServe's clients expect the error as a text.
struct Error(Failure);

impl From<Failure> for Error {
    fn from(failure: Failure) -> Self {
        Self(failure)
    }
}

impl IntoResponse for Error {
    fn into_response(self) -> Response {
        (
            status_of(&self.0),
            Extension(self.0.code),
            json(json!({"error": self.0.message, "code": self.0.code}).to_string()),
        )
            .into_response()
    }
}

#[derive(Deserialize)]
struct Named {
    model: String,
    version: Option<String>,
}

pub fn routes() -> Router<Arc<State>> {
    let server =
        async || json(json!({"name": "ortyard", "version": VERSION, "extensions": ["binary_tensor_data"]}).to_string());
    ["/v2/models/{model}", "/v2/models/{model}/versions/{version}"].into_iter().fold(
        Router::new().route("/v2", get(server)),
        |routes, model| {
            routes
                .route(model, get(metadata))
                .route(&format!("{model}/ready"), get(ready))
                .route(&format!("{model}/infer"), post(infer))
        },
    )
}

/// A name has one version at a time, which clients of Triton call 1.
async fn find(state: &State, Named { model, version }: &Named) -> Result<Arc<Model>, Failure> {
    let found = model_for(state, model, "tensor").await?;
    match version {
        Some(other) if other != "1" && *other != found.record.revision => {
            Err(Failure::new(Code::UnknownModel, format!("the model has no version {}; leave it out", quoted(other))))
        }
        _ => Ok(found),
    }
}

fn signature(model: &Model) -> Result<&Signature, Failure> {
    model
        .signature
        .as_ref()
        .ok_or_else(|| Failure::new(Code::ModelFailed, "the model's inputs cannot be read; upgrade ortyard"))
}

async fn metadata(Shared(state): Farm, Path(named): Path<Named>) -> Result<Response, Error> {
    let model = find(&state, &named).await?;
    let listed = |specs: &[TensorSpec]| {
        Vec::from_iter(specs.iter().map(|spec| json!({"name": spec.name, "datatype": spec.datatype, "shape": spec.shape.clone().unwrap_or(vec![-1])})))
    };
    let (Signature { inputs, outputs }, record) = (signature(&model)?, &model.record);
    let described = json!({"name": record.name, "versions": [record.revision], "platform": "onnxruntime_onnx", "inputs": listed(inputs), "outputs": listed(outputs)});
    Ok(json(described.to_string()))
}

/// Any worker loads a model at its first job.
async fn ready(Shared(state): Farm, Path(named): Path<Named>) -> Result<(), Error> {
    find(&state, &named).await?;
    Ok(state.workers.require(&Default::default()).await?)
}

async fn infer(Path(named): Path<Named>, asked: Result<Asked, Refusal>) -> Result<Response, Error> {
    let mut asked = asked.map_err(|Refusal(failure)| failure)?;
    let (model, body) = (find(&asked.state, &named).await?, asked.body.clone());
    let length = asked.headers.get(JSON_LENGTH).map_or(Some(body.len()), |length| length.to_str().ok()?.parse().ok());
    let (head, raw) = length
        .and_then(|length| body.split_at_checked(length))
        .ok_or_else(|| Failure::invalid(format!("{JSON_LENGTH} is not within the body")))?;
    let (request, name, signature) = (InferRequest::parse(head)?, model.record.name.as_str(), signature(&model)?);
    let start = |result: ortyard_shared::result::JobResult| {
        let (revision, id) =
            (json!(result.model.map(|model| model.revision)), request.id.map(|id| format!(r#""id":{id},"#)));
        format!(r#"{{"model_name":"{name}","model_version":{revision},{}"#, id.unwrap_or_default())
    };
    (asked.options.content_type, asked.options.accept) = (None, None);
    if !asked.headers.contains_key(JSON_LENGTH) && !request.wants_any_binary() {
        let (result, output) = asked.run(name, body.clone()).await?;
        return Ok(json([start(result).as_bytes(), &output[1..]].concat()));
    }

    let inputs = request.tensors(&body.slice_ref(raw), signature)?;
    let is_numbers = |spec: &TensorSpec| spec.datatype != Datatype::Bytes && spec.shape.is_some();
    let job = match tensor::to_safetensors(&inputs) {
        Ok(file) => (file, Some(SAFETENSORS.to_owned())),
        Err(_) => (tensor::to_json("inputs", &inputs), None),
    };
    let gets_binary = body.len() >= WORTH_BINARY && signature.outputs.iter().all(is_numbers);
    (asked.options.content_type, asked.options.accept) = (job.1, gets_binary.then(|| SAFETENSORS.to_owned()));
    drop(inputs);
    let (result, output) = asked.run(name, job.0.into()).await?;
    let mut outputs =
        if gets_binary { tensor::from_safetensors(&output, |_| Ok(()))? } else { tensor::outputs_in_json(&output)? };
    outputs
        .sort_by_key(|tensor| signature.outputs.iter().position(|spec| spec.name == tensor.name).unwrap_or(usize::MAX));
    let (listed, raw) = request.outputs(&outputs);
    let head = format!(r#"{}"outputs":{}}}"#, start(result), json!(listed));
    if !request.wants_any_binary() {
        return Ok(json(head));
    }
    let headers =
        [(header::CONTENT_TYPE.as_str(), "application/octet-stream".to_owned()), (JSON_LENGTH, head.len().to_string())];
    Ok((headers, [head.as_bytes(), &raw].concat()).into_response())
}
