//! Where results are written. A file appears under its name only when it is whole.

use std::fs::File;
use std::io::{self, BufWriter, Write};
use std::path::{Path, PathBuf};

use anyhow::{Context, ensure};
use tempfile::TempPath;

pub struct Output {
    pub writer: BufWriter<Box<dyn Write>>,
    staged: Option<(TempPath, PathBuf)>,
}

impl Output {
    /// `None` and `-` are stdout.
    pub fn create(path: Option<&Path>, overwrite: bool) -> anyhow::Result<Self> {
        let Some(path) = path.filter(|path| *path != Path::new("-")) else { return Ok(Self::new(io::stdout(), None)) };
        let unwritable = || format!("cannot write {}", path.display());
        let existing = path.metadata().ok();
        if existing.as_ref().is_some_and(|found| !found.is_file()) {
            return Ok(Self::new(File::options().write(true).open(path).with_context(unwritable)?, None));
        }
        ensure!(
            overwrite || existing.as_ref().is_none_or(|found| found.len() == 0),
            "{} exists; give --overwrite to replace it",
            path.display()
        );
        // Through a link, it is the link's target that is replaced.
        let target = path.canonicalize().or_else(|_| std::path::absolute(path))?;
        let folder = target
            .parent()
            .filter(|folder| folder.is_dir())
            .context("its folder does not exist")
            .with_context(unwritable)?;
        let staged = tempfile::Builder::new().prefix(".ortyard-").make_in(folder, |path| File::create_new(path));
        let (file, staged) = staged.with_context(unwritable)?.into_parts();
        if let Some(existing) = existing {
            file.set_permissions(existing.permissions())?;
        }
        Ok(Self::new(file, Some((staged, target))))
    }

    fn new(writer: impl Write + 'static, staged: Option<(TempPath, PathBuf)>) -> Self {
        Self { writer: BufWriter::with_capacity(256 << 10, Box::new(writer)), staged }
    }

    pub fn finish(mut self) -> anyhow::Result<()> {
        self.writer.flush()?;
        if let Some((staged, target)) = self.staged {
            File::options().write(true).open(&staged)?.sync_all()?;
            staged.persist(&target).with_context(|| format!("cannot write {}", target.display()))?;
        }
        Ok(())
    }
}
