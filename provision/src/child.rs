//! Other programs, run to their end or kept as children.

use std::process::{Command, Stdio};

use anyhow::ensure;

/// Makes a child die with this process, however that ends, and keeps Ctrl-C from reaching the
/// child before this process has drained. Spawn it from the main thread: Linux ties it to the
/// thread that started it.
pub fn tie_to_parent(command: &mut tokio::process::Command) {
    command.kill_on_drop(true);
    #[cfg(unix)]
    command.process_group(0);
    #[cfg(target_os = "linux")]
    {
        use rustix::process::{Signal, getpid, getppid, set_parent_process_death_signal};
        let parent = getpid();
        // SAFETY: between fork and exec this only makes system calls, and allocates nothing.
        unsafe {
            command.pre_exec(move || {
                set_parent_process_death_signal(Some(Signal::KILL))?;
                if getppid() == Some(parent) { Ok(()) } else { Err(std::io::ErrorKind::BrokenPipe.into()) }
            });
        }
    }
}

/// Returns the program's stdout, or an error with the last of its stderr.
pub(crate) fn output_of(command: &mut Command) -> anyhow::Result<String> {
    let output = command.stdin(Stdio::null()).output()?;
    let stderr = String::from_utf8_lossy(&output.stderr);
    ensure!(output.status.success(), "{}: {}", output.status, stderr.trim_end().lines().last().unwrap_or("no message"));
    Ok(String::from_utf8_lossy(&output.stdout).into_owned())
}
