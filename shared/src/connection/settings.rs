//! Where a NATS server is, and how to be let in.

use std::path::PathBuf;

use anyhow::{Context, ensure};
use async_nats::rustls::crypto::aws_lc_rs;
use async_nats::rustls::pki_types::{CertificateDer, pem::PemObject};
use async_nats::rustls::{ClientConfig, RootCertStore};
use async_nats::{ConnectOptions, ServerAddr};

use crate::Name;
use crate::credentials::Credentials;
use crate::names::{DEFAULT_PREFIX, Names};
use crate::roles::Role;

#[derive(Clone)]
pub struct ConnectSettings {
    /// One URL, or several with commas between them.
    pub server: String,
    pub prefix: Name,
    /// Besides any in the URL.
    pub login: Option<Login>,
    pub tls_ca: Option<PathBuf>,
    /// A certificate and its key, for a server that asks for one.
    pub tls_identity: Option<(PathBuf, PathBuf)>,
    pub tls_first: bool,
    pub inbox_prefix: Option<String>,
    pub jetstream_domain: Option<String>,
}

#[derive(Clone)]
pub enum Login {
    /// A file with a user's JWT and seed.
    Creds(PathBuf),
    /// A file with a seed.
    Nkey(PathBuf),
    Token(String),
    Password {
        user: String,
        password: String,
    },
    Issued(Credentials),
}

impl From<Credentials> for ConnectSettings {
    fn from(credentials: Credentials) -> Self {
        let (server, prefix) = (credentials.server.clone(), credentials.prefix.clone());
        Self { prefix, login: Some(Login::Issued(credentials)), ..Self::new(server) }
    }
}

impl ConnectSettings {
    pub fn new(server: impl Into<String>) -> Self {
        Self {
            server: server.into(),
            prefix: DEFAULT_PREFIX.parse().expect("the default prefix is a name"),
            login: None,
            tls_ca: None,
            tls_identity: None,
            tls_first: false,
            inbox_prefix: None,
            jetstream_domain: None,
        }
    }

    pub fn names(&self) -> Names {
        Names::new(self.prefix.clone()).in_domain(self.jetstream_domain.as_deref())
    }

    /// The role that its credentials, or its inboxes, are for.
    pub fn role(&self) -> Option<Role> {
        match (&self.login, &self.inbox_prefix) {
            (Some(Login::Issued(issued)), _) => Some(issued.role),
            (_, Some(prefix)) => Role::ALL.into_iter().find(|role| prefix.starts_with(&role.inbox_prefix(""))),
            _ => None,
        }
    }

    /// With the prefix of the connection's inboxes.
    pub(super) async fn options(&self, first: &ServerAddr) -> anyhow::Result<(ConnectOptions, String)> {
        let (mut options, mut inboxes) = (ConnectOptions::new(), self.inbox_prefix.clone());
        // async-nats does not send the credentials in a URL by itself.
        let decoded = |text: &str| percent_encoding::percent_decode_str(text).decode_utf8_lossy().into_owned();
        match (first.username(), first.password()) {
            (Some(user), Some(password)) => options = options.user_and_password(decoded(user), decoded(password)),
            (Some(token), None) => options = options.token(decoded(token)),
            _ => {}
        }
        let unreadable = |path: &PathBuf| format!("cannot read credentials from {}", path.display());
        options = match self.login.clone() {
            None => options,
            Some(Login::Creds(path)) => options.credentials_file(&path).await.with_context(|| unreadable(&path))?,
            Some(Login::Nkey(path)) => {
                let text = std::fs::read_to_string(&path).with_context(|| unreadable(&path))?;
                let seed = text.split_whitespace().find(|word| word.starts_with("SU"));
                options.nkey(seed.with_context(|| format!("{} holds no user's seed", path.display()))?.to_owned())
            }
            Some(Login::Token(token)) => options.token(token),
            Some(Login::Password { user, password }) => options.user_and_password(user, password),
            Some(Login::Issued(Credentials { role, secret, ca, .. })) => {
                // No other client can guess the name, so none can ask for this connection's inboxes.
                let user = uuid::Uuid::new_v4().simple().to_string();
                inboxes = Some(role.inbox_prefix(&user));
                options = options.tls_client_config(trusting_only(&ca)?).require_tls(true);
                if role == Role::Client { options.user_and_password(user, secret) } else { options.nkey(secret) }
            }
        };
        if let Some(path) = &self.tls_ca {
            options = options.add_root_certificates(path.clone());
        }
        if let Some((certificate, key)) = self.tls_identity.clone() {
            options = options.add_client_certificate(certificate, key);
        }
        if self.tls_first {
            options = options.tls_first();
        }
        let inboxes = inboxes.unwrap_or_else(|| "_INBOX".to_owned());
        ensure!(
            self.names().is_safe_reply(&format!("{inboxes}.inbox")),
            "coordinators do not reply to the inbox prefix `{inboxes}`: it may not start with `$` or the farm's prefix"
        );
        Ok((options.custom_inbox_prefix(&inboxes), inboxes))
    }
}

fn trusting_only(authority: &str) -> anyhow::Result<ClientConfig> {
    let mut roots = RootCertStore::empty();
    roots.add(CertificateDer::from_pem_slice(authority.as_bytes()).context("the credentials hold no certificate")?)?;
    let builder = ClientConfig::builder_with_provider(aws_lc_rs::default_provider().into())
        .with_safe_default_protocol_versions()?;
    Ok(builder.with_root_certificates(roots).with_no_client_auth())
}
