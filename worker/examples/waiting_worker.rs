//! For `benches/scale.py`: a real worker with one slot, whose runner only waits `WAIT_MS` for each job.

use std::collections::VecDeque;
use std::io::{self, Read, Write};
use std::sync::{Condvar, Mutex};
use std::time::Duration;

use bytes::BytesMut;
use ortyard_provision::Home;
use ortyard_shared::clock::Timestamp;
use ortyard_shared::connection::{ConnectSettings, Connection};
use ortyard_shared::frames::{self, FromRunner, JobEvent, OutputKind, Ready, Runtime, Stages, Ticket, ToRunner};
use ortyard_shared::lane::Flavour;
use ortyard_shared::limits::DEFAULT_UNLOAD_AFTER;
use ortyard_worker::device::Device;
use ortyard_worker::{ModelSettings, Worker, WorkerSettings};

static WAITING: Mutex<VecDeque<Ticket>> = Mutex::new(VecDeque::new());
static ARRIVED: Condvar = Condvar::new();

fn main() -> anyhow::Result<()> {
    if std::env::args().nth(1).as_deref() == Some("runner") {
        return take_orders(Duration::from_millis(std::env::var("WAIT_MS")?.parse()?));
    }
    let device = Device {
        flavour: Flavour::Cpu,
        reason: "it only waits".into(),
        gpu_problem: None,
        card: None,
        runtime: Runtime { library: Default::default(), cuda: None },
        runtime_version: String::new(),
    };
    let models = ModelSettings {
        paths: Default::default(),
        memory: None,
        unload_after: DEFAULT_UNLOAD_AFTER,
        preload: Vec::new(),
        slots: Default::default(),
    };
    let settings = WorkerSettings {
        home: Home::from_environment()?,
        device,
        slots: Some(1),
        pool: None,
        models,
        shortcut: Default::default(),
    };
    tokio::runtime::Builder::new_current_thread().enable_all().build()?.block_on(async {
        let farm = Connection::open(&ConnectSettings::new(std::env::var("NATS_URL")?), "worker").await?;
        let _worker = Worker::start(farm, settings).await?;
        println!("ready");
        std::future::pending().await
    })
}

fn send(message: &FromRunner, payload: &[u8]) {
    let (mut frame, mut worker) = (Vec::new(), io::stdout().lock());
    frames::encode_head(message, payload.len(), &mut frame);
    worker.write_all(&[&frame, payload].concat()).and_then(|()| worker.flush()).expect("the worker is gone");
}

fn take_orders(wait: Duration) -> anyhow::Result<()> {
    std::thread::spawn(move || run_jobs(wait));
    let (mut buffer, mut bytes) = (BytesMut::new(), [0; 4096]);
    while let read @ 1.. = io::stdin().read(&mut bytes)? {
        buffer.extend_from_slice(&bytes[..read]);
        while let Some((order, _)) = frames::decode(&mut buffer)? {
            let mut waiting = WAITING.lock().unwrap();
            match order {
                ToRunner::Load(_) => {
                    send(&FromRunner::Loaded(Ok(Ready { runs_on_cpu: true, ..Ready::default() })), &[])
                }
                ToRunner::Ping => send(&FromRunner::Pong, &[]),
                ToRunner::Job(job) => waiting.push_back(job.ticket),
                ToRunner::Withdraw(ticket) | ToRunner::Cancel(ticket) if waiting.contains(&ticket) => {
                    waiting.retain(|other| *other != ticket);
                    send(&FromRunner::Job(ticket, JobEvent::Dropped), &[]);
                }
                _ => {}
            }
            ARRIVED.notify_one();
        }
    }
    Ok(())
}

fn run_jobs(wait: Duration) {
    loop {
        let next = ARRIVED.wait_while(WAITING.lock().unwrap(), |waiting| waiting.is_empty()).unwrap().pop_front();
        let (ticket, began) = (next.expect("it was waited for"), Timestamp::now());
        send(&FromRunner::Job(ticket, JobEvent::Started), &[]);
        std::thread::sleep(wait);
        let stages = Stages { read: [began; 2], run: [began, Timestamp::now()], done: Timestamp::now() };
        let finished = JobEvent::Finished {
            outcome: Ok(OutputKind::Json),
            may_be_cached: false,
            run_time: wait,
            slot_time: wait,
            stages,
        };
        send(&FromRunner::Job(ticket, finished), br#"{"outputs":[]}"#);
    }
}
