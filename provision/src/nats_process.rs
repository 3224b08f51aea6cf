//! A nats-server child that is started again if it dies.

use std::fs::{self, File, TryLockError};
use std::net::{IpAddr, Ipv4Addr};
use std::path::{Path, PathBuf};
use std::process::Stdio;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, bail};
use tokio::io::{AsyncBufReadExt, BufReader};
use tokio::process::{Child, Command};
use tokio::sync::Notify;

use crate::child::tie_to_parent;
use crate::host::memory::free_disk;

/// A client cannot see how a server syncs, but it can see this name.
pub const SYNCED_SERVER_NAME: &str = "ortyard-up";
const RESTART_TRIES: u32 = 10;
const RESTART_PAUSE: Duration = Duration::from_millis(500);
#[cfg(unix)]
const STOP_GRACE: Duration = Duration::from_secs(10);

/// The server's own limit would be fixed when it starts. Coordinators watch the disk instead.
const NO_STORE_LIMIT: &str = "1024TB";
/// After a failed write the server takes no more until it is started again.
const WRITE_FAILED: [&str; 3] = ["will be DISABLED", "critical write error", "no space left on device"];
const ROOM_TO_START: u64 = 8 << 20;
/// Given up when the disk is full, so that the server can start and have jobs deleted.
const BALLAST_FILE: &str = "ballast";
const BALLAST_BYTES: u64 = 2 * ROOM_TO_START;

pub struct NatsSettings {
    pub program: PathBuf,
    /// 0 picks a free one.
    pub port: u16,
    pub data: DataFolder,
    pub door: Door,
}

/// Who may connect.
pub enum Door {
    /// Anyone on this machine.
    Loopback,
    /// Only with this token, to a throwaway server that does not sync its disk.
    Private(String),
    /// Whoever these settings let in, on this address.
    Guarded(IpAddr, String),
}

pub struct NatsProcess {
    settings: NatsSettings,
    child: Child,
    /// Set when this child can no longer write.
    frozen: Arc<Notify>,
}

impl NatsProcess {
    /// Returns once the server takes connections.
    pub async fn start(mut settings: NatsSettings) -> anyhow::Result<Self> {
        let (sync, access) = match &settings.door {
            Door::Private(token) => ("2m", format!("authorization {{ token: \"{token}\" }}\n")),
            Door::Loopback => ("always", format!("server_name: {SYNCED_SERVER_NAME}\n")),
            Door::Guarded(_, guard) => ("always", format!("server_name: {SYNCED_SERVER_NAME}\n{guard}")),
        };
        // Most subjects name one job or reply, so a cache of them only costs time.
        let config = format!(
            "max_payload: 8MB\nmax_pending: 256MB\ndisable_sublist_cache: true\njetstream {{ sync_interval: \"{sync}\", max_file_store: {NO_STORE_LIMIT} }}\n{access}"
        );

        fs::write(settings.data.join(CONFIG_FILE), config).context("cannot write the settings of nats-server")?;
        let (child, frozen);
        (child, settings.port, frozen) = launch(&settings).await?;
        Ok(Self { settings, child, frozen })
    }

    pub fn port(&self) -> u16 {
        self.settings.port
    }

    /// Returns only when the server has died and cannot be started again.
    pub async fn keep_alive(&mut self) -> anyhow::Error {
        loop {
            tokio::select! {
                status = self.child.wait() => {
                    let status = status.map_or_else(|error| error.to_string(), |status| status.to_string());
                    tracing::warn!(status, "nats-server stopped; starting it again");
                }
                () = self.frozen.notified() => {
                    tracing::error!("nats-server cannot write; it is started again as soon as its disk has room");
                    self.until_disk_has_room().await;
                    self.stop().await;
                }
            }
            for tries in 1.. {
                self.until_disk_has_room().await;
                match launch(&self.settings).await {
                    Ok(started) => {
                        (self.child, _, self.frozen) = started;
                        break;
                    }
                    Err(error) if tries == RESTART_TRIES => return error,
                    Err(_) => tokio::time::sleep(RESTART_PAUSE).await,
                }
            }
        }
    }

    async fn until_disk_has_room(&self) {
        while free_disk(&self.settings.data).is_ok_and(|free| free < ROOM_TO_START) {
            // It may have been given up already.
            let _ = fs::remove_file(self.settings.data.join(BALLAST_FILE));
            tokio::time::sleep(RESTART_PAUSE).await;
        }
    }

    pub async fn stop(&mut self) {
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

/// Two servers on one folder would corrupt it, so it is locked while this lives.
pub struct DataFolder {
    path: PathBuf,
    _lock: File,
}

impl std::ops::Deref for DataFolder {
    type Target = Path;

    fn deref(&self) -> &Path {
        &self.path
    }
}

pub(crate) fn private_folder(path: &Path) -> std::io::Result<()> {
    let mut folder = fs::DirBuilder::new();
    #[cfg(unix)]
    std::os::unix::fs::DirBuilderExt::mode(&mut folder, 0o700);
    folder.recursive(true).create(path)
}

impl DataFolder {
    /// It holds users' inputs, so it is the owner's alone.
    pub fn claim(path: PathBuf) -> anyhow::Result<Self> {
        let lock = private_folder(&path).and_then(|()| File::create(path.join("lock")));
        let lock = lock.with_context(|| format!("cannot use the data folder {}", path.display()))?;
        match lock.try_lock() {
            Err(TryLockError::WouldBlock) => {
                bail!("another `ortyard up` is using {}; stop it, or give --data-dir", path.display())
            }
            locked => Ok(locked.map(|()| Self { path, _lock: lock })?),
        }
    }
}

async fn launch(settings: &NatsSettings) -> anyhow::Result<(Child, u16, Arc<Notify>)> {
    if !matches!(settings.door, Door::Private(_))
        && free_disk(&settings.data).is_ok_and(|free| free > 4 * BALLAST_BYTES)
    {
        // The server runs without it on a file system that cannot set space aside.
        let _ = File::create(settings.data.join(BALLAST_FILE))
            .and_then(|file| fs4::FileExt::allocate(&file, BALLAST_BYTES));
    }
    let port = if settings.port == 0 { "-1".to_owned() } else { settings.port.to_string() };
    let mut command = Command::new(&settings.program);
    let address = if let Door::Guarded(address, _) = settings.door { address } else { Ipv4Addr::LOCALHOST.into() };
    command.args(["--addr", &address.to_string(), "--port", &port, "--jetstream", "--store_dir"]).arg(&*settings.data);
    command.arg("--config").arg(settings.data.join(CONFIG_FILE));
    tie_to_parent(command.stdin(Stdio::null()).stdout(Stdio::null()).stderr(Stdio::piped()));
    let mut child = command.spawn().with_context(|| format!("cannot start {}", settings.program.display()))?;
    let mut log = BufReader::new(child.stderr.take().expect("stderr is piped")).split(b'\n');
    let (mut port, mut last_line, frozen) = (None, String::new(), Arc::new(Notify::new()));
    while let Some(line) = log.next_segment().await? {
        last_line = String::from_utf8_lossy(&line).trim_end().to_owned();
        if let Some((_, listening)) = last_line.split_once("Listening for client connections on ") {
            port = listening.rsplit(':').next().and_then(|port| port.parse().ok());
        } else if let Some(port) = port.filter(|_| last_line.ends_with("Server is ready")) {
            tracing::info!(pid = child.id(), port, "nats-server started");
            let told = frozen.clone();
            tokio::spawn(async move {
                while let Ok(Some(line)) = log.next_segment().await {
                    relay(&String::from_utf8_lossy(&line), &told);
                }
            });
            return Ok((child, port, frozen));
        } else {
            relay(&last_line, &frozen);
        }
    }
    let cause = last_line.rsplit("[FTL] ").next().unwrap_or_default();
    let hint = match () {
        () if cause.contains("assign requested address") => "; give --listen an address of this machine",
        () if cause.contains("Error listening") => "; stop what is using it, or give --port",
        () => "",
    };
    bail!("nats-server did not start: {cause}{hint}")
}

fn relay(line: &str, frozen: &Notify) {
    if WRITE_FAILED.iter().any(|words| line.contains(words)) {
        frozen.notify_one();
    }
    match ["[WRN] ", "[ERR] "].into_iter().find_map(|level| line.split_once(level)) {
        Some((_, message)) => tracing::warn!("nats-server: {}", message.trim_end()),
        None => tracing::debug!("nats-server: {}", line.trim_end()),
    }
}
