//! Live input: a `run` whose input arrives in numbered pieces while it runs.
//!
//! A worker may not answer clients, so the pieces and their receipts pass through the coordinator.

use async_nats::{HeaderMap, Message};
use serde::{Deserialize, Serialize};

use crate::options::SEQ_HEADER;
use crate::{Code, Failure};

/// The reply to a piece that has been taken. Any other reply is the session's end.
pub const TAKEN: &[u8] = b"{}";

/// The first reply, once the session has a slot.
#[derive(Debug, Serialize, Deserialize)]
pub struct Opened {
    /// Where the pieces go.
    pub subject: String,
}

pub fn numbered(seq: u32) -> HeaderMap {
    let mut headers = HeaderMap::new();
    headers.insert(SEQ_HEADER, seq.to_string());
    headers
}

pub fn number_of(piece: &Message) -> Result<u32, Failure> {
    let mut headers = piece.headers.iter().flat_map(HeaderMap::iter);
    let seq = headers.find(|(name, _)| AsRef::<str>::as_ref(name).eq_ignore_ascii_case(SEQ_HEADER));
    seq.and_then(|(_, values)| values.first()?.as_str().trim().parse().ok())
        .filter(|seq| *seq > 0)
        .ok_or_else(|| Failure::invalid(format!("a piece needs the header {SEQ_HEADER}, counted from 1")))
}

pub fn worker_lost() -> Failure {
    Failure::new(Code::WorkerLost, "the session's worker is gone, and its input with it; open a new session")
}
