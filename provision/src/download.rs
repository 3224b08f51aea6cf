//! Files over HTTP.

use std::fs::File;
use std::path::Path;
use std::time::Duration;

use anyhow::{Context, ensure};
use ortyard_shared::Digest;
use reqwest::blocking::{Client, Response};

use crate::progress::bytes_bar;

const CONNECT_TIMEOUT: Duration = Duration::from_secs(15);
/// The blocking client applies this to each read, so it ends a stall and not a long download.
const STALL_TIMEOUT: Duration = Duration::from_secs(120);

pub fn client() -> anyhow::Result<Client> {
    let builder = Client::builder().user_agent(format!("ortyard/{}", ortyard_shared::VERSION));
    builder.connect_timeout(CONNECT_TIMEOUT).timeout(STALL_TIMEOUT).build().context("cannot set up HTTPS")
}

/// Writes the body of `response` to `path`, and returns its size.
pub fn save(response: Response, what: &str, path: &Path) -> anyhow::Result<u64> {
    let bar = bytes_bar(format!("downloading {what}"), response.content_length().unwrap_or(0));
    let copy = || std::io::copy(&mut bar.wrap_read(response), &mut File::create(path)?);
    copy().with_context(|| format!("cannot download {what}"))
}

pub fn verify(path: &Path, what: &str, sha256: &str) -> anyhow::Result<()> {
    let found = Digest::of_file(path)?;
    ensure!(found.hex() == sha256, "{what} has the SHA-256 {} and should have {sha256}", found.hex());
    Ok(())
}
