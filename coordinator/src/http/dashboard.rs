//! The dashboard's files, and what it asks of the farm besides jobs.

use std::collections::HashMap;
use std::sync::Arc;

use axum::Router;
use axum::extract::{Path, Query, State as Shared};
use axum::http::header;
use axum::response::Response;
use axum::routing::{get, post};
use ortyard_shared::client::Client;
use ortyard_shared::operator::Order;
use ortyard_shared::options::Switch;
use ortyard_shared::{Failure, caller, trace};
use serde_json::json;

use super::Farm;
use super::exchange::{Asked, Refusal, json};
use crate::{State, counts};

const POLICY: &str = "default-src 'self'; frame-ancestors 'none'";

macro_rules! embedded {
    ($($name:literal),+) => { [$(($name, include_str!(concat!("../../dashboard/", $name)))),+] };
}

/// They hold nothing of the farm, so they need no token.
pub fn files() -> Router<Arc<State>> {
    let files = embedded!(
        "index.html",
        "style.css",
        "icon.svg",
        "app.js",
        "api.js",
        "dom.js",
        "plot.js",
        "queues.js",
        "workers.js",
        "models.js",
        "jobs.js",
        "job.js"
    );
    files.into_iter().fold(Router::new(), |routes, (name, text)| {
        let (path, kind) = match name.rsplit('.').next() {
            Some("html") => ("", "text/html; charset=utf-8"),
            Some("css") => (name, "text/css; charset=utf-8"),
            Some("svg") => (name, "image/svg+xml"),
            _ => (name, "text/javascript; charset=utf-8"),
        };
        let headers = [
            (header::CONTENT_TYPE, kind),
            (header::CONTENT_SECURITY_POLICY, POLICY),
            (header::CACHE_CONTROL, "no-cache"),
        ];
        routes.route(&format!("/{path}"), get((headers, text)))
    })
}

pub fn farm_routes() -> Router<Arc<State>> {
    let plain = |request: &'static str| {
        get(async move |asked: Asked| asked.send(request.to_owned()).await.map(json).map_err(Refusal))
    };
    Router::new()
        .route("/v1/status", plain("status"))
        .route("/v1/workers", plain("workers"))
        .route("/v1/history", get(history))
        .route("/v1/workers/{worker}/drain", post(drain))
        .route(
            "/v1/workers/{worker}/resume",
            post(async |Shared(state): Farm, Path(worker): Path<String>| order(&state, &worker, Order::Resume).await),
        )
}

async fn history(Shared(state): Farm) -> Response {
    let samples = state.counts.samples.lock().unwrap();
    json(json!({"step_s": counts::STEP.as_secs(), "trace_url": trace::viewer_url(), "samples": *samples}).to_string())
}

async fn drain(
    Shared(state): Farm,
    Path(worker): Path<String>,
    Query(query): Query<HashMap<String, String>>,
) -> Result<Response, Refusal> {
    let now = query.get("now").map(|now| now.parse()).transpose().map_err(Failure::invalid)?;
    order(&state, &worker, Order::Drain { now: now == Some(Switch::On) }).await
}

/// The advert only: the rest of an inspection may quote any caller's input.
async fn order(state: &State, worker: &str, order: Order) -> Result<Response, Refusal> {
    Ok(json(caller::json(&Client::from(state.farm.clone()).order(&worker.parse()?, &order).await?.advert)))
}
