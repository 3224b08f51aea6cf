//! A file for each command.

mod access;
mod bench;
mod cache;
mod collect;
mod coordinator;
mod doctor;
mod frames;
mod health;
mod job;
mod model;
mod orders;
mod run;
mod runtime;
mod status;
mod streaming;
mod submit;
mod up;
pub mod worker;

use clap::{CommandFactory, Subcommand};
use ortyard_shared::operator::Order;
use ortyard_shared::{Code, Failure, trace};

use crate::flags::Global;

#[derive(Subcommand)]
pub enum Command {
    /// Run files through a model, and write the results in input order
    Run(Box<run::Run>),
    /// Store jobs for the files, and print their ids
    Submit(Box<submit::Submit>),
    /// List, follow, cancel, retry and delete submitted jobs
    #[command(subcommand)]
    Job(job::Job),
    /// Add, list, show, load, unload and remove models
    #[command(subcommand)]
    Model(model::Model),
    /// Show the farm, its workers and its queues
    Status {
        /// Show this worker, or those of this host, with the last words of their runners. For operators
        worker: Option<String>,
        /// Show it again each second, until Ctrl-C
        #[arg(long)]
        watch: bool,
    },
    /// Succeed if a coordinator answers, for the health checks of containers
    Health(health::Health),
    /// Look at the cache of answers, or empty it
    #[command(subcommand)]
    Cache(cache::Cache),
    /// Stop a worker taking jobs, and free its device when they are done
    Drain(orders::Drain),
    /// Let a worker take jobs again
    Resume(orders::Target),
    /// Start NATS, a coordinator and a worker on this machine
    Up(up::Up),
    /// Start a coordinator on any NATS server
    Coordinator(coordinator::CoordinatorFlags),
    /// Start a worker on any NATS server
    Worker(worker::WorkerCommand),
    /// Print the line that joins a node, or a user, to the farm of `up --listen` on this machine
    Credentials(access::CredentialsCommand),
    /// Print the subjects to grant a role on a NATS server of your own
    Permissions(access::RoleArgument),
    /// Check this machine, the farm and a model, and change nothing
    Doctor(doctor::Doctor),
    /// Install, list and bundle builds of ONNX Runtime
    #[command(subcommand)]
    Runtime(runtime::Runtime),
    /// Measure a model's throughput and latency through NATS
    Bench(bench::Bench),
    /// Print the script that completes commands and flags in a shell
    Completions { shell: clap_complete::Shell },
    /// The child process of a worker
    #[command(hide = true)]
    Runner,
}

fn print_completions(shell: clap_complete::Shell) -> anyhow::Result<()> {
    let mut script = Vec::new();
    clap_complete::generate(shell, &mut crate::Arguments::command(), "ortyard", &mut script);
    crate::print::line(String::from_utf8(script)?)
}

impl Command {
    pub fn log_level(&self) -> &'static str {
        match self {
            Self::Up(_) | Self::Coordinator(_) | Self::Worker(_) | Self::Runner => "info",
            // It reports what the others would log.
            Self::Doctor(_) => "off",
            _ => "warn,ortyard_provision=info,ortyard_provision::nats_process=warn",
        }
    }

    pub fn execute(self, global: &Global) -> anyhow::Result<()> {
        match self {
            Self::Runner => return ortyard_runner::serve(),
            Self::Runtime(runtime) => return runtime.execute(global),
            Self::Credentials(command) => return command.execute(global),
            Self::Completions { shell } => return print_completions(shell),
            Self::Permissions(role) => return access::permissions(global, role),
            _ => {}
        }
        let sends_jobs = match &self {
            Self::Run(_) => Some("run"),
            Self::Submit(_) => Some("submit"),
            Self::Job(job::Job::Retry { .. }) => Some("job retry"),
            _ => None,
        };
        // A variable that is meant for other programs must not keep this one from its work.
        if (sends_jobs.is_some() || matches!(self, Self::Up(_) | Self::Coordinator(_) | Self::Worker(_)))
            && let Err(error) = trace::start()
        {
            tracing::warn!("no traces are sent: {error:#}");
        }
        let span = sends_jobs.and_then(trace::begin_command);
        if let Some((span, viewer)) = span.as_ref().filter(|span| span.own.is_sampled).zip(trace::viewer_url()) {
            eprintln!("trace: {viewer}{}", span.own.trace_id());
        }
        // One thread: this process only moves bytes, and the cores belong to the runners.
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
        let outcome = runtime.block_on(async {
            match self {
                Self::Run(run) => run.execute(global).await,
                Self::Submit(submit) => submit.execute(global).await,
                Self::Job(job) => job.execute(global).await,
                Self::Model(model) => model.execute(global).await,
                Self::Status { worker, watch } => status::execute(global, worker.as_deref(), watch).await,
                Self::Health(health) => health.execute(global).await,
                Self::Cache(cache) => cache.execute(global).await,
                Self::Drain(drain) => drain.execute(global).await,
                Self::Resume(target) => {
                    orders::execute(global, &global.client().await?, Some(&target.worker), Order::Resume).await
                }
                Self::Up(up) => up.execute(global).await,
                Self::Coordinator(flags) => coordinator::execute(global, flags).await,
                Self::Worker(flags) => worker::execute(global, flags).await,
                Self::Doctor(doctor) => doctor.execute(global).await,
                Self::Bench(bench) => bench.execute(global).await,
                Self::Runner
                | Self::Runtime(_)
                | Self::Credentials(_)
                | Self::Permissions(_)
                | Self::Completions { .. } => {
                    unreachable!("they only block")
                }
            }
        });
        // An interrupted download need not be waited for.
        runtime.shutdown_background();
        let failure = outcome
            .as_ref()
            .err()
            .map(|error| error.downcast_ref().map_or(Code::Other, |failure: &Failure| failure.code));
        span.into_iter().for_each(|span| span.failed_if(failure).send());
        trace::flush();
        outcome
    }
}
