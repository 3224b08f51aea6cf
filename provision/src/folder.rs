//! A model in a folder of this machine.

use std::fmt;
use std::path::{Path, PathBuf};

use anyhow::Context;
use ortyard_shared::manifest::is_contained;
use ortyard_shared::model_source::ModelSource;

use crate::Home;

pub struct Folder {
    home: Home,
    root: PathBuf,
    /// Set if the user named one file.
    only_graph: Option<String>,
}

impl Folder {
    pub fn new(home: &Home, root: PathBuf) -> Self {
        Self { home: home.clone(), root, only_graph: None }
    }

    /// The folder around one graph, where its tokenizer would be: above it, if it is in `onnx/`.
    /// Links are not followed, because in the Hugging Face cache they lead away from the other files.
    pub fn around(home: &Home, graph: &Path) -> anyhow::Result<Self> {
        let name = graph.file_name().and_then(|name| name.to_str()).context("the file's name is not UTF-8")?;
        let folder = graph.parent().expect("the path is absolute, and of a file");
        let (root, graph) = match folder.parent() {
            Some(above) if folder.ends_with("onnx") && !folder.join("tokenizer.json").is_file() => {
                (above, format!("onnx/{name}"))
            }
            _ => (folder, name.to_owned()),
        };
        Ok(Self { only_graph: Some(graph), ..Self::new(home, root.to_owned()) })
    }
}

impl fmt::Display for Folder {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.root.display().fmt(f)
    }
}

impl ModelSource for Folder {
    fn graphs(&self) -> anyhow::Result<Vec<String>> {
        if let Some(graph) = &self.only_graph {
            return Ok(vec![graph.clone()]);
        }
        let mut graphs = Vec::new();
        for folder in ["", "onnx/"].into_iter().filter(|folder| self.root.join(folder).is_dir()) {
            for entry in self.root.join(folder).read_dir().with_context(|| format!("cannot read {self}"))? {
                graphs.push(format!("{folder}{}", entry?.file_name().to_string_lossy()));
            }
        }
        graphs.retain(|path| crate::source::is_graph(path));
        graphs.sort();
        Ok(graphs)
    }

    fn file(&self, path: &str) -> anyhow::Result<Option<PathBuf>> {
        let allowed = is_contained(path) || self.only_graph.as_deref() == Some(path);
        Ok(Some(self.root.join(path)).filter(|file| allowed && file.is_file()))
    }

    fn repository(&self, name: &str) -> anyhow::Result<Option<Box<dyn ModelSource>>> {
        crate::source::repository(&self.home, name)
    }
}
