//! Every limit a caller or operator can meet. docs/limits.md has the same table in words.

use std::ops::RangeInclusive;
use std::time::Duration;

pub const MIB: usize = 1 << 20;

pub const MAX_NAME_BYTES: usize = 64;
pub const MAX_ID_BYTES: usize = 128;
pub const MAX_HEADER_VALUE_BYTES: usize = 256;

/// An input or output that travels through the object store.
pub const MAX_BLOB_BYTES: usize = 1024 * MIB;
/// Room kept in a NATS message for what ortyard puts around an input or output.
pub const ENVELOPE_BYTES: usize = 8 << 10;

pub const MAX_TEXTS_PER_JOB: usize = 10_000;
/// Bounds the time and memory spent tokenising one text.
pub const MAX_TEXT_BYTES: usize = MIB;
pub const MAX_WINDOWS: usize = 2048;
/// Of one `speak` job: over two hours of speech.
pub const MAX_SPOKEN_BYTES: usize = 128 << 10;
/// Digits and symbols take far more of them than words do.
pub const MAX_PHONEMES: usize = 300_000;
pub const MAX_AUDIO_HOURS: u64 = 1000;
pub const SAMPLE_RATES: RangeInclusive<u32> = 1000..=768_000;
/// Of a live session's pieces that wait for its model. A piece counts as at least `LEAST_PIECE_BYTES`.
pub const MAX_LIVE_BYTES: usize = 16 * MIB;
pub const LEAST_PIECE_BYTES: usize = 256;
pub const DEFAULT_IDLE: Duration = Duration::from_secs(30);
pub const MAX_IDLE: Duration = Duration::from_secs(600);
pub const MAX_TENSOR_RANK: usize = 32;

/// Requests that one coordinator has open, and the bytes of their bodies.
pub const MAX_OPEN_REQUESTS: usize = 65_536;
pub const MAX_OPEN_REQUEST_BYTES: usize = 1024 * MIB;
/// `run` jobs waiting in the server's memory.
pub const MAX_RUN_QUEUE_BYTES: usize = 512 * MIB;
pub const MAX_LANES: usize = 10_000;
pub const MAX_SLOTS: usize = 1024;
/// The most that one model can be limited to.
pub const MAX_MODEL_SLOTS: usize = 16;
pub const MAX_PARTS: u32 = 1_000_000;
/// Groups of one model and priority that share the workers evenly. Further ones share a queue.
pub const MAX_TURNS: u8 = 64;
pub const MAX_FRAMES: usize = 100_000;
pub const MAX_FRAME_NUMBER: u32 = 9_999_999;
pub const MAX_PATH_BYTES: usize = 4096;
/// Of a picture that is read or written: 16,384 by 8,192.
pub const MAX_PIXELS: usize = 1 << 27;
/// Of a picture's file, and of all its channels unpacked.
pub const MAX_PICTURE_BYTES: u64 = 4096 * MIB as u64;
/// Objects on their way through one coordinator.
pub const MAX_TRANSFERS: usize = 256;
/// Of one command.
pub const MAX_JOBS_IN_A_TRACE: usize = 100;
pub const DEFAULT_CACHE_BYTES: u64 = 256 * MIB as u64;
pub const MAX_LISTED_JOBS: usize = 1000;

/// Submitted jobs without a result.
pub const DEFAULT_MAX_QUEUED: u64 = 1_000_000;
/// Finished jobs: each costs the server memory.
pub const DEFAULT_KEEP_JOBS: u64 = 1_000_000;
pub const DEFAULT_KEEP_FOR: Duration = Duration::from_secs(7 * 24 * 3600);
pub const DEFAULT_UNLOAD_AFTER: Duration = Duration::from_secs(300);

pub const DEFAULT_DEADLINE: Duration = Duration::from_secs(7 * 24 * 3600);
pub const MAX_DURATION: Duration = Duration::from_secs(365 * 24 * 3600);
/// How long an admitted `run` outlives the last worker that could take it.
pub const RUN_WITHOUT_WORKER: Duration = Duration::from_secs(30);
/// How often a job may bring a runner or a worker down while it runs alone.
pub const MAX_CRASHES: u32 = 3;
pub const MAX_LOAD_TIME: Duration = Duration::from_secs(600);
/// How long a load, an unload or a resize waits for the jobs before it.
pub const MAX_MANAGEMENT_WAIT: Duration = Duration::from_secs(60);
/// How long a `run` is tried again after faults of workers, before its caller is told of them.
pub const RUN_WITH_FAULTS: Duration = Duration::from_secs(5);
/// How long running jobs get to finish after SIGTERM.
pub const DEFAULT_GRACE: Duration = Duration::from_secs(30);

/// A job goes to another worker when its holder has been silent this long.
pub const LEASE: Duration = Duration::from_secs(6);
pub const LEASE_RENEWAL: Duration = Duration::from_millis(1500);
const _: () = assert!(LEASE.as_millis() > 3 * LEASE_RENEWAL.as_millis());

/// A job that was ended for its worker stays stored this long, so that the worker finds the result.
pub const RESULT_NOTICED: Duration = Duration::from_secs(3);
const _: () = assert!(RESULT_NOTICED.as_millis() >= 2 * LEASE_RENEWAL.as_millis());

/// How often workers advertise, and a waiting `run` hears that its coordinator lives.
pub const HEARTBEAT: Duration = Duration::from_secs(1);
pub const ADVERT_LIFE: Duration = Duration::from_secs(4);
const _: () = assert!(ADVERT_LIFE.as_millis() > 3 * HEARTBEAT.as_millis());
