//! A stand-in for NVIDIA's driver that lists two cards. Nothing can run on them.

use std::path::{Path, PathBuf};

const NVML: &str = r#"
#include <stdio.h>
typedef struct { unsigned version; unsigned long long total, reserved, free, used; } memory;
int nvmlInit_v2(void) { return 0; }
int nvmlShutdown(void) { return 0; }
int nvmlSystemGetDriverVersion(char *text, unsigned size) { snprintf(text, size, "580.65.06"); return 0; }
int nvmlDeviceGetCount_v2(unsigned *count) { *count = 2; return 0; }
int nvmlDeviceGetHandleByIndex_v2(unsigned index, long *card) { *card = index + 1; return 0; }
int nvmlDeviceGetName(long card, char *text, unsigned size) { snprintf(text, size, "Pretend"); return 0; }
int nvmlDeviceGetUUID(long card, char *text, unsigned size) { snprintf(text, size, "GPU-pretend%ld", card); return 0; }
int nvmlDeviceGetCudaComputeCapability(long card, int *major, int *minor) { *major = 9; *minor = 0; return 0; }
int nvmlDeviceGetMemoryInfo_v2(long card, memory *m) { m->total = 8ULL << 30; m->free = card == 1 ? 1 << 20 : 6ULL << 30; return 0; }
"#;

/// Returns a folder for `LD_LIBRARY_PATH`, which also has libraries with these names and nothing of use in them.
pub fn driver(parent: &Path, libraries: &[&str]) -> PathBuf {
    let source = super::write(parent, "driver/nvml.c", NVML);
    let (folder, nvml) = (source.parent().unwrap().to_owned(), source.with_file_name("libnvidia-ml.so.1"));
    assert!(
        std::process::Command::new("cc")
            .args(["-shared", "-fPIC", "-o"])
            .args([&nvml, &source])
            .status()
            .unwrap()
            .success()
    );
    libraries.iter().for_each(|name| _ = std::fs::copy(&nvml, folder.join(name)).unwrap());
    folder
}

pub const CUDA_13: [&str; 7] = [
    "libcuda.so.1",
    "libcudart.so.13",
    "libcublasLt.so.13",
    "libcublas.so.13",
    "libcurand.so.10",
    "libcufft.so.12",
    "libcudnn.so.9",
];
