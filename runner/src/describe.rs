//! Turns a source of files into a manifest: which graph, which capability, which options.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use anyhow::{Context, bail, ensure};
use ortyard_shared::failure::quoted;
use ortyard_shared::manifest::{FileEntry, GRAPH_FILE, GRAPH_FOLDER, Manifest, STORED_FORMAT, is_contained};
use ortyard_shared::model_source::ModelSource;
use ortyard_shared::{Digest, Name};

use crate::capability::{self, AnyCapability, embed::Pooling, image::options::ImageWishes};
use crate::onnx::{GraphFacts, int8};

/// Where a model's files are on this machine, by their names in its manifest.
pub type Paths = BTreeMap<String, PathBuf>;

/// What the user says of a model, in place of what would be detected.
#[derive(Clone, Debug, Default)]
pub struct Wishes {
    /// The graph, among the source's files.
    pub file: Option<String>,
    pub capability: Option<Name>,
    pub pooling: Option<Pooling>,
    pub max_tokens: Option<usize>,
    pub query_prefix: Option<String>,
    pub passage_prefix: Option<String>,
    pub batch_rows: bool,
    pub allow_tf32: bool,
    pub image: ImageWishes,
}

impl Wishes {
    pub(crate) fn check_not_for_texts(&self) -> anyhow::Result<()> {
        ensure!(
            self.max_tokens.is_none() && !self.batch_rows,
            "--max-tokens and --batch-rows are not for models of pictures or speech"
        );
        self.check_not_for_embed()
    }

    pub(crate) fn check_not_for_embed(&self) -> anyhow::Result<()> {
        ensure!(
            self.pooling.is_none() && self.query_prefix.is_none() && self.passage_prefix.is_none(),
            "--pooling and the prefixes are for `embed` models and this is not one; --capability embed says what it lacks"
        );
        Ok(())
    }
}

/// A model that is being added. Its methods are the steps of [`describe`], and read no weights.
pub struct Candidate<'a> {
    pub source: &'a dyn ModelSource,
    pub graph: GraphFacts,
    pub wishes: &'a Wishes,
    pub(crate) graph_name: String,
    graph_path: PathBuf,
}

impl<'a> Candidate<'a> {
    pub fn read_graph(source: &'a dyn ModelSource, wishes: &'a Wishes) -> anyhow::Result<Self> {
        Self::read_named(source, wishes, choose_graph(source, wishes)?)
    }

    pub(crate) fn read_named(
        source: &'a dyn ModelSource,
        wishes: &'a Wishes,
        graph_name: String,
    ) -> anyhow::Result<Self> {
        let graph_path =
            source.file(&graph_name)?.with_context(|| format!("{source} has no file {}", quoted(&graph_name)))?;
        let graph = GraphFacts::read(&graph_path).with_context(|| format!("cannot use {graph_name} in {source}"))?;
        Ok(Self { source, graph, wishes, graph_name, graph_path })
    }

    /// The graph and its external weights.
    pub fn graph_files(&self) -> anyhow::Result<Paths> {
        let Self { source, graph_name, .. } = self;
        let (folder, mut paths) = (&graph_name[..graph_name.rfind('/').map_or(0, |slash| slash + 1)], Paths::new());
        for (location, &least_size) in &self.graph.external_files {
            let name = location.trim_start_matches("./");
            let kept = format!("{graph_name} keeps weights in {}", quoted(name));
            ensure!(is_contained(name), "{kept}, which is outside its folder");
            let path = source
                .file(&format!("{folder}{name}"))?
                .with_context(|| format!("{kept}, which is missing from {source}"))?;
            let size = std::fs::File::open(&path)
                .and_then(|file| file.metadata())
                .with_context(|| format!("{kept}, which cannot be read"))?
                .len();
            ensure!(size >= least_size, "{kept}, which is cut short: it has {size} of {least_size} bytes");
            paths.insert(stored_name(location), path);
        }
        ensure!(
            paths.insert(GRAPH_FILE.to_owned(), self.graph_path.clone()).is_none(),
            "a file of weights may not be named model.onnx"
        );
        Ok(paths)
    }

    /// The capability and its options. Adds to `paths` the other files that it needs.
    pub fn options(&self, paths: &mut Paths) -> anyhow::Result<(&'static dyn AnyCapability, serde_json::Value)> {
        let capability = capability::choose(self)?;
        ensure!(
            capability.reads_files() || self.wishes.image == ImageWishes::default(),
            "--scale, --range and the like are for `image` models, and this is one for `{}`",
            capability.name()
        );
        if self.wishes.capability.is_none() && !capability.reads_files() && capability::image::is_possible(self) {
            tracing::warn!("this model will take tensors; for pictures, add it with --capability image");
        }
        Ok((capability, capability.describe(self, paths)?))
    }
}

/// Reads, and if need be downloads, the files of a model, and hashes them. Blocks.
pub fn describe(source: &dyn ModelSource, wishes: &Wishes) -> anyhow::Result<(Manifest, Paths)> {
    let candidate = Candidate::read_graph(source, wishes)?;
    let mut paths = candidate.graph_files()?;
    let (capability, options) = candidate.options(&mut paths)?;
    capability.check_files(&options, &paths)?;
    let mut files = BTreeMap::new();
    for (name, path) in &paths {
        files.insert(name.clone(), entry(path)?);
    }
    Ok((
        Manifest {
            format: STORED_FORMAT,
            capability: capability.name().parse()?,
            options,
            allow_tf32: wishes.allow_tf32,
            files,
        },
        paths,
    ))
}

/// In a manifest, of a file of weights.
fn stored_name(location: &str) -> String {
    format!("{GRAPH_FOLDER}/{}", location.trim_start_matches("./"))
}

fn entry(path: &Path) -> anyhow::Result<FileEntry> {
    let entry = || std::io::Result::Ok(FileEntry { digest: Digest::of_file(path)?, size: path.metadata()?.len() });
    entry().with_context(|| format!("cannot read {}", path.display()))
}

/// The same model with 8-bit weights, in a graph that is written to `graph`. Blocks.
pub fn in_int8(manifest: &Manifest, paths: &Paths, graph: &Path) -> anyhow::Result<(Manifest, Paths)> {
    let (mut manifest, mut paths) = (manifest.clone(), paths.clone());
    ensure!(
        manifest.capability.as_str() == "embed",
        "--precision is for `embed` models, and this is one for `{}`",
        manifest.capability
    );
    let external = |location: &str| paths.get(&stored_name(location)).cloned();
    std::fs::write(graph, int8::quantised(&paths[GRAPH_FILE], external)?)?;
    let needed = Vec::from_iter(GraphFacts::read(graph)?.external_files.keys().map(|location| stored_name(location)));
    paths.retain(|name, _| !name.starts_with(GRAPH_FOLDER) || needed.contains(name));
    manifest.files.retain(|name, _| paths.contains_key(name));
    manifest.options["int8"] = true.into();
    manifest.files.insert(GRAPH_FILE.to_owned(), entry(graph)?);
    paths.insert(GRAPH_FILE.to_owned(), graph.to_owned());
    Ok((manifest, paths))
}

fn choose_graph(source: &dyn ModelSource, wishes: &Wishes) -> anyhow::Result<String> {
    let graphs = source.graphs()?;
    let offered = |name: &str| graphs.iter().find(|graph| *graph == name).cloned();
    let chosen = match (&wishes.file, graphs.as_slice()) {
        (Some(file), _) => offered(file.trim_start_matches("./")).or_else(|| offered(&format!("onnx/{file}"))),
        (None, [only]) => Some(only.clone()),
        (None, _) => match offered("onnx/model.onnx").or_else(|| offered("model.onnx")) {
            None => capability::usual_graph(source, &graphs)?,
            usual => usual,
        },
    };
    match (chosen, &wishes.file) {
        (Some(graph), _) => Ok(graph),
        (None, _) if graphs.is_empty() => bail!(
            "{source} has no .onnx file; export it with `python tools/export.py {source} FOLDER` from ortyard's source, and add FOLDER"
        ),
        (None, Some(file)) => bail!("{source} has no graph {}; it has {}", quoted(file), graphs.join(", ")),
        (None, None) => bail!("{source} has several graphs; choose one with --file: {}", graphs.join(", ")),
    }
}
