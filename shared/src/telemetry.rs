//! Logs, written to stderr.

use std::io::IsTerminal;

use tracing_subscriber::EnvFilter;
use tracing_subscriber::fmt::format::FmtSpan;

pub const LOG_VARIABLE: &str = "ORTYARD_LOG";
pub const LOG_FORMAT_VARIABLE: &str = "ORTYARD_LOG_FORMAT";

/// Starts logging at `default_level`, unless the environment says otherwise. The stages of a job
/// are `debug` spans, each logged with its duration when it closes.
pub fn init(default_level: &str) {
    let directives = std::env::var(LOG_VARIABLE).unwrap_or_else(|_| default_level.to_owned());
    // At `debug` these libraries log every message, and addresses with their passwords.
    let filter = EnvFilter::new(format!(
        "async_nats=error,tokenizers=warn,opentelemetry=warn,hyper_util=warn,reqwest=warn,{directives}"
    ));
    let logs =
        tracing_subscriber::fmt().with_env_filter(filter).with_span_events(FmtSpan::CLOSE).with_writer(std::io::stderr);
    if std::env::var(LOG_FORMAT_VARIABLE).is_ok_and(|format| format.eq_ignore_ascii_case("json")) {
        logs.json().init();
    } else {
        logs.with_target(false).with_ansi(std::io::stderr().is_terminal()).init();
    }
}
