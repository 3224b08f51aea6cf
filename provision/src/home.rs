//! The folder of ortyard's data and downloads.

use std::path::PathBuf;

use anyhow::Context;

pub const HOME_VARIABLE: &str = "ORTYARD_HOME";

#[derive(Clone, Debug)]
pub struct Home(PathBuf);

impl Home {
    pub fn from_environment() -> anyhow::Result<Self> {
        let usual = || Some(directories::BaseDirs::new()?.data_local_dir().join("ortyard"));
        let folder = path_in(HOME_VARIABLE)
            .or_else(usual)
            .with_context(|| format!("this user has no home folder; set {HOME_VARIABLE}"))?;
        Ok(Self::at(std::path::absolute(folder)?))
    }

    pub fn at(folder: PathBuf) -> Self {
        Self(folder)
    }

    /// The jobs, results and models of `up`. Everything else here can be fetched again.
    pub fn data(&self) -> PathBuf {
        self.0.join("data")
    }

    /// A worker's verified copies of models, by digest.
    pub fn models(&self) -> PathBuf {
        self.0.join("models")
    }

    pub(crate) fn hub(&self) -> PathBuf {
        self.0.join("hub")
    }

    pub(crate) fn programs(&self) -> PathBuf {
        self.0.join("programs")
    }
}

/// The path in an environment variable that is set and not empty.
pub(crate) fn path_in(variable: &str) -> Option<PathBuf> {
    std::env::var_os(variable).filter(|value| !value.is_empty()).map(PathBuf::from)
}
