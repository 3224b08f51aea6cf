use std::path::PathBuf;

use anyhow::Context;
use clap::{Args, Subcommand};
use ortyard_provision::Home;
use ortyard_provision::choice::{Wish, choose, newest_for_hardware};
use ortyard_provision::host::Host;
use ortyard_provision::install::catalogue::Package;
use ortyard_provision::install::{Sources, bundle, nats_server, nvidia, onnxruntime};
use ortyard_provision::platform::Platform;
use ortyard_shared::Digest;
use ortyard_shared::lane::Flavour;
use serde::Serialize;
use serde_json::json;

use crate::flags::{FlavourFlag, Global};
use crate::print;

#[derive(Subcommand)]
pub enum Runtime {
    /// Install a flavour now, rather than when a worker first needs it
    Install(Install),
    /// List the flavours for this machine, and which are installed
    List,
    /// Fill a folder with all that a node without internet needs, for `runtime install --from`
    Bundle {
        folder: PathBuf,
        /// The node's platform and flavour, such as linux-x64-cuda13 or windows-arm64-cpu
        #[arg(long = "for", value_name = "PLATFORM-FLAVOUR", value_parser = target)]
        target: (Platform, Flavour),
        /// Add NVIDIA's CUDA libraries
        #[arg(long)]
        with_cuda: bool,
    },
}

#[derive(Args)]
pub struct Install {
    #[command(flatten)]
    pinned: FlavourFlag,
    /// Also install NVIDIA's CUDA libraries, so that the node needs only the driver
    #[arg(long)]
    with_cuda: bool,
    /// Use only this archive or folder of archives, given as a path or a URL. Without --flavour, all that a folder holds is installed
    #[arg(long, value_name = "PATH")]
    from: Option<String>,
    /// The hash of an archive of your own in --from
    #[arg(long, requires = "from", conflicts_with = "with_cuda", value_name = "HEX")]
    sha256: Option<Digest>,
}

fn target(text: &str) -> anyhow::Result<(Platform, Flavour)> {
    let (platform, flavour) = text.rsplit_once('-').context("write it as in linux-x64-cuda13")?;
    let flavour = flavour.parse()?;
    Ok((platform.parse()?, flavour))
}

impl Runtime {
    pub fn execute(self, global: &Global) -> anyhow::Result<()> {
        let home = Home::from_environment()?;
        let paths = match self {
            Self::List => return list(global, &home),
            Self::Install(install) => install.execute(&home, global.sources())?,
            Self::Bundle { folder, target: (platform, flavour), with_cuda } => {
                bundle::write(&home, &folder, platform, flavour, with_cuda, &global.sources())?
            }
        };
        match global.json {
            true => print::json(&json!({"paths": paths.iter().map(|path| path.to_string_lossy()).collect::<Vec<_>>()})),
            false => paths.iter().try_for_each(|path| print::line(path.display())),
        }
    }
}

impl Install {
    fn execute(self, home: &Home, usual: Sources) -> anyhow::Result<Vec<PathBuf>> {
        let sources = Sources { from: self.from.clone(), sha256: self.sha256.clone(), ..usual };
        let install = |package| match package {
            Package::OnnxRuntime(flavour) => onnxruntime::install(home, flavour, &sources),
            Package::Nvidia(flavour) => nvidia::install(home, flavour, &sources),
            Package::NatsServer => nats_server::install(home, &sources),
        };
        self.packages(home, &sources)?.into_iter().map(install).collect()
    }

    fn packages(&self, home: &Home, sources: &Sources) -> anyhow::Result<Vec<Package>> {
        let offered = bundle::contents(sources)?;
        let flavours: Vec<Flavour> = match (self.pinned.flavour, &offered) {
            (Some(pinned), _) => vec![pinned],
            (None, Some(offered)) => {
                Flavour::ALL.into_iter().filter(|&flavour| offered.contains(&Package::OnnxRuntime(flavour))).collect()
            }
            (None, None) if self.with_cuda => {
                vec![
                    newest_for_hardware(&Host::probe(home))
                        .context("no GPU here suits a CUDA flavour; name one with --flavour")?,
                ]
            }
            (None, None) => vec![choose(&Host::probe(home), &Wish::default()).map_err(anyhow::Error::msg)?.flavour],
        };
        let is_offered = |package: &Package| offered.as_ref().is_some_and(|offered| offered.contains(package));
        let cuda = flavours.iter().filter(|&&flavour| flavour != Flavour::Cpu).map(|&flavour| Package::Nvidia(flavour));
        let cuda: Vec<Package> = cuda.filter(|package| self.with_cuda || is_offered(package)).collect();
        anyhow::ensure!(!self.with_cuda || !cuda.is_empty(), "--with-cuda needs the flavour cuda12 or cuda13");
        Ok(flavours
            .into_iter()
            .map(Package::OnnxRuntime)
            .chain(cuda)
            .chain(Some(Package::NatsServer).filter(is_offered))
            .collect())
    }
}

#[derive(Serialize)]
struct Listed {
    flavour: Flavour,
    version: &'static str,
    installed: bool,
    with_cuda: bool,
    path: Option<String>,
}

fn list(global: &Global, home: &Home) -> anyhow::Result<()> {
    let platform = Platform::current()?;
    let listed = |flavour| {
        let (version, path) =
            (onnxruntime::builds(platform, flavour).ok()?[0].version, onnxruntime::installed(home, flavour));
        let with_cuda = nvidia::folder(home, flavour).is_dir();
        Some(Listed {
            flavour,
            version,
            installed: path.is_some(),
            with_cuda,
            path: path.map(|path| path.display().to_string()),
        })
    };
    let runtimes: Vec<Listed> = Flavour::ALL.into_iter().filter_map(listed).collect();
    if global.json {
        return print::json(&json!({"platform": platform.to_string(), "runtimes": runtimes}));
    }
    let row = |Listed { flavour, version, with_cuda, path, .. }| {
        let cuda = if with_cuda { "installed" } else { "-" };
        [flavour.to_string(), version.to_owned(), cuda.to_owned(), path.unwrap_or_else(|| "not installed".to_owned())]
    };
    print::table(Some(["FLAVOUR", "VERSION", "CUDA LIBRARIES", "LIBRARY"]), runtimes.into_iter().map(row))
}
