//! A file that appears under its name only when it is whole.

use std::ffi::OsString;
use std::fs::{self, File};
use std::path::{Path, PathBuf};

use anyhow::{Context, ensure};
use tempfile::TempPath;

const STAGE: &str = "partial-";

pub struct Staged {
    pub file: File,
    staged: TempPath,
    target: PathBuf,
    may_replace: bool,
}

/// Through a link, it is the link's target that is replaced.
fn target_of(path: &Path) -> anyhow::Result<PathBuf> {
    let target = path.canonicalize().or_else(|_| std::path::absolute(path))?;
    ensure!(target.parent().is_some_and(Path::is_dir), "cannot write {}: its folder does not exist", path.display());
    Ok(target)
}

/// `.<name>.<ending>`
pub fn hidden_beside(path: &Path, ending: &str) -> anyhow::Result<PathBuf> {
    let (target, mut name) = (target_of(path)?, OsString::from("."));
    name.extend([target.file_name().unwrap_or_default(), ".".as_ref(), ending.as_ref()]);
    Ok(target.with_file_name(name))
}

/// Removes what killed runs left of `path` and of the files named after it. No other may be writing them.
pub fn remove_abandoned(path: &Path) {
    let Ok(start) = hidden_beside(path, "") else { return };
    let (Some(Ok(files)), Some(start)) = (start.parent().map(fs::read_dir), start.file_name()) else { return };
    let is_staged = |rest: &[u8]| {
        [STAGE.to_owned(), format!("{}.{STAGE}", super::npy::ROWS_EXTENSION)]
            .iter()
            .any(|stage| rest.starts_with(stage.as_bytes()))
    };
    for file in files.flatten() {
        if file.file_name().as_encoded_bytes().strip_prefix(start.as_encoded_bytes()).is_some_and(is_staged) {
            // It only takes up room.
            let _ = fs::remove_file(file.path());
        }
    }
}

impl Staged {
    pub fn create(path: &Path, overwrite: bool) -> anyhow::Result<Self> {
        let existing = path.metadata().ok();
        ensure!(
            overwrite || existing.as_ref().is_none_or(|found| found.len() == 0),
            "{} exists; give --overwrite to replace it",
            path.display()
        );
        let (target, start) = (target_of(path)?, hidden_beside(path, STAGE)?);
        let (folder, prefix) = start.parent().zip(start.file_name()).expect("it was made of both");
        let staged = tempfile::Builder::new().prefix(prefix).make_in(folder, |path| File::create_new(path));
        let (file, staged) = staged.with_context(|| format!("cannot write {}", path.display()))?.into_parts();
        if let Some(existing) = existing {
            file.set_permissions(existing.permissions())?;
        }
        Ok(Self { file, staged, target, may_replace: overwrite })
    }

    pub fn commit(self) -> anyhow::Result<()> {
        let Self { file, staged, target, may_replace } = self;
        file.sync_all()?;
        drop(file);
        // A run can take days, and another program may have taken the name meanwhile.
        let is_free = may_replace || target.metadata().ok().is_none_or(|found| found.len() == 0);
        ensure!(is_free, "{} has appeared meanwhile; give --overwrite to replace it", target.display());
        staged.persist(&target).with_context(|| format!("cannot write {}", target.display()))
    }
}
