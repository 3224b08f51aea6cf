//! Where an `image` job's picture goes.

use ortyard_shared::capability::image::WrittenFile;
use ortyard_shared::{Code, Digest, Failure};

use super::source::decode;
use crate::files::Place;
use crate::picture::Picture;

/// Two runs of one job differ by this at most, of white or of a brighter value, on any two devices.
const ROUNDING: f32 = 1.5 / 255.0;

pub struct Target {
    pub place: Place,
    pub overwrite: bool,
    pub skips_existing: bool,
    /// An earlier run of this job may have written the file, and then been lost with its result.
    pub is_repeat: bool,
}

impl Target {
    /// The job's output, if there is nothing to do.
    pub fn look(&self) -> Result<Option<WrittenFile>, Failure> {
        match self.place.size()? {
            // Renderers put an empty file in the place of a frame that they have yet to make.
            Some(size @ 1..) if self.skips_existing => Ok(Some(self.skipped(size))),
            Some(1..) if !self.overwrite && !self.is_repeat => Err(self.place.already_there()),
            _ => Ok(None),
        }
    }

    fn skipped(&self, size: u64) -> WrittenFile {
        WrittenFile { path: self.place.path.clone(), size, sha256: None, skipped: true }
    }

    pub fn write(&self, file: Vec<u8>, layer: Option<&str>) -> Result<WrittenFile, Failure> {
        let overwrite = self.overwrite || self.place.size()? == Some(0);
        let written = match self.place.write(&file, overwrite) {
            Ok(()) => self.described(&file),
            Err(failure) => match self.place.read() {
                Ok(there) if there == file || is_alike(there.clone(), file.into(), layer) => self.described(&there),
                Ok(there) if self.skips_existing && failure.code == Code::OutputExists => {
                    self.skipped(there.len() as u64)
                }
                _ => return Err(failure),
            },
        };
        if self.is_repeat {
            self.place.remove_abandoned();
        }
        Ok(written)
    }

    fn described(&self, file: &[u8]) -> WrittenFile {
        let sha256 = Some(Digest::of(file).hex().to_owned());
        WrittenFile { path: self.place.path.clone(), size: file.len() as u64, sha256, skipped: false }
    }
}

fn is_alike(one: bytes::Bytes, other: bytes::Bytes, layer: Option<&str>) -> bool {
    let read = |file: bytes::Bytes| {
        decode(file.clone(), layer, "").or_else(|_| decode(file, None, "")).map(|(_, picture)| picture)
    };
    let (Ok(Picture { colour: one, .. }), Ok(Picture { colour: other, .. })) = (read(one), read(other)) else {
        return false;
    };
    let is_near = |(a, b): (f32, f32)| a == b || (a - b).abs() <= ROUNDING * a.abs().max(1.0);
    one.len() == other.len()
        && one
            .iter()
            .zip(other)
            .all(|(a, b)| a.size() == b.size() && a.floats().into_iter().zip(b.floats()).all(is_near))
}
