//! Objects that travel in pieces through a coordinator, for callers that may not use JetStream.
//!
//! NATS lets a user aim the reply to any request at any subject. So whoever may ask JetStream
//! for anything can have the server write where that user may not, such as to a job's result.

use serde::{Deserialize, Serialize};

/// What a reply with `Ortyard-Pieces` asks for: the input, or that the real reply be fetched.
pub const SEND: &str = "send";
pub const FETCH: &str = "fetch";

/// The body of `blob.put`.
#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Upload {
    pub size: u64,
}

/// The body of `blob.get` and `blob.delete`. An `output_ref` will do.
#[derive(Serialize, Deserialize)]
pub struct Object {
    pub name: String,
    pub sha256: Option<String>,
}

/// Each request to `subject` moves the next piece.
#[derive(Serialize, Deserialize)]
pub struct Transfer {
    pub subject: String,
    pub size: u64,
}
