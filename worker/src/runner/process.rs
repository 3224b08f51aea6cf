//! Starts a runner's process, and keeps the last of what it writes to stderr.

use std::collections::VecDeque;
use std::io::Write;
use std::path::Path;
use std::process::Stdio;
use std::{env, io};

use ortyard_provision::child::tie_to_parent;
use ortyard_provision::host::libraries::SEARCH_VARIABLE;
use ortyard_provision::install::onnxruntime::NO_TELEMETRY_VARIABLE;
use ortyard_shared::frames::ToRunner;
use tokio::io::{AsyncBufReadExt, AsyncReadExt, BufReader};
use tokio::process::{Child, ChildStderr, Command};

const TAIL_BYTES: usize = 4096;
const LONGEST_LINE: u64 = 64 << 10;

pub fn spawn(first: &ToRunner) -> io::Result<Child> {
    let program = env::current_exe()?;
    // This is the running version even after an upgrade has replaced the file.
    let mut command = Command::new(if cfg!(target_os = "linux") { Path::new("/proc/self/exe") } else { &program });
    #[cfg(unix)]
    command.arg0(&program);
    let cuda = match first {
        ToRunner::Trial(runtime) => runtime.cuda.as_ref(),
        ToRunner::Load(order) => order.runtime.cuda.as_ref(),
        _ => None,
    };
    if let Some(cuda) = cuda {
        // By its UUID, because CUDA and NVML number cards differently.
        command.env("CUDA_VISIBLE_DEVICES", &cuda.card_uuid);
        let inherited = env::var_os(SEARCH_VARIABLE);
        let folders = cuda.search_first.iter().cloned().chain(inherited.iter().flat_map(env::split_paths));
        command.env(SEARCH_VARIABLE, env::join_paths(folders).map_err(io::Error::other)?);
    }
    tie_to_parent(command.arg("runner").env(NO_TELEMETRY_VARIABLE, "1").stdin(Stdio::piped()).stdout(Stdio::piped()));
    command.stderr(Stdio::piped()).spawn()
}

/// Passes the runner's log on to the worker's, in whole lines, and returns the end of it.
pub async fn relay(stderr: ChildStderr) -> String {
    let (mut log, mut line, mut tail) = (BufReader::new(stderr), Vec::new(), VecDeque::new());
    while matches!((&mut log).take(LONGEST_LINE).read_until(b'\n', &mut line).await, Ok(1..)) {
        // A worker whose own stderr is gone has nobody to tell.
        let _ = io::stderr().write_all(&line);
        tail.extend(line.drain(..));
        tail.drain(..tail.len().saturating_sub(TAIL_BYTES));
    }
    String::from_utf8_lossy(tail.make_contiguous()).into_owned()
}
