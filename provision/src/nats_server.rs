//! Finds or fetches the nats-server program.

use std::env::consts::{ARCH, EXE_SUFFIX, OS};
use std::fs::File;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, bail, ensure};
use ortyard_shared::connection::{MIN_NATS_VERSION, is_new_enough};

use crate::child::output_of;
use crate::home::{Home, path_in};
use crate::{download, staging};

pub const NATS_SERVER_VARIABLE: &str = "ORTYARD_NATS_SERVER";
const VERSION: &str = "2.15.3";
const RELEASES: &str = "https://github.com/nats-io/nats-server/releases/download";

/// The official release for this machine: its platform's name and its SHA-256.
fn pinned_release() -> Option<(&'static str, &'static str)> {
    match (OS, ARCH) {
        ("linux", "x86_64") => {
            Some(("linux-amd64", "32e18c1e78d7ef4f86e483070eef3abb2647c3d4d67e29668077c7ad81da0797"))
        }
        ("linux", "aarch64") => {
            Some(("linux-arm64", "4a2088b3ec7103bf79d6484f55e80ab5d10204811d9ae6f7a33e8544d98dd45d"))
        }
        _ => None,
    }
}

pub fn locate(home: &Home) -> anyhow::Result<PathBuf> {
    if let Some(given) = path_in(NATS_SERVER_VARIABLE) {
        check_version(&given).with_context(|| format!("cannot use {NATS_SERVER_VARIABLE}={}", given.display()))?;
        return Ok(given);
    }
    let on_path = PathBuf::from("nats-server");
    if check_version(&on_path).is_ok() {
        return Ok(on_path);
    }
    staging::file_once(home.programs().join(format!("nats-server-{VERSION}{EXE_SUFFIX}")), |scratch| {
        let not_released = match fetch_release(scratch) {
            Ok(program) => return Ok(program),
            Err(error) => error,
        };
        tracing::info!("building nats-server {VERSION} with Go, once, because its release is out of reach");
        build_with_go(scratch).or_else(|not_built| {
            bail!(
                "cannot get nats-server: the release: {not_released:#}; `go install`: {not_built:#}. Put nats-server \
                 {MIN_NATS_VERSION} or later on PATH, or name it in {NATS_SERVER_VARIABLE}"
            )
        })
    })
}

fn check_version(program: &Path) -> anyhow::Result<()> {
    let printed = output_of(Command::new(program).arg("--version"))?;
    let version = printed.trim().strip_prefix("nats-server: v").context("it is not nats-server")?;
    ensure!(is_new_enough(version), "nats-server {version} is too old: ortyard needs {MIN_NATS_VERSION} or later");
    Ok(())
}

fn fetch_release(scratch: &Path) -> anyhow::Result<PathBuf> {
    let (platform, sha256) = pinned_release().with_context(|| format!("none is pinned for {OS} on {ARCH}"))?;
    unpack_release(&format!("{RELEASES}/v{VERSION}/nats-server-v{VERSION}-{platform}.tar.gz"), sha256, scratch)
}

fn unpack_release(url: &str, sha256: &str, scratch: &Path) -> anyhow::Result<PathBuf> {
    let (archive, program) = (scratch.join("release.tar.gz"), scratch.join("nats-server"));
    download::save(download::client()?.get(url).send()?.error_for_status()?, "nats-server", &archive)?;
    download::verify(&archive, "the archive", sha256)?;
    for entry in tar::Archive::new(flate2::read::GzDecoder::new(File::open(archive)?)).entries()? {
        let mut entry = entry?;
        if entry.header().entry_type().is_file() && entry.path()?.ends_with("nats-server") {
            entry.unpack(&program)?;
            return Ok(program);
        }
    }
    bail!("the archive has no nats-server")
}

fn build_with_go(scratch: &Path) -> anyhow::Result<PathBuf> {
    let module = format!("github.com/nats-io/nats-server/v2@v{VERSION}");
    output_of(
        Command::new("go")
            .args(["install", &module])
            .env("GOBIN", scratch)
            .env("CGO_ENABLED", "0")
            .current_dir(scratch),
    )?;
    Ok(scratch.join(format!("nats-server{EXE_SUFFIX}")))
}

#[cfg(test)]
mod tests {
    use std::io::{BufRead, BufReader, Write};
    use std::net::TcpListener;

    use ortyard_shared::Digest;

    use super::*;

    fn archive(name: &str) -> Vec<u8> {
        let mut builder = tar::Builder::new(flate2::write::GzEncoder::new(Vec::new(), Default::default()));
        let mut header = tar::Header::new_gnu();
        header.set_size(7);
        header.set_mode(0o755);
        builder.append_data(&mut header, name, &b"program"[..]).unwrap();
        builder.into_inner().unwrap().finish().unwrap()
    }

    fn unpack(served: Vec<u8>, pinned: &[u8]) -> anyhow::Result<String> {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let url = format!("http://{}/release.tar.gz", listener.local_addr().unwrap());
        std::thread::spawn(move || {
            let (mut socket, _) = listener.accept().unwrap();
            BufReader::new(&socket).lines().find(|line| line.as_ref().unwrap().is_empty());
            write!(socket, "HTTP/1.1 200 OK\r\nContent-Length: {}\r\n\r\n", served.len()).unwrap();
            socket.write_all(&served).unwrap();
        });
        let scratch = tempfile::tempdir().unwrap();
        Ok(std::fs::read_to_string(unpack_release(&url, Digest::of(pinned).hex(), scratch.path())?)?)
    }

    #[test]
    fn a_release_is_used_only_if_it_has_the_pinned_hash() {
        let (good, other) = (archive("nats-server-v2-linux-amd64/nats-server"), archive("nats-server-v2/README.md"));
        assert_eq!(unpack(good.clone(), &good).unwrap(), "program");
        assert!(unpack(good, &other).unwrap_err().to_string().contains("SHA-256"));
        assert!(unpack(other.clone(), &other).unwrap_err().to_string().contains("has no nats-server"));
    }
}
