//! Writes a file so that it appears under its name only when it is whole and on disk.

use std::ffi::OsStr;
use std::io::{self, Write};
use std::path::Path;

use cap_std::fs::{Dir, OpenOptions};
use ortyard_shared::{Code, Digest, Failure};

use super::Place;

impl Place {
    pub fn already_there(&self) -> Failure {
        Failure::new(
            Code::OutputExists,
            format!("{:?} exists; give --overwrite to replace it, or --skip-existing", self.path),
        )
    }

    /// Makes the folders that are missing.
    pub fn write(&self, bytes: &[u8], overwrite: bool) -> Result<(), Failure> {
        let write = || {
            let (folder, name) = self.folder()?;
            let staged = format!("{}{}", staged_prefix(name), uuid::Uuid::new_v4().simple());
            let mut file = folder.open_with(&staged, OpenOptions::new().write(true).create_new(true))?;
            let written = (|| {
                if let Ok(replaced) = folder.metadata(name) {
                    // A share may not let its modes be set.
                    let _ = file.set_permissions(replaced.permissions());
                }
                file.write_all(bytes).and_then(|()| file.sync_all())?;
                if overwrite {
                    folder.rename(&staged, &folder, name)
                } else {
                    rename_unless_taken(&folder, &staged, name)
                }
            })();
            if written.is_err() {
                let _ = folder.remove_file(&staged);
            }
            // The new name must be on disk too before the job counts as done. Not every system can sync a folder.
            written.map(|()| drop(folder.open(".").and_then(|folder| folder.sync_all())))
        };
        write().map_err(|error| match error.kind() {
            io::ErrorKind::AlreadyExists => self.already_there(),
            _ => self.fault("write", error),
        })
    }

    /// Removes what killed runs left of this file. It only takes up room, so failing is no fault.
    pub fn remove_abandoned(&self) {
        let Ok((folder, name)) = self.folder() else { return };
        let (prefix, entries) = (staged_prefix(name), folder.entries().into_iter().flatten().flatten());
        for entry in entries.filter(|entry| entry.file_name().as_encoded_bytes().starts_with(prefix.as_bytes())) {
            let _ = entry.remove_file();
        }
    }

    fn folder(&self) -> io::Result<(Dir, &OsStr)> {
        let name = self.within.file_name().ok_or_else(|| io::Error::other("it names no file"))?;
        let parent = Path::new(".").join(self.within.parent().unwrap_or(Path::new("")));
        self.root.create_dir_all(&parent)?;
        Ok((self.root.open_dir(parent)?, name))
    }
}

/// Hidden, short however long the name is, and like no frame of a sequence.
fn staged_prefix(name: &OsStr) -> String {
    format!(".ortyard-{}-", Digest::of(name.as_encoded_bytes()).short())
}

fn rename_unless_taken(folder: &Dir, from: &str, to: &OsStr) -> io::Result<()> {
    #[cfg(target_os = "linux")]
    match rustix::fs::renameat_with(folder, from, folder, to, rustix::fs::RenameFlags::NOREPLACE) {
        // NFS has no such flag.
        Err(rustix::io::Errno::INVAL | rustix::io::Errno::NOSYS) => {}
        renamed => return Ok(renamed?),
    }
    match folder.symlink_metadata(to) {
        Ok(_) => Err(io::ErrorKind::AlreadyExists.into()),
        Err(_) => folder.rename(from, folder, to),
    }
}
