//! Files over HTTP, with retries that go on from where the last try stopped.

use std::fs::File;
use std::io::{self, Read};
use std::path::Path;
use std::time::Duration;

use anyhow::{Context, ensure};
use ortyard_shared::Digest;
use ortyard_shared::options::Span;
use reqwest::StatusCode;
use reqwest::blocking::{Client, RequestBuilder};
use reqwest::header::{CONTENT_RANGE, RANGE};

use crate::progress::bytes_bar;

const CONNECT_TIMEOUT: Duration = Duration::from_secs(15);
const STALL_VARIABLE: &str = "ORTYARD_STALL_TIMEOUT";
const DEFAULT_STALL: Duration = Duration::from_secs(60);
/// Tries in a row that may bring no new byte.
const FRUITLESS_TRIES: u32 = 3;
const RETRY_PAUSE: Duration = Duration::from_millis(250);

/// Follows `HTTPS_PROXY`, `HTTP_PROXY`, `NO_PROXY` and the system's settings.
pub fn client() -> anyhow::Result<Client> {
    let stall = std::env::var(STALL_VARIABLE).map_or(Ok(Span(DEFAULT_STALL)), |text| text.parse());
    let Span(stall) = stall.map_err(anyhow::Error::msg).context(STALL_VARIABLE)?;
    let builder = Client::builder().user_agent(format!("ortyard/{}", ortyard_shared::VERSION));
    // The blocking client times each read, so this ends a stall and not a long download.
    builder.connect_timeout(CONNECT_TIMEOUT).timeout(stall).build().context("cannot set up HTTPS")
}

/// Completes the file at `path`, which may hold the start of it. The caller verifies the result.
pub fn complete(request: impl Fn() -> RequestBuilder, what: &str, path: &Path, max_bytes: u64) -> anyhow::Result<()> {
    let file = File::options()
        .create(true)
        .append(true)
        .open(path)
        .with_context(|| format!("cannot write {}", path.display()))?;
    let (mut most, mut fruitless) = (file.metadata()?.len(), 0);
    loop {
        let outcome = append_rest(request(), what, path, &file, max_bytes);
        let size = file.metadata()?.len();
        ensure!(size <= max_bytes, "{what} is larger than {max_bytes} bytes");
        let Err(error) = outcome else { return Ok(()) };
        fruitless = if size > most { 0 } else { fruitless + 1 };
        most = most.max(size);
        let status = error.downcast_ref::<reqwest::Error>().and_then(reqwest::Error::status);
        let is_final = status.is_some_and(|status| status.is_client_error() && status != StatusCode::TOO_MANY_REQUESTS);
        if is_final || fruitless == FRUITLESS_TRIES {
            return Err(error.context(format!("the download stopped after {size} bytes")));
        }
        tracing::debug!(what, size, "retrying a download: {error:#}");
        std::thread::sleep(RETRY_PAUSE * fruitless);
    }
}

fn append_rest(
    request: RequestBuilder,
    what: &str,
    path: &Path,
    mut file: &File,
    max_bytes: u64,
) -> anyhow::Result<()> {
    let mut have = file.metadata()?.len();
    // A URL may hold a signature, and errors end up in logs.
    let response = if have > 0 { request.header(RANGE, format!("bytes={have}-")) } else { request }
        .send()
        .map_err(reqwest::Error::without_url)?;
    if have > 0 && response.status() == StatusCode::RANGE_NOT_SATISFIABLE {
        return Ok(());
    }
    let response = response.error_for_status().map_err(reqwest::Error::without_url)?;
    let resumed = format!("bytes {have}-");
    if !response.headers().get(CONTENT_RANGE).is_some_and(|range| range.as_bytes().starts_with(resumed.as_bytes())) {
        File::create(path)?;
        have = 0;
    }
    let bar =
        bytes_bar(format!("downloading {what}"), have + response.content_length().unwrap_or(0)).with_position(have);
    io::copy(&mut bar.wrap_read(response).take((max_bytes + 1).saturating_sub(have)), &mut file)?;
    Ok(())
}

pub fn verify(path: &Path, sha256: &str) -> anyhow::Result<()> {
    let found = Digest::of_file(path).with_context(|| format!("cannot read {}", path.display()))?;
    ensure!(found.hex() == sha256, "its SHA-256 is {} and should be {sha256}", found.hex());
    Ok(())
}
