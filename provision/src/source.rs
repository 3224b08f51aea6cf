//! What a user means by SOURCE: a file, a folder, or else a repository on Hugging Face.

use std::path::Path;

use anyhow::{Context, ensure};
use ortyard_shared::Name;
use ortyard_shared::model_source::ModelSource;

use crate::Home;
use crate::folder::Folder;
use crate::hub::{Repository, is_repository_name};

pub struct Source {
    pub files: Box<dyn ModelSource>,
    pub default_name: Option<Name>,
    /// The commit, if the source is a repository.
    pub commit: Option<String>,
}

pub fn open(home: &Home, source: &str) -> anyhow::Result<Source> {
    let path = std::path::absolute(source).with_context(|| format!("`{source}` is not a path or a model's name"))?;
    let named = |part: Option<&std::ffi::OsStr>| Name::nearest(&part?.to_string_lossy());
    if path.is_dir() {
        let default_name = named(path.file_name()).or(named(path.canonicalize()?.file_name()));
        return Ok(Source { default_name, files: Box::new(Folder::new(home, path)), commit: None });
    }
    if path.is_file() {
        return Ok(Source {
            default_name: named(path.file_stem()),
            files: Box::new(Folder::around(home, &path)?),
            commit: None,
        });
    }
    let not_here = format!("there is no file or folder `{source}`");
    ensure!(
        is_repository_name(source) && !is_graph(source),
        "{not_here}, and it is not a Hugging Face name such as owner/model"
    );
    let repository = Repository::open(home, source)?;
    let repository = repository
        .with_context(|| format!("{not_here}, and no such model on Hugging Face; for a private one, set HF_TOKEN"))?;
    Ok(Source {
        default_name: named(Path::new(source).file_name()),
        commit: Some(repository.commit().to_owned()),
        files: Box::new(repository),
    })
}

pub(crate) fn repository(home: &Home, name: &str) -> anyhow::Result<Option<Box<dyn ModelSource>>> {
    Ok(Repository::open(home, name)?.map(|repository| Box::new(repository) as _))
}

pub(crate) fn is_graph(path: &str) -> bool {
    Path::new(path).extension().is_some_and(|extension| extension.eq_ignore_ascii_case("onnx"))
}
