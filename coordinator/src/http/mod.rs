//! The farm over HTTP: a thin layer over the code that answers NATS requests.

mod dashboard;
mod exchange;
mod guard;
mod jobs;
mod kserve;
mod metrics;
mod openai;

use std::net::SocketAddr;
use std::sync::Arc;

use anyhow::{Context, ensure};
use async_nats::connection::State as Link;
use axum::Router;
use axum::extract::{Request, State as Shared};
use axum::http::StatusCode;
use axum::routing::get;
use axum::serve::ListenerExt;
use exchange::Refusal;
use guard::Guard;
use ortyard_shared::Failure;
use ortyard_shared::failure::quoted;

use crate::State;

const SHORTEST_TOKEN: usize = 16;

#[derive(Clone)]
pub struct HttpSettings {
    pub address: SocketAddr,
    pub token: Option<String>,
}

impl HttpSettings {
    pub fn check(&self) -> anyhow::Result<()> {
        let is_guarded =
            self.token.as_ref().map_or(self.address.ip().is_loopback(), |token| token.len() >= SHORTEST_TOKEN);
        ensure!(
            is_guarded,
            "set ORTYARD_HTTP_TOKEN to a secret of {SHORTEST_TOKEN} characters or more; HTTP beyond loopback needs one"
        );
        Ok(())
    }
}

type Farm = Shared<Arc<State>>;

pub async fn serve(state: Arc<State>, settings: HttpSettings) -> anyhow::Result<impl Future<Output = ()>> {
    settings.check()?;
    let listener = tokio::net::TcpListener::bind(settings.address).await;
    let listener = listener
        .with_context(|| format!("cannot listen on {}; give another --http-port or --http-listen", settings.address))?;
    tracing::info!(address = %listener.local_addr()?, "serving HTTP");
    let guard = Guard::new(settings.token, state.farm.nats.server_info().auth_required);
    let guarded = Router::new()
        .merge(jobs::routes())
        .merge(openai::routes())
        .merge(kserve::routes())
        .merge(dashboard::farm_routes())
        .route("/metrics", get(metrics::page))
        .route_layer(axum::middleware::from_fn_with_state(Arc::new(guard), guard::admit));
    let routes = guarded
        .merge(dashboard::files())
        .route("/healthz", get("ok\n"))
        .route("/readyz", get(readiness))
        .route("/v2/health/live", get(()))
        .route("/v2/health/ready", get(readiness))
        .fallback(unknown_path)
        .with_state(state);
    // It fails only for a connection that is gone already.
    let listener = listener.tap_io(|connection| _ = connection.set_nodelay(true));
    Ok(async move { drop(axum::serve(listener, routes).await) })
}

async fn readiness(Shared(state): Farm) -> (StatusCode, &'static str) {
    match (state.farm.nats.connection_state(), state.draining.is_cancelled()) {
        (_, true) => (StatusCode::SERVICE_UNAVAILABLE, "draining\n"),
        (Link::Connected, _) => (StatusCode::OK, "ready\n"),
        _ => (StatusCode::SERVICE_UNAVAILABLE, "not connected to NATS\n"),
    }
}

async fn unknown_path(request: Request) -> (StatusCode, Refusal) {
    let message = format!("nothing is at {}; the API is under /v1 and /v2", quoted(request.uri().path()));
    (StatusCode::NOT_FOUND, Failure::invalid(message).into())
}
