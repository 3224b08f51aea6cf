//! The files that jobs name. Each is opened through the handle of an allowed folder, from which
//! neither `..` nor a link leads out, whatever is renamed meanwhile.

mod output;

use std::io::{self, Read};
use std::path::{Component, Path, PathBuf};

use bytes::Bytes;
use cap_std::fs::Dir;
use ortyard_shared::frames::PathRules;
use ortyard_shared::limits::MAX_PICTURE_BYTES;
use ortyard_shared::{Code, Failure};

pub struct Place {
    /// As the job has it.
    pub path: String,
    root: Dir,
    within: PathBuf,
}

/// For the files of models and for spooled inputs, which are whole before they are read and are never changed.
pub fn map_file(path: &Path) -> io::Result<Bytes> {
    // SAFETY: the map is only read.
    Ok(Bytes::from_owner(unsafe { memmap2::Mmap::map(&std::fs::File::open(path)?) }?))
}

fn denied(path: &str, rules: &PathRules) -> Failure {
    let allowed = match &rules.roots[..] {
        [] => "it was started without --allow-path".to_owned(),
        roots => format!("its --allow-path is {roots:?}"),
    };
    Failure::new(Code::PathDenied, format!("{path:?} is outside the folders that this worker may open; {allowed}"))
}

/// The longest map that covers whole folders wins. A path from Windows is matched as Windows would.
fn mapped(path: &str, maps: &[(String, PathBuf)]) -> PathBuf {
    let apply = |(from, to): &(String, PathBuf)| {
        let (is_windows, from) = (!from.starts_with('/'), from.trim_end_matches(['/', '\\']));
        let (start, rest) = path.split_at_checked(from.len())?;
        let plain = |text: &str| if is_windows { text.replace('\\', "/") } else { text.to_owned() };
        let is_same = if is_windows { plain(start).eq_ignore_ascii_case(&plain(from)) } else { start == from };
        let rest = plain(rest);
        (is_same && rest.starts_with('/')).then(|| (from.len(), to.join(rest.trim_start_matches('/'))))
    };
    maps.iter().filter_map(apply).max_by_key(|(length, _)| *length).map_or_else(|| path.into(), |(_, path)| path)
}

/// With the links resolved in as much of it as exists.
fn resolved(path: &Path) -> PathBuf {
    let found = |start: &Path| {
        Some(start.canonicalize().ok()?.components().chain(path.strip_prefix(start).ok()?.components()).collect())
    };
    path.ancestors().find_map(found).unwrap_or_else(|| path.to_owned())
}

impl Place {
    pub fn of(path: String, rules: &PathRules) -> Result<Self, Failure> {
        let here = mapped(&path, &rules.maps);
        // Looked up for each job, because a share may be mounted after its worker has started.
        let roots: Vec<(&PathBuf, PathBuf)> = rules.roots.iter().map(|root| (root, resolved(root))).collect();
        let within = roots
            .iter()
            .filter_map(|(given, real)| Some(real.join(here.strip_prefix(given).or(here.strip_prefix(real)).ok()?)));
        let real = within.min_by_key(|path| path.as_os_str().len()).ok_or_else(|| denied(&path, rules))?;
        let open = |real: &Path| {
            let holders = roots.iter().filter_map(|(_, root)| Some((root, real.strip_prefix(root).ok()?)));
            let (root, within) =
                holders.min_by_key(|(root, _)| root.as_os_str().len()).ok_or_else(|| denied(&path, rules))?;
            let handle = Dir::open_ambient_dir(root, cap_std::ambient_authority()).map_err(|error| {
                Failure::new(Code::FileError, format!("cannot open the allowed folder {root:?}: {error}"))
            })?;
            Ok((root, Self { path: path.clone(), root: handle, within: within.to_owned() }))
        };
        // Up to its last `..`, a path is followed by the handle, which tells nothing of what exists
        // outside. It has to exist, or making it would change which file the path means.
        let real = match real.ancestors().find(|start| start.ends_with(Component::ParentDir)) {
            None => real,
            Some(start) => {
                let (root, place) = open(start)?;
                let folder =
                    place.root.canonicalize(&place.within).map_err(|error| place.fault("find the folder of", error))?;
                root.join(folder).join(real.strip_prefix(start).expect("it is an ancestor"))
            }
        };
        // A handle follows no absolute link, even into an allowed folder.
        open(&resolved(&real)).map(|(_, place)| place)
    }

    fn fault(&self, doing: &str, error: io::Error) -> Failure {
        // The system's own refusals have a number.
        if error.kind() == io::ErrorKind::PermissionDenied && error.raw_os_error().is_none() {
            return Failure::new(
                Code::PathDenied,
                format!("{:?} leads out of the folders that this worker may open", self.path),
            );
        }
        Failure::new(Code::FileError, format!("cannot {doing} {:?}: {error}", self.path))
    }

    /// `None` if nothing is there.
    pub fn size(&self) -> Result<Option<u64>, Failure> {
        match self.root.metadata(&self.within) {
            Ok(found) if found.is_file() => Ok(Some(found.len())),
            // Opening a pipe would hold a slot for ever.
            Ok(_) => Err(Failure::invalid(format!("{:?} is not a plain file", self.path))),
            Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(None),
            Err(error) => Err(self.fault("look at", error)),
        }
    }

    pub fn open(&self) -> Result<std::fs::File, Failure> {
        self.size()?;
        self.root.open(&self.within).map(cap_std::fs::File::into_std).map_err(|error| self.fault("read", error))
    }

    pub fn read(&self) -> Result<Bytes, Failure> {
        let size = self.size()?.unwrap_or(0);
        if size > MAX_PICTURE_BYTES {
            return Err(Failure::new(
                Code::TooLarge,
                format!("{:?} is over the limit of {MAX_PICTURE_BYTES} bytes", self.path),
            ));
        }
        let mut bytes = Vec::with_capacity(size as usize);
        let read = self.open()?.take(MAX_PICTURE_BYTES).read_to_end(&mut bytes);
        read.map(|_| bytes.into()).map_err(|error| self.fault("read", error))
    }

    /// By whatever links and spellings.
    pub fn is_same_file(&self, other: &Self) -> bool {
        #[cfg(unix)]
        let identity = |place: &Self| {
            use cap_std::fs::MetadataExt;
            place.root.metadata(&place.within).ok().map(|found| (found.dev(), found.ino()))
        };
        #[cfg(not(unix))]
        let identity = |place: &Self| {
            Some((
                place.root.canonicalize(&place.within).ok()?,
                place.root.metadata(&place.within).ok()?.modified().ok()?,
            ))
        };
        identity(self).is_some_and(|own| Some(own) == identity(other))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_longest_map_of_whole_folders_applies() {
        let maps = [("/show", "/mnt/a"), ("/show/big/", "/mnt/b"), ("S:\\Show", "/mnt/c"), ("\\\\nas\\x", "/mnt/d")];
        let maps = maps.map(|(from, to)| (from.to_owned(), PathBuf::from(to)));
        for (path, here) in [
            ("/show/a\\b.exr", "/mnt/a/a\\b.exr"),
            ("/show/big/1.exr", "/mnt/b/1.exr"),
            ("/show//etc/passwd", "/mnt/a/etc/passwd"),
            ("/shower/1.exr", "/shower/1.exr"),
            ("/SHOW/1.exr", "/SHOW/1.exr"),
            ("s:/show\\Sq\\1.exr", "/mnt/c/Sq/1.exr"),
            ("\\\\NAS\\x\\1.exr", "/mnt/d/1.exr"),
        ] {
            assert_eq!(mapped(path, &maps), Path::new(here));
        }
    }
}
