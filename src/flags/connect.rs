//! How a command reaches its farm.

use std::path::{Path, PathBuf};

use anyhow::Context;
use clap::Args;
use clap::builder::BoolishValueParser;
use ortyard_provision::Home;
use ortyard_provision::access::own_credentials_file;
use ortyard_shared::Name;
use ortyard_shared::connection::{ConnectSettings, Login};
use ortyard_shared::credentials::Credentials;

const USUAL_SERVER: &str = "nats://127.0.0.1:4222";
pub const JOIN_VARIABLE: &str = "ORTYARD_JOIN";
/// No child process needs them.
pub const SECRET_VARIABLES: [&str; 5] =
    [JOIN_VARIABLE, "ORTYARD_HTTP_TOKEN", "NATS_URL", "NATS_PASSWORD", "NATS_TOKEN"];

#[derive(Args)]
#[command(next_help_heading = "Connecting")]
pub struct ConnectFlags {
    /// The NATS server, or several with commas between them [default: that of the credentials, or nats://127.0.0.1:4222]
    #[arg(long, global = true, env = "NATS_URL", hide_env_values = true, value_name = "URL")]
    server: Option<String>,
    /// A credentials file, from NATS or from `up --listen`
    #[arg(long, global = true, env = "NATS_CREDS", value_name = "FILE")]
    creds: Option<PathBuf>,
    /// Credentials in one word, as `ortyard credentials` prints them. Other users can see arguments, so set the variable
    #[arg(long, global = true, env = JOIN_VARIABLE, hide_env_values = true, value_name = "WORD")]
    join: Option<String>,
    /// A file with the seed of a user's nkey
    #[arg(long, global = true, env = "NATS_NKEY", value_name = "FILE")]
    nkey: Option<PathBuf>,
    #[arg(long, global = true, env = "NATS_USER", value_name = "NAME")]
    pub user: Option<String>,
    #[arg(long, global = true, env = "NATS_PASSWORD", hide_env_values = true)]
    password: Option<String>,
    #[arg(long, global = true, env = "NATS_TOKEN", hide_env_values = true)]
    token: Option<String>,
    /// The certificate authority that signed the server's certificate
    #[arg(long, global = true, env = "NATS_CA", value_name = "FILE")]
    tls_ca: Option<PathBuf>,
    /// A certificate, for a server that asks for one
    #[arg(long, global = true, env = "NATS_CERT", value_name = "FILE")]
    tls_cert: Option<PathBuf>,
    /// Its key [default: in the same file]
    #[arg(long, global = true, env = "NATS_KEY", value_name = "FILE")]
    tls_key: Option<PathBuf>,
    /// Begin with the TLS handshake, for a server with handshake_first
    #[arg(long, global = true, env = "NATS_TLS_FIRST", value_parser = BoolishValueParser::new())]
    tls_first: bool,
    /// Replaces _INBOX in reply subjects
    #[arg(long, global = true, env = "NATS_INBOX_PREFIX", value_name = "SUBJECT")]
    inbox_prefix: Option<String>,
    /// The JetStream domain that stores the farm's jobs
    #[arg(long, global = true, env = "NATS_JS_DOMAIN", value_name = "NAME", value_parser = domain)]
    js_domain: Option<String>,
    /// Starts the farm's subjects, streams and buckets, so that farms can share a server [default: ortyard]
    #[arg(long, global = true, env = "ORTYARD_PREFIX", value_name = "NAME")]
    prefix: Option<Name>,
}

/// Unlike a name, it keeps its case.
fn domain(text: &str) -> anyhow::Result<String> {
    Ok(text.parse::<Name>().map(|_| text.to_owned())?)
}

/// `None` for a file of NATS's own.
pub fn issued_in(file: &Path) -> anyhow::Result<Option<Credentials>> {
    let read = || {
        let text = std::io::read_to_string(crate::files::read::decoded(std::fs::File::open(file)?))?;
        text.trim_start().starts_with('{').then(|| Credentials::from_json(text.as_bytes())).transpose()
    };
    read().with_context(|| format!("cannot read credentials from {}", file.display()))
}

impl ConnectFlags {
    /// Without any credentials.
    pub fn plain(&self) -> ConnectSettings {
        let usual = ConnectSettings::new(self.server.as_deref().unwrap_or(USUAL_SERVER));
        ConnectSettings {
            prefix: self.prefix.clone().unwrap_or(usual.prefix),
            tls_ca: self.tls_ca.clone(),
            tls_identity: self
                .tls_cert
                .clone()
                .map(|certificate| (certificate.clone(), self.tls_key.clone().unwrap_or(certificate))),
            tls_first: self.tls_first,
            inbox_prefix: self.inbox_prefix.clone(),
            jetstream_domain: self.js_domain.clone(),
            ..usual
        }
    }

    pub fn settings(&self) -> anyhow::Result<ConnectSettings> {
        let settings = ConnectSettings { login: self.login()?, ..self.plain() };
        let Some(Login::Issued(issued)) = &settings.login else { return Ok(settings) };
        let (server, prefix) =
            (self.server.as_ref().unwrap_or(&issued.server), self.prefix.as_ref().unwrap_or(&issued.prefix));
        Ok(ConnectSettings { server: server.clone(), prefix: prefix.clone(), ..settings })
    }

    fn login(&self) -> anyhow::Result<Option<Login>> {
        let Self { server, creds, join, nkey, user, password, token, .. } = self;
        let given = |text: &Option<String>| text.clone().filter(|text| !text.is_empty());
        Ok(Some(if let Some(file) = creds {
            issued_in(file)?.map_or_else(|| Login::Creds(file.clone()), Login::Issued)
        } else if let Some(word) = given(join) {
            Login::Issued(Credentials::from_token(&word).with_context(|| format!("cannot read {JOIN_VARIABLE}"))?)
        } else if let Some(file) = nkey {
            Login::Nkey(file.clone())
        } else if let Some((user, password)) = given(user).zip(given(password)) {
            Login::Password { user, password }
        } else if let Some(token) = given(token) {
            Login::Token(token)
        } else {
            // Whoever runs `up --listen` here is its admin.
            let own = Home::from_environment().ok().map(|home| own_credentials_file(&home.data()));
            let own = own.filter(|file| server.is_none() && file.exists());
            return Ok(own.map(|file| issued_in(&file)).transpose()?.flatten().map(Login::Issued));
        }))
    }
}
