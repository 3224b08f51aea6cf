//! The builds of ONNX Runtime, each flavour in a folder of its own.

use std::path::{Path, PathBuf};

use anyhow::{Context, ensure};
use ortyard_shared::lane::Flavour;

use super::catalogue::{Artifact, Package};
use super::{Sources, archive};
use crate::home::{Home, path_in};
use crate::platform::{Platform, System};
use crate::staging::folder_once;

pub const LIBRARY_VARIABLE: &str = "ORT_DYLIB_PATH";
/// ONNX Runtime sends usage data to Microsoft unless this is `1` when it starts.
pub const NO_TELEMETRY_VARIABLE: &str = "ORT_DISABLE_TELEMETRY";

/// The user's own library, which is used as it is.
pub fn given_library() -> Option<PathBuf> {
    path_in(LIBRARY_VARIABLE).map(|path| std::path::absolute(&path).unwrap_or(path))
}

/// The main library, then the providers that it looks for beside itself.
pub fn file_names(system: System, flavour: Flavour) -> Vec<String> {
    let stems = ["onnxruntime", "onnxruntime_providers_shared", "onnxruntime_providers_cuda"];
    let name = |stem: &&str| match system {
        System::Linux => format!("lib{stem}.so"),
        System::Macos => format!("lib{stem}.dylib"),
        System::Windows => format!("{stem}.dll"),
    };
    stems[..if flavour == Flavour::Cpu { 1 } else { 3 }].iter().map(name).collect()
}

pub fn builds(platform: Platform, flavour: Flavour) -> anyhow::Result<Vec<Artifact>> {
    let builds = Package::OnnxRuntime(flavour).artifacts(platform);
    ensure!(
        !builds.is_empty(),
        "there is no {flavour} build of ONNX Runtime for {platform}; CUDA is for Linux and Windows on x64"
    );
    Ok(builds)
}

fn folder(home: &Home, flavour: Flavour) -> PathBuf {
    home.programs().join(format!("onnxruntime-{}-{flavour}", Package::OnnxRuntime(flavour).version()))
}

/// The main library, if the flavour is installed.
pub fn installed(home: &Home, flavour: Flavour) -> Option<PathBuf> {
    let (folder, names) = (folder(home, flavour), file_names(Platform::current().ok()?.system, flavour));
    names.iter().all(|name| folder.join(name).is_file()).then(|| folder.join(&names[0]))
}

/// Returns the main library. An archive that the user names replaces what is there.
pub fn install(home: &Home, flavour: Flavour, sources: &Sources) -> anyhow::Result<PathBuf> {
    let platform =
        Platform::current().map_err(|error| anyhow::anyhow!("{error}; {LIBRARY_VARIABLE} may name your own"))?;
    let builds = builds(platform, flavour)?;
    let is_there = || sources.one_archive().is_none() && installed(home, flavour).is_some();
    let made = folder_once(&folder(home, flavour), is_there, |scratch, ready| {
        unpack(&sources.obtain(&builds, scratch)?.1, ready, platform, flavour)
    });
    made.with_context(|| format!("cannot install ONNX Runtime {} ({flavour})", builds[0].version))?;
    installed(home, flavour).context("ONNX Runtime was removed while it was being installed")
}

fn unpack(archive: &Path, folder: &Path, platform: Platform, flavour: Flavour) -> anyhow::Result<()> {
    let names = file_names(platform.system, flavour);
    archive::extract(archive, folder, |path| {
        let (file, folders) = path.split_last()?;
        let other_platform = folders.first() == Some(&"runtimes") && folders.get(1) != Some(&platform.nuget);
        let beside_the_point = folders.iter().any(|folder| folder.starts_with("test") || folder.ends_with(".dSYM"));
        // libonnxruntime.so.1.32.0 and libonnxruntime.1.32.0.dylib lose their versions.
        let unversioned = file.split('.').filter(|part| part.parse::<u32>().is_err()).collect::<Vec<_>>().join(".");
        Some(unversioned).filter(|name| names.contains(name) && !other_platform && !beside_the_point)
    })?;
    let missing: Vec<&str> = names.iter().map(String::as_str).filter(|name| !folder.join(name).is_file()).collect();
    ensure!(missing.is_empty(), "the archive has no {}", missing.join(" or "));
    Ok(())
}
