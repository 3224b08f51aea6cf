//! The folder of ortyard's data and downloads.

use std::path::{Path, PathBuf};

use anyhow::Context;

pub const HOME_VARIABLE: &str = "ORTYARD_HOME";

#[derive(Clone, Debug)]
pub struct Home {
    root: PathBuf,
    offline: bool,
}

impl Home {
    pub fn from_environment() -> anyhow::Result<Self> {
        let usual = || Some(directories::BaseDirs::new()?.data_local_dir().join("ortyard"));
        let folder = path_in(HOME_VARIABLE)
            .or_else(usual)
            .with_context(|| format!("this user has no home folder; set {HOME_VARIABLE}"))?;
        Ok(Self::at(std::path::absolute(folder)?))
    }

    pub fn at(folder: PathBuf) -> Self {
        Self { root: folder, offline: false }
    }

    /// The same home, in which models are read as they are and nothing is fetched or written.
    pub fn offline(&self) -> Self {
        Self { offline: true, ..self.clone() }
    }

    pub(crate) fn is_offline(&self) -> bool {
        self.offline
    }

    pub fn root(&self) -> &Path {
        &self.root
    }

    /// The jobs, results and models of `up`. Everything else here can be fetched again.
    pub fn data(&self) -> PathBuf {
        self.root.join("data")
    }

    /// A worker's verified copies of models, by digest.
    pub fn models(&self) -> PathBuf {
        self.root.join("models")
    }

    /// The large inputs of the jobs that workers hold.
    pub fn spool(&self) -> PathBuf {
        self.root.join("spool")
    }

    pub fn hub(&self) -> PathBuf {
        self.root.join("hub")
    }

    pub fn programs(&self) -> PathBuf {
        self.root.join("programs")
    }
}

/// The path in an environment variable that is set and not empty.
pub(crate) fn path_in(variable: &str) -> Option<PathBuf> {
    std::env::var_os(variable).filter(|value| !value.is_empty()).map(PathBuf::from)
}
