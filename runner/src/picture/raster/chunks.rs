//! The attributes of a PNG, JPEG or WebP file, carried over as they are to another of its format.

use anyhow::ensure;
use bytes::Bytes;
use img_parts::jpeg::{Jpeg, JpegSegment, markers};
use img_parts::png::{Png, PngChunk};
use img_parts::riff::{RiffChunk, RiffContent};
use img_parts::webp::{CHUNK_ANIM, CHUNK_VP8X, CHUNK_XMP, WebP};

use crate::picture::Format;

const OF_COLOUR: [&[u8; 4]; 6] = [b"gAMA", b"cHRM", b"sRGB", b"cICP", b"mDCV", b"cLLI"];
/// What tells of the orientation, which is upright once it is read.
const XMP_ORIENTATION: &[u8] = b"tiff:Orientation";
const WEBP_HAS_XMP: u8 = 4;

#[derive(Default)]
pub enum Chunks {
    #[default]
    None,
    Png(Vec<PngChunk>),
    Jpeg(Vec<JpegSegment>),
    WebP(Bytes),
}

impl Chunks {
    /// Each is copied, so that it does not keep the whole file in memory.
    pub fn read(file: Bytes, format: Format, is_turned: bool) -> anyhow::Result<Self> {
        let own = |content: &[u8]| {
            let mut content = content.to_vec();
            let name = content.windows(XMP_ORIENTATION.len()).position(|window| is_turned && window == XMP_ORIENTATION);
            let value = name.and_then(|name| {
                content[name + XMP_ORIENTATION.len()..].iter_mut().take(4).find(|byte| byte.is_ascii_digit())
            });
            value.into_iter().for_each(|digit| *digit = b'1');
            Bytes::from(content)
        };
        let animated = "it is animated; save its frames as files";
        Ok(match format {
            Format::Png => {
                let png = Png::from_bytes(file)?;
                ensure!(png.chunk_by_type(*b"acTL").is_none(), animated);
                // A small last letter says that a chunk is safe to copy. The encoder writes the Exif.
                let is_kept = |kind: [u8; 4]| {
                    OF_COLOUR.contains(&&kind) || &kind == b"tIME" || (kind[3].is_ascii_lowercase() && &kind != b"eXIf")
                };
                let kept = png.chunks().iter().filter(|chunk| is_kept(chunk.kind()));
                Self::Png(kept.map(|chunk| PngChunk::new(chunk.kind(), own(chunk.contents()))).collect())
            }
            Format::Jpeg => {
                // A decoder fills in what is missing. Only the marker for the end has this pair of bytes.
                let jpeg = Jpeg::from_bytes(file.clone())?;
                let start =
                    jpeg.segments().iter().take_while(|segment| !segment.has_entropy()).map(JpegSegment::len).sum();
                ensure!(
                    file.get(start..).unwrap_or_default().windows(2).rev().any(|pair| pair == [0xff, markers::EOI]),
                    "it is cut short"
                );
                let is_kept = |segment: &&JpegSegment| match segment.marker() {
                    markers::APP0 | markers::APP13 | markers::COM => true,
                    marker => marker == markers::APP1 && !segment.contents().starts_with(b"Exif"),
                };
                let kept = jpeg.segments().iter().filter(is_kept);
                Self::Jpeg(
                    kept.map(|segment| JpegSegment::new_with_contents(segment.marker(), own(segment.contents())))
                        .collect(),
                )
            }
            _ => {
                let webp = WebP::from_bytes(file)?;
                ensure!(!webp.has_chunk(CHUNK_ANIM), animated);
                webp.chunk_by_id(CHUNK_XMP)
                    .and_then(|chunk| chunk.content().data())
                    .map_or(Self::None, |xmp| Self::WebP(own(xmp)))
            }
        })
    }

    pub fn forget_colour(&mut self) {
        if let Self::Png(chunks) = self {
            chunks.retain(|chunk| !OF_COLOUR.contains(&&chunk.kind()));
        }
    }

    pub fn add_to(self, mut file: Vec<u8>) -> anyhow::Result<Vec<u8>> {
        /// The signature and the header chunk.
        const PNG_START: usize = 8 + 25;
        Ok(match self {
            Self::None => file,
            // Parsing the file would check the sum of all its pixels.
            Self::Png(chunks) => {
                file.splice(PNG_START..PNG_START, chunks.into_iter().flat_map(|chunk| chunk.encoder().bytes()));
                file
            }
            Self::Jpeg(segments) => {
                let (mut jpeg, (first, later)): (_, (Vec<_>, Vec<_>)) = (
                    Jpeg::from_bytes(file.into())?,
                    segments.into_iter().partition(|segment| segment.marker() == markers::APP0),
                );
                if !first.is_empty() {
                    jpeg.remove_segments_by_marker(markers::APP0);
                }
                let all = jpeg.segments_mut();
                let tables =
                    all.iter().position(|segment| !(markers::APP0..=markers::APP15).contains(&segment.marker()));
                all.splice(tables.unwrap_or(0)..tables.unwrap_or(0), later);
                all.splice(0..0, first);
                jpeg.encoder().bytes().into()
            }
            Self::WebP(xmp) => {
                let mut webp = WebP::from_bytes(file.into())?;
                let extended =
                    webp.chunk_by_id(CHUNK_VP8X).and_then(|chunk| chunk.content().data()).map(|data| data.to_vec());
                let mut header = extended.unwrap_or_else(|| extended_header(&webp));
                header[0] |= WEBP_HAS_XMP;
                webp.remove_chunks_by_id(CHUNK_VP8X);
                webp.chunks_mut().insert(0, RiffChunk::new(CHUNK_VP8X, RiffContent::Data(header.into())));
                webp.chunks_mut().push(RiffChunk::new(CHUNK_XMP, RiffContent::Data(xmp)));
                webp.encoder().bytes().into()
            }
        })
    }
}

/// Made from the header of a lossless stream: 14 bits for each side less one, and one for alpha.
fn extended_header(webp: &WebP) -> Vec<u8> {
    const HAS_ALPHA: u8 = 16;
    let stream = webp.chunks()[0].content().data().expect("the encoder wrote one stream");
    let bits = u32::from_le_bytes(*stream[1..].first_chunk().expect("it has a header"));
    let [width, height] = [bits, bits >> 14].map(|side| (side & 0x3fff).to_le_bytes());
    [&[if bits >> 28 & 1 == 1 { HAS_ALPHA } else { 0 }, 0, 0, 0][..], &width[..3], &height[..3]].concat()
}
