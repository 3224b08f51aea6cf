//! Gets a verified archive from the first source that has it.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, bail, ensure};
use ortyard_shared::Digest;
use reqwest::Url;

use super::catalogue::{Artifact, Origin};
use crate::child::output_of;
use crate::download;

/// Several times the largest archive in the catalogue.
const MAX_ARCHIVE_BYTES: u64 = 4 << 30;
const ARCHIVE_ENDINGS: [&str; 5] = [".tgz", ".tar.gz", ".zip", ".whl", ".nupkg"];

#[derive(Clone, Debug, Default)]
pub struct Sources {
    /// The only source, if it is given: an archive or a folder of them, as a path or a URL.
    pub from: Option<String>,
    /// The hash of the one archive in `from`, if that is not in the catalogue.
    pub sha256: Option<Digest>,
    /// The URL of a folder of archives, which is tried before their origins.
    pub mirror: Option<String>,
}

enum Place {
    File(PathBuf),
    Web(Url),
    Pip,
}

fn web(location: &str) -> Option<Url> {
    Url::parse(location).ok().filter(|url| matches!(url.scheme(), "http" | "https"))
}

impl Place {
    /// `location` itself, or the file of this name in it.
    fn at(location: &str, file: Option<&str>) -> Self {
        let Some(mut url) = web(location) else {
            return Self::File(Path::new(location).iter().chain(file.map(AsRef::as_ref)).collect());
        };
        url.path_segments_mut().expect("it is an HTTP URL").pop_if_empty().extend(file);
        Self::Web(url)
    }

    /// Without a URL's password or query.
    fn shown(&self, artifact: &Artifact) -> String {
        match self {
            Self::File(path) => path.display().to_string(),
            Self::Web(url) => format!("{}{}", url.origin().ascii_serialization(), url.path()),
            Self::Pip => format!("`pip download` of {}", artifact.file),
        }
    }
}

impl Sources {
    /// `from`, if it names one archive and not a folder.
    pub(super) fn one_archive(&self) -> Option<&str> {
        self.from.as_deref().filter(|from| match web(from) {
            Some(url) => {
                self.sha256.is_some()
                    || ARCHIVE_ENDINGS.iter().any(|ending| url.path().to_ascii_lowercase().ends_with(ending))
            }
            None => !Path::new(from).is_dir(),
        })
    }

    /// `from`, if it is a folder of this machine.
    pub(super) fn folder(&self) -> Option<&Path> {
        self.from.as_deref().map(Path::new).filter(|from| from.is_dir())
    }

    /// Returns one of `alternatives`, verified, and where it is. Downloads go to `scratch`; an
    /// unfinished one waits beside that folder for the next try.
    pub(super) fn obtain(&self, alternatives: &[Artifact], scratch: &Path) -> anyhow::Result<(Artifact, PathBuf)> {
        ensure!(self.sha256.is_none() || self.one_archive().is_some(), "--sha256 is for one archive, named by --from");
        let mut failures = Vec::new();
        for (artifact, place) in self.places(alternatives) {
            match self.fetch(artifact, &place, alternatives, scratch) {
                Ok(path) => return Ok((*artifact, path)),
                Err(error) => failures.push(format!("\n  {}: {error:#}", place.shown(artifact))),
            }
        }
        ensure!(!failures.is_empty(), "no download is pinned for this platform");
        bail!("no source has it:{}", failures.concat())
    }

    fn places<'a>(&self, alternatives: &'a [Artifact]) -> Vec<(&'a Artifact, Place)> {
        if let Some(archive) = self.one_archive() {
            return alternatives.iter().take(1).map(|artifact| (artifact, Place::at(archive, None))).collect();
        }
        let folder = self.from.as_ref().or(self.mirror.as_ref());
        let copies =
            alternatives.iter().filter_map(|artifact| Some((artifact, Place::at(folder?, Some(artifact.file)))));
        let origins =
            alternatives.iter().filter(|_| self.from.is_none()).filter_map(|artifact| match artifact.origin {
                Origin::Pip => Some((artifact, Place::Pip)),
                Origin::Release => Some((artifact, Place::at(&artifact.release_url(), None))),
                Origin::Given => None,
            });
        copies.chain(origins).collect()
    }

    fn fetch(
        &self,
        artifact: &Artifact,
        place: &Place,
        alternatives: &[Artifact],
        scratch: &Path,
    ) -> anyhow::Result<PathBuf> {
        let verify = |path: &Path| match (&self.sha256, self.one_archive()) {
            (Some(given), _) => download::verify(path, given.hex()),
            (None, None) => download::verify(path, artifact.sha256),
            (None, Some(_)) => {
                let found = Digest::of_file(path)?;
                let pinned = alternatives.iter().any(|pinned| pinned.sha256 == found.hex());
                ensure!(
                    pinned,
                    "its SHA-256 is {}, which is not pinned for this flavour and platform; for an archive of your own, give --sha256",
                    found.hex()
                );
                Ok(())
            }
        };
        let downloaded = scratch.join(artifact.file);
        match place {
            Place::File(path) => {
                ensure!(path.is_file(), "there is no such file");
                verify(path).map(|()| path.clone())
            }
            Place::Pip => pip_download(artifact, scratch).and_then(|()| verify(&downloaded)).map(|()| downloaded),
            Place::Web(url) => {
                let unfinished =
                    scratch.with_file_name(format!("{}.part", Digest::of(url.as_str().as_bytes()).short()));
                let client = download::client()?;
                let fetch =
                    || download::complete(|| client.get(url.clone()), artifact.file, &unfinished, MAX_ARCHIVE_BYTES);
                loop {
                    let (resumed, fetched) = (unfinished.exists(), fetch());
                    if unfinished
                        .metadata()
                        .is_ok_and(|file| fetched.is_ok() || !(1..=MAX_ARCHIVE_BYTES).contains(&file.len()))
                    {
                        fs::rename(&unfinished, &downloaded)?;
                    }
                    fetched?;
                    match verify(&downloaded) {
                        // The start that was kept may be of another file.
                        Err(_) if resumed => {}
                        verified => return verified.map(|()| downloaded),
                    }
                }
            }
        }
    }
}

/// Asks for exactly the pinned file, by the name, version and tags in its name.
fn pip_download(wheel: &Artifact, folder: &Path) -> anyhow::Result<()> {
    let words: Vec<&str> = wheel.file.trim_end_matches(".whl").split('-').collect();
    let (name, platforms) = (words[0].replace('_', "-"), words[words.len() - 1]);
    let mut download = pip().context("pip was not found")?;
    tracing::info!("downloading {name} {} with pip", wheel.version);
    download.args(["download", "--no-deps", "--only-binary=:all:", "--python-version=3.12", "--implementation=cp"]);
    download.args(platforms.split('.').flat_map(|platform| ["--platform", platform]));
    output_of(download.arg(format!("{name}=={}", wheel.version)).args(["--dest", "."]).current_dir(folder)).map(drop)
}

fn pip() -> Option<Command> {
    // `-I` keeps a `pip.py` in the working folder from being run.
    let ways: [&[&str]; 4] = [&["pip3"], &["pip"], &["python3", "-I", "-m", "pip"], &["py", "-I", "-m", "pip"]];
    let command = |words: &[&str]| {
        let mut command = Command::new(words[0]);
        command.args(&words[1..]);
        command
    };
    ways.into_iter().find(|words| output_of(command(words).arg("--version")).is_ok()).map(command)
}
