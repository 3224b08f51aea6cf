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
use axum::middleware::{from_fn_with_state, map_response_with_state};
use axum::routing::get;
use axum::serve::ListenerExt;
use exchange::Refusal;
use guard::Guard;
use ortyard_shared::Failure;
use ortyard_shared::failure::quoted;
use ortyard_shared::limits::HEARTBEAT;
use tokio_util::sync::CancellationToken;
use tokio_util::task::AbortOnDropHandle;

use crate::State;

const SHORTEST_TOKEN: usize = 16;

#[derive(Clone)]
pub struct HttpSettings {
    pub address: SocketAddr,
    pub token: Option<String>,
}

impl HttpSettings {
    pub fn check(&self) -> anyhow::Result<()> {
        ensure!(
            self.token.is_some() || self.address.ip().is_loopback(),
            "HTTP beyond loopback needs a token; set ORTYARD_HTTP_TOKEN to a secret"
        );
        ensure!(
            self.token.as_ref().is_none_or(|token| token.len() >= SHORTEST_TOKEN),
            "ORTYARD_HTTP_TOKEN needs {SHORTEST_TOKEN} characters or more"
        );
        Ok(())
    }
}

type Farm = Shared<Arc<State>>;

pub struct Server {
    task: AbortOnDropHandle<std::io::Result<()>>,
    closing: CancellationToken,
}

impl Server {
    pub async fn start(state: Arc<State>, settings: HttpSettings) -> anyhow::Result<Self> {
        settings.check()?;
        let listener = tokio::net::TcpListener::bind(settings.address).await;
        let listener = listener.with_context(|| {
            format!("cannot listen on {}; give another --http-port or --http-listen", settings.address)
        })?;
        tracing::info!(address = %listener.local_addr()?, "serving HTTP");
        // It fails only for a connection that is gone already.
        let listener = listener.tap_io(|connection| _ = connection.set_nodelay(true));
        let closing = CancellationToken::new();
        let serving = axum::serve(listener, routes(state, settings.token).into_make_service())
            .with_graceful_shutdown(closing.clone().cancelled_owned());
        Ok(Self { task: AbortOnDropHandle::new(tokio::spawn(serving.into_future())), closing })
    }

    /// Lets the replies that are under way arrive, also the refusals of a coordinator that gave up.
    pub async fn stop(mut self, out_of_time: &CancellationToken) {
        self.closing.cancel();
        if out_of_time.run_until_cancelled(&mut self.task).await.is_none() {
            let _ = tokio::time::timeout(HEARTBEAT, self.task).await;
        }
    }
}

fn routes(state: Arc<State>, token: Option<String>) -> Router {
    let guard = Guard::new(token, state.farm.nats.server_info().auth_required);
    let guarded = Router::new()
        .merge(jobs::routes())
        .merge(openai::routes())
        .merge(kserve::routes())
        .merge(dashboard::farm_routes())
        .route("/metrics", get(metrics::page))
        .route_layer(from_fn_with_state(Arc::new(guard), guard::admit))
        .route_layer(map_response_with_state(state.clone(), exchange::note_refusal));
    guarded
        .merge(dashboard::files())
        .route("/healthz", get("ok\n"))
        .route("/readyz", get(readiness))
        .route("/v2/health/live", get(()))
        .route("/v2/health/ready", get(readiness))
        .method_not_allowed_fallback(wrong_method)
        .fallback(unknown_path)
        .with_state(state)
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

async fn wrong_method(request: Request) -> (StatusCode, Refusal) {
    let message = format!("{} does not take {}", quoted(request.uri().path()), quoted(request.method().as_str()));
    (StatusCode::METHOD_NOT_ALLOWED, Failure::invalid(message).into())
}
