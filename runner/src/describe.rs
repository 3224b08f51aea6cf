//! Turns a source of files into a manifest: which graph, which capability, which options.

use std::collections::BTreeMap;
use std::path::PathBuf;

use anyhow::{Context, bail, ensure};
use ortyard_shared::failure::quoted;
use ortyard_shared::manifest::{FileEntry, GRAPH_FILE, GRAPH_FOLDER, Manifest, STORED_FORMAT, is_contained};
use ortyard_shared::model_source::ModelSource;
use ortyard_shared::{Digest, Name};

use crate::capability::{self, embed::Pooling};
use crate::onnx::GraphFacts;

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
    pub batch_rows: bool,
}

/// A model that is being added.
pub struct Candidate<'a> {
    pub source: &'a dyn ModelSource,
    pub graph: GraphFacts,
    pub wishes: &'a Wishes,
}

/// Reads, and if need be downloads, the files of a model, and hashes them. Blocks.
pub fn describe(source: &dyn ModelSource, wishes: &Wishes) -> anyhow::Result<(Manifest, Paths)> {
    let wished = wishes.capability.as_ref().map(capability::find).transpose()?;
    let graph_name = choose_graph(source, wishes)?;
    let graph_path =
        source.file(&graph_name)?.with_context(|| format!("{source} has no file {}", quoted(&graph_name)))?;
    let graph = GraphFacts::read(&graph_path).with_context(|| format!("cannot use {graph_name} in {source}"))?;
    let mut paths = external_weights(source, &graph_name, &graph)?;
    ensure!(paths.insert(GRAPH_FILE.to_owned(), graph_path).is_none(), "a file of weights may not be named model.onnx");
    let candidate = Candidate { source, graph, wishes };
    let capability = wished.map_or_else(|| capability::detect(&candidate), Ok)?;
    let options = capability.describe(&candidate, &mut paths)?;
    let mut files = BTreeMap::new();
    for (name, path) in &paths {
        let entry = || std::io::Result::Ok(FileEntry { digest: Digest::of_file(path)?, size: path.metadata()?.len() });
        files.insert(name.clone(), entry().with_context(|| format!("cannot read {}", path.display()))?);
    }
    Ok((Manifest { format: STORED_FORMAT, capability: capability.name().parse()?, options, files }, paths))
}

fn choose_graph(source: &dyn ModelSource, wishes: &Wishes) -> anyhow::Result<String> {
    let graphs = source.graphs()?;
    let offered = |name: &str| graphs.iter().find(|graph| *graph == name).cloned();
    let chosen = match (&wishes.file, graphs.as_slice()) {
        (Some(file), _) => offered(file.trim_start_matches("./")).or_else(|| offered(&format!("onnx/{file}"))),
        (None, [only]) => Some(only.clone()),
        (None, _) => offered("onnx/model.onnx").or_else(|| offered("model.onnx")),
    };
    match (chosen, &wishes.file) {
        (Some(graph), _) => Ok(graph),
        (None, _) if graphs.is_empty() => bail!("{source} has no .onnx file; export the model to ONNX first"),
        (None, Some(file)) => bail!("{source} has no graph {}; it has {}", quoted(file), graphs.join(", ")),
        (None, None) => bail!("{source} has several graphs; choose one with --file: {}", graphs.join(", ")),
    }
}

fn external_weights(source: &dyn ModelSource, graph_name: &str, graph: &GraphFacts) -> anyhow::Result<Paths> {
    let folder = &graph_name[..graph_name.rfind('/').map_or(0, |slash| slash + 1)];
    let mut paths = Paths::new();
    for location in &graph.external_files {
        let name = location.trim_start_matches("./");
        ensure!(is_contained(name), "{graph_name} keeps weights in {}, which is outside its folder", quoted(location));
        let missing = || format!("{graph_name} keeps weights in {}, which is missing from {source}", quoted(name));
        paths.insert(format!("{GRAPH_FOLDER}/{name}"), source.file(&format!("{folder}{name}"))?.with_context(missing)?);
    }
    Ok(paths)
}
