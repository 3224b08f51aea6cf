//! The capabilities. A new one is a module here, its wire types in `ortyard-shared`, and a line in [`ALL`].

pub mod embed;
pub mod image;
mod preprocessor;
mod scoring;
pub mod speak;
mod tensor;
mod text;
mod transcribe;

use std::marker::PhantomData;

use ortyard_shared::capability::{Input, InputCheck};
use ortyard_shared::frames::{LoadOrder, Ready};
use ortyard_shared::manifest::{GRAPH_FILE, Manifest};
use ortyard_shared::model_source::ModelSource;
use ortyard_shared::{Code, Failure, Name};
use serde::Serialize;
use serde::de::DeserializeOwned;

pub use text::TOKENIZER_FILE;

use crate::describe::{Candidate, Paths};
use crate::device::library_version;
use crate::engine::{self, Batches, Link, Model};
use crate::onnx::GraphFacts;
use crate::session::Session;

/// In the order of detection. The last takes any model.
const ALL: &[&dyn AnyCapability] = &[
    &Registered::<speak::Voice>(PhantomData),
    &Registered::<transcribe::Transcriber>(PhantomData),
    &Registered::<embed::Embedder>(PhantomData),
    &Registered::<scoring::rerank::Reranker>(PhantomData),
    &Registered::<scoring::pictures::PictureClassifier>(PhantomData),
    &Registered::<scoring::classify::Classifier>(PhantomData),
    &Registered::<image::ImageModel>(PhantomData),
    &Registered::<tensor::TensorModel>(PhantomData),
];

/// How the command line turns a user's files into jobs.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum FileForm {
    /// Rows of text. Each gets a vector, or one for each of its windows.
    Vectors,
    /// Rows of text. Each gets scored labels.
    Labels,
    /// A file, or a line of a `.jsonl` file, is the body of one job.
    Bodies,
    /// As for bodies, and the output is a picture.
    Pictures,
    /// A file is a text, and the output is audio.
    Speech,
    /// A file is audio, and the output is timed text.
    Transcripts,
}

impl FileForm {
    pub fn is_text(self) -> bool {
        matches!(self, Self::Vectors | Self::Labels)
    }
}

trait Capability: Model {
    const NAME: &'static str;
    const FILE_FORM: FileForm;
    /// Whether a job is cut into pieces that each run for a moment only.
    const DIVISIBLE: bool = false;
    /// Whether its runs on a CPU have a few thousand shapes at most, whatever the jobs are.
    const FEW_SHAPES: bool = false;
    /// Whether its input may come in pieces while the job runs.
    const TAKES_LIVE: bool = false;
    /// Stored in the manifest, and so part of the model's digest.
    type Options: Serialize + DeserializeOwned + Send + Sync + 'static;

    /// Whether a manifest of its name is its own, where two share a name.
    fn owns(_options: &serde_json::Value) -> bool {
        true
    }

    /// The graph to start from, among several of a source that has none named `model.onnx`.
    fn usual_graph(_source: &dyn ModelSource, _graphs: &[String]) -> anyhow::Result<Option<String>> {
        Ok(None)
    }

    fn recognises(candidate: &Candidate<'_>) -> anyhow::Result<bool>;
    /// Works out the options, and adds to `paths` what the model needs besides its graph.
    fn describe(candidate: &Candidate<'_>, paths: &mut Paths) -> anyhow::Result<Self::Options>;
    /// Fails if the files that `describe` added cannot be used.
    fn check_files(_options: &Self::Options, _paths: &Paths) -> Result<(), Failure> {
        Ok(())
    }
    /// Fails if this machine lacks a program that the model needs.
    fn check_programs(_options: &Self::Options) -> Result<(), Failure> {
        Ok(())
    }
    /// Refuses a bad input at admission, without the model.
    fn check(options: &Self::Options, input: Input<'_>) -> Result<(), Failure>;
    /// A small input for load tests.
    fn sample(options: &Self::Options) -> Vec<u8>;
    fn load(options: Self::Options, order: &LoadOrder, session: Session) -> Result<Self, Failure>;
}

pub struct Loaded {
    pub(crate) ready: Ready,
    /// Serves the model on the pipes to the worker.
    pub(crate) serve: Box<dyn FnOnce(Link) -> anyhow::Result<()>>,
}

/// A capability whose types are known only to itself.
pub trait AnyCapability {
    fn name(&self) -> &'static str;
    fn file_form(&self) -> FileForm;
    fn reads_files(&self) -> bool;
    fn owns(&self, options: &serde_json::Value) -> bool;
    fn usual_graph(&self, source: &dyn ModelSource, graphs: &[String]) -> anyhow::Result<Option<String>>;
    fn recognises(&self, candidate: &Candidate<'_>) -> anyhow::Result<bool>;
    fn describe(&self, candidate: &Candidate<'_>, paths: &mut Paths) -> anyhow::Result<serde_json::Value>;
    fn check_files(&self, options: &serde_json::Value, paths: &Paths) -> anyhow::Result<()>;
    fn check_programs(&self, options: &serde_json::Value) -> anyhow::Result<()>;
    fn input_check(&self, manifest: &Manifest) -> Result<InputCheck, Failure>;
    fn sample(&self, options: &serde_json::Value) -> anyhow::Result<Vec<u8>>;
    fn load(&self, manifest: &Manifest, order: &LoadOrder) -> Result<Loaded, Failure>;
}

struct Registered<C>(PhantomData<C>);

impl<C: Capability> AnyCapability for Registered<C> {
    fn name(&self) -> &'static str {
        C::NAME
    }

    fn file_form(&self) -> FileForm {
        C::FILE_FORM
    }

    fn reads_files(&self) -> bool {
        C::READS_FILES
    }

    fn owns(&self, options: &serde_json::Value) -> bool {
        C::owns(options)
    }

    fn usual_graph(&self, source: &dyn ModelSource, graphs: &[String]) -> anyhow::Result<Option<String>> {
        C::usual_graph(source, graphs)
    }

    fn recognises(&self, candidate: &Candidate<'_>) -> anyhow::Result<bool> {
        C::recognises(candidate)
    }

    fn describe(&self, candidate: &Candidate<'_>, paths: &mut Paths) -> anyhow::Result<serde_json::Value> {
        Ok(serde_json::to_value(C::describe(candidate, paths)?)?)
    }

    fn check_files(&self, options: &serde_json::Value, paths: &Paths) -> anyhow::Result<()> {
        Ok(C::check_files(&serde::Deserialize::deserialize(options)?, paths)?)
    }

    fn check_programs(&self, options: &serde_json::Value) -> anyhow::Result<()> {
        Ok(C::check_programs(&serde::Deserialize::deserialize(options)?)?)
    }

    fn input_check(&self, manifest: &Manifest) -> Result<InputCheck, Failure> {
        let options: C::Options = manifest.options()?;
        let check = move |input: Input<'_>| match input.is_live && !C::TAKES_LIVE {
            true => {
                Err(Failure::invalid(format!("a model for `{}` takes no live input; leave out Ortyard-Live", C::NAME)))
            }
            false => C::check(&options, input),
        };
        Ok(InputCheck { check: Box::new(check), takes_paths: C::READS_FILES })
    }

    fn sample(&self, options: &serde_json::Value) -> anyhow::Result<Vec<u8>> {
        Ok(C::sample(&serde::Deserialize::deserialize(options)?))
    }

    fn load(&self, manifest: &Manifest, order: &LoadOrder) -> Result<Loaded, Failure> {
        // Another worker may have them.
        C::check_programs(&manifest.options()?).map_err(|failure| Failure::new(Code::Unavailable, failure.message))?;
        let session = Session::load(order, manifest.allow_tf32, C::FEW_SHAPES)?;
        let (runs_on_cpu, model) = (session.runs_on_cpu, C::load(manifest.options()?, order, session)?);
        let (batches, slots) = (Batches::warm_up(&model, !runs_on_cpu)?, order.slots);
        // Read here and not kept in the manifest, so that it is known of a model whenever it was added.
        let is_random = GraphFacts::read(&order.folder.join(GRAPH_FILE)).map_or(true, |graph| graph.is_random);
        let ready = Ready {
            version: library_version(&order.runtime.library)?,
            runs_on_cpu,
            divisible: C::DIVISIBLE,
            is_random,
            resumes: C::STREAMS,
        };
        Ok(Loaded { ready, serve: Box::new(move |link| engine::serve(model, batches, slots, C::DIVISIBLE, link)) })
    }
}

pub fn find(name: &Name, options: &serde_json::Value) -> Result<&'static dyn AnyCapability, Failure> {
    ALL.iter().copied().find(|capability| capability.name() == name.as_str() && capability.owns(options)).ok_or_else(
        || {
            let mut known: Vec<&str> = ALL.iter().map(|capability| capability.name()).collect();
            known.dedup();
            Failure::invalid(format!("this version of ortyard has no capability `{name}`; it has {}", known.join(", ")))
        },
    )
}

pub(crate) fn usual_graph(source: &dyn ModelSource, graphs: &[String]) -> anyhow::Result<Option<String>> {
    ALL.iter().find_map(|capability| capability.usual_graph(source, graphs).transpose()).transpose()
}

/// One that is wished for is taken even if it does not recognise the model, so that it says what it lacks.
pub(crate) fn choose(candidate: &Candidate<'_>) -> anyhow::Result<&'static dyn AnyCapability> {
    let wished = candidate.wishes.capability.as_ref();
    let mut possible: Vec<_> =
        ALL.iter().filter(|capability| wished.is_none_or(|name| capability.name() == name.as_str())).collect();
    let Some(last) = possible.pop() else {
        return Ok(find(wished.expect("there are capabilities"), &serde_json::Value::Null)?);
    };
    for capability in possible {
        if capability.recognises(candidate)? {
            return Ok(*capability);
        }
    }
    Ok(*last)
}

/// What a coordinator is given, so that it need know no capability.
pub fn input_check(manifest: &Manifest) -> Result<InputCheck, Failure> {
    find(&manifest.capability, &manifest.options)?.input_check(manifest)
}
