//! A nats-server child on loopback that is started again if it dies.

use std::fs::{self, File, TryLockError};
use std::path::{Path, PathBuf};
use std::process::Stdio;
use std::time::Duration;

use anyhow::{Context, bail};
use tokio::io::{AsyncBufReadExt, BufReader};
use tokio::process::{Child, Command};

use crate::child::tie_to_parent;

/// A client cannot see how a server syncs, but it can see this name.
pub const SYNCED_SERVER_NAME: &str = "ortyard-up";
const RESTART_TRIES: u32 = 10;
const RESTART_PAUSE: Duration = Duration::from_millis(500);
#[cfg(unix)]
const STOP_GRACE: Duration = Duration::from_secs(10);

pub struct NatsSettings {
    pub program: PathBuf,
    /// 0 picks a free one.
    pub port: u16,
    pub data: PathBuf,
    /// Makes it a throwaway server, which takes only this token and does not sync its disk.
    pub private_token: Option<String>,
}

pub struct NatsProcess {
    settings: NatsSettings,
    child: Child,
    _data_lock: File,
}

impl NatsProcess {
    /// Returns once the server takes connections.
    pub async fn start(mut settings: NatsSettings) -> anyhow::Result<Self> {
        let data_lock = claim(&settings.data)?;
        let (sync, access) = match &settings.private_token {
            Some(token) => ("2m", format!("authorization {{ token: \"{token}\" }}\n")),
            None => ("always", format!("server_name: {SYNCED_SERVER_NAME}\n")),
        };
        let config =
            format!("max_payload: 8MB\nmax_pending: 256MB\njetstream {{ sync_interval: \"{sync}\" }}\n{access}");
        fs::write(settings.data.join(CONFIG_FILE), config).context("cannot write the settings of nats-server")?;
        let child;
        (child, settings.port) = launch(&settings).await?;
        Ok(Self { settings, child, _data_lock: data_lock })
    }

    pub fn port(&self) -> u16 {
        self.settings.port
    }

    /// Returns only when the server has died and cannot be started again.
    pub async fn keep_alive(&mut self) -> anyhow::Error {
        loop {
            let status = self.child.wait().await.map_or_else(|error| error.to_string(), |status| status.to_string());
            tracing::warn!(status, "nats-server stopped; starting it again");
            for tries in 1.. {
                match launch(&self.settings).await {
                    Ok((child, _)) => {
                        self.child = child;
                        break;
                    }
                    Err(error) if tries == RESTART_TRIES => return error,
                    Err(_) => tokio::time::sleep(RESTART_PAUSE).await,
                }
            }
        }
    }

    pub async fn stop(mut self) {
        #[cfg(unix)]
        if let Some(pid) = self.child.id().and_then(|pid| rustix::process::Pid::from_raw(pid as i32))
            && rustix::process::kill_process(pid, rustix::process::Signal::TERM).is_ok()
            && tokio::time::timeout(STOP_GRACE, self.child.wait()).await.is_ok()
        {
            return;
        }
        // It fails only if the server is gone already.
        let _ = self.child.kill().await;
    }
}

const CONFIG_FILE: &str = "nats-server.conf";

/// Two servers on one folder would corrupt it. The folder holds users' inputs, so it is the owner's alone.
fn claim(data: &Path) -> anyhow::Result<File> {
    let mut folder = fs::DirBuilder::new();
    #[cfg(unix)]
    std::os::unix::fs::DirBuilderExt::mode(&mut folder, 0o700);
    let lock = folder.recursive(true).create(data).and_then(|()| File::create(data.join("lock")));
    let lock = lock.with_context(|| format!("cannot use the data folder {}", data.display()))?;
    match lock.try_lock() {
        Err(TryLockError::WouldBlock) => {
            bail!("another `ortyard up` is using {}; stop it, or give --data-dir", data.display())
        }
        locked => Ok(locked.map(|()| lock)?),
    }
}

async fn launch(settings: &NatsSettings) -> anyhow::Result<(Child, u16)> {
    let port = if settings.port == 0 { "-1".to_owned() } else { settings.port.to_string() };
    let mut command = Command::new(&settings.program);
    command.args(["--addr", "127.0.0.1", "--port", &port, "--jetstream", "--store_dir"]).arg(&settings.data);
    command.arg("--config").arg(settings.data.join(CONFIG_FILE));
    tie_to_parent(command.stdin(Stdio::null()).stdout(Stdio::null()).stderr(Stdio::piped()));
    let mut child = command.spawn().with_context(|| format!("cannot start {}", settings.program.display()))?;
    let mut log = BufReader::new(child.stderr.take().expect("stderr is piped")).split(b'\n');
    let (mut port, mut last_line) = (None, String::new());
    while let Some(line) = log.next_segment().await? {
        last_line = String::from_utf8_lossy(&line).trim_end().to_owned();
        if let Some((_, listening)) = last_line.split_once("Listening for client connections on 127.0.0.1:") {
            port = listening.parse().ok();
        } else if let Some(port) = port.filter(|_| last_line.ends_with("Server is ready")) {
            tracing::info!(pid = child.id(), port, "nats-server started");
            tokio::spawn(async move {
                while let Ok(Some(line)) = log.next_segment().await {
                    relay(&String::from_utf8_lossy(&line));
                }
            });
            return Ok((child, port));
        } else {
            relay(&last_line);
        }
    }
    let cause = last_line.rsplit("[FTL] ").next().unwrap_or_default();
    let hint = if cause.contains("Error listening") { "; stop what is using it, or give --port" } else { "" };
    bail!("nats-server did not start: {cause}{hint}")
}

fn relay(line: &str) {
    match ["[WRN] ", "[ERR] "].into_iter().find_map(|level| line.split_once(level)) {
        Some((_, message)) => tracing::warn!("nats-server: {}", message.trim_end()),
        None => tracing::debug!("nats-server: {}", line.trim_end()),
    }
}
