//! OpenEXR's ZIP compression on libdeflate, which is several times as fast as the `exr` crate's own.

use libdeflater::{CompressionLvl, Compressor, Decompressor};

/// Pictures have few repeats for a longer search to find.
const LEVEL: i32 = 1;

pub struct Deflate(Compressor);

impl Deflate {
    pub fn new() -> Self {
        Self(Compressor::new(CompressionLvl::new(LEVEL).expect("the level is one of libdeflate's")))
    }

    pub fn compress(&mut self, bytes: &[u8]) -> Vec<u8> {
        let mut packed = vec![0; self.0.zlib_compress_bound(bytes.len())];
        let size = self.0.zlib_compress(bytes, &mut packed).expect("the bound is room enough");
        packed.truncate(size);
        packed
    }

    /// Even bytes go before odd ones, and each is stored as its step from the one before.
    pub fn pack(&mut self, block: Vec<u8>) -> Vec<u8> {
        let (pairs, mut sorted) = (block.as_chunks::<2>().0, vec![0; block.len() + 1]);
        sorted[0] = 128;
        let (even, odd) = sorted[1..].split_at_mut(pairs.len());
        for ((even, odd), pair) in even.iter_mut().zip(odd).zip(pairs) {
            let both = u16::from_le_bytes(*pair);
            (*even, *odd) = (both as u8, (both >> 8) as u8);
        }
        let steps: Vec<u8> =
            sorted[1..].iter().zip(&sorted).map(|(byte, before)| byte.wrapping_sub(*before) ^ 128).collect();
        Some(self.compress(&steps)).filter(|packed| packed.len() < block.len()).unwrap_or(block)
    }
}

pub fn unpack(packed: &[u8], size: usize) -> anyhow::Result<Vec<u8>> {
    // A block that would have grown is stored as it is.
    if packed.len() == size {
        return Ok(packed.to_vec());
    }
    let (mut sorted, mut block) = (vec![0; size], vec![0; size]);
    let unpacked = Decompressor::new().zlib_decompress(packed, &mut sorted);
    anyhow::ensure!(unpacked == Ok(size), "a block of its pixels is damaged");
    add_up(&mut sorted);
    let (even, odd) = sorted.split_at(size / 2);
    for ((pair, even), odd) in block.as_chunks_mut::<2>().0.iter_mut().zip(even).zip(odd) {
        *pair = (u16::from(*even) | u16::from(*odd) << 8).to_le_bytes();
    }
    Ok(block)
}

/// Turns steps back into bytes, eight at a time.
fn add_up(steps: &mut [u8]) {
    const TOPS: u64 = u64::from_le_bytes([128; 8]);
    // Byte by byte, with no carry between them.
    let add = |a: u64, b: u64| ((a & !TOPS) + (b & !TOPS)) ^ ((a ^ b) & TOPS);
    let ((words, rest), mut sum) = (steps.as_chunks_mut::<8>(), 128u8);
    for word in words {
        let own =
            [8, 16, 32].into_iter().fold(u64::from_le_bytes(*word) ^ TOPS, |sums, shift| add(sums, sums << shift));
        *word = add(own, u64::from_le_bytes([sum; 8])).to_le_bytes();
        sum = sum.wrapping_add((own >> 56) as u8);
    }
    for step in rest {
        sum = sum.wrapping_add(*step ^ 128);
        *step = sum;
    }
}
