//! What every part of ortyard agrees on: names, messages, limits and stored records, and the Rust
//! client. Knows nothing of how jobs are scheduled or run.

pub mod advert;
pub mod backoff;
pub mod blobs;
pub mod bundle;
pub mod cache;
pub mod caller;
pub mod capability;
pub mod client;
pub mod clock;
pub mod connection;
pub mod create_once;
pub mod credentials;
pub mod failure;
pub mod frames;
pub mod group;
pub mod history;
pub mod ident;
pub mod job;
pub mod job_store;
pub mod lane;
pub mod limits;
pub mod listing;
pub mod live;
pub mod manifest;
pub mod model_source;
pub mod model_store;
pub mod names;
pub mod operator;
pub mod options;
pub mod pace;
pub mod range;
pub mod result;
pub mod roles;
pub mod sequence;
pub mod shortcut;
pub mod status;
mod streams;
pub mod tally;
pub mod telemetry;
pub mod trace;
pub mod transfer;

pub use failure::{Code, Failure};
pub use ident::{Digest, JobId, Name};

pub const VERSION: &str = env!("CARGO_PKG_VERSION");

/// For what is looked up at each job, where the default hash costs more than the rest.
pub type QuickMap<K, V> = foldhash::HashMap<K, V>;
pub type QuickSet<T> = foldhash::HashSet<T>;
