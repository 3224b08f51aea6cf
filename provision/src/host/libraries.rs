//! Finds shared libraries where the loader would, without loading them.

use std::collections::HashMap;
use std::env;
use std::fs::File;
use std::path::{Path, PathBuf};
use std::process::Command;

use object::Object;
use ortyard_shared::lane::Flavour;

use crate::child::output_of;
use crate::home::path_in;

/// The variable with the folders that the loader searches first.
pub const SEARCH_VARIABLE: &str = if cfg!(windows) { "PATH" } else { "LD_LIBRARY_PATH" };

/// An id, then the file for CUDA 12 and 13 on Linux, and for CUDA 12 and 13 on Windows. ONNX Runtime
/// 1.32 starts without cuFFT and cuDNN, but then fails on the models that need them.
const CUDA_LIBRARIES: [(&str, [&str; 4]); 7] = [
    ("driver", ["libcuda.so.1", "libcuda.so.1", "nvcuda.dll", "nvcuda.dll"]),
    ("cudart", ["libcudart.so.12", "libcudart.so.13", "cudart64_12.dll", "cudart64_13.dll"]),
    ("cublaslt", ["libcublasLt.so.12", "libcublasLt.so.13", "cublasLt64_12.dll", "cublasLt64_13.dll"]),
    ("cublas", ["libcublas.so.12", "libcublas.so.13", "cublas64_12.dll", "cublas64_13.dll"]),
    ("curand", ["libcurand.so.10", "libcurand.so.10", "curand64_10.dll", "curand64_10.dll"]),
    ("cufft", ["libcufft.so.11", "libcufft.so.12", "cufft64_11.dll", "cufft64_12.dll"]),
    ("cudnn", ["libcudnn.so.9", "libcudnn.so.9", "cudnn64_9.dll", "cudnn64_9.dll"]),
];

/// The id and file of each library, in the order to load them.
pub fn needed_by(flavour: Flavour, windows: bool) -> [(&'static str, &'static str); 7] {
    CUDA_LIBRARIES.map(|(id, files)| (id, files[2 * usize::from(windows) + usize::from(flavour == Flavour::Cuda13)]))
}

pub struct Finder {
    first: Vec<PathBuf>,
    cached: HashMap<String, PathBuf>,
    last: Vec<PathBuf>,
}

impl Finder {
    pub(super) fn new() -> Self {
        let listing = ["/sbin/ldconfig", "ldconfig"]
            .into_iter()
            .find_map(|program| output_of(Command::new(program).arg("-p")).ok());
        let mut cached = HashMap::new();
        // A line is `name (libc6,x86-64) => path`; 32-bit libraries have no `64` in the brackets.
        for (described, path) in
            listing.iter().flat_map(|listing| listing.lines()).filter_map(|line| line.split_once(" => "))
        {
            if let Some((name, _)) = described.trim().split_once(" (").filter(|(_, kind)| kind.contains("64")) {
                cached.entry(name.to_owned()).or_insert_with(|| path.into());
            }
        }
        let toolkits = ["CUDA_HOME", "CUDA_PATH"].into_iter().filter_map(path_in);
        let toolkits =
            toolkits.chain(["/usr/local/cuda", "/usr/local/cuda-13", "/usr/local/cuda-12"].map(PathBuf::from));
        let mut last: Vec<PathBuf> = ["/lib64", "/usr/lib64", "/lib", "/usr/lib"].map(PathBuf::from).into();
        last.extend(toolkits.flat_map(|root| ["lib64", "bin", "bin/x64"].map(|folder| root.join(folder))));
        Self {
            first: env::split_paths(&env::var_os(SEARCH_VARIABLE).unwrap_or_default())
                .filter(|folder| folder.is_absolute())
                .collect(),
            cached,
            last,
        }
    }

    pub fn find(&self, file: &str, preferred: &[&Path]) -> Option<PathBuf> {
        let first =
            preferred.iter().copied().chain(self.first.iter().map(PathBuf::as_path)).map(|folder| folder.join(file));
        first
            .chain(self.cached.get(file).cloned())
            .chain(self.last.iter().map(|folder| folder.join(file)))
            .find(|path| path.is_file())
    }
}

/// The libraries that `library` is linked with and that are in none of `preferred` or the usual places.
pub fn missing_links(library: &Path, preferred: &[&Path]) -> anyhow::Result<Vec<String>> {
    let (finder, reader, mut missing) = (Finder::new(), object::ReadCache::new(File::open(library)?), Vec::new());
    for import in object::File::parse(&reader)?.import_libraries()? {
        let name = String::from_utf8_lossy(import?.name()).into_owned();
        // Windows' API sets and macOS's system libraries are not files.
        if !name.starts_with("api-ms-") && !name.starts_with('/') && finder.find(&name, preferred).is_none() {
            missing.push(name);
        }
    }
    Ok(missing)
}
