//! Sets a node up: chooses a flavour, installs it, and proves it with a real run on each card.

use std::path::{Path, PathBuf};

use anyhow::anyhow;

use ortyard_provision::Home;
use ortyard_provision::choice::{Choice, Wish, choose};
use ortyard_provision::host::Host;
use ortyard_provision::install::{Sources, nvidia, onnxruntime};
use ortyard_shared::advert::Card;
use ortyard_shared::frames::{Cuda, Runtime, ToRunner};
use ortyard_shared::lane::Flavour;

use ortyard_shared::Failure;

use crate::runner::Runner;

/// Two, so that one prepares a batch while the card runs the other's.
const SLOTS_A_CARD: usize = 2;

/// The CPU or one card, with a runtime that is known to work on it. Each gets a worker.
#[derive(Clone)]
pub struct Device {
    pub flavour: Flavour,
    pub reason: String,
    pub gpu_problem: Option<String>,
    pub card: Option<Card>,
    pub runtime: Runtime,
    pub runtime_version: String,
}

/// This follows the process's CPU affinity and cgroup quota, which ONNX Runtime does not.
pub fn cores() -> usize {
    std::thread::available_parallelism().map_or(1, usize::from)
}

pub fn default_slots(card: Option<&Card>) -> usize {
    card.map_or_else(cores, |_| SLOTS_A_CARD)
}

/// The version of an ONNX Runtime library. It is loaded in a child, because a damaged one can crash.
pub async fn inspect(library: &Path) -> Result<String, Failure> {
    Runner::ask(ToRunner::Inspect(library.to_owned())).await
}

/// A flavour that fails is ruled out and the choice is made again, which for a pinned one is an error.
pub async fn set_up(home: &Home, host: &Host, mut wish: Wish, sources: &Sources) -> anyhow::Result<Vec<Device>> {
    loop {
        let choice = choose(host, &wish).map_err(|why| anyhow!(why))?;
        match prove(home, host, &choice, !wish.gpus.is_empty(), sources).await {
            Ok(devices) => {
                tracing::info!(flavour = %choice.flavour, reason = choice.reason, "flavour chosen");
                if let Some(problem) = &devices[0].gpu_problem {
                    tracing::warn!("A GPU ON THIS MACHINE IS NOT BEING USED: {problem}. See `ortyard doctor`");
                }
                return Ok(devices);
            }
            Err(error) => drop(wish.ruled_out.insert(choice.flavour, format!("{error:#}"))),
        }
    }
}

/// Returns the devices that pass, which must be at least one.
async fn prove(
    home: &Home,
    host: &Host,
    choice: &Choice,
    needs_all: bool,
    sources: &Sources,
) -> anyhow::Result<Vec<Device>> {
    let Choice { flavour, cards, reason, gpu_problem } = choice.clone();
    let library = match host.given_library.clone() {
        Some(given) => given,
        None => {
            let (home, sources) = (home.clone(), sources.clone());
            tokio::task::spawn_blocking(move || onnxruntime::install(&home, flavour, &sources)).await??
        }
    };
    let cards: Vec<Option<Card>> = if cards.is_empty() { vec![None] } else { cards.into_iter().map(Some).collect() };
    let preload: Vec<PathBuf> =
        host.cuda_libraries.get(&flavour).into_iter().flatten().filter_map(|library| library.found.clone()).collect();
    let search_first = Some(nvidia::folder(home, flavour)).filter(|folder| folder.is_dir());
    let trials = cards.into_iter().map(async |card| {
        let cuda = card.as_ref().map(|card| Cuda {
            card_uuid: card.uuid.clone(),
            preload: preload.clone(),
            search_first: search_first.clone(),
        });
        let runtime = Runtime { library: library.clone(), cuda };
        let place = card.as_ref().map_or("the CPU".to_owned(), Card::to_string);
        let runtime_version = Runner::ask(ToRunner::Trial(runtime.clone())).await;
        let runtime_version = runtime_version
            .map_err(|failure| format!("a trial run on {place} failed: {}", failure.message.trim_end()))?;
        Ok(Device { flavour, reason: reason.clone(), gpu_problem: None, card, runtime, runtime_version })
    });
    let trials: Vec<Result<Device, String>> = futures_util::future::join_all(trials).await;
    let failures: Vec<String> = trials.iter().filter_map(|trial| trial.as_ref().err().cloned()).collect();
    anyhow::ensure!(failures.is_empty() || (!needs_all && failures.len() < trials.len()), failures.join("; "));
    let gpu_problem = gpu_problem.into_iter().chain(failures).reduce(|all, next| format!("{all}; {next}"));
    Ok(trials.into_iter().flatten().map(|device| Device { gpu_problem: gpu_problem.clone(), ..device }).collect())
}
