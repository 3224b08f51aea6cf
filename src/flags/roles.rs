//! The settings of a worker and of a coordinator, which `up` has too.

use std::env;
use std::net::IpAddr;
use std::path::{Path, PathBuf};

use anyhow::Context;
use bytesize::ByteSize;
use clap::builder::RangedU64ValueParser;
use clap::{Args, Parser};
use ortyard_coordinator::{CacheSettings, HttpSettings, Retention, RoomSettings};
use ortyard_provision::choice::Wish;
use ortyard_shared::Name;
use ortyard_shared::cache::CacheBackend;
use ortyard_shared::capability::is_absolute;
use ortyard_shared::frames::PathRules;
use ortyard_shared::limits::*;
use ortyard_shared::options::Span;
use ortyard_worker::ModelSettings;

use super::FlavourFlag;

pub fn slots_up_to(most: usize) -> RangedU64ValueParser<usize> {
    RangedU64ValueParser::new().range(1..=most as u64)
}

#[derive(Parser)]
pub struct WorkerFlags {
    #[command(flatten)]
    pub pinned: FlavourFlag,
    /// Use only this card, counted from 0 among the visible ones; may be repeated [default: all]
    #[arg(long = "gpu", env = "ORTYARD_GPU", value_name = "I", value_delimiter = ',')]
    pub(super) gpus: Vec<u32>,
    /// Model runs at a time [default: one for each core, or two for each card]
    #[arg(long, env = "ORTYARD_SLOTS", value_name = "N", value_parser = slots_up_to(MAX_SLOTS))]
    pub slots: Option<usize>,
    /// Limit one model to 1 to 16 of the slots; may be repeated
    #[arg(long, env = "ORTYARD_MODEL_SLOTS", value_name = "NAME=N", value_delimiter = ',', value_parser = model_slots)]
    model_slots: Vec<(Name, usize)>,
    /// Also take the jobs that ask for this pool
    #[arg(long, env = "ORTYARD_POOL", value_name = "NAME")]
    pub pool: Option<Name>,
    /// Keep this model loaded; may be repeated
    #[arg(long, env = "ORTYARD_PRELOAD", value_name = "NAME", value_delimiter = ',')]
    preload: Vec<Name>,
    /// The main memory that loaded models may take, such as 4GiB [default: what is free]
    #[arg(long, env = "ORTYARD_MEMORY", value_name = "SIZE")]
    memory: Option<ByteSize>,
    /// Unload a model that has had no job for this long
    #[arg(long, env = "ORTYARD_UNLOAD_AFTER", value_name = "TIME", default_value_t = Span(DEFAULT_UNLOAD_AFTER))]
    unload_after: Span,
    /// Let jobs read and write files in this folder; may be repeated [default: none] [env: ORTYARD_ALLOW_PATH, like PATH]
    #[arg(long, value_name = "FOLDER")]
    pub allow_path: Vec<PathBuf>,
    /// Open what jobs name under FROM under TO; may be repeated [env: ORTYARD_PATH_MAP, with ; between]
    #[arg(long, value_name = "FROM=TO", value_parser = path_map)]
    path_map: Vec<(String, PathBuf)>,
}

fn path_map(text: &str) -> anyhow::Result<(String, PathBuf)> {
    // A drive is a folder too.
    match text.split_once('=').filter(|(from, _)| !from.is_empty() && is_absolute(&format!("{from}/"))) {
        Some((from, to)) => Ok((from.to_owned(), std::path::absolute(to)?)),
        None => anyhow::bail!("write a folder's absolute path in jobs and its path here, such as /show=/mnt/show"),
    }
}

fn model_slots(text: &str) -> anyhow::Result<(Name, usize)> {
    match text.split_once('=').map(|(name, slots)| (name.trim(), slots.trim().parse())) {
        Some((name, Ok(slots @ 1..=MAX_MODEL_SLOTS))) => Ok((name.parse()?, slots)),
        _ => anyhow::bail!("write a model's name and 1 to {MAX_MODEL_SLOTS} slots, such as my-model=2"),
    }
}

impl WorkerFlags {
    pub fn from_environment() -> Self {
        Self::parse_from(["ortyard"])
    }

    pub fn wish(&self) -> Wish {
        Wish { flavour: self.pinned.flavour, gpus: self.gpus.clone(), ..Wish::default() }
    }

    /// For each of the `workers` in this process, which share its memory.
    pub fn model_settings(&self, workers: usize) -> anyhow::Result<ModelSettings> {
        Ok(ModelSettings {
            paths: self.path_rules()?,
            memory: self.memory.map(|size| size.as_u64() / workers as u64),
            unload_after: self.unload_after.0,
            preload: self.preload.clone(),
            slots: self.model_slots.iter().cloned().collect(),
        })
    }

    /// clap would split a flag's own value as it does a variable's, and so allow a folder that nobody named.
    fn path_rules(&self) -> anyhow::Result<PathRules> {
        let (mut roots, mut maps) = (self.allow_path.clone(), self.path_map.clone());
        if roots.is_empty() {
            roots = env::split_paths(&env::var_os("ORTYARD_ALLOW_PATH").unwrap_or_default())
                .filter(|root| root != Path::new(""))
                .collect();
        }
        if maps.is_empty() {
            let given = env::var("ORTYARD_PATH_MAP").unwrap_or_default();
            maps = given
                .split(';')
                .filter(|map| !map.is_empty())
                .map(path_map)
                .collect::<Result<_, _>>()
                .context("ORTYARD_PATH_MAP")?;
        }
        let roots: Vec<PathBuf> = roots.iter().map(std::path::absolute).collect::<Result<_, _>>()?;
        for root in &roots {
            anyhow::ensure!(
                root.to_str().is_some(),
                "the name of {} is not UTF-8, so no job could give it",
                root.display()
            );
            if !root.is_dir() {
                tracing::warn!(folder = %root.display(), "an allowed folder is not there yet");
            }
        }
        Ok(PathRules { roots, maps })
    }
}

#[derive(Args)]
pub struct StoreFlags {
    /// Remove a job this long after it has finished
    #[arg(long, env = "ORTYARD_KEEP_FOR", value_name = "TIME", default_value_t = Span(DEFAULT_KEEP_FOR))]
    keep_for: Span,
    /// Keep at most this many finished jobs
    #[arg(long, env = "ORTYARD_KEEP_JOBS", value_name = "N", default_value_t = DEFAULT_KEEP_JOBS)]
    keep_jobs: u64,
    /// Refuse submitted jobs while this many have no result
    #[arg(long, env = "ORTYARD_MAX_QUEUED", value_name = "N", default_value_t = DEFAULT_MAX_QUEUED)]
    max_queued: u64,
    /// What the NATS server may store, such as 500GiB; jobs are refused in time [default: the account's limit, or up's disk]
    #[arg(long, env = "ORTYARD_MAX_STORE", value_name = "SIZE")]
    max_store: Option<ByteSize>,
    /// Where answers are cached: memory, in this coordinator; nats, shared by all; or off
    #[arg(long, env = "ORTYARD_CACHE", value_name = "WHERE", default_value_t = CacheBackend::Memory)]
    cache: CacheBackend,
    /// The most that the cache holds
    #[arg(long, env = "ORTYARD_CACHE_SIZE", value_name = "SIZE", default_value_t = ByteSize(DEFAULT_CACHE_BYTES))]
    cache_size: ByteSize,
}

impl StoreFlags {
    /// For a farm that is thrown away, whatever the environment says of lasting ones.
    pub fn plain() -> Self {
        Self {
            keep_for: Span(DEFAULT_KEEP_FOR),
            keep_jobs: DEFAULT_KEEP_JOBS,
            max_queued: DEFAULT_MAX_QUEUED,
            max_store: None,
            cache: CacheBackend::Memory,
            cache_size: ByteSize(DEFAULT_CACHE_BYTES),
        }
    }

    pub fn cache(&self) -> CacheSettings {
        let max_bytes = self.cache_size.as_u64();
        CacheSettings { backend: if max_bytes == 0 { CacheBackend::Off } else { self.cache }, max_bytes }
    }

    pub fn retention(&self) -> Retention {
        Retention { keep_for: self.keep_for.0, keep_jobs: self.keep_jobs }
    }

    /// `folder` is the server's, if it is on this machine.
    pub fn room(&self, folder: Option<PathBuf>) -> RoomSettings {
        RoomSettings { max_queued: self.max_queued, max_store: self.max_store.map(|size| size.as_u64()), folder }
    }
}

#[derive(Args)]
pub struct GraceFlag {
    /// How long running jobs get to finish after SIGTERM or Ctrl-C
    #[arg(long, env = "ORTYARD_GRACE", value_name = "TIME", default_value_t = Span(DEFAULT_GRACE))]
    pub grace: Span,
}

#[derive(Args)]
pub struct HttpFlags {
    /// Serve the dashboard, the HTTP API, /metrics, /healthz and /readyz on this port
    #[arg(long, env = "ORTYARD_HTTP_PORT", value_name = "N")]
    http_port: Option<u16>,
    /// The address for that. Beyond loopback it needs a token
    #[arg(long, env = "ORTYARD_HTTP_LISTEN", value_name = "IP", default_value = "127.0.0.1", requires = "http_port")]
    http_listen: IpAddr,
    /// The bearer token that HTTP then asks for. Other users can see arguments, so set the variable
    #[arg(long, env = "ORTYARD_HTTP_TOKEN", hide_env_values = true, value_name = "SECRET")]
    http_token: Option<String>,
}

impl HttpFlags {
    pub fn settings(&self) -> anyhow::Result<Option<HttpSettings>> {
        let token = self.http_token.clone().filter(|token| !token.is_empty());
        let settings = self.http_port.map(|port| HttpSettings { address: (self.http_listen, port).into(), token });
        settings.iter().try_for_each(HttpSettings::check).map(|()| settings)
    }
}
