//! What this machine has. Nothing here writes, downloads, or makes a CUDA context.

pub mod cards;
pub mod libraries;
pub mod memory;

use std::collections::BTreeMap;
use std::path::PathBuf;

use ortyard_shared::lane::Flavour;

use crate::Home;
use crate::install::{nvidia, onnxruntime};
use crate::platform::Platform;
use cards::Gpus;
use libraries::Finder;

/// All that the choice of a flavour depends on.
#[derive(Clone, Debug)]
pub struct Host {
    pub platform: String,
    pub gpus: Gpus,
    /// `CUDA_VISIBLE_DEVICES`
    pub visible_devices: Option<String>,
    /// `ORT_DYLIB_PATH`
    pub given_library: Option<PathBuf>,
    /// For each CUDA flavour, the libraries that it needs, in the order to load them.
    pub cuda_libraries: BTreeMap<Flavour, Vec<CudaLibrary>>,
}

#[derive(Clone, Debug)]
pub struct CudaLibrary {
    /// The same in every flavour and on every platform, such as `cublas`.
    pub id: &'static str,
    pub file: &'static str,
    pub found: Option<PathBuf>,
}

impl Host {
    pub fn probe(home: &Home) -> Self {
        let finder = Finder::new();
        let locate = |flavour: Flavour| {
            let installed = nvidia::folder(home, flavour);
            let needed = libraries::needed_by(flavour, cfg!(windows)).into_iter();
            (
                flavour,
                needed.map(|(id, file)| CudaLibrary { id, file, found: finder.find(file, &[&installed]) }).collect(),
            )
        };
        Self {
            platform: Platform::current_name(),
            gpus: cards::probe(),
            visible_devices: std::env::var("CUDA_VISIBLE_DEVICES").ok(),
            given_library: onnxruntime::given_library(),
            cuda_libraries: [Flavour::Cuda12, Flavour::Cuda13].map(locate).into(),
        }
    }
}
