//! Audio in any usual form, as one channel at 16 kHz, and what a model is given of it.

mod container;
pub(crate) mod decode;
pub mod mel;
mod resample;
mod wav;
pub(crate) mod windows;

use std::path::Path;

/// Samples a second.
pub const RATE: usize = 16_000;
pub const FORMATS: &str = "WAV, FLAC, MP3, Ogg Vorbis, M4A or AIFF";
pub const MP3: &str = "audio/mpeg";

/// Whether a file starts as one of [`FORMATS`] does.
pub fn has_signature(start: &[u8]) -> bool {
    let is_mp3_frame = matches!(start, [0xFF, second, ..] if second & 0xE6 == 0xE2);
    let is_mp4 = start.get(4..8) == Some(b"ftyp");
    is_mp3_frame
        || is_mp4
        || ["RIFF", "RF64", "fLaC", "OggS", "ID3", "FORM"].iter().any(|magic| start.starts_with(magic.as_bytes()))
}

/// `None` unless its name says that it is audio.
pub fn media_type(path: &Path) -> Option<&'static str> {
    Some(match path.extension()?.to_ascii_lowercase().to_str()? {
        "wav" => "audio/wav",
        "flac" => "audio/flac",
        "mp3" => MP3,
        "ogg" | "oga" | "opus" => "audio/ogg",
        "m4a" => "audio/mp4",
        "aif" | "aiff" => "audio/aiff",
        _ => return None,
    })
}
