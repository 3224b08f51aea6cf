//! Lock, stage, verify, rename: many processes fetch a thing once, and a kill at any point leaves
//! nothing half-written under its final name.

use std::fs::{self, File};
use std::io;
use std::path::{Path, PathBuf};

use anyhow::Context;

/// The right to write `target`, a file or a folder, and a place to prepare it.
pub struct Staging {
    target: PathBuf,
    scratch: PathBuf,
    _lock: File,
}

impl Staging {
    /// Waits for any other process that is making `target`.
    pub fn begin(target: &Path) -> anyhow::Result<Self> {
        let begin = || {
            let scratch = target.with_added_extension("partial");
            fs::create_dir_all(target.parent().unwrap_or(target))?;
            let lock = File::create(target.with_added_extension("lock"))?;
            lock.lock()?;
            remove_folder(&scratch)?;
            fs::create_dir(&scratch)?;
            io::Result::Ok(Self { target: target.to_owned(), scratch, _lock: lock })
        };
        begin().with_context(|| format!("cannot write to {}; ORTYARD_HOME moves it", target.display()))
    }

    /// An empty folder that is removed afterwards.
    pub fn scratch(&self) -> &Path {
        &self.scratch
    }

    /// Moves `ready`, which is verified, from the scratch folder to its final name.
    pub fn commit(self, ready: &Path) -> anyhow::Result<()> {
        let commit = || {
            if ready.is_dir() {
                // Moved aside whole, so that a kill never leaves part of the old folder in place.
                if self.target.exists() {
                    fs::rename(&self.target, self.scratch.join("replaced"))?;
                }
            } else {
                File::options().write(true).open(ready)?.sync_all()?;
            }
            fs::rename(ready, &self.target)
        };
        commit().with_context(|| format!("cannot put {} in place", self.target.display()))
    }
}

impl Drop for Staging {
    fn drop(&mut self) {
        // If this fails, the next `begin` removes it.
        let _ = remove_folder(&self.scratch);
    }
}

fn remove_folder(folder: &Path) -> io::Result<()> {
    fs::remove_dir_all(folder)
        .or_else(|error| if error.kind() == io::ErrorKind::NotFound { Ok(()) } else { Err(error) })
}

/// Returns `target`, which `make` prepares in a scratch folder unless it is already there.
pub(crate) fn file_once(
    target: PathBuf,
    make: impl FnOnce(&Path) -> anyhow::Result<PathBuf>,
) -> anyhow::Result<PathBuf> {
    if !target.is_file() {
        let staging = Staging::begin(&target)?;
        if !target.is_file() {
            let ready = make(staging.scratch())?;
            staging.commit(&ready)?;
        }
    }
    Ok(target)
}

/// Unless the folder `target` `is_there`, has `make` fill its second argument, with its first as scratch space.
pub(crate) fn folder_once(
    target: &Path,
    is_there: impl Fn() -> bool,
    make: impl FnOnce(&Path, &Path) -> anyhow::Result<()>,
) -> anyhow::Result<()> {
    if !is_there() {
        let staging = Staging::begin(target)?;
        if !is_there() {
            let ready = staging.scratch().join("ready");
            make(staging.scratch(), &ready)?;
            staging.commit(&ready)?;
        }
    }
    Ok(())
}
