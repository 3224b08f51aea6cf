//! The outputs of a `run` so far, kept beside its output file so that an interrupted one can go on.
//!
//! A later run reads its inputs from the start. For as long as its jobs are the ones recorded here,
//! it takes their outputs from here. So a changed input, option or model can never be given an old answer.

use std::fs::{self, File, TryLockError};
use std::io::{self, BufReader, BufWriter, Read, Seek, SeekFrom, Write};
use std::path::{Path, PathBuf};

use anyhow::{Context, bail, ensure};
use bytes::Bytes;
use ortyard_shared::limits::MAX_BLOB_BYTES;
use ortyard_shared::options::Options;
use sha2::{Digest, Sha256};

use super::write::staged::{hidden_beside, remove_abandoned};

/// In every key, so that a journal of another format matches no job.
const FORMAT: u8 = 1;

pub type Key = [u8; 32];

/// A frame is a job's key, the length and CRC-32 of its output, and the output. A job that failed has an empty one.
pub struct Journal {
    path: PathBuf,
    /// `None` once a job has differed, or the frames have run out.
    reader: Option<BufReader<File>>,
    replayed_bytes: u64,
    writer: BufWriter<File>,
}

pub enum Replay {
    Done(Bytes),
    /// It has its frame, and must run again.
    Failed,
    New,
}

pub fn key(body: &[u8], options: &Options) -> Key {
    let Options { digest, flavour, content_type, accept, .. } = options;
    let deciding = format!("{FORMAT} {digest:?} {flavour:?} {content_type:?} {accept:?}\n");
    Sha256::new_with_prefix(deciding).chain_update(body).finalize().into()
}

impl Journal {
    pub fn open(output: &Path) -> anyhow::Result<Self> {
        let path = hidden_beside(output, "resume")?;
        ensure!(!path.is_symlink(), "{} is a link; remove it", path.display());
        let mut options = File::options();
        #[cfg(unix)]
        std::os::unix::fs::OpenOptionsExt::mode(&mut options, 0o600);
        let file = options.read(true).write(true).create(true).open(&path);
        let file = file.with_context(|| format!("cannot write {}", output.display()))?;
        // A file system without locks is left to its user.
        if matches!(file.try_lock(), Err(TryLockError::WouldBlock)) {
            bail!("another `ortyard run` is writing {}", output.display());
        }
        remove_abandoned(output);
        Ok(Self {
            path,
            reader: Some(BufReader::new(file.try_clone()?)),
            replayed_bytes: 0,
            writer: BufWriter::new(file),
        })
    }

    /// Call it for each job in order.
    pub fn replay(&mut self, key: &Key) -> io::Result<Replay> {
        let Some(reader) = &mut self.reader else { return Ok(Replay::New) };
        match read_frame(reader, key) {
            Ok(Some(output)) => {
                self.replayed_bytes += (key.len() + 8 + output.len()) as u64;
                return Ok(if output.is_empty() { Replay::Failed } else { Replay::Done(output.into()) });
            }
            Err(error) if error.kind() != io::ErrorKind::UnexpectedEof => return Err(error),
            _ => self.reader = None,
        }
        self.writer.get_ref().set_len(self.replayed_bytes)?;
        self.writer.seek(SeekFrom::Start(self.replayed_bytes)).map(|_| Replay::New)
    }

    /// Call it for each `New` job in order.
    pub fn record(&mut self, key: &Key, output: &[u8]) -> io::Result<()> {
        let (length, checksum) = ((output.len() as u32).to_le_bytes(), crc32fast::hash(output).to_le_bytes());
        [key, &length[..], &checksum, output].iter().try_for_each(|part| self.writer.write_all(part))
    }

    pub fn flush(&mut self) -> io::Result<()> {
        self.writer.flush()
    }

    /// For a run whose output is whole.
    pub fn discard(&mut self) -> io::Result<()> {
        self.flush().and_then(|()| self.writer.get_ref().set_len(0))
    }
}

/// `None` for another job's frame, or one that a crash has damaged.
fn read_frame(reader: &mut impl Read, wanted: &Key) -> io::Result<Option<Vec<u8>>> {
    let (mut key, mut numbers, mut output) = (Key::default(), [[0; 4]; 2], Vec::new());
    reader.read_exact(&mut key)?;
    reader.read_exact(numbers.as_flattened_mut())?;
    let [length, checksum] = numbers.map(u32::from_le_bytes);
    if key != *wanted || length as usize > MAX_BLOB_BYTES {
        return Ok(None);
    }
    reader.take(length.into()).read_to_end(&mut output)?;
    Ok((output.len() == length as usize && crc32fast::hash(&output) == checksum).then_some(output))
}

impl Drop for Journal {
    fn drop(&mut self) {
        match self.flush().and_then(|()| self.writer.get_ref().metadata()) {
            Ok(file) if file.len() == 0 => drop(fs::remove_file(&self.path)),
            _ => eprintln!("what is finished is kept in {}; run the same command again to go on", self.path.display()),
        }
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    /// Runs jobs whose outputs are their bodies, and returns how many were replayed.
    fn run(output: &Path, bodies: &[Vec<u8>]) -> usize {
        let mut journal = Journal::open(output).unwrap();
        let replayed = bodies.iter().filter(|body| {
            let key = key(body, &Options::default());
            match journal.replay(&key).unwrap() {
                Replay::Done(output) => assert_eq!(output, **body),
                Replay::Failed => assert!(body.is_empty()),
                Replay::New => return journal.record(&key, body).map(|()| false).unwrap(),
            }
            true
        });
        replayed.count()
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(13), cases: 64, ..ProptestConfig::default() })]

        #[test]
        fn a_journal_that_is_cut_or_damaged_anywhere_gives_only_right_outputs(
            bodies in prop::collection::vec(prop::collection::vec(any::<u8>(), 0..20), 1..8), at: prop::sample::Index, cuts: bool,
        ) {
            let folder = tempfile::tempdir()?;
            let (output, path) = (folder.path().join("out"), folder.path().join(".out.resume"));
            prop_assert_eq!(run(&output, &bodies), 0);
            let mut bytes = fs::read(&path)?;
            let at = at.index(bytes.len());
            if cuts { bytes.truncate(at) } else { bytes[at] ^= 1 }
            fs::write(&path, bytes)?;
            let ends = bodies.iter().scan(0, |end, body| { *end += 40 + body.len(); Some(*end) });
            prop_assert_eq!(run(&output, &bodies), ends.filter(|end| *end <= at).count());
            prop_assert_eq!(run(&output, &bodies), bodies.len());
        }
    }
}
