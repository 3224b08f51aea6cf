//! Flags that several commands share.

mod connect;
mod model;
mod roles;

use clap::Args;
use clap::builder::BoolishValueParser;
use ortyard_provision::install::Sources;

use ortyard_shared::client::Client;

use ortyard_shared::lane::{Flavour, FlavourWish, Priority};

use ortyard_shared::manifest::ModelInfo;

use ortyard_shared::options::{Options, Span, Switch};
use ortyard_shared::{Digest, Failure, JobId, Name};

pub use connect::{ConnectFlags, JOIN_VARIABLE, SECRET_VARIABLES, issued_in};
pub use model::ModelFlags;
pub use roles::{GraceFlag, HttpFlags, StoreFlags, WorkerFlags, slots_up_to};

#[derive(Args)]
#[command(next_help_heading = "Global options")]
pub struct Global {
    /// The URL of a folder with the archives of ONNX Runtime, CUDA and nats-server, tried first
    #[arg(long, global = true, env = "ORTYARD_MIRROR", hide_env_values = true, value_name = "URL")]
    mirror: Option<String>,
    /// Print JSON
    #[arg(long, global = true, env = "ORTYARD_JSON", value_parser = BoolishValueParser::new())]
    pub json: bool,
    #[command(flatten)]
    pub connect: ConnectFlags,
}

impl Global {
    pub fn sources(&self) -> Sources {
        Sources { mirror: self.mirror.clone().filter(|url| !url.is_empty()), ..Sources::default() }
    }

    pub async fn client(&self) -> anyhow::Result<Client> {
        Client::connect(&self.connect.settings()?).await
    }
}

#[derive(Args)]
pub struct FlavourFlag {
    /// The build of ONNX Runtime: cpu, cuda12 or cuda13 [default: the newest that works here]
    #[arg(long, env = "ORTYARD_FLAVOUR", default_value = "auto", hide_default_value = true, value_parser = flavour)]
    pub flavour: std::option::Option<Flavour>,
}

/// One of the words that the protocol has for a type, in any case.
pub fn keyword<T: serde::de::DeserializeOwned>(word: &str) -> Result<T, serde_json::Error> {
    serde_json::from_value(word.to_ascii_lowercase().into())
}

fn flavour(word: &str) -> Result<Option<Flavour>, Failure> {
    if matches!(&*word.trim().to_ascii_lowercase(), "" | "auto") { Ok(None) } else { word.parse().map(Some) }
}

#[derive(Args)]
#[command(next_help_heading = "Job options")]
pub struct JobFlags {
    /// high, normal or low
    #[arg(long, env = "ORTYARD_JOB_PRIORITY")]
    priority: Option<Priority>,
    /// A job's longest life, such as 30s or 10m [default: 7 days]
    #[arg(long, env = "ORTYARD_JOB_DEADLINE", value_name = "TIME")]
    deadline: Option<Span>,
    /// A job's longest single run
    #[arg(long, env = "ORTYARD_JOB_TIMEOUT", value_name = "TIME")]
    timeout: Option<Span>,
    /// The workers that may run it: any, gpu, cpu, cuda12 or cuda13
    #[arg(long, env = "ORTYARD_JOB_FLAVOUR")]
    flavour: Option<FlavourWish>,
    /// Run only on the workers of this pool
    #[arg(long, env = "ORTYARD_JOB_POOL", value_name = "NAME")]
    pool: Option<Name>,
    /// Run on exactly this version of the model, or fail
    #[arg(long, env = "ORTYARD_JOB_DIGEST")]
    digest: Option<Digest>,
    /// Neither read nor write the cache
    #[arg(long, env = "ORTYARD_JOB_NO_CACHE", value_parser = BoolishValueParser::new())]
    no_cache: bool,
    /// For a range: start when this job has ended, and leave out the frames that failed in it
    #[arg(long, value_name = "JOB")]
    after: Option<JobId>,
}

impl JobFlags {
    pub fn options(&self) -> Options {
        Options {
            priority: self.priority,
            deadline: self.deadline,
            timeout: self.timeout,
            flavour: self.flavour,
            pool: self.pool.clone(),
            digest: self.digest.clone(),
            cache: self.no_cache.then_some(Switch::Off),
            after_job: self.after.clone(),
            ..Options::default()
        }
    }

    /// For jobs that must not mix two versions of a model, nor fail because it is replaced.
    pub fn options_pinned_to(&self, model: &ModelInfo) -> Options {
        match self.digest {
            Some(_) => self.options(),
            None => Options { digest: Some(model.digest.clone()), superseded: Some(Switch::On), ..self.options() },
        }
    }

    /// A worker that can take these jobs, for a farm that has no other.
    pub fn own_worker(&self) -> WorkerFlags {
        let mut worker = WorkerFlags::from_environment();
        worker.pool = self.pool.clone();
        match self.flavour.unwrap_or_default() {
            FlavourWish::Any => {}
            FlavourWish::Gpu => worker.gpus.extend(worker.gpus.is_empty().then_some(0)),
            exact => worker.pinned.flavour = exact.to_string().parse().ok(),
        }
        worker
    }
}
