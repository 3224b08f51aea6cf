//! The tags of a TIFF file, and the writing of one with them.

use std::io::Cursor;

use anyhow::ensure;
use tiff::decoder::Decoder;
use tiff::encoder::TiffEncoder;
use tiff::tags::{ByteOrder, Tag, Type, ValueBuffer};

use crate::picture::{Depth, Picture, Plane};

/// Names, dates, rights, resolution, position, chromaticities, XMP, IPTC, Pixar's matrices and GeoTIFF.
const KEPT: [u16; 27] = [
    269, 270, 271, 272, 282, 283, 285, 286, 287, 296, 305, 306, 315, 316, 318, 319, 700, 33305, 33306, 33432, 33550,
    33723, 33922, 34264, 34735, 34736, 34737,
];
const PREMULTIPLIED: u16 = 1;
const STRAIGHT: u16 = 2;
const STRIP_BYTES: usize = 1 << 20;

#[derive(Default)]
pub struct Tags {
    kept: Vec<(Tag, ValueBuffer)>,
    pub is_premultiplied: bool,
    is_compressed: bool,
}

impl Tags {
    /// Refuses a file of which more than `channels` channels of one page would be lost.
    pub fn read(file: &[u8], channels: u8) -> anyhow::Result<Self> {
        let mut decoder = Decoder::new(Cursor::new(file))?;
        let samples = decoder.find_tag_unsigned(Tag::SamplesPerPixel)?.unwrap_or(1u16);
        ensure!(
            samples <= channels.into(),
            "it has {samples} channels, and only colour and alpha can be kept; use OpenEXR"
        );
        let extras = decoder.find_tag_unsigned_vec::<u16>(Tag::ExtraSamples)?.unwrap_or_default();
        let is_compressed = decoder.find_tag_unsigned(Tag::Compression)?.unwrap_or(1u16) != 1;
        let mut kept = Vec::new();
        for tag in KEPT.map(Tag::from_u16_exhaustive) {
            let mut value = ValueBuffer::empty(Type::BYTE);
            if decoder.image_ifd().find_tag_buf(tag, &mut value)?.is_some() {
                value.set_byte_order(ByteOrder::native());
                kept.push((tag, value));
            }
        }
        if decoder.more_images() {
            decoder.next_image()?;
            let is_smaller_copy = decoder.find_tag_unsigned(Tag::NewSubfileType)?.unwrap_or(0u32) & 1 == 1;
            ensure!(is_smaller_copy, "it has several pages; save each as a file");
        }
        Ok(Self { kept, is_premultiplied: extras.first() == Some(&PREMULTIPLIED), is_compressed })
    }

    /// `pixels` has the picture's channels interleaved.
    pub fn write(self, picture: &Picture, pixels: &Plane, profile: Option<Vec<u8>>) -> anyhow::Result<Vec<u8>> {
        const NO_COMPRESSION: u16 = 1;
        const DEFLATE: u16 = 8;
        let ([width, height], depth) = (picture.size(), pixels.depth);
        let (channels, row_bytes) = (pixels.width / width, pixels.width * depth.bytes());
        let (mut file, rows) = (Cursor::new(Vec::new()), (STRIP_BYTES / row_bytes).max(1));
        let mut encoder = TiffEncoder::new(&mut file)?;
        let mut page = encoder.image_directory()?;
        let (mut offsets, mut sizes, mut deflate) = (Vec::new(), Vec::new(), crate::picture::exr::zip::Deflate::new());
        let has_differences = self.is_compressed && !depth.is_float();
        for strip in pixels.bytes().chunks(rows * row_bytes) {
            let differences = has_differences.then(|| differences(strip, row_bytes, channels, depth));
            let packed = self.is_compressed.then(|| deflate.compress(differences.as_deref().unwrap_or(strip)));
            let strip = packed.as_deref().unwrap_or(strip);
            offsets.push(u32::try_from(page.write_data(strip)?)?);
            sizes.push(strip.len() as u32);
        }
        for (tag, number) in [(Tag::ImageWidth, width), (Tag::ImageLength, height), (Tag::RowsPerStrip, rows)] {
            page.write_tag(tag, number as u32)?;
        }
        page.write_tag(Tag::StripOffsets, &offsets[..])?;
        page.write_tag(Tag::StripByteCounts, &sizes[..])?;
        page.write_tag(Tag::SamplesPerPixel, channels as u16)?;
        page.write_tag(Tag::BitsPerSample, &vec![8 * depth.bytes() as u16; channels][..])?;
        page.write_tag(Tag::SampleFormat, &vec![if depth.is_float() { 3u16 } else { 1 }; channels][..])?;
        page.write_tag(Tag::PhotometricInterpretation, if picture.colour.len() == 1 { 1u16 } else { 2 })?;
        page.write_tag(Tag::Compression, if self.is_compressed { DEFLATE } else { NO_COMPRESSION })?;
        if has_differences {
            page.write_tag(Tag::Predictor, 2u16)?;
        }
        if picture.alpha.is_some() {
            page.write_tag(Tag::ExtraSamples, if picture.is_premultiplied { PREMULTIPLIED } else { STRAIGHT })?;
        }
        if let Some(profile) = profile {
            let entry = page.write_entry_bytes(Type::UNDEFINED, &profile)?;
            page.extend_from(&[(Tag::IccProfile, entry)].into_iter().collect());
        }
        self.kept.iter().try_for_each(|(tag, value)| page.write_tag_buf(*tag, value))?;
        page.finish()?;
        Ok(file.into_inner())
    }
}

/// Each sample less the one of its channel to the left.
fn differences(strip: &[u8], row_bytes: usize, channels: usize, depth: Depth) -> Vec<u8> {
    let (mut changed, pixel) = (strip.to_vec(), channels * depth.bytes());
    for (changed, row) in changed.chunks_mut(row_bytes).zip(strip.chunks(row_bytes)) {
        if depth == Depth::U8 {
            changed[pixel..].iter_mut().zip(row).for_each(|(sample, left)| *sample = sample.wrapping_sub(*left));
        } else {
            for (sample, left) in changed[pixel..].as_chunks_mut().0.iter_mut().zip(row.as_chunks().0) {
                *sample = u16::from_ne_bytes(*sample).wrapping_sub(u16::from_ne_bytes(*left)).to_ne_bytes();
            }
        }
    }
    changed
}
