//! A model repository on Hugging Face, pinned to one commit.

use std::path::PathBuf;
use std::{env, fmt, fs};

use anyhow::{Context, bail, ensure};
use ortyard_shared::manifest::is_contained;
use ortyard_shared::model_source::ModelSource;
use reqwest::blocking::{Client, RequestBuilder, Response};
use reqwest::{StatusCode, Url};
use serde::{Deserialize, Serialize};

use crate::{Home, download, staging};

const DEFAULT_ENDPOINT: &str = "https://huggingface.co";

/// What a home that is offline answers in place of a download.
#[derive(Debug, thiserror::Error)]
#[error("{0} has not been downloaded")]
pub struct NotDownloaded(String);

pub struct Repository {
    home: Home,
    /// `None` if the home is offline.
    hub: Option<Hub>,
    name: String,
    listing: Listing,
}

#[derive(Serialize, Deserialize)]
struct Listing {
    sha: String,
    #[serde(default)]
    files: Vec<Listed>,
}

#[derive(Serialize, Deserialize)]
struct Listed {
    r#type: String,
    path: String,
    size: u64,
    lfs: Option<LargeFile>,
}

#[derive(Serialize, Deserialize)]
struct LargeFile {
    /// The SHA-256 of the file.
    oid: String,
}

/// Whether `name` has the form `owner/model`.
pub fn is_repository_name(name: &str) -> bool {
    let fits = |c: char| c.is_ascii_alphanumeric() || "-_./".contains(c);
    name.split('/').count() == 2 && name.chars().all(fits) && is_contained(name)
}

impl Repository {
    /// `None` if there is none of that name, or none that this user may read. Without a
    /// connection, a repository that was opened before stays at the commit it had then.
    pub fn open(home: &Home, name: &str) -> anyhow::Result<Option<Self>> {
        if !is_repository_name(name) {
            return Ok(None);
        }
        let hub = (!home.is_offline()).then(Hub::new).transpose()?;
        let remembered = home.hub().join(name).join("main.json");
        let listing = match hub.as_ref().map(|hub| hub.list(name)) {
            None => serde_json::from_slice(&fs::read(&remembered).map_err(|_| NotDownloaded(name.to_owned()))?)?,
            Some(Ok(None)) => return Ok(None),
            Some(Ok(Some(listing))) => {
                let staging = staging::Staging::begin(&remembered)?;
                let written = staging.scratch().join("listing");
                fs::write(&written, serde_json::to_vec(&listing)?)?;
                staging.commit(&written)?;
                listing
            }
            Some(Err(error)) => {
                let Ok(json) = fs::read(&remembered) else {
                    return Err(error.context(format!("cannot look up {name} on Hugging Face")));
                };
                tracing::warn!("Hugging Face is out of reach; using {name} as it was downloaded before");
                serde_json::from_slice(&json)?
            }
        };
        ensure!(listing.sha.chars().all(|c| c.is_ascii_hexdigit()), "Hugging Face gave no commit for {name}");
        Ok(Some(Self { home: home.clone(), hub, name: name.to_owned(), listing }))
    }

    pub fn commit(&self) -> &str {
        &self.listing.sha
    }
}

impl fmt::Display for Repository {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.name)
    }
}

impl ModelSource for Repository {
    fn graphs(&self) -> anyhow::Result<Vec<String>> {
        Ok(self
            .listing
            .files
            .iter()
            .map(|file| file.path.clone())
            .filter(|path| crate::source::is_graph(path))
            .collect())
    }

    fn file(&self, path: &str) -> anyhow::Result<Option<PathBuf>> {
        let Some(listed) = self.listing.files.iter().find(|file| file.path == path && is_contained(path)) else {
            return Ok(None);
        };
        let target = self.home.hub().join(&self.name).join(self.commit()).join(path);
        let Some(hub) = &self.hub else {
            return if target.is_file() {
                Ok(Some(target))
            } else {
                Err(NotDownloaded(format!("{path} of {self}")).into())
            };
        };
        let unfinished = target.with_added_extension("part");
        let cached = staging::file_once(target, |scratch| {
            let (url, file) =
                (hub.url(&format!("{}/resolve/{}/{path}", self.name, self.commit()))?, scratch.join("download"));
            download::complete(|| hub.request(url.clone()), path, &unfinished, listed.size)?;
            fs::rename(&unfinished, &file)?;
            ensure!(file.metadata()?.len() == listed.size, "it should have {} bytes", listed.size);
            listed.lfs.as_ref().map_or(Ok(()), |large| download::verify(&file, &large.oid)).map(|()| file)
        });
        cached.map(Some).with_context(|| format!("cannot fetch {path} of {self} (a gated model needs HF_TOKEN)"))
    }

    fn repository(&self, name: &str) -> anyhow::Result<Option<Box<dyn ModelSource>>> {
        crate::source::repository(&self.home, name)
    }
}

struct Hub {
    client: Client,
    endpoint: Url,
}

impl Hub {
    fn new() -> anyhow::Result<Self> {
        let endpoint = env::var("HF_ENDPOINT").ok().filter(|url| !url.is_empty());
        let endpoint = endpoint.as_deref().unwrap_or(DEFAULT_ENDPOINT).parse().context("HF_ENDPOINT is not a URL")?;
        Ok(Self { client: download::client()?, endpoint })
    }

    fn url(&self, path: &str) -> anyhow::Result<Url> {
        let mut url = self.endpoint.clone();
        url.path_segments_mut().ok().context("HF_ENDPOINT is not a URL")?.pop_if_empty().extend(path.split('/'));
        Ok(url)
    }

    fn request(&self, url: Url) -> RequestBuilder {
        let token =
            env::var("HF_TOKEN").ok().filter(|token| !token.is_empty() && url.origin() == self.endpoint.origin());
        let request = self.client.get(url);
        if let Some(token) = token { request.bearer_auth(token.trim()) } else { request }
    }

    /// The Hub answers for a missing repository as for a private one.
    fn get(&self, url: Url) -> anyhow::Result<Option<Response>> {
        let response = self.request(url).send()?;
        match response.status() {
            StatusCode::UNAUTHORIZED | StatusCode::FORBIDDEN | StatusCode::NOT_FOUND => Ok(None),
            _ => Ok(Some(response.error_for_status()?)),
        }
    }

    fn list(&self, name: &str) -> anyhow::Result<Option<Listing>> {
        let Some(response) = self.get(self.url(&format!("api/models/{name}/revision/main"))?)? else { return Ok(None) };
        let mut listing: Listing = response.json()?;
        let mut first = self.url(&format!("api/models/{name}/tree/{}", listing.sha))?;
        first.set_query(Some("recursive=true"));
        let mut page = Some(first);
        while let Some(url) = page {
            let Some(response) = self.get(url)? else {
                bail!("its files are not listed; for a gated model, set HF_TOKEN")
            };
            let link = response.headers().get("link").and_then(|link| link.to_str().ok());
            page = link.and_then(|link| link.strip_prefix('<')?.strip_suffix(r#">; rel="next""#)?.parse().ok());
            listing.files.extend(response.json::<Vec<Listed>>()?.into_iter().filter(|entry| entry.r#type == "file"));
        }
        Ok(Some(listing))
    }
}
