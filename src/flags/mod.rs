//! Flags that several commands share.

mod roles;

use std::num::NonZeroUsize;
use std::path::PathBuf;

use clap::Args;
use clap::builder::BoolishValueParser;
use ortyard_provision::install::Sources;
use ortyard_runner::capability::embed::Pooling;
use ortyard_runner::describe::Wishes;
use ortyard_shared::client::Client;
use ortyard_shared::connection::ConnectSettings;
use ortyard_shared::lane::{Flavour, FlavourWish, Priority};

use ortyard_shared::manifest::ModelInfo;
use ortyard_shared::names::DEFAULT_PREFIX;
use ortyard_shared::options::{Options, Span, Switch};
use ortyard_shared::{Digest, Failure, Name};

pub use roles::{GraceFlag, StoreFlags, WorkerFlags, slots_up_to};

#[derive(Args)]
#[command(next_help_heading = "Global options")]
pub struct Global {
    /// The NATS server, or several with commas between them
    #[arg(
        long,
        global = true,
        env = "NATS_URL",
        hide_env_values = true,
        default_value = "nats://127.0.0.1:4222",
        value_name = "URL"
    )]
    server: String,
    /// A NATS credentials file
    #[arg(long, global = true, env = "NATS_CREDS", value_name = "FILE")]
    creds: Option<PathBuf>,
    /// The certificate authority that signed the server's certificate
    #[arg(long, global = true, env = "NATS_CA", value_name = "FILE")]
    tls_ca: Option<PathBuf>,
    /// Replaces _INBOX in reply subjects
    #[arg(long, global = true, env = "NATS_INBOX_PREFIX", value_name = "SUBJECT")]
    inbox_prefix: Option<String>,
    /// Starts the farm's subjects, streams and buckets, so that farms can share a server
    #[arg(long, global = true, env = "ORTYARD_PREFIX", default_value = DEFAULT_PREFIX, value_name = "NAME")]
    pub prefix: Name,
    /// The URL of a folder with the archives of ONNX Runtime, CUDA and nats-server, tried first
    #[arg(long, global = true, env = "ORTYARD_MIRROR", hide_env_values = true, value_name = "URL")]
    mirror: Option<String>,
    /// Print JSON
    #[arg(long, global = true, env = "ORTYARD_JSON", value_parser = BoolishValueParser::new())]
    pub json: bool,
}

impl Global {
    pub fn connect_settings(&self) -> ConnectSettings {
        ConnectSettings {
            server: self.server.clone(),
            prefix: self.prefix.clone(),
            creds: self.creds.clone(),
            tls_ca: self.tls_ca.clone(),
            inbox_prefix: self.inbox_prefix.clone(),
        }
    }

    pub fn sources(&self) -> Sources {
        Sources { mirror: self.mirror.clone().filter(|url| !url.is_empty()), ..Sources::default() }
    }

    pub async fn client(&self) -> anyhow::Result<Client> {
        Client::connect(&self.connect_settings()).await
    }
}

#[derive(Args)]
pub struct FlavourFlag {
    /// The build of ONNX Runtime: cpu, cuda12 or cuda13 [default: the newest that works here]
    #[arg(long, env = "ORTYARD_FLAVOUR", default_value = "auto", hide_default_value = true, value_parser = flavour)]
    pub flavour: std::option::Option<Flavour>,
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

/// These describe one model, so unlike settings they have no environment form.
#[derive(Args, Default, PartialEq)]
#[command(next_help_heading = "Model options, where detection is not enough")]
pub struct ModelFlags {
    /// The graph, among the source's files [default: onnx/model.onnx, model.onnx, or the only one]
    #[arg(long)]
    file: Option<String>,
    /// embed, rerank, classify or tensor
    #[arg(long, value_name = "NAME")]
    capability: Option<Name>,
    /// embed: mean, cls, max, last, or graph if the graph pools by itself
    #[arg(long)]
    pooling: Option<Pooling>,
    /// The most tokens that the model reads
    #[arg(long, value_name = "N")]
    max_tokens: Option<NonZeroUsize>,
    /// embed: put before each text of the kind query, such as "query: " [default: from the model's files]
    #[arg(long, value_name = "TEXT")]
    query_prefix: Option<String>,
    /// embed: the same for the kind passage
    #[arg(long, value_name = "TEXT")]
    passage_prefix: Option<String>,
    /// tensor: the model's rows are independent, so jobs of one shape may share a run
    #[arg(long)]
    batch_rows: bool,
    /// Let GPUs use TF32, which is faster and less precise
    #[arg(long)]
    allow_tf32: bool,
}

impl ModelFlags {
    pub fn wishes(&self) -> Wishes {
        Wishes {
            file: self.file.clone(),
            capability: self.capability.clone(),
            pooling: self.pooling,
            max_tokens: self.max_tokens.map(NonZeroUsize::get),
            query_prefix: self.query_prefix.clone(),
            passage_prefix: self.passage_prefix.clone(),
            batch_rows: self.batch_rows,
            allow_tf32: self.allow_tf32,
        }
    }
}
