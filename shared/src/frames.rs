//! What a worker and its runner say to each other over the runner's stdin and stdout.
//!
//! A frame is two little-endian `u32` lengths, a small encoded head, and a payload that is
//! passed along untouched.

use std::path::PathBuf;
use std::time::Duration;

use bytes::{Buf, Bytes, BytesMut};
use serde::{Deserialize, Serialize, de::DeserializeOwned};

use crate::Failure;
use crate::clock::Timestamp;

const LENGTHS_BYTES: usize = 8;
const READ_BYTES: usize = 128 << 10;

/// Tells apart the jobs that one runner holds.
pub type Ticket = u64;

#[derive(Debug, Serialize, Deserialize)]
pub enum ToRunner {
    /// The only order: give the version of this ONNX Runtime library.
    Inspect(PathBuf),
    /// The only order: run a built-in graph.
    Trial(Runtime),
    /// The first order. The payload is the manifest.
    Load(Box<LoadOrder>),
    /// The payload is the input.
    Job(JobOrder),
    /// The payload is more of a live job's input. An empty one ends it.
    Feed(Ticket),
    /// Drop this job unless it has started.
    Withdraw(Ticket),
    /// Drop this job, and stop any batch that no other job is in.
    Cancel(Ticket),
    /// How many slots may start a batch from now on.
    Width(usize),
    Ping,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Runtime {
    /// The ONNX Runtime library.
    pub library: PathBuf,
    pub cuda: Option<Cuda>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Cuda {
    pub card_uuid: String,
    /// CUDA's libraries, in the order to load them.
    pub preload: Vec<PathBuf>,
    /// Where those libraries find the ones that they load by name.
    pub search_first: Option<PathBuf>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct LoadOrder {
    pub runtime: Runtime,
    /// The most to allocate on the card.
    pub arena_bytes: Option<u64>,
    /// Holds the manifest's files.
    pub folder: PathBuf,
    pub slots: usize,
    pub cores: usize,
    pub paths: PathRules,
}

/// The files that jobs may open on one worker.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct PathRules {
    /// Absolute, as this machine names them.
    pub roots: Vec<PathBuf>,
    /// A folder as jobs name it, and as this machine does.
    pub maps: Vec<(String, PathBuf)>,
}

#[derive(Debug, Default, Serialize, Deserialize)]
pub struct JobOrder {
    pub ticket: Ticket,
    /// Lower goes first.
    pub rank: u8,
    pub chunks: bool,
    pub is_repeat: bool,
    pub is_traced: bool,
    pub content_type: Option<String>,
    pub accept: Option<String>,
    /// The input is this file, and not the payload.
    pub file: Option<PathBuf>,
    pub is_live: bool,
    /// The job's stored chunks, for a runner that [`Ready::resumes`].
    pub earlier: Vec<Bytes>,
}

#[derive(Debug, Serialize, Deserialize)]
pub enum FromRunner {
    /// The answer to the first order.
    Loaded(Result<Ready, Failure>),
    BusySlots(usize),
    Pong,
    /// It comes before the ends of its jobs.
    Batch(Batch),
    Job(Ticket, JobEvent),
}

#[derive(Debug, Default, Serialize, Deserialize)]
pub struct Ready {
    /// Of ONNX Runtime.
    pub version: String,
    /// True also on a card, for a model whose operators CUDA lacks.
    pub runs_on_cpu: bool,
    /// Jobs run in short pieces, so a large one does not keep a slot from others.
    pub divisible: bool,
    /// It has random operators, so the same input may give another output.
    pub is_random: bool,
    /// A second run of a job may cut it into other chunks, so it has to go on from those of the first.
    pub resumes: bool,
}

#[derive(Debug, Serialize, Deserialize)]
pub enum JobEvent {
    Started,
    /// The job was withdrawn or cancelled, and takes no slot any more.
    Dropped,
    /// The payload is the chunk with this number, counted from 1.
    Chunk(u32),
    /// A live job is ready for its first piece, or has read one more.
    Fed,
    /// The payload is the output.
    Finished {
        outcome: Result<OutputKind, Failure>,
        /// No part of it failed, and it read no file.
        may_be_cached: bool,
        /// From the start of the job's first batch.
        run_time: Duration,
        /// The job's share of the batches it was in.
        slot_time: Duration,
        stages: Stages,
    },
}

/// When a job was read, from when to when its batches ran, and when its output was made.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Stages {
    pub read: [Timestamp; 2],
    pub run: [Timestamp; 2],
    pub done: Timestamp,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Batch {
    pub run: [Timestamp; 2],
    pub pieces: usize,
    /// Tokens or elements, and how many of those are padding.
    pub cost: u64,
    pub padding: u64,
    /// Each once.
    pub traced_jobs: Vec<Ticket>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum OutputKind {
    Json,
    Binary,
}

/// Replaces `buffer` with all of a frame but its payload, which the caller writes next.
pub fn encode_head(head: &impl Serialize, payload_bytes: usize, buffer: &mut Vec<u8>) {
    buffer.clear();
    buffer.resize(LENGTHS_BYTES, 0);
    postcard::to_extend(head, buffer).expect("frame heads are plain data");
    let length = |bytes: usize| u32::try_from(bytes).expect("sizes are limited before they are framed").to_le_bytes();
    let lengths = [length(buffer.len() - LENGTHS_BYTES), length(payload_bytes)];
    buffer[..LENGTHS_BYTES].copy_from_slice(lengths.as_flattened());
}

/// Takes a whole frame off the front of `buffer`, or makes room there for the next read.
pub fn decode<T: DeserializeOwned>(buffer: &mut BytesMut) -> std::io::Result<Option<(T, Bytes)>> {
    let mut lengths = buffer.get(..LENGTHS_BYTES).unwrap_or(&[0; LENGTHS_BYTES]);
    let (head_bytes, payload_bytes) = (lengths.get_u32_le() as usize, lengths.get_u32_le() as usize);
    let frame_bytes = LENGTHS_BYTES + head_bytes + payload_bytes;
    if buffer.len() < frame_bytes {
        let missing = frame_bytes - buffer.len();
        if buffer.capacity() - buffer.len() < missing.max(READ_BYTES / 8) {
            buffer.reserve(missing.max(READ_BYTES));
        }
        return Ok(None);
    }
    let head = postcard::from_bytes(&buffer[LENGTHS_BYTES..][..head_bytes]).map_err(std::io::Error::other)?;
    buffer.advance(LENGTHS_BYTES + head_bytes);
    Ok(Some((head, buffer.split_to(payload_bytes).freeze())))
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(4), ..ProptestConfig::default() })]

        #[test]
        fn frames_survive_any_cut(frames in prop::collection::vec(any::<(u64, Vec<u8>)>(), 0..8), cut in 1..40usize) {
            let (mut wire, mut head) = (Vec::new(), Vec::new());
            for (number, payload) in &frames {
                encode_head(number, payload.len(), &mut head);
                wire.extend([&head[..], payload].concat());
            }
            let (mut buffer, mut read) = (BytesMut::new(), Vec::new());
            for piece in wire.chunks(cut) {
                buffer.extend_from_slice(piece);
                while let Some((number, payload)) = decode::<u64>(&mut buffer)? {
                    read.push((number, payload.to_vec()));
                }
            }
            prop_assert_eq!(read, frames);
        }
    }
}
