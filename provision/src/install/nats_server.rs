//! Finds or fetches the nats-server program.

use std::env::consts::EXE_SUFFIX;
use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, anyhow, ensure};
use ortyard_shared::connection::{Version, is_at_least};

use super::catalogue::Package;
use super::{Sources, archive};
use crate::child::output_of;
use crate::home::{Home, path_in};
use crate::platform::Platform;
use crate::{download, staging};

pub const NATS_SERVER_VARIABLE: &str = "ORTYARD_NATS_SERVER";

pub fn locate(home: &Home, sources: &Sources, least: &Version) -> anyhow::Result<PathBuf> {
    if let Some(given) = path_in(NATS_SERVER_VARIABLE) {
        check_version(&given, least)
            .with_context(|| format!("cannot use {NATS_SERVER_VARIABLE}={}", given.display()))?;
        return Ok(given);
    }
    let on_path = PathBuf::from("nats-server");
    if check_version(&on_path, least).is_ok() {
        return Ok(on_path);
    }
    install(home, sources).map_err(|error| {
        anyhow!("{error:#}\nPut nats-server {least} or later on PATH, or name it in {NATS_SERVER_VARIABLE}")
    })
}

pub fn install(home: &Home, sources: &Sources) -> anyhow::Result<PathBuf> {
    let target = home.programs().join(format!("nats-server-{}{EXE_SUFFIX}", Package::NatsServer.version()));
    staging::file_once(target, |scratch| {
        let program = scratch.join("program");
        match obtain(Platform::current().ok(), sources, scratch)? {
            Obtained::Program(built) => drop(fs::copy(built, &program)?),
            Obtained::Release(_, release) => {
                archive::extract(&release, scratch, |path| {
                    (path.last() == Some(&"nats-server")).then(|| "program".to_owned())
                })?;
            }
        }
        #[cfg(unix)]
        fs::set_permissions(&program, std::os::unix::fs::PermissionsExt::from_mode(0o755))?;
        Ok(program)
    })
}

pub(super) enum Obtained {
    /// The official archive: its name, and where it is.
    Release(&'static str, PathBuf),
    /// Built with Go, here or for a bundle.
    Program(PathBuf),
}

/// The name in a bundle of a program built with Go. Its hash is beside it, in `<name>.sha256`.
pub(super) fn built_name(platform: Platform) -> String {
    format!("nats-server-v{}-{platform}.bin", Package::NatsServer.version())
}

/// Without a `platform`, builds for this machine.
pub(super) fn obtain(platform: Option<Platform>, sources: &Sources, scratch: &Path) -> anyhow::Result<Obtained> {
    if let Some(built) = sources
        .folder()
        .zip(platform)
        .map(|(folder, platform)| folder.join(built_name(platform)))
        .filter(|built| built.is_file())
    {
        let verify = || download::verify(&built, fs::read_to_string(built.with_added_extension("sha256"))?.trim());
        return verify().with_context(|| format!("cannot use {}", built.display())).map(|()| Obtained::Program(built));
    }
    let releases = platform.map(|platform| Package::NatsServer.artifacts(platform)).unwrap_or_default();
    let not_released = match sources.obtain(&releases, scratch) {
        Ok((release, path)) => return Ok(Obtained::Release(release.file, path)),
        Err(error) => error.context("cannot get nats-server"),
    };
    if sources.from.is_some() {
        return Err(not_released);
    }
    tracing::info!(
        "building nats-server {} with Go, because its release is out of reach",
        Package::NatsServer.version()
    );
    build_with_go(platform, scratch)
        .map(Obtained::Program)
        .map_err(|not_built| anyhow!("{not_released:#}\n  `go install`: {not_built:#}"))
}

fn check_version(program: &Path, least: &Version) -> anyhow::Result<()> {
    let printed = output_of(Command::new(program).arg("--version"))?;
    let version = printed.trim().strip_prefix("nats-server: v").context("it is not nats-server")?;
    ensure!(is_at_least(version, least), "nats-server {version} is too old: ortyard needs {least} or later");
    Ok(())
}

fn build_with_go(platform: Option<Platform>, scratch: &Path) -> anyhow::Result<PathBuf> {
    // Go refuses GOBIN when it builds for another platform, so GOPATH is moved, but not its cache.
    let modules = output_of(Command::new("go").args(["env", "GOMODCACHE"]))?;
    let mut build = Command::new("go");
    build.arg("install").arg(format!("github.com/nats-io/nats-server/v2@v{}", Package::NatsServer.version()));
    build.env("GOPATH", scratch).env("GOBIN", "").env("GOMODCACHE", modules.trim()).env("CGO_ENABLED", "0");
    let target = platform.iter().flat_map(|platform| ["GOOS", "GOARCH"].into_iter().zip(platform.go));
    output_of(build.envs(target).current_dir(scratch))?;
    let mut built = scratch.join("bin");
    while built.is_dir() {
        built = built.read_dir()?.next().context("it built nothing")??.path();
    }
    Ok(built)
}
