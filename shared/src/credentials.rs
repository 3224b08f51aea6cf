//! What `ortyard up --listen` issues: all that a node needs to join its farm in one role.

use anyhow::Context;
use base64::Engine;
use base64::engine::general_purpose::URL_SAFE_NO_PAD;
use serde::{Deserialize, Serialize};

use crate::Name;
use crate::manifest::check_format;
use crate::roles::Role;

/// It has no `Debug`, so that no log can hold it.
#[derive(Clone, Serialize, Deserialize)]
pub struct Credentials {
    pub format: u32,
    pub role: Role,
    /// One URL, or several with commas between them.
    pub server: String,
    pub prefix: Name,
    /// A client's password, or the seed of another role's nkey.
    pub secret: String,
    /// The certificate of the farm's own authority, in PEM.
    pub ca: String,
}

impl Credentials {
    pub fn from_json(json: &[u8]) -> anyhow::Result<Self> {
        // serde's own message might quote the secret.
        let read: Self =
            serde_json::from_slice(json).ok().context("it is not whole, or not from `ortyard up --listen`")?;
        Ok(check_format("the credentials", read.format).map(|()| read)?)
    }

    /// One word that needs no quoting in a shell or a systemd unit.
    pub fn token(&self) -> String {
        URL_SAFE_NO_PAD.encode(crate::caller::json(self))
    }

    pub fn from_token(token: &str) -> anyhow::Result<Self> {
        Self::from_json(&URL_SAFE_NO_PAD.decode(token.split_whitespace().collect::<String>()).unwrap_or_default())
    }
}
