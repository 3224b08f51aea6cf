use std::path::Path;
use std::process::Stdio;

use ortyard_provision::child::tie_to_parent;
use rustix::process::{Pid, Signal, kill_process, test_kill_process};
use serde_json::Value;
use tokio::io::{AsyncBufReadExt, BufReader};
use tokio::process::{Child, Command};
use tokio::sync::watch;

use super::soon;

pub const BINARY: &str = env!("CARGO_BIN_EXE_ortyard");

pub fn ortyard() -> Command {
    program(BINARY)
}

/// With a home that keeps its downloads between test runs, and none of the user's settings.
pub fn program(path: impl AsRef<std::ffi::OsStr>) -> Command {
    let mut command = Command::new(path);
    for (name, _) in std::env::vars_os() {
        if name.to_str().is_some_and(|name| {
            ["NATS_", "ORTYARD_", "OTEL_", "TRACEPARENT"].iter().any(|start| name.starts_with(start))
                && name != "ORTYARD_NATS_SERVER"
        }) {
            command.env_remove(name);
        }
    }
    // Most tests send one input many times, and mean each job to run.
    command.env("ORTYARD_FLAVOUR", "cpu").env("ORTYARD_CACHE", "off");
    command.env("ORTYARD_HOME", home()).env("ORT_DISABLE_TELEMETRY", "1").env("NATS_URL", "nats://127.0.0.1:1");
    tie_to_parent(command.stdin(Stdio::null()).stdout(Stdio::piped()).stderr(Stdio::piped()));
    command
}

pub fn home() -> std::path::PathBuf {
    Path::new(env!("CARGO_TARGET_TMPDIR")).join("home")
}

/// Free ports below those that the system hands out, so that one stays free while its server is down.
pub fn lasting_ports() -> impl Iterator<Item = u16> {
    let first = 20_000 + (std::process::id() % 1000) as u16 * 10;
    (first..32_000).filter(|port| std::net::TcpListener::bind(("127.0.0.1", *port)).is_ok())
}

pub fn signal(pid: u32, signal: Signal) {
    kill_process(Pid::from_raw(pid as i32).unwrap(), signal).unwrap();
}

pub fn is_running(pid: u32) -> bool {
    let zombie = std::fs::read_to_string(format!("/proc/{pid}/stat")).is_ok_and(|stat| stat.contains(") Z "));
    !zombie && test_kill_process(Pid::from_raw(pid as i32).unwrap()).is_ok()
}

/// In bytes, by its name in the process's status.
#[cfg(target_os = "linux")]
pub fn memory(pid: u32, name: &str) -> u64 {
    let status = std::fs::read_to_string(format!("/proc/{pid}/status")).unwrap();
    let line = status.lines().find(|line| line.starts_with(name)).unwrap();
    line.split_whitespace().nth(1).unwrap().parse::<u64>().unwrap() << 10
}

/// A command that has ended.
#[derive(Debug)]
pub struct Ran {
    pub code: i32,
    pub stdout: String,
    pub stderr: String,
}

impl Ran {
    pub async fn of(command: &mut Command) -> Self {
        let output = command.output().await.unwrap();
        let text = |bytes| String::from_utf8(bytes).unwrap();
        Self { code: output.status.code().unwrap(), stdout: text(output.stdout), stderr: text(output.stderr) }
    }

    #[track_caller]
    pub fn succeeded(self) -> String {
        assert_eq!(self.code, 0, "{self:?}");
        self.stdout
    }

    #[track_caller]
    pub fn json(self) -> Value {
        serde_json::from_str(&self.succeeded()).unwrap()
    }

    #[track_caller]
    pub fn fails_with(&self, words: &str) {
        assert!(self.code == 1 && self.stderr.contains(words), "{self:?}");
    }
}

pub fn json_lines(text: &str) -> Vec<Value> {
    text.lines().map(|line| serde_json::from_str(line).unwrap()).collect()
}

/// A command that has said it is ready. It is killed when dropped.
pub struct Daemon {
    child: Child,
    pub pid: u32,
    pub ready_line: String,
    log: watch::Receiver<Vec<String>>,
}

impl Daemon {
    pub fn spawn(command: &mut Command) -> Self {
        let mut child = command.spawn().unwrap();
        let (mut stderr, (lines, log)) =
            (BufReader::new(child.stderr.take().unwrap()).lines(), watch::channel(Vec::new()));
        tokio::spawn(async move {
            while let Ok(Some(line)) = stderr.next_line().await {
                eprintln!("{line}");
                lines.send_modify(|lines| lines.push(line));
            }
        });
        Self { pid: child.id().unwrap(), child, ready_line: String::new(), log }
    }

    pub async fn start(command: &mut Command) -> Self {
        Self::try_start(command).await.expect("it ended before it was ready")
    }

    pub async fn try_start(command: &mut Command) -> Option<Self> {
        let mut daemon = Self::spawn(command);
        let Some(ready_line) = BufReader::new(daemon.child.stdout.as_mut().unwrap()).lines().next_line().await.unwrap()
        else {
            while daemon.log.changed().await.is_ok() {}
            return None;
        };
        assert!(ready_line.contains("ready"), "{ready_line}");
        Some(Self { ready_line, ..daemon })
    }

    /// Waits for log line number `nth`, from 0, among those with `words`.
    pub async fn logged(&self, words: &str, nth: usize) -> String {
        let find = |lines: &Vec<String>| lines.iter().filter(|line| line.contains(words)).nth(nth).cloned();
        find(&soon(self.log.clone().wait_for(|lines| find(lines).is_some())).await.unwrap()).unwrap()
    }

    pub fn times_logged(&self, words: &str) -> usize {
        self.log.borrow().iter().filter(|line| line.contains(words)).count()
    }

    pub async fn logged_field(&self, words: &str, nth: usize, field: &str) -> String {
        self.logged(words, nth)
            .await
            .split(' ')
            .find_map(|word| word.strip_prefix(field)?.strip_prefix('='))
            .unwrap()
            .to_owned()
    }

    /// The pid of the nats-server that `up` started for the `nth` time, from 0.
    pub async fn nats_pid(&self, nth: usize) -> u32 {
        self.logged_field("nats-server started", nth, "pid").await.parse().unwrap()
    }

    pub async fn exit_code(&mut self) -> Option<i32> {
        soon(self.child.wait()).await.unwrap().code()
    }

    pub async fn stop(&mut self, how: Signal) -> Option<i32> {
        signal(self.pid, how);
        self.exit_code().await
    }
}

/// The CPU library in the tests' home. Blocks.
pub fn onnxruntime() -> std::path::PathBuf {
    ortyard_provision::install::onnxruntime::install(
        &ortyard_provision::Home::at(home()),
        ortyard_shared::lane::Flavour::Cpu,
        &Default::default(),
    )
    .unwrap()
}

/// Blocks.
pub fn nats_server() -> std::path::PathBuf {
    ortyard_provision::install::nats_server::locate(
        &ortyard_provision::Home::at(home()),
        &Default::default(),
        &ortyard_shared::connection::MIN_NATS_VERSION,
    )
    .unwrap()
}
