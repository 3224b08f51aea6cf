//! A folder of everything that a node without internet needs.

use std::fs;
use std::path::{Path, PathBuf};

use anyhow::Context;
use ortyard_shared::Digest;
use ortyard_shared::lane::Flavour;

use super::catalogue::{Artifact, Package};
use super::nats_server::{self, Obtained, built_name};
use super::{Sources, nvidia, onnxruntime};
use crate::platform::Platform;
use crate::staging::Staging;
use crate::{Home, download};

/// Adds to `folder` the archives of a flavour, of the CPU flavour and of nats-server, and returns
/// their paths. They keep their published names, so the folder also serves as a mirror.
pub fn write(
    home: &Home,
    folder: &Path,
    platform: Platform,
    flavour: Flavour,
    with_cuda: bool,
    sources: &Sources,
) -> anyhow::Result<Vec<PathBuf>> {
    let mut wanted = vec![onnxruntime::builds(platform, Flavour::Cpu)?];
    if flavour != Flavour::Cpu {
        wanted.push(onnxruntime::builds(platform, flavour)?);
    }
    if with_cuda {
        wanted.extend(nvidia::wheels(platform, flavour)?.into_iter().map(|wheel| vec![wheel]));
    }
    fs::create_dir_all(folder).with_context(|| format!("cannot write to {}", folder.display()))?;
    let staging = Staging::begin(&home.programs().join("bundle"))?;
    let place = |from: &Path, name: &str| {
        let (unfinished, target) = (folder.join(format!("{name}.part")), folder.join(name));
        let copied = fs::copy(from, &unfinished).and_then(|_| fs::rename(&unfinished, &target));
        copied.with_context(|| format!("cannot write {}", target.display())).map(|()| target)
    };
    let mut written = Vec::new();
    for alternatives in wanted {
        let there =
            alternatives.iter().find(|artifact| download::verify(&folder.join(artifact.file), artifact.sha256).is_ok());
        written.push(match there {
            Some(artifact) => folder.join(artifact.file),
            None => sources
                .obtain(&alternatives, staging.scratch())
                .and_then(|(artifact, path)| place(&path, artifact.file))?,
        });
    }
    written.push(match nats_server::obtain(Some(platform), sources, staging.scratch())? {
        Obtained::Release(name, path) => place(&path, name)?,
        Obtained::Program(path) => {
            fs::write(folder.join(built_name(platform)).with_added_extension("sha256"), Digest::of_file(&path)?.hex())?;
            place(&path, &built_name(platform))?
        }
    });
    Ok(written)
}

/// The packages for this machine of which `sources` holds any file. `None` unless it is a folder
/// or one pinned archive.
pub fn contents(sources: &Sources) -> anyhow::Result<Option<Vec<Package>>> {
    let platform = Platform::current()?;
    let every = Flavour::ALL.into_iter().flat_map(|flavour| [Package::OnnxRuntime(flavour), Package::Nvidia(flavour)]);
    let holding = |holds: &dyn Fn(&Artifact) -> bool| -> Vec<Package> {
        every
            .clone()
            .chain([Package::NatsServer])
            .filter(|package| package.artifacts(platform).iter().any(holds))
            .collect()
    };
    let Some(folder) = sources.folder() else {
        let hash = sources.one_archive().and_then(|archive| Digest::of_file(archive.as_ref()).ok());
        return Ok(hash
            .map(|hash| holding(&|artifact| artifact.sha256 == hash.hex()))
            .filter(|found| !found.is_empty()));
    };
    let mut found = holding(&|artifact| folder.join(artifact.file).is_file());
    if !found.contains(&Package::NatsServer) && folder.join(built_name(platform)).is_file() {
        found.push(Package::NatsServer);
    }
    anyhow::ensure!(
        !found.is_empty(),
        "{} has no pinned archive for {platform}; fill it with `ortyard runtime bundle`",
        folder.display()
    );
    Ok(Some(found))
}
