//! A model's files, and the plan for running it here.

use std::path::Path;

use ortyard_provision::choice::Choice;
use ortyard_provision::plan::{Free, Plan, Sizes};
use ortyard_provision::{Home, NotDownloaded, source};
use ortyard_runner::capability;
use ortyard_runner::describe::{Candidate, Paths, Wishes};
use ortyard_shared::client::Client;
use ortyard_shared::model_store::{ModelStore, unknown_model};
use ortyard_shared::{Code, Failure, Name};
use ortyard_worker::device::default_slots;

use super::farm::ANSWER_WAIT;
use super::report::{Check, Report};

const READABLE: &str = "model.readable";
const GRAPH: &str = "model.onnx_header";
const WEIGHTS: &str = "model.external_data";
const CONFIG: &str = "model.config";
const TOKENIZER: &str = "model.tokenizer";
const PROGRAMS: &str = "model.programs";

#[derive(Clone)]
pub enum Target {
    InFarm(Name),
    Source(String),
}

impl Target {
    pub fn new(given: &str) -> Self {
        given
            .parse()
            .ok()
            .filter(|_| !Path::new(given).exists())
            .map_or_else(|| Self::Source(given.to_owned()), Self::InFarm)
    }
}

#[derive(Default)]
pub struct Examined {
    checks: Vec<Check>,
    /// Known only if nothing failed.
    sizes: Option<Sizes>,
    cached: bool,
}

impl Examined {
    fn step<T>(
        &mut self,
        id: &str,
        outcome: anyhow::Result<T>,
        fix: &str,
        summary: impl FnOnce(&T) -> String,
    ) -> Option<T> {
        self.checks.push(match &outcome {
            Ok(found) => Check::pass(id, summary(found)),
            Err(error) => match error.downcast_ref::<NotDownloaded>() {
                Some(absent) => Check::warn(id, absent, "`ortyard model add` downloads it; doctor does not"),
                None => Check::fail(id, error, fix),
            },
        });
        outcome.ok()
    }

    fn check_programs(&mut self, found: anyhow::Result<()>) {
        self.step(PROGRAMS, found, "install it, or leave this model to other workers", |()| {
            "none that it needs is missing".to_owned()
        });
    }

    /// Puts the checks in their order, with those that were not reached skipped.
    fn completed(mut self, why: &str) -> Self {
        let mut take = |id: &str| {
            self.checks.extract_if(.., |check| check.id == id).next().unwrap_or_else(|| Check::skip(id, why))
        };
        self.checks = [READABLE, GRAPH, WEIGHTS, CONFIG, TOKENIZER, PROGRAMS].map(&mut take).into();
        self
    }
}

pub async fn examine_files(home: &Home, target: Option<Target>, wishes: Wishes) -> anyhow::Result<Option<Examined>> {
    let (Some(Target::Source(given)), home) = (target, home.clone()) else { return Ok(None) };
    let examine = move || {
        let mut examined = Examined::default();
        examined.sizes = take_steps(&mut examined, &home, &given, &wishes);
        examined.completed("an earlier check of the model did not pass")
    };
    Ok(Some(tokio::task::spawn_blocking(examine).await?))
}

/// The steps of `model add`, up to the one that would read the weights.
fn take_steps(examined: &mut Examined, home: &Home, given: &str, wishes: &Wishes) -> Option<Sizes> {
    let again = "download or export the model again";
    let source = examined.step(READABLE, source::open(home, given), "name a folder or an .onnx file", |source| {
        source.files.to_string()
    })?;
    let candidate = examined.step(GRAPH, Candidate::read_graph(&*source.files, wishes), again, |candidate| {
        format!(
            "{} inputs and {} outputs",
            candidate.graph.signature.inputs.len(),
            candidate.graph.signature.outputs.len()
        )
    })?;
    let weights = examined.step(
        WEIGHTS,
        candidate.graph_files(),
        "put the weights, whole, beside the graph",
        |paths| match paths.len() - 1 {
            0 => "the weights are inside the graph".to_owned(),
            files => format!("{files} files, each as long as the graph says"),
        },
    );
    let mut others = Paths::new();
    let options = candidate.options(&mut others);
    let (capability, options) = examined.step(CONFIG, options, "do as the message says", |(capability, _)| {
        format!("a model for `{}`", capability.name())
    })?;
    examined.check_programs(capability.check_programs(&options));
    if !others.contains_key(capability::TOKENIZER_FILE) {
        examined.checks.push(Check::skip(TOKENIZER, "the model needs none"));
    } else {
        examined.step(TOKENIZER, capability.check_files(&options, &others), again, |()| "it loads".to_owned())?;
    }
    weights?.iter().chain(&others).map(|(name, path)| Some((name.as_str(), path.metadata().ok()?.len()))).collect()
}

pub async fn examine_stored(home: &Home, client: Option<&Client>, name: &Name) -> Examined {
    let mut examined = Examined::default();
    let Some(client) = client else {
        return examined.completed("there is no such file here, and NATS is not reachable");
    };
    let read = async {
        let store = ModelStore::new(client.connection());
        let record = store.record(name).await?.ok_or_else(|| unknown_model(name.as_str()))?;
        let manifest = store.manifest(&record.digest).await?;
        for (file, entry) in &manifest.files {
            let stored = store.files().find(entry.digest.hex()).await?;
            anyhow::ensure!(
                stored.is_some_and(|stored| stored.sha256 == entry.digest.hex()),
                "{file} is missing from NATS, or changed"
            );
        }
        Ok((record.digest, manifest))
    };
    let read = tokio::time::timeout(ANSWER_WAIT, client.connection().unless_denied(|_| true, read))
        .await
        .unwrap_or_else(|_| Err(anyhow::anyhow!("NATS did not answer in time")));
    if read.as_ref().is_err_and(|error| {
        error.downcast_ref::<Failure>().is_some_and(|failure| failure.code == Code::PermissionDenied)
    }) {
        return examined.completed("this user may not read stored models");
    }
    let stored = examined.step(READABLE, read, "add it with `ortyard model add`", |(digest, _)| {
        format!("every file of {} is in NATS", digest.short())
    });
    let Some((digest, manifest)) = stored else { return examined.completed("the model cannot be read") };
    let understood = capability::input_check(&manifest).map_err(Into::into);
    examined.step(CONFIG, understood, "upgrade ortyard", |_| format!("a model for `{}`", manifest.capability));
    if let Ok(capability) = capability::find(&manifest.capability, &manifest.options) {
        examined.check_programs(capability.check_programs(&manifest.options));
    }
    (examined.sizes, examined.cached) = (Some(manifest.sizes().collect()), home.models().join(digest.hex()).is_dir());
    examined.completed("it was checked when the model was added, and the file is unchanged")
}

/// With several cards, the plan is for the one with the least free memory.
pub fn plan(report: &mut Report, home: &Home, examined: Examined, choice: Option<&Choice>, slots: Option<usize>) {
    let id = "model.plan";
    report.checks.extend(examined.checks);
    let (Some(sizes), Some(choice)) = (examined.sizes, choice) else {
        return report.checks.push(Check::skip(id, "it needs a model that passed its checks, and a flavour"));
    };
    let card = choice.cards.iter().min_by_key(|card| card.memory_free);
    let plan = Plan::new(sizes, examined.cached, slots.unwrap_or_else(|| default_slots(card)), Free::now(home, card));
    let (summary, fix) = (
        format!("{} of {} slots fit on {}", plan.slots_fit, plan.slots_wanted, choice.flavour),
        "free what is short, or raise the container's limit",
    );
    let check = match plan.slots_fit {
        0 => Check::fail(id, summary, fix),
        fit if fit < plan.slots_wanted => Check::warn(id, summary, fix),
        _ => Check::pass(id, summary),
    };
    report.checks.push(check.details(plan.needs().map(|(name, need)| format!("{name}: {need}"))));
    report.plan = Some(plan);
}
