//! One runner process, and the worker's end of its pipes.

use std::collections::HashMap;
use std::path::Path;
use std::process::Stdio;
use std::sync::atomic::{AtomicU64, AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, Mutex, OnceLock};
use std::time::Duration;
use std::{env, io};

use bytes::{Bytes, BytesMut};
use ortyard_provision::child::tie_to_parent;
use ortyard_provision::host::libraries::SEARCH_VARIABLE;
use ortyard_provision::install::onnxruntime::NO_TELEMETRY_VARIABLE;
use ortyard_shared::frames::{self, FromRunner, JobEvent, JobOrder, LoadOrder, Ready, Ticket, ToRunner};
use ortyard_shared::job::JobSpec;
use ortyard_shared::limits::MAX_LOAD_TIME;
use ortyard_shared::{Code, Failure};
use tokio::io::{AsyncReadExt, AsyncWriteExt, BufWriter};
use tokio::process::{Child, ChildStdin, ChildStdout, Command};
use tokio::sync::mpsc::{self, UnboundedReceiver, UnboundedSender};
use tokio::sync::oneshot;
use tokio_util::sync::CancellationToken;

type Event = (JobEvent, Bytes);

/// Its channels are bounded by the deliveries that the worker holds.
pub struct Runner {
    pub pid: u32,
    pub slots: usize,
    orders: UnboundedSender<(ToRunner, Bytes)>,
    jobs: Mutex<HashMap<Ticket, UnboundedSender<Event>>>,
    tickets: AtomicU64,
    busy_slots: AtomicUsize,
    kill: CancellationToken,
    gone: CancellationToken,
    ready: OnceLock<Ready>,
    ending: OnceLock<String>,
}

fn spawn(first: &ToRunner) -> io::Result<Child> {
    let program = env::current_exe()?;
    // This is the running version even after an upgrade has replaced the file.
    let mut command = Command::new(if cfg!(target_os = "linux") { Path::new("/proc/self/exe") } else { &program });
    #[cfg(unix)]
    command.arg0(&program);
    if let ToRunner::Trial(runtime) | ToRunner::Load(LoadOrder { runtime, .. }) = first
        && let Some(cuda) = &runtime.cuda
    {
        // By its UUID, because CUDA and NVML number cards differently.
        command.env("CUDA_VISIBLE_DEVICES", &cuda.card_uuid);
        let inherited = env::var_os(SEARCH_VARIABLE);
        let folders = cuda.search_first.iter().cloned().chain(inherited.iter().flat_map(env::split_paths));
        command.env(SEARCH_VARIABLE, env::join_paths(folders).map_err(io::Error::other)?);
    }
    tie_to_parent(command.arg("runner").env(NO_TELEMETRY_VARIABLE, "1").stdin(Stdio::piped()).stdout(Stdio::piped()));
    command.spawn()
}

impl Runner {
    /// Starts a runner for one order, and returns ONNX Runtime's version.
    pub async fn ask(order: ToRunner) -> Result<String, Failure> {
        let runner = Self::start(order, Bytes::new()).await?;
        runner.stop().await;
        Ok(runner.ready().version.clone())
    }

    /// Starts a runner, and waits until it has carried out its `first` order.
    pub async fn start(first: ToRunner, payload: Bytes) -> Result<Arc<Self>, Failure> {
        let child = spawn(&first).map_err(|error| Failure::unavailable("start a runner", error))?;
        let (orders, to_write) = mpsc::unbounded_channel();
        let runner = Arc::new(Self {
            pid: child.id().unwrap_or_default(),
            slots: if let ToRunner::Load(order) = &first { order.slots } else { 0 },
            orders,
            jobs: Mutex::default(),
            tickets: AtomicU64::new(0),
            busy_slots: AtomicUsize::new(0),
            kill: CancellationToken::new(),
            gone: CancellationToken::new(),
            ready: OnceLock::new(),
            ending: OnceLock::new(),
        });
        runner.order(first, payload);
        let (loaded, outcome) = oneshot::channel();
        tokio::spawn(runner.clone().supervise(child, to_write, loaded));
        let unless_loaded = runner.kill.clone().drop_guard();
        let outcome = tokio::time::timeout(MAX_LOAD_TIME, outcome).await;
        let outcome = outcome
            .map_err(|_| Failure::unavailable("load the model", format!("a runner took over {MAX_LOAD_TIME:?}")))?;
        let Ok(outcome) = outcome else {
            runner.gone.cancelled().await;
            let message = format!(
                "the runner died while loading ({}); check the model, the runtime and the worker's memory",
                runner.ending()
            );
            // A kill comes from outside, usually for want of memory, and says nothing about the model.
            let code = if runner.ending().contains("SIGKILL") { Code::Unavailable } else { Code::RunnerCrashed };
            return Err(Failure::new(code, message));
        };
        let ready = outcome?;
        runner.ready.get_or_init(|| ready);
        unless_loaded.disarm();
        Ok(runner)
    }

    async fn supervise(
        self: Arc<Self>,
        mut child: Child,
        orders: UnboundedReceiver<(ToRunner, Bytes)>,
        loaded: oneshot::Sender<Result<Ready, Failure>>,
    ) {
        let writer = tokio::spawn(write_orders(child.stdin.take().expect("stdin is piped"), orders));
        let read = self
            .kill
            .run_until_cancelled(self.read_events(child.stdout.take().expect("stdout is piped"), loaded))
            .await;
        if let Some(Err(error)) = read {
            tracing::error!(pid = self.pid, %error, "cannot read from a runner");
        }
        // It fails only if the runner is gone already.
        let _ = child.start_kill();
        writer.abort();
        let ending = child.wait().await.map_or_else(|error| error.to_string(), |status| status.to_string());
        if !self.kill.is_cancelled() && self.tickets.load(Relaxed) > 0 {
            tracing::warn!(pid = self.pid, ending, "a runner died");
        }
        self.ending.get_or_init(|| ending);
        self.jobs.lock().unwrap().clear();
        self.gone.cancel();
    }

    async fn read_events(
        &self,
        mut stdout: ChildStdout,
        loaded: oneshot::Sender<Result<Ready, Failure>>,
    ) -> io::Result<()> {
        let (mut buffer, mut loaded) = (BytesMut::new(), Some(loaded));
        loop {
            while let Some((message, payload)) = frames::decode(&mut buffer)? {
                match message {
                    FromRunner::Loaded(outcome) => drop(loaded.take().map(|loaded| loaded.send(outcome))),
                    FromRunner::BusySlots(count) => self.busy_slots.store(count, Relaxed),
                    FromRunner::Job(ticket, event) => {
                        drop(self.jobs.lock().unwrap().get(&ticket).map(|job| job.send((event, payload))))
                    }
                }
            }
            if stdout.read_buf(&mut buffer).await? == 0 {
                return Ok(());
            }
        }
    }

    /// If the runner is gone, its jobs hear of that by their own channels.
    fn order(&self, order: ToRunner, payload: Bytes) {
        let _ = self.orders.send((order, payload));
    }

    pub fn send(self: &Arc<Self>, rank: u8, spec: &JobSpec, input: Bytes) -> Sent {
        let (ticket, (sender, events)) = (self.tickets.fetch_add(1, Relaxed), mpsc::unbounded_channel());
        let mut jobs = self.jobs.lock().unwrap();
        if self.is_alive() {
            jobs.insert(ticket, sender);
        }
        let order = JobOrder {
            ticket,
            rank,
            chunks: spec.chunks,
            content_type: spec.content_type.clone(),
            accept: spec.accept.clone(),
        };
        self.order(ToRunner::Job(order), input);
        Sent { runner: self.clone(), ticket, events }
    }

    pub fn withdraw_all(&self) {
        self.jobs.lock().unwrap().keys().for_each(|&ticket| self.order(ToRunner::Withdraw(ticket), Bytes::new()));
    }

    pub fn ready(&self) -> &Ready {
        self.ready.get().expect("`start` returns only a runner that is ready")
    }

    pub fn is_alive(&self) -> bool {
        self.ending.get().is_none()
    }

    /// How the process ended.
    pub fn ending(&self) -> &str {
        self.ending.get().map_or("it has not ended", String::as_str)
    }

    pub fn busy_slots(&self) -> usize {
        self.busy_slots.load(Relaxed)
    }

    pub async fn stop(&self) {
        self.kill.cancel();
        self.gone.cancelled().await;
    }
}

async fn write_orders(stdin: ChildStdin, mut orders: UnboundedReceiver<(ToRunner, Bytes)>) -> io::Result<()> {
    let (mut pipe, mut arrived, mut head) = (BufWriter::with_capacity(64 << 10, stdin), Vec::new(), Vec::new());
    while orders.recv_many(&mut arrived, 1024).await > 0 {
        for (order, payload) in arrived.drain(..) {
            frames::encode_head(&order, payload.len(), &mut head);
            pipe.write_all(&head).await?;
            pipe.write_all(&payload).await?;
        }
        pipe.flush().await?;
    }
    Ok(())
}

/// A job that a runner has.
pub struct Sent {
    runner: Arc<Runner>,
    ticket: Ticket,
    events: UnboundedReceiver<Event>,
}

impl Sent {
    /// `None` if the runner has died.
    pub async fn next(&mut self) -> Option<Event> {
        self.events.recv().await
    }

    pub fn withdraw(&self) {
        self.runner.order(ToRunner::Withdraw(self.ticket), Bytes::new());
    }

    pub async fn kill_frozen_runner(&self) {
        tracing::warn!(pid = self.runner.pid, "killing a runner that does not answer");
        self.runner.stop().await;
    }

    /// Only a dead process surely stops a run.
    pub async fn kill_unless_finished_in(&mut self, grace: Duration) {
        let finished =
            async { while !matches!(self.events.recv().await, None | Some((JobEvent::Finished { .. }, _))) {} };
        if tokio::time::timeout(grace, finished).await.is_err() {
            tracing::warn!(pid = self.runner.pid, "killing a runner that is still on a job past its time");
            self.runner.stop().await;
        }
    }
}

impl Drop for Sent {
    fn drop(&mut self) {
        self.runner.jobs.lock().unwrap().remove(&self.ticket);
    }
}
