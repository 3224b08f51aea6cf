//! A connection to the NATS server of a farm.

use std::collections::BTreeSet;
use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, ensure};

use async_nats::{ConnectOptions, Event, ServerAddr, ServerError, ServerInfo, jetstream};
use semver::Version;
use tokio::sync::watch;

use crate::Name;
use crate::limits::ENVELOPE_BYTES;
use crate::names::Names;

/// Older servers lose track of work-queue messages, or lack atomic batches.
pub const MIN_NATS_VERSION: Version = Version::new(2, 14, 1);

/// After three of these in silence a server is taken to be frozen or cut off, and another is tried.
const FARM_PING: Duration = Duration::from_secs(2);
/// A client may be sending a large message over a slow line.
const CLIENT_PING: Duration = Duration::from_secs(10);

#[derive(Clone)]
pub struct ConnectSettings {
    /// One URL, or several with commas between them.
    pub server: String,
    pub prefix: Name,
    pub creds: Option<PathBuf>,
    pub tls_ca: Option<PathBuf>,
    pub inbox_prefix: Option<String>,
}

impl ConnectSettings {
    pub fn new(server: impl Into<String>) -> Self {
        let prefix = crate::names::DEFAULT_PREFIX.parse().expect("the default prefix is a name");
        Self { server: server.into(), prefix, creds: None, tls_ca: None, inbox_prefix: None }
    }

    async fn options(&self, first: &ServerAddr) -> anyhow::Result<ConnectOptions> {
        let mut options = ConnectOptions::new();
        // async-nats does not send the credentials in a URL by itself.
        let decoded = |text: &str| percent_encoding::percent_decode_str(text).decode_utf8_lossy().into_owned();
        match (first.username(), first.password()) {
            (Some(user), Some(password)) => options = options.user_and_password(decoded(user), decoded(password)),
            (Some(token), None) => options = options.token(decoded(token)),
            _ => {}
        }
        if let Some(path) = &self.creds {
            options = options
                .credentials_file(path)
                .await
                .with_context(|| format!("cannot read credentials from {}", path.display()))?;
        }
        if let Some(path) = &self.tls_ca {
            options = options.add_root_certificates(path.clone());
        }
        if let Some(prefix) = &self.inbox_prefix {
            ensure!(
                Names::new(self.prefix.clone()).is_safe_reply(&format!("{prefix}.inbox")),
                "coordinators do not reply to the inbox prefix `{prefix}`: it may not start with `$` or the farm's prefix"
            );
            options = options.custom_inbox_prefix(prefix);
        }
        Ok(options)
    }
}

#[derive(Clone)]
pub struct Connection {
    pub nats: async_nats::Client,
    pub jetstream: jetstream::Context,
    pub names: Names,
    /// The subjects that the server has refused this connection.
    pub denied: watch::Receiver<BTreeSet<String>>,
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
            is_new_enough(&version),
            "nats-server {version} at {host}:{port} is too old: ortyard needs {MIN_NATS_VERSION} or later"
        );
        Ok(version)
    }

    pub async fn open_any_version(settings: &ConnectSettings, role: &'static str) -> anyhow::Result<Self> {
        let (denials, denied) = watch::channel(BTreeSet::new());
        let addresses: Vec<ServerAddr> = settings
            .server
            .split(',')
            .map(|url| url.trim().parse())
            .collect::<Result<_, _>>()
            .context("the server is not a URL such as nats://127.0.0.1:4222")?;
        // Host and port only: the URL may hold a password.
        let shown = format!("{}:{}", addresses[0].host(), addresses[0].port());
        let nats = settings
            .options(&addresses[0])
            .await?
            .name(format!("ortyard-{role}"))
            .ping_interval(if role == "client" { CLIENT_PING } else { FARM_PING })
            .reconnect_delay_callback(|attempts| Duration::from_millis(50 * attempts.min(20) as u64))
            .event_callback(move |event| {
                note_denial(&denials, &event);
                async move { log_event(role, event) }
            })
            .connect(addresses)
            .await
            .map_err(|error| {
                anyhow::anyhow!(
                    "cannot connect to NATS at {shown}: {error}; start a farm with `ortyard up`, or set --server"
                )
            })?;
        let jetstream = jetstream::ContextBuilder::new().timeout(Duration::from_secs(10)).build(nats.clone());
        Ok(Self { nats, jetstream, names: Names::new(settings.prefix.clone()), denied })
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
            .context("JetStream does not answer on this NATS server; start it with --jetstream")
    }

    /// Sends what is still buffered, if the server is there to take it, and disconnects.
    pub async fn close(&self) {
        let _ =
            tokio::time::timeout(Duration::from_secs(1), async { (self.round_trip().await, self.nats.drain().await) })
                .await;
    }
}

/// Whether ortyard runs on this version of nats-server, written as `2.15.3` or `v2.15.3`.
pub fn is_new_enough(version: &str) -> bool {
    Version::parse(version.trim_start_matches('v')).is_ok_and(|version| version >= MIN_NATS_VERSION)
}

fn note_denial(denials: &watch::Sender<BTreeSet<String>>, event: &Event) {
    const MOST_KEPT: usize = 64;
    if let Event::ServerError(ServerError::Other(message)) = event
        && let Some(subject) =
            message.split('"').nth(1).filter(|_| message.to_ascii_lowercase().contains("permissions violation"))
    {
        denials.send_if_modified(|denied| denied.len() < MOST_KEPT && denied.insert(subject.to_owned()));
    }
}

fn log_event(role: &str, event: Event) {
    match event {
        Event::Disconnected => tracing::warn!(role, "lost the connection to NATS; reconnecting"),
        // A denied subject shows only here; the request itself just times out.
        Event::ServerError(error) => tracing::error!(role, %error, "NATS reported an error"),
        Event::SlowConsumer(_) => tracing::warn!(role, "messages were dropped because they were not read in time"),
        event => tracing::debug!(role, %event, "NATS connection event"),
    }
}
