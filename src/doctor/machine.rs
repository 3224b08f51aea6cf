//! The runtime, the GPUs and the folders of this machine.

use std::path::{Path, PathBuf};

use indicatif::HumanBytes;
use ortyard_provision::Home;
use ortyard_provision::choice::{Choice, Wish, choose, newest_for_hardware, requested_cards};
use ortyard_provision::host::cards::Gpus;
use ortyard_provision::host::{CudaLibrary, Host, libraries, memory};

use ortyard_provision::install::onnxruntime::{self, LIBRARY_VARIABLE};
use ortyard_provision::platform::Platform;
use ortyard_runner::capability::speak::espeak;
use ortyard_shared::lane::Flavour;

use super::report::{Check, Status};

/// Room for a CUDA flavour and a few small models, and the least that anything works with.
const AMPLE_DISK: u64 = 2 << 30;
const LEAST_DISK: u64 = 200 << 20;

pub async fn examine(home: &Home, host: &Host, wish: &Wish) -> (Vec<Check>, Option<Choice>) {
    let choice = choose(host, wish);
    let mut checks = vec![flavour(&choice)];
    match &choice {
        Ok(choice) => checks.extend(runtime(home, host, choice.flavour).await),
        Err(_) => checks.extend(Check::skip_all(&["runtime.library", "runtime.linkage"], "no flavour can be used")),
    }
    checks.extend(gpus(host, wish, choice.as_ref().ok()));
    checks.extend(folders(home));
    checks.push(speech());
    (checks, choice.ok())
}

fn flavour(choice: &Result<Choice, String>) -> Check {
    let (id, see_below) = ("runtime.flavour", "mend what the gpu and cuda checks name, or give --flavour cpu");
    match choice {
        Ok(Choice { flavour, reason, gpu_problem: None, .. }) => {
            Check::pass(id, format!("{flavour}, because {reason}"))
        }
        Ok(Choice { flavour, gpu_problem: Some(problem), .. }) => {
            Check::warn(id, format!("{flavour}: A GPU ON THIS MACHINE WOULD NOT BE USED"), see_below)
                .details(problem.split(". "))
        }
        Err(why) => Check::fail(id, "no worker could start", see_below).details(why.split(". ")),
    }
}

async fn runtime(home: &Home, host: &Host, flavour: Flavour) -> [Check; 2] {
    let (id, install) = ("runtime.library", format!("ortyard runtime install --flavour {flavour}"));
    let not_linked = Check::skip("runtime.linkage", "there is no library to look at");
    let Some(library) = host.given_library.clone().or_else(|| onnxruntime::installed(home, flavour)) else {
        return [
            Check::warn(id, format!("ONNX Runtime ({flavour}) is not installed; a worker would download it"), install),
            not_linked,
        ];
    };
    let folder = library.parent().unwrap_or(&library);
    let fix = match host.given_library {
        Some(_) => format!("correct or unset {LIBRARY_VARIABLE}"),
        None => format!("delete {} and run `{install}`", folder.display()),
    };
    let loads = match ortyard_worker::device::inspect(&library).await {
        Ok(version) => Check::pass(id, format!("ONNX Runtime {version} loads")),
        Err(failure) => Check::fail(id, failure, &fix),
    };
    let providers =
        Platform::current().map(|platform| onnxruntime::file_names(platform.system, flavour)).unwrap_or_default();
    let mut files: Vec<PathBuf> =
        [library.clone()].into_iter().chain(providers.iter().skip(1).map(|name| folder.join(name))).collect();
    let cuda: Vec<&Path> = host
        .cuda_libraries
        .get(&flavour)
        .into_iter()
        .flatten()
        .filter_map(|library| library.found.as_deref()?.parent())
        .collect();
    // libcudnn is a stub that loads its parts on demand, and they have needs of their own, such as zlib.
    files.extend(cuda.iter().map(|folder| folder.join("libcudnn_graph.so.9")).find(|part| part.is_file()));
    let linked = if library.is_file() { linkage(&files, &[&[folder], &cuda[..]].concat(), &fix) } else { not_linked };
    [loads.details([library.display()]), linked]
}

fn linkage(files: &[PathBuf], preferred: &[&Path], repair: &str) -> Check {
    let (id, mut missing) = ("runtime.linkage", Vec::new());
    for file in files {
        match libraries::missing_links(file, preferred) {
            Ok(names) => missing.extend(names),
            Err(error) => {
                return Check::fail(id, format!("{} is not a whole library: {error}", file.display()), repair);
            }
        }
    }
    if missing.is_empty() {
        return Check::pass(id, "every library that it is linked with is found");
    }
    let fix = format!("install them, or add their folder to {}", libraries::SEARCH_VARIABLE);
    Check::fail(id, format!("it is linked with {}, which cannot be found", missing.join(", ")), fix)
}

fn gpus(host: &Host, wish: &Wish, choice: Option<&Choice>) -> Vec<Check> {
    // A lack fails only if it stops a worker, and is no matter if no GPU is wanted.
    let lack = match choice {
        None if wish.flavour != Some(Flavour::Cpu) || !wish.gpus.is_empty() => Status::Fail,
        Some(Choice { gpu_problem: Some(_), .. }) => Status::Warn,
        _ => Status::Skip,
    };
    let lacking = |id: &str, what: &str, fix: &str| {
        if lack == Status::Skip { Check::skip(id, what) } else { Check::new(id, lack, what).fix(fix) }
    };
    let (cards, get_driver) =
        (requested_cards(host, &wish.gpus), "install NVIDIA's driver, 580 or later; give a container its GPUs");
    let driver = match &host.gpus {
        Gpus::Found { driver, .. } if cards.is_ok() && newest_for_hardware(host).is_none() => {
            lacking("gpu.driver", &format!("no CUDA flavour supports both driver {driver} and every card"), get_driver)
        }
        Gpus::Found { driver, .. } => Check::pass("gpu.driver", format!("NVIDIA driver {driver}")),
        Gpus::Unreachable(why) => lacking("gpu.driver", why, get_driver),
        Gpus::None => lacking("gpu.driver", "there is no NVIDIA GPU or driver", get_driver),
    };
    let cards = match (&host.gpus, cards) {
        (_, Ok(cards)) => {
            Check::pass("gpu.cards", format!("{} requested and found", cards.len())).details(cards.iter().map(|card| {
                format!("{card}: {} of {} free", HumanBytes(card.memory_free), HumanBytes(card.memory_total))
            }))
        }
        (Gpus::Found { .. }, Err(why)) => lacking("gpu.cards", &why, "correct --gpu or CUDA_VISIBLE_DEVICES"),
        _ => Check::skip("gpu.cards", "no driver answers"),
    };
    let is_cuda = |flavour: &Flavour| *flavour != Flavour::Cpu;
    let in_question = choice.map(|choice| choice.flavour).filter(is_cuda).or(wish.flavour.filter(is_cuda));
    let in_question = in_question.or(newest_for_hardware(host).filter(|_| lack != Status::Skip));
    let library = |CudaLibrary { id, file, found }: &CudaLibrary| {
        let id_of_check = format!("cuda.{id}");
        match (in_question, found) {
            (None, _) => Check::skip(&id_of_check, "no CUDA flavour is in question"),
            (Some(_), Some(path)) => Check::pass(&id_of_check, path.display()),
            (Some(_), None) if *id == "driver" => lacking(&id_of_check, &format!("{file} is not found"), get_driver),
            (Some(flavour), None) => lacking(
                &id_of_check,
                &format!("{file} is not found"),
                &format!("ortyard runtime install --flavour {flavour} --with-cuda"),
            ),
        }
    };
    [driver, cards]
        .into_iter()
        .chain(host.cuda_libraries[&in_question.unwrap_or(Flavour::Cuda13)].iter().map(library))
        .collect()
}

/// Only voices need it, so a lack is no fault of a machine that has none.
fn speech() -> Check {
    let id = "programs.espeak";
    match espeak::version() {
        Ok(version) => Check::pass(id, version),
        Err(_) => Check::skip(
            id,
            format!(
                "{} is missing, so a worker here takes no `speak` jobs; {}",
                espeak::PROGRAM,
                espeak::HOW_TO_INSTALL
            ),
        ),
    }
}

fn folders(home: &Home) -> [Check; 2] {
    let needed =
        [home.root().to_owned(), home.data(), home.models(), home.programs(), home.hub(), std::env::temp_dir()];
    let locked: Vec<_> =
        needed.iter().filter(|folder| !memory::is_writable(folder)).map(|folder| folder.display()).collect();
    let writable = match locked.is_empty() {
        true => Check::pass("folders.writable", home.root().display()),
        false => Check::fail(
            "folders.writable",
            "some folders cannot be written to",
            "change their owner, or set ORTYARD_HOME or TMPDIR",
        )
        .details(locked),
    };
    let (id, fix) = ("folders.free_disk", "free some, or move ORTYARD_HOME");
    let disk = match memory::free_disk(home.root()) {
        Err(error) => Check::skip(id, format!("it cannot be measured: {error}")),
        Ok(free @ ..LEAST_DISK) => Check::fail(id, format!("only {} is free", HumanBytes(free)), fix),
        Ok(free @ LEAST_DISK..AMPLE_DISK) => Check::warn(id, format!("only {} is free", HumanBytes(free)), fix),
        Ok(free) => Check::pass(id, format!("{} is free", HumanBytes(free))),
    };
    [writable, disk]
}
