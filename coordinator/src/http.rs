//! Health checks over HTTP, on loopback.

use std::net::Ipv4Addr;
use std::sync::Arc;

use anyhow::Context;
use async_nats::connection::State as Link;
use axum::Router;
use axum::http::StatusCode;
use axum::routing::get;

use crate::State;

pub async fn serve(state: Arc<State>, port: u16) -> anyhow::Result<impl Future<Output = ()>> {
    let listener = tokio::net::TcpListener::bind((Ipv4Addr::LOCALHOST, port)).await;
    let listener = listener.with_context(|| format!("cannot listen on port {port}; give another --http-port"))?;
    tracing::info!(address = %listener.local_addr()?, "serving HTTP");
    let readiness = async move || match (state.farm.nats.connection_state(), state.draining.is_cancelled()) {
        (_, true) => (StatusCode::SERVICE_UNAVAILABLE, "draining\n"),
        (Link::Connected, _) => (StatusCode::OK, "ready\n"),
        _ => (StatusCode::SERVICE_UNAVAILABLE, "not connected to NATS\n"),
    };
    let routes = Router::new().route("/healthz", get("ok\n")).route("/readyz", get(readiness));
    Ok(async move { drop(axum::serve(listener, routes).await) })
}
