//! Mends the headers of WAV files whose writers could not state their length.

const UNKNOWN: [u8; 4] = [0xFF; 4];

/// Returns whether `start`, the first bytes of a file, had to be changed for a decoder to read on to the end.
pub fn mend(start: &mut [u8]) -> bool {
    // It has its sizes in a chunk that decoders skip, and the usual ones unknown.
    if start.starts_with(b"RF64") {
        start[..4].copy_from_slice(b"RIFF");
        return true;
    }
    let mut at = 12;
    while let Some((name, size)) = start.get(at..).and_then(<[u8]>::first_chunk::<8>).map(|head| head.split_at(4))
        && start.starts_with(b"RIFF")
    {
        let size = u32::from_le_bytes(size.try_into().expect("it is half of eight bytes")) as usize;
        if name == b"data" {
            [4, at + 4].into_iter().filter(|_| size == 0).for_each(|at| start[at..][..4].copy_from_slice(&UNKNOWN));
            return size == 0;
        }
        at += 8 + size.next_multiple_of(2);
    }
    false
}
