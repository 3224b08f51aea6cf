//! The `ortyard` command line. No queue or model logic lives here.

mod allocator;
mod commands;
mod described;
mod doctor;
mod farm;
mod files;
mod flags;
mod print;
mod signals;

use std::process::ExitCode;

use clap::Parser;
use ortyard_provision::install::onnxruntime::NO_TELEMETRY_VARIABLE;

#[global_allocator]
static ALLOCATOR: allocator::Allocator = allocator::Allocator;

/// A distributed job queue and worker pool for ONNX inference, on NATS
#[derive(Parser)]
#[command(version)]
struct Arguments {
    #[command(flatten)]
    global: flags::Global,
    #[command(subcommand)]
    command: commands::Command,
}

fn main() -> ExitCode {
    allocator::allow_huge_pages();
    // SAFETY: no other thread exists yet.
    unsafe { std::env::set_var(NO_TELEMETRY_VARIABLE, "1") };
    let Arguments { global, command } = Arguments::parse();
    // SAFETY: there is still no other thread.
    flags::SECRET_VARIABLES.into_iter().for_each(|name| unsafe { std::env::remove_var(name) });
    ortyard_shared::telemetry::init(command.log_level());
    let Err(error) = command.execute(&global) else { return ExitCode::SUCCESS };
    // A reader such as `head` that has had enough is no failure.
    if error.downcast_ref::<std::io::Error>().is_some_and(|error| error.kind() == std::io::ErrorKind::BrokenPipe) {
        return ExitCode::SUCCESS;
    }
    let code = error.downcast_ref::<ortyard_shared::Failure>().map(|failure| format!(" ({})", failure.code));
    eprintln!("error: {error:#}{}", code.unwrap_or_default());
    ExitCode::FAILURE
}
