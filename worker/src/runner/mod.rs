//! One runner process, and the worker's end of its pipes.

pub mod once;
mod process;

use std::io;
use std::sync::atomic::{AtomicU32, AtomicU64, AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, Mutex, OnceLock};
use std::time::Duration;

use bytes::{Bytes, BytesMut};
use futures_channel::mpsc as small_mpsc;
use futures_util::StreamExt;
use ortyard_shared::frames::{self, Batch, FromRunner, JobEvent, JobOrder, Ready, Ticket, ToRunner};

use ortyard_shared::limits::{HEARTBEAT, MAX_LOAD_TIME, MIB};
use ortyard_shared::trace::Context;
use ortyard_shared::{Code, Failure, QuickMap};
use tokio::io::{AsyncReadExt, AsyncWriteExt, BufWriter};
use tokio::process::{Child, ChildStdin, ChildStdout};
use tokio::sync::mpsc::{self, UnboundedReceiver, UnboundedSender};
use tokio::sync::{Notify, oneshot};
use tokio_util::sync::{CancellationToken, DropGuard};

/// A runner answers a ping at once, whatever its slots are doing. Pings are counted, not time,
/// because the worker may have been stopped too.
const UNANSWERED_PINGS: u32 = 10;

type Event = (JobEvent, Bytes);
/// Where a job's events go, and its span if it is traced. tokio's channel would allocate room for 32 of them.
type Follower = (small_mpsc::UnboundedSender<Event>, Option<Context>);
/// With the spans of its jobs that are traced.
type OnBatch = dyn Fn(Batch, Vec<Context>) + Send + Sync;

/// Its channels are bounded by the deliveries that the worker holds.
pub struct Runner {
    pub pid: u32,
    pub slots: usize,
    orders: UnboundedSender<(ToRunner, Bytes)>,
    jobs: Mutex<QuickMap<Ticket, Follower>>,
    on_batch: Box<OnBatch>,
    tickets: AtomicU64,
    width: AtomicUsize,
    busy_slots: AtomicUsize,
    silent_pings: AtomicU32,
    has_jobs: Notify,
    kill: CancellationToken,
    gone: CancellationToken,
    ready: OnceLock<Ready>,
    ending: OnceLock<Ending>,
}

#[derive(Clone)]
pub enum Ending {
    /// By its worker, so no job in it is to blame.
    Stopped,
    /// With its exit status or signal.
    Died(String),
}

/// For the operator only: `stderr` may quote any caller's input.
pub struct Death {
    pub pid: u32,
    pub status: String,
    pub stderr: String,
}

impl Runner {
    /// Starts a runner for one order, and returns ONNX Runtime's version.
    pub async fn ask(order: ToRunner) -> Result<String, Failure> {
        let runner = Self::start(order, Bytes::new(), Box::new(|_, _| {}), drop).await?;
        runner.stop().await;
        Ok(runner.ready().version.clone())
    }

    /// Starts a runner, and waits until it has carried out its `first` order.
    pub async fn start(
        first: ToRunner,
        payload: Bytes,
        on_batch: Box<OnBatch>,
        on_death: impl FnOnce(Death) + Send + 'static,
    ) -> Result<Arc<Self>, Failure> {
        let child = process::spawn(&first).map_err(|error| Failure::unavailable("start a runner", error))?;
        let ((orders, to_write), (loaded, outcome)) = (mpsc::unbounded_channel(), oneshot::channel());
        let slots = if let ToRunner::Load(order) = &first { order.slots } else { 0 };
        let runner = Arc::new(Self {
            pid: child.id().unwrap_or_default(),
            slots,
            orders,
            jobs: Mutex::default(),
            on_batch,
            tickets: AtomicU64::new(0),
            width: AtomicUsize::new(slots),
            busy_slots: AtomicUsize::new(0),
            silent_pings: AtomicU32::new(0),
            has_jobs: Notify::new(),
            kill: CancellationToken::new(),
            gone: CancellationToken::new(),
            ready: OnceLock::new(),
            ending: OnceLock::new(),
        });
        runner.order(first, payload);
        tokio::spawn(runner.clone().supervise(child, to_write, loaded, on_death));
        let unless_loaded = runner.stop_on_drop();
        let outcome = tokio::time::timeout(MAX_LOAD_TIME, outcome).await;
        let outcome = outcome
            .map_err(|_| Failure::unavailable("load the model", format!("a runner took over {MAX_LOAD_TIME:?}")))?;
        let Ok(outcome) = outcome else {
            runner.gone.cancelled().await;
            let (code, status) = match runner.ending() {
                // A kill comes from outside, usually for want of memory, and says nothing about the model.
                Ending::Died(status) if status.contains("SIGKILL") => (Code::Unavailable, status),
                Ending::Died(status) => (Code::RunnerCrashed, status),
                Ending::Stopped => unreachable!("nobody else knows of it yet"),
            };
            let message = format!(
                "the runner died while loading ({status}); check the model, the runtime and the worker's memory"
            );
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
        on_death: impl FnOnce(Death),
    ) {
        let writer = tokio::spawn(self.clone().write_orders(child.stdin.take().expect("stdin is piped"), orders));
        let log = tokio::spawn(process::relay(child.stderr.take().expect("stderr is piped")));
        let mut cause = String::new();
        let was_stopped = tokio::select! {
            biased;
            () = self.kill.cancelled() => true,
            read = self.read_events(child.stdout.take().expect("stdout is piped"), loaded) => {
                cause.extend(read.err().map(|error| format!("it could not be understood ({error}), ")));
                false
            }
            () = self.until_hung() => {
                cause = "it hung, ".to_owned();
                false
            }
        };
        // It fails only if the runner is gone already.
        let _ = child.start_kill();
        writer.abort();
        let status = cause + &child.wait().await.map_or_else(|error| error.to_string(), |status| status.to_string());
        // Something that it started may hold the pipe open.
        let stderr = tokio::time::timeout(HEARTBEAT / 4, log).await.ok().and_then(Result::ok).unwrap_or_default();
        self.ending.get_or_init(|| if was_stopped { Ending::Stopped } else { Ending::Died(status.clone()) });
        if !was_stopped {
            on_death(Death { pid: self.pid, status, stderr });
        }
        self.jobs.lock().unwrap().clear();
        self.gone.cancel();
    }

    /// An idle runner is not pinged, so that idle models cost nothing.
    async fn until_hung(&self) {
        let is_idle = || {
            self.ready.get().is_some() && self.jobs.lock().unwrap().is_empty() && self.silent_pings.load(Relaxed) == 0
        };
        loop {
            tokio::time::sleep(HEARTBEAT).await;
            if is_idle() {
                self.has_jobs.notified().await;
            } else if self.silent_pings.fetch_add(1, Relaxed) < UNANSWERED_PINGS {
                self.order(ToRunner::Ping, Bytes::new());
            } else {
                return;
            }
        }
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
                    FromRunner::Pong => {}
                    FromRunner::Batch(batch) => {
                        let traced = batch
                            .traced_jobs
                            .iter()
                            .filter_map(|ticket| self.jobs.lock().unwrap().get(ticket)?.1)
                            .collect();
                        (self.on_batch)(batch, traced);
                    }
                    FromRunner::Job(ticket, event) => {
                        if let Some((job, _)) = self.jobs.lock().unwrap().get(&ticket) {
                            let _ = job.unbounded_send((event, payload));
                        }
                    }
                }
            }
            if stdout.read_buf(&mut buffer).await? == 0 {
                return Ok(());
            }
            self.silent_pings.store(0, Relaxed);
        }
    }

    async fn write_orders(
        self: Arc<Self>,
        stdin: ChildStdin,
        mut orders: UnboundedReceiver<(ToRunner, Bytes)>,
    ) -> io::Result<()> {
        let (mut pipe, mut arrived, mut head) = (BufWriter::with_capacity(64 << 10, stdin), Vec::new(), Vec::new());
        while orders.recv_many(&mut arrived, 1024).await > 0 {
            for (order, payload) in arrived.drain(..) {
                frames::encode_head(&order, payload.len(), &mut head);
                pipe.write_all(&head).await?;
                for piece in payload.chunks(MIB) {
                    pipe.write_all(piece).await?;
                    // No pipe holds that much, so the runner is reading. A ping may be far behind.
                    if piece.len() == MIB {
                        self.silent_pings.store(0, Relaxed);
                    }
                }
            }
            pipe.flush().await?;
        }
        Ok(())
    }

    /// If the runner is gone, its jobs hear of that by their own channels.
    fn order(&self, order: ToRunner, payload: Bytes) {
        let _ = self.orders.send((order, payload));
    }

    pub fn send(self: &Arc<Self>, order: impl FnOnce(Ticket) -> JobOrder, span: Option<Context>, input: Bytes) -> Sent {
        let (ticket, (sender, events)) = (self.tickets.fetch_add(1, Relaxed), small_mpsc::unbounded());
        let mut jobs = self.jobs.lock().unwrap();
        if jobs.is_empty() {
            self.has_jobs.notify_one();
        }
        if self.ending.get().is_none() {
            jobs.insert(ticket, (sender, span));
        }
        self.order(ToRunner::Job(order(ticket)), input);
        Sent { runner: self.clone(), ticket, events }
    }

    pub fn set_width(&self, slots: usize) {
        if self.width.swap(slots, Relaxed) != slots {
            self.order(ToRunner::Width(slots), Bytes::new());
        }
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

    /// Ask only when it is gone.
    pub fn ending(&self) -> Ending {
        self.ending.get().expect("it is set before anyone hears of the end").clone()
    }

    pub fn busy_slots(&self) -> usize {
        self.busy_slots.load(Relaxed).min(self.slots)
    }

    pub fn stop_on_drop(&self) -> DropGuard {
        self.kill.clone().drop_guard()
    }

    pub async fn stop(&self) {
        self.kill.cancel();
        self.gone.cancelled().await;
    }
}

/// A job that a runner has.
pub struct Sent {
    pub runner: Arc<Runner>,
    ticket: Ticket,
    events: small_mpsc::UnboundedReceiver<Event>,
}

impl Sent {
    /// `None` if the runner has ended.
    pub async fn next(&mut self) -> Option<Event> {
        self.events.next().await
    }

    pub fn feed(&self, piece: Bytes) {
        self.runner.order(ToRunner::Feed(self.ticket), piece);
    }

    pub fn withdraw(&self) {
        self.runner.order(ToRunner::Withdraw(self.ticket), Bytes::new());
    }

    /// Returns when the job takes no slot any more. A run stops only between operators, so after
    /// `grace` the runner is killed.
    pub async fn cancel(mut self, grace: Duration) {
        self.runner.order(ToRunner::Cancel(self.ticket), Bytes::new());
        let is_over = |event| matches!(event, None | Some((JobEvent::Finished { .. } | JobEvent::Dropped, _)));
        if tokio::time::timeout(grace, async { while !is_over(self.events.next().await) {} }).await.is_err() {
            tracing::warn!(pid = self.runner.pid, "killing a runner that is still on a job that nobody waits for");
            self.runner.stop().await;
        }
    }
}

impl Drop for Sent {
    fn drop(&mut self) {
        self.runner.jobs.lock().unwrap().remove(&self.ticket);
    }
}
