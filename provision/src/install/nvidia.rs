//! NVIDIA's CUDA libraries, from NVIDIA's own wheels.

use std::path::PathBuf;

use anyhow::{Context, ensure};
use ortyard_shared::lane::Flavour;

use super::catalogue::{Artifact, Package};
use super::{Sources, archive};
use crate::Home;
use crate::platform::Platform;
use crate::staging::folder_once;

/// It exists only when it is whole.
pub fn folder(home: &Home, flavour: Flavour) -> PathBuf {
    home.programs().join(format!("nvidia-{flavour}"))
}

pub(super) fn wheels(platform: Platform, flavour: Flavour) -> anyhow::Result<Vec<Artifact>> {
    let wheels = Package::Nvidia(flavour).artifacts(platform);
    ensure!(!wheels.is_empty(), "--with-cuda needs the flavour cuda12 or cuda13, on Linux or Windows on x64");
    Ok(wheels)
}

pub fn install(home: &Home, flavour: Flavour, sources: &Sources) -> anyhow::Result<PathBuf> {
    let (wheels, target) = (wheels(Platform::current()?, flavour)?, folder(home, flavour));
    ensure!(sources.one_archive().is_none(), "NVIDIA's libraries are several wheels; give --from their folder");
    let made = folder_once(
        &target,
        || target.is_dir(),
        |scratch, ready| {
            for wheel in wheels {
                let (_, file) = sources.obtain(&[wheel], scratch)?;
                archive::extract(&file, ready, |path| {
                    let name = *path.last()?;
                    ((name.contains(".so.") || name.ends_with(".dll")) && !name.contains(".alt."))
                        .then(|| name.to_owned())
                })?;
                if file.starts_with(scratch) {
                    std::fs::remove_file(file)?;
                }
            }
            Ok(())
        },
    );
    made.map(|()| target).with_context(|| format!("cannot install NVIDIA's libraries for {flavour}"))
}
