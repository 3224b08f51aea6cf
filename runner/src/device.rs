//! ONNX Runtime's library, and sessions on the CPU or on a card.

use std::ffi::CStr;
use std::path::Path;
use std::ptr;
use std::sync::OnceLock;

use ort::AsPointer;
use ort::environment::Environment;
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

#[derive(Clone, Copy)]
pub struct Tuning {
    pub threads: usize,
    pub allow_tf32: bool,
    /// Lays a run's tensors out as the last run of its shape had them. That is quicker, but no layout is ever dropped.
    pub plans_memory: bool,
    pub arena_bytes: Option<u64>,
}

/// A process can only ever have one.
fn environment(runtime: &Runtime) -> Result<&'static Environment, Failure> {
    static ONLY: OnceLock<Environment> = OnceLock::new();
    if let Some(environment) = ONLY.get() {
        return Ok(environment);
    }
    // The provider does not say where its libraries are, so it takes those that are already loaded.
    for library in runtime.cuda.iter().flat_map(|cuda| &cuda.preload) {
        let loaded = ort::util::preload_dylib(library).map_err(anyhow::Error::new);
        loaded.map_err(|error| unfit(format!("cannot load {}: {error:#}", library.display())))?;
    }
    let library =
        ort::init_from(&runtime.library).map_err(|error| unfit(format!("cannot load ONNX Runtime: {error}")))?;
    let environment = library.with_telemetry(false).build().map_err(cannot_start)?;
    // Errors come back from each call, and go to the job that caused them.
    environment.set_log_level(LogLevel::Fatal);
    Ok(ONLY.get_or_init(|| environment))
}

fn cannot_start(error: ort::Error) -> Failure {
    unfit(format!("ONNX Runtime cannot start: {error}"))
}

pub fn builder(runtime: &Runtime, tuning: &Tuning) -> Result<SessionBuilder, Failure> {
    let environment = environment(runtime)?;
    let build = || -> ort::Result<SessionBuilder> {
        let builder = ort::session::Session::builder(environment)?
            .with_log_level(LogLevel::Fatal)?
            .with_config_entry("session.record_ep_graph_assignment_info", "1")?
            .with_intra_threads(tuning.threads)?
            .with_intra_op_spinning(false)?
            .with_memory_pattern(tuning.plans_memory)?;
        Ok(match runtime.cuda {
            None => builder.with_auto_device(AutoDevicePolicy::PreferCPU)?,
            // Without `error_on_failure`, ONNX Runtime would go on with the CPU.
            Some(_) => builder.with_execution_providers([cuda_provider(tuning).build().error_on_failure()])?,
        })
    };
    build().map_err(cannot_start)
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

/// Whether the CPU does the real work, even though a card was asked for. ONNX Runtime gives the
/// CPU whatever its CUDA provider lacks, and always the small operators on shapes.
pub fn runs_on_cpu(session: &ort::session::Session) -> Result<bool, Failure> {
    let placed =
        placed_operators(session).map_err(|error| unfit(format!("cannot tell where the model runs: {error}")))?;
    tracing::debug!(
        operators = placed.len(),
        on_card = placed.iter().filter(|(_, on_card)| *on_card).count(),
        "model placed"
    );
    Ok(cpu_does_the_work(&placed))
}

/// Each operator, and whether it is on the card.
fn placed_operators(session: &ort::session::Session) -> ort::Result<Vec<(String, bool)>> {
    let (api, mut placed) = (ort::api(), Vec::new());
    let (mut parts, mut part_count, mut nodes, mut node_count, mut name) =
        (ptr::null(), 0, ptr::null(), 0, ptr::null());
    // SAFETY: the session owns the lists and the names, and outlives this function.
    unsafe {
        ort::Error::result_from_status((api.Session_GetEpGraphAssignmentInfo)(
            session.ptr(),
            &mut parts,
            &mut part_count,
        ))?;
        for part in (0..part_count).map(|index| *parts.add(index)) {
            ort::Error::result_from_status((api.EpAssignedSubgraph_GetEpName)(part, &mut name))?;
            let on_card = CStr::from_ptr(name) == c"CUDAExecutionProvider";
            ort::Error::result_from_status((api.EpAssignedSubgraph_GetNodes)(part, &mut nodes, &mut node_count))?;
            for node in (0..node_count).map(|index| *nodes.add(index)) {
                ort::Error::result_from_status((api.EpAssignedNode_GetOperatorType)(node, &mut name))?;
                placed.push((CStr::from_ptr(name).to_string_lossy().into_owned(), on_card));
            }
        }
    }
    Ok(placed)
}

fn cpu_does_the_work(placed: &[(String, bool)]) -> bool {
    const HEAVY: [&str; 8] = ["MatMul", "Conv", "Gemm", "Attention", "LSTM", "GRU", "TreeEnsemble", "SVM"];
    let heavy = placed.iter().filter(|(operator, _)| HEAVY.iter().any(|word| operator.contains(word)));
    let lead_of_card: i64 = heavy.map(|(_, on_card)| if *on_card { 1 } else { -1 }).sum();
    lead_of_card < 0 || placed.iter().all(|(_, on_card)| !on_card)
}

/// Says whose fault an error of ONNX Runtime is: the worker's, the input's or the model's.
pub fn blame(code: ort::ErrorCode, message: &str, on_card: bool) -> Failure {
    const NO_MEMORY: [&str; 7] = [
        "bad_alloc",
        "Failed to allocate memory",
        "Available memory of",
        OUT_OF_MEMORY,
        "resource allocation failed",
        "_ALLOC_FAILED",
        "_ALLOCATION_FAILED",
    ];
    const OF_THE_CARD: [&str; 8] = [
        "CUDA failure",
        "CUDA error",
        "CUBLAS failure",
        "CUDNN failure",
        "CUDNN_FE failure 11",
        "CUFFT failure",
        "CURAND failure",
        "is unavailable",
    ];
    // CUDA's libraries also refuse shapes in those words.
    const OF_THE_SHAPES: [&str; 4] = ["_NOT_SUPPORTED", "_BAD_PARAM", "InvalidConfiguration", "unsupported value"];
    let says = |words: &[&str]| words.iter().any(|words| message.contains(words));
    if says(&NO_MEMORY) {
        Failure::new(Code::ModelFailed, format!("{OUT_OF_MEMORY}: {message}"))
    } else if on_card && says(&OF_THE_CARD) && !says(&OF_THE_SHAPES) {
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

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_model_is_on_the_card_only_if_its_heavy_operators_are() {
        let verdict = |placed: &[(&str, bool)]| {
            cpu_does_the_work(&placed.iter().map(|(name, on_card)| (name.to_string(), *on_card)).collect::<Vec<_>>())
        };
        assert!(!verdict(&[("Shape", false), ("Gather", false), ("MatMul", true)]));
        assert!(!verdict(&[("Shape", false), ("Relu", true)]));
        assert!(verdict(&[
            ("Add", true),
            ("FusedMatMul", true),
            ("DynamicQuantizeMatMul", false),
            ("MatMulInteger", false)
        ]));
        assert!(verdict(&[("Cast", true), ("TreeEnsembleClassifier", false)]));
        assert!(verdict(&[("StringNormalizer", false)]));
    }

    #[test]
    fn errors_of_a_card_are_told_from_those_of_a_job() {
        for (message, out_of_memory, of_the_worker) in [
            ("CUDA failure 2: out of memory", true, false),
            ("CUBLAS failure 3: the resource allocation failed", true, false),
            ("CUDNN failure 4004: CUDNN_STATUS_INTERNAL_ERROR_DEVICE_ALLOCATION_FAILED", true, false),
            ("CUDNN failure 3000: CUDNN_STATUS_NOT_SUPPORTED", false, false),
            ("CUDA failure 700: an illegal memory access was encountered", false, true),
            ("CUDNN_FE failure 11: CUDNN_BACKEND_API_FAILED", false, true),
            ("Reshape: the input tensor cannot be reshaped", false, false),
        ] {
            let failure = blame(ort::ErrorCode::GenericFailure, message, true);
            assert_eq!((is_out_of_memory(&failure), failure.retryable), (out_of_memory, of_the_worker), "{message}");
        }
    }
}
