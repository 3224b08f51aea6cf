//! A connection to the NATS server of a farm.

mod denials;
mod settings;

use std::time::Duration;

use anyhow::{Context, ensure};
use async_nats::{ConnectErrorKind, Event, ServerAddr, ServerInfo, jetstream};
pub use denials::Denials;
pub use semver::Version;
pub use settings::{ConnectSettings, Login};
use tokio::sync::watch;

use crate::limits::ENVELOPE_BYTES;
use crate::names::Names;

/// Older servers lose track of work-queue messages, or lack atomic batches.
pub const MIN_NATS_VERSION: Version = Version::new(2, 14, 1);

/// Older servers let a worker aim a reply at the JetStream API, and so use it as an admin could.
pub const MIN_GUARDED_NATS_VERSION: Version = Version::new(2, 15, 3);
/// After three of these in silence a server is taken to be frozen or cut off, and another is tried.
const FARM_PING: Duration = Duration::from_secs(2);
/// A client may be sending a large message over a slow line.
const CLIENT_PING: Duration = Duration::from_secs(10);

#[derive(Clone)]
pub struct Connection {
    pub nats: async_nats::Client,
    pub jetstream: jetstream::Context,
    pub names: Names,
    /// The subjects that the server has refused this connection.
    pub denied: watch::Receiver<Denials>,
}

impl Connection {
    /// Connects, and refuses a server that ortyard cannot trust with jobs. `role` shows in the
    /// server's list of connections.
    pub async fn open(settings: &ConnectSettings, role: &'static str) -> anyhow::Result<Self> {
        let connection = Self::open_any_version(settings, role).await?;
        connection.check_version().map(|_| connection)
    }

    /// Returns the server's version.
    pub fn check_version(&self) -> anyhow::Result<String> {
        let ServerInfo { version, host, port, .. } = self.nats.server_info();
        ensure!(
            is_at_least(&version, &MIN_NATS_VERSION),
            "nats-server {version} at {host}:{port} is too old: ortyard needs {MIN_NATS_VERSION} or later"
        );
        Ok(version)
    }

    pub async fn open_any_version(settings: &ConnectSettings, role: &'static str) -> anyhow::Result<Self> {
        let addresses: Vec<ServerAddr> = settings
            .server
            .split(',')
            .map(|url| url.trim().parse())
            .collect::<Result<_, _>>()
            .context("the server is not a URL such as nats://127.0.0.1:4222")?;
        // Host and port only: the URL may hold a password.
        let shown = format!("{}:{}", addresses[0].host(), addresses[0].port());
        let (options, inbox_prefix) = settings.options(&addresses[0]).await?;
        let (denials, denied) = watch::channel(Denials::new(inbox_prefix));
        let nats = options
            .name(format!("ortyard-{role}"))
            .ping_interval(if role == "client" { CLIENT_PING } else { FARM_PING })
            // The first connection is an attempt too.
            .reconnect_delay_callback(|attempt| Duration::from_millis(50 * attempt.saturating_sub(1).min(20) as u64))
            .event_callback(move |event| {
                // A command says so in its own error.
                if !(Denials::note(&denials, &event) && role == "client") {
                    log_event(role, event);
                }
                std::future::ready(())
            })
            .connect(addresses)
            .await
            .map_err(|error| {
                let advice = match error.kind() {
                    ConnectErrorKind::Authentication | ConnectErrorKind::AuthorizationViolation => {
                        "give credentials that it knows, such as --creds"
                    }
                    kind if kind == ConnectErrorKind::Tls
                        || error.to_string().to_lowercase().contains("certificate") =>
                    {
                        "check --creds, or the files of --tls-ca, --tls-cert and --tls-key"
                    }
                    _ => "start a farm with `ortyard up`, or set --server",
                };
                anyhow::anyhow!("cannot connect to NATS at {shown}: {error}; {advice}")
            })?;
        let names = settings.names();
        let jetstream = jetstream::ContextBuilder::new()
            .api_prefix(names.jetstream_api())
            .timeout(Duration::from_secs(10))
            .build(nats.clone());
        Ok(Self { nats, jetstream, names, denied })
    }

    /// The largest input or output that travels inside a message.
    pub fn inline_limit(&self) -> usize {
        self.nats.max_payload().saturating_sub(ENVELOPE_BYTES)
    }

    /// Sends a message that needs no answer. It is lost if the connection is.
    pub async fn tell(&self, subject: impl Into<async_nats::Subject>, payload: impl Into<bytes::Bytes>) {
        if let Err(error) = self.nats.publish(subject.into(), payload.into()).await {
            tracing::warn!(%error, "could not publish");
        }
    }

    /// Returns once the server has handled all that was sent before. `flush` only empties the socket.
    pub async fn round_trip(&self) -> anyhow::Result<()> {
        self.jetstream
            .query_account()
            .await
            .map(drop)
            .context("JetStream does not answer on this NATS server; start it with --jetstream, or correct --js-domain")
    }

    /// Sends what is still buffered, if the server is there to take it, and disconnects.
    pub async fn close(&self) {
        let _ =
            tokio::time::timeout(Duration::from_secs(1), async { (self.round_trip().await, self.nats.drain().await) })
                .await;
    }
}

/// `version` is written as `2.15.3` or `v2.15.3`.
pub fn is_at_least(version: &str, least: &Version) -> bool {
    Version::parse(version.trim_start_matches('v')).is_ok_and(|version| version >= *least)
}

fn log_event(role: &str, event: Event) {
    match event {
        Event::Disconnected => tracing::warn!(role, "lost the connection to NATS; reconnecting"),

        Event::ServerError(error) => tracing::error!(role, %error, "NATS reported an error"),
        Event::SlowConsumer(_) => tracing::warn!(role, "messages were dropped because they were not read in time"),
        event => tracing::debug!(role, %event, "NATS connection event"),
    }
}
