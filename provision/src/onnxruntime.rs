//! Finds or fetches the ONNX Runtime library. Microsoft's Python wheel holds it, and it needs no Python to run.

use std::env::consts::{ARCH, OS};
use std::fs::File;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, ensure};

use crate::child::output_of;
use crate::home::{Home, path_in};
use crate::{download, staging};

pub const LIBRARY_VARIABLE: &str = "ORT_DYLIB_PATH";
/// ONNX Runtime sends usage data to Microsoft unless this is `1` when it starts.
pub const NO_TELEMETRY_VARIABLE: &str = "ORT_DISABLE_TELEMETRY";
const VERSION: &str = "1.32.0";

struct Wheel {
    platform: &'static str,
    sha256: &'static str,
    library: String,
}

fn pinned_wheel() -> Option<Wheel> {
    let (platform, sha256) = match (OS, ARCH) {
        ("linux", "x86_64") => {
            ("manylinux_2_28_x86_64", "99e1074c4b2197accd5073052a465361be17b89c093b8ffb6e6bd8f986c52df8")
        }
        ("linux", "aarch64") => {
            ("manylinux_2_28_aarch64", "e36c187006e7a7c8b8d6d57f1a209dd63f52430dca6c282b177718ad6b841054")
        }
        ("macos", "aarch64") => {
            ("macosx_14_0_arm64", "d52510bbbcc880c13b826f7d75cdf33ac5cf0bb864d960000fc29ce73f0cb83e")
        }
        ("windows", "x86_64") => ("win_amd64", "efe7456952c243a05a53d5b8732953625144642c2f3989094277f6217f0c0c40"),
        _ => return None,
    };
    let library = match OS {
        "linux" => format!("libonnxruntime.so.{VERSION}"),
        "macos" => format!("libonnxruntime.{VERSION}.dylib"),
        _ => "onnxruntime.dll".to_owned(),
    };
    Some(Wheel { platform, sha256, library })
}

pub fn locate(home: &Home) -> anyhow::Result<PathBuf> {
    if let Some(given) = path_in(LIBRARY_VARIABLE) {
        ensure!(given.is_file(), "{LIBRARY_VARIABLE} is {}, which is not a file", given.display());
        return Ok(std::path::absolute(given)?);
    }
    let way_out = format!("name the library, version 1.24 or later, in {LIBRARY_VARIABLE}");
    let wheel =
        pinned_wheel().with_context(|| format!("no build of ONNX Runtime is pinned for {OS} on {ARCH}; {way_out}"))?;
    let target = home.programs().join(format!("onnxruntime-{VERSION}-cpu")).join(&wheel.library);
    staging::file_once(target, |scratch| {
        fetch(&wheel, scratch)
            .map_err(|error| anyhow::anyhow!("cannot get ONNX Runtime {VERSION}: {error:#}; or {way_out}"))
    })
}

fn fetch(wheel: &Wheel, scratch: &Path) -> anyhow::Result<PathBuf> {
    tracing::info!("downloading ONNX Runtime {VERSION} with pip, once");
    let mut download = pip().context("pip was not found; install it")?;
    download.args(["download", "--no-deps", "--only-binary=:all:", "--python-version=3.12", "--implementation=cp"]);
    download.args(["--platform", wheel.platform, &format!("onnxruntime=={VERSION}"), "--dest"]).arg(scratch);
    output_of(download.current_dir(scratch)).context("`pip download` failed")?;
    let archive = scratch.join(format!("onnxruntime-{VERSION}-cp312-cp312-{}.whl", wheel.platform));
    download::verify(&archive, "the wheel", wheel.sha256)?;
    let library = scratch.join(&wheel.library);
    let mut archive = zip::ZipArchive::new(File::open(archive)?)?;
    std::io::copy(&mut archive.by_name(&format!("onnxruntime/capi/{}", wheel.library))?, &mut File::create(&library)?)?;
    Ok(library)
}

fn pip() -> Option<Command> {
    // `-I` keeps a `pip.py` in the working folder from being run.
    let ways: [&[&str]; 4] = [&["pip3"], &["pip"], &["python3", "-I", "-m", "pip"], &["py", "-I", "-m", "pip"]];
    let command = |words: &[&str]| {
        let mut command = Command::new(words[0]);
        command.args(&words[1..]);
        command
    };
    ways.into_iter().find(|words| output_of(command(words).arg("--version")).is_ok()).map(command)
}
