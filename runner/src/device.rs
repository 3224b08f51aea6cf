//! ONNX Runtime's library, and sessions on the CPU or on a card.

use std::ffi::CStr;
use std::path::Path;
use std::ptr;

use ort::AsPointer;
use ort::ep::cuda::ConvAlgorithmSearch;
use ort::ep::{ArenaExtendStrategy, CUDA};
use ort::logging::LogLevel;
use ort::session::builder::{AutoDevicePolicy, SessionBuilder};
use ortyard_shared::frames::Runtime;
use ortyard_shared::{Code, Failure};

const OUT_OF_MEMORY: &str = "out of memory";

/// A fault of this worker's runtime or card, and not of a model or a job.
fn unfit(message: impl Into<String>) -> Failure {
    Failure::new(Code::Unavailable, message)
}

/// Loads the library and returns its version. This starts neither ONNX Runtime nor CUDA.
pub fn library_version(path: &Path) -> Result<String, Failure> {
    // SAFETY: the user or the catalogue says that this is ONNX Runtime, whose C API this follows.
    let read = || unsafe {
        let library = std::mem::ManuallyDrop::new(libloading::Library::new(path)?);
        let api = library.get::<unsafe extern "system" fn() -> *const ort::sys::OrtApiBase>(c"OrtGetApiBase")?();
        anyhow::Ok(CStr::from_ptr(((*api).GetVersionString)()).to_string_lossy().into_owned())
    };
    let version = read().map_err(|error| unfit(format!("cannot load ONNX Runtime: {error:#}")))?;
    match version.split('.').nth(1).and_then(|minor| minor.parse::<u32>().ok()) {
        Some(ort::MINOR_VERSION..) => Ok(version),
        _ => Err(unfit(format!("ONNX Runtime {version} is too old: ortyard needs 1.{} or later", ort::MINOR_VERSION))),
    }
}

pub struct Tuning {
    pub threads: usize,
    pub allow_tf32: bool,
    pub arena_bytes: Option<u64>,
}

/// Call it once: a process has one ONNX Runtime environment.
pub fn builder(runtime: &Runtime, tuning: &Tuning) -> Result<SessionBuilder, Failure> {
    // The provider does not say where its libraries are, so it takes those that are already loaded.
    for library in runtime.cuda.iter().flat_map(|cuda| &cuda.preload) {
        let loaded = ort::util::preload_dylib(library).map_err(anyhow::Error::new);
        loaded.map_err(|error| unfit(format!("cannot load {}: {error:#}", library.display())))?;
    }
    let library =
        ort::init_from(&runtime.library).map_err(|error| unfit(format!("cannot load ONNX Runtime: {error}")))?;
    let build = || -> ort::Result<SessionBuilder> {
        let environment = library.with_telemetry(false).build()?;
        // Errors come back from each call, and go to the job that caused them.
        environment.set_log_level(LogLevel::Fatal);
        let builder = ort::session::Session::builder(&environment)?
            .with_log_level(LogLevel::Fatal)?
            .with_config_entry("session.record_ep_graph_assignment_info", "1")?
            .with_intra_threads(tuning.threads)?
            .with_intra_op_spinning(false)?
            // A pattern is kept for every shape ever seen.
            .with_memory_pattern(false)?;
        Ok(match runtime.cuda {
            None => builder.with_auto_device(AutoDevicePolicy::PreferCPU)?,
            // Without `error_on_failure`, ONNX Runtime would go on with the CPU.
            Some(_) => builder.with_execution_providers([cuda_provider(tuning).build().error_on_failure()])?,
        })
    };
    build().map_err(|error| unfit(format!("ONNX Runtime cannot start: {error}")))
}

/// The runner sees only its own card.
fn cuda_provider(tuning: &Tuning) -> CUDA {
    CUDA::default()
        .with_device_id(0)
        .with_tf32(tuning.allow_tf32)
        .with_conv_algorithm_search(ConvAlgorithmSearch::Heuristic)
        .with_arena_extend_strategy(ArenaExtendStrategy::SameAsRequested)
        .with_memory_limit(tuning.arena_bytes.map_or(usize::MAX, |bytes| bytes as usize))
}

/// Fails if the graph has operators and ONNX Runtime gave none of them to the chosen provider.
/// Some, such as those on shapes, always run on the CPU.
pub fn check_placement(session: &ort::session::Session, on_card: bool) -> Result<(), Failure> {
    let wanted = if on_card { c"CUDAExecutionProvider" } else { c"CPUExecutionProvider" };
    // SAFETY: the session owns the list and the names, and outlives this function.
    let placed = || unsafe {
        let (api, mut parts, mut count, mut name) = (ort::api(), ptr::null(), 0, ptr::null());
        ort::Error::result_from_status((api.Session_GetEpGraphAssignmentInfo)(session.ptr(), &mut parts, &mut count))?;
        for part in 0..count {
            ort::Error::result_from_status((api.EpAssignedSubgraph_GetEpName)(*parts.add(part), &mut name))?;
            if CStr::from_ptr(name) == wanted {
                return Ok(true);
            }
        }
        ort::Result::<bool>::Ok(count == 0)
    };
    match placed().map_err(|error| unfit(format!("cannot tell where the model runs: {error}")))? {
        true => Ok(()),
        false => {
            Err(unfit(format!("none of the model's operators runs on {wanted:?}; start a worker with --flavour cpu")))
        }
    }
}

/// Says whose fault an error of ONNX Runtime is: the worker's, the input's or the model's.
pub fn blame(code: ort::ErrorCode, message: &str, on_card: bool) -> Failure {
    let says = |words: &[&str]| words.iter().any(|words| message.contains(words));
    if says(&["bad_alloc", "Failed to allocate memory", "Available memory of", OUT_OF_MEMORY, "_ALLOC_FAILED"]) {
        Failure::new(Code::ModelFailed, format!("{OUT_OF_MEMORY}: {message}"))
    } else if on_card
        && says(&["CUDA failure", "CUDA error", "CUBLAS failure", "CUDNN failure", "cuDNN is unavailable"])
    {
        unfit(format!("the GPU failed: {message}"))
    } else if code == ort::ErrorCode::InvalidArgument {
        Failure::invalid(format!("the model refused the input: {message}"))
    } else {
        Failure::new(Code::ModelFailed, format!("the model failed on this input: {message}"))
    }
}

pub fn is_out_of_memory(failure: &Failure) -> bool {
    failure.message.starts_with(OUT_OF_MEMORY)
}

/// While loading, a lack of memory is the worker's fault too.
pub fn blame_load(error: &ort::Error, on_card: bool) -> Failure {
    let blamed = blame(error.code(), error.message(), on_card);
    let code = if blamed.retryable || is_out_of_memory(&blamed) { Code::Unavailable } else { Code::ModelFailed };
    Failure::new(code, format!("ONNX Runtime cannot load the model: {error}"))
}
