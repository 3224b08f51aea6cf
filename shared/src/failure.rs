//! Failures as callers see them: a stable code, and a message with the cause and the way out.

use serde::{Deserialize, Serialize};

const MAX_MESSAGE_BYTES: usize = 1500;
const MAX_QUOTED_BYTES: usize = 80;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Code {
    UnknownModel,
    UnknownJob,
    UnknownWorker,
    InvalidInput,
    TooLarge,
    Busy,
    PermissionDenied,
    PathDenied,
    FileError,
    OutputExists,
    AfterFailed,
    IdConflict,
    DigestMismatch,
    NotFinished,
    Cancelled,
    NoWorker,
    DeadlineExceeded,
    TimedOut,
    RunnerCrashed,
    WorkerLost,
    PartsFailed,
    ModelFailed,
    Unavailable,
    PieceMissing,
    IdleTimeout,
    BufferFull,
    /// A code from a newer version.
    #[serde(other)]
    Other,
}

impl Code {
    /// The number in `Nats-Service-Error-Code`, after the HTTP status of the same meaning.
    pub fn status(self) -> u16 {
        match self {
            Self::InvalidInput | Self::PieceMissing => 400,
            Self::IdleTimeout => 408,
            Self::UnknownModel | Self::UnknownJob | Self::UnknownWorker => 404,
            Self::PermissionDenied | Self::PathDenied => 403,
            Self::IdConflict | Self::DigestMismatch | Self::NotFinished | Self::OutputExists => 409,
            Self::FileError | Self::AfterFailed => 424,
            Self::TooLarge => 413,
            Self::Busy | Self::BufferFull => 429,
            Self::Cancelled => 499,
            Self::RunnerCrashed | Self::WorkerLost | Self::PartsFailed | Self::ModelFailed | Self::Other => 500,
            Self::NoWorker | Self::Unavailable => 503,
            Self::DeadlineExceeded | Self::TimedOut => 504,
        }
    }
}

impl std::fmt::Display for Code {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        self.serialize(f)
    }
}

impl std::str::FromStr for Code {
    type Err = Failure;

    fn from_str(text: &str) -> Result<Self, Failure> {
        let code = serde_json::from_value(text.to_ascii_lowercase().into()).ok();
        code.filter(|code| *code != Self::Other).ok_or_else(|| {
            Failure::invalid(format!("{} is not an error code, such as `timed_out` or `runner_crashed`", quoted(text)))
        })
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, thiserror::Error)]
#[error("{message}")]
pub struct Failure {
    pub code: Code,
    pub message: String,
    /// Whether the same request may succeed later.
    pub retryable: bool,
}

impl Failure {
    pub fn new(code: Code, message: impl Into<String>) -> Self {
        let mut message = message.into();
        // A message may repeat a caller's text, and must still fit a header.
        if message.len() > MAX_MESSAGE_BYTES {
            message.truncate(message.floor_char_boundary(MAX_MESSAGE_BYTES));
            message.push('…');
        }
        let retryable = matches!(code, Code::Busy | Code::NoWorker | Code::Unavailable);
        Self { code, message, retryable }
    }

    pub fn invalid(message: impl Into<String>) -> Self {
        Self::new(Code::InvalidInput, message)
    }

    /// A fault in NATS, or on the way to it, while `doing` something.
    pub fn unavailable(doing: &str, cause: impl std::fmt::Display) -> Self {
        Self::new(Code::Unavailable, format!("could not {doing}: {cause}; try again"))
    }
}

/// A caller's text, shortened and escaped for use in a message.
pub fn quoted(text: &str) -> String {
    let shown = &text[..text.floor_char_boundary(MAX_QUOTED_BYTES)];
    let more = if shown.len() < text.len() { "…" } else { "" };
    format!("`{}{more}`", shown.escape_debug())
}
