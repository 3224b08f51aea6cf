//! PNG, JPEG, WebP and TIFF.

mod chunks;
mod tiff;

use std::io::Cursor;
use std::sync::Arc;

use anyhow::{bail, ensure};
use bytes::Bytes;
use image::codecs::{jpeg, png, webp};
use image::metadata::Orientation;
use image::{DynamicImage, ExtendedColorType, ImageDecoder, ImageEncoder, ImageReader, Limits};
use ortyard_shared::limits::MAX_PICTURE_BYTES;

use super::{Depth, Format, Picture, Plane, check_size};

const JPEG_QUALITY: u8 = 95;

/// What a file holds besides its pixels.
#[derive(Default)]
pub struct Metadata {
    profile: Option<Vec<u8>>,
    exif: Option<Vec<u8>>,
    chunks: chunks::Chunks,
    tags: tiff::Tags,
}

impl Metadata {
    pub fn keep_only(&mut self, is_same_format: bool, is_same_colour: bool) {
        if !is_same_format {
            (self.chunks, self.tags) = Default::default();
        }
        if !is_same_colour {
            self.profile = None;
            self.chunks.forget_colour();
        }
    }
}

pub fn read(bytes: Bytes, format: Format) -> anyhow::Result<(Picture, Metadata)> {
    let (mut reader, mut limits) =
        (ImageReader::with_format(Cursor::new(&bytes[..]), format.codec()), Limits::default());
    limits.max_alloc = Some(MAX_PICTURE_BYTES);
    reader.limits(limits);
    let mut decoder = reader.into_decoder()?;
    check_size(
        <[u32; 2]>::from(decoder.dimensions()).map(|side| side as usize),
        decoder.color_type().bytes_per_pixel().into(),
    )?;
    let (orientation, mut exif) = (decoder.orientation()?, decoder.exif_metadata()?);
    exif.iter_mut().for_each(|exif| _ = Orientation::remove_from_exif_chunk(exif));
    let mut metadata = Metadata { profile: decoder.icc_profile()?, exif, ..Metadata::default() };
    match format {
        Format::Tiff => metadata.tags = tiff::Tags::read(&bytes, decoder.original_color_type().channel_count())?,
        _ => metadata.chunks = chunks::Chunks::read(bytes.clone(), format, orientation != Orientation::NoTransforms)?,
    }
    let mut image = DynamicImage::from_decoder(decoder)?;
    image.apply_orientation(orientation);

    let (channels, has_alpha) = (usize::from(image.color().channel_count()), image.color().has_alpha());
    let depth = match usize::from(image.color().bytes_per_pixel()) / channels {
        1 => Depth::U8,
        2 => Depth::U16,
        _ => Depth::F32,
    };
    let plane = |channel: usize| {
        let mut plane = Plane::blank([image.width() as usize, image.height() as usize], depth);
        copy_samples(depth, (&image.as_bytes()[channel * depth.bytes()..], channels), (plane.bytes_mut(), 1));
        Arc::new(plane)
    };
    let mut colour: Vec<_> = (0..channels).map(plane).collect();
    let alpha = colour.pop_if(|_| has_alpha);
    // A file in CMYK is read as RGB, which its profile does not describe.
    let space: &[u8] = if colour.len() == 1 { b"GRAY" } else { b"RGB " };
    metadata.profile.take_if(|profile| profile.get(16..20).is_some_and(|found| found == b"CMYK" && found != space));
    Ok((Picture { is_premultiplied: metadata.tags.is_premultiplied, ..Picture::plain(colour, alpha) }, metadata))
}

/// Each side has its samples this many apart.
fn copy_samples(depth: Depth, (from, from_step): (&[u8], usize), (to, to_step): (&mut [u8], usize)) {
    fn copy<const BYTES: usize>(from: &[u8], from_step: usize, to: &mut [u8], to_step: usize) {
        let pairs = to.as_chunks_mut::<BYTES>().0.chunks_mut(to_step).zip(from.as_chunks().0.chunks(from_step));
        pairs.for_each(|(to, from)| to[0] = from[0]);
    }
    match depth.bytes() {
        1 => copy::<1>(from, from_step, to, to_step),
        2 => copy::<2>(from, from_step, to, to_step),
        _ => copy::<4>(from, from_step, to, to_step),
    }
}

pub fn write(
    picture: &Picture,
    Metadata { profile, exif, chunks, tags }: Metadata,
    format: Format,
) -> anyhow::Result<Vec<u8>> {
    let ([width, height], depth) = (picture.size(), picture.colour[0].depth);
    let mut alpha = picture.alpha.as_ref();
    if format == Format::Jpeg
        && let Some(alpha) = alpha.take()
    {
        ensure!(
            alpha.bytes().iter().all(|&sample| sample == u8::MAX),
            "JPEG has no alpha, and this picture has; use PNG"
        );
    }
    let planes: Vec<_> = picture.colour.iter().chain(alpha).collect();
    let mut pixels = Plane::blank([width * planes.len(), height], depth);
    for (channel, plane) in planes.iter().enumerate() {
        copy_samples(depth, (plane.bytes(), 1), (&mut pixels.bytes_mut()[channel * depth.bytes()..], planes.len()));
    }
    if format == Format::Tiff {
        return tags.write(picture, &pixels, profile);
    }
    let kind = match (planes.len(), depth) {
        (1, Depth::U8) => ExtendedColorType::L8,
        (2, Depth::U8) => ExtendedColorType::La8,
        (3, Depth::U8) => ExtendedColorType::Rgb8,
        (4, Depth::U8) => ExtendedColorType::Rgba8,
        (1, Depth::U16) => ExtendedColorType::L16,
        (2, Depth::U16) => ExtendedColorType::La16,
        (3, Depth::U16) => ExtendedColorType::Rgb16,
        (4, Depth::U16) => ExtendedColorType::Rgba16,
        _ => bail!("{format:?} cannot hold {} channels of {depth:?}", planes.len()),
    };
    let mut file = Vec::new();
    let image = Image { pixels: pixels.bytes(), size: [width as u32, height as u32], kind, profile, exif };
    match format {
        Format::Jpeg => image.write(jpeg::JpegEncoder::new_with_quality(&mut file, JPEG_QUALITY))?,
        Format::WebP => image.write(webp::WebPEncoder::new_lossless(&mut file))?,
        _ => image.write(png::PngEncoder::new_with_quality(
            &mut file,
            png::CompressionType::Fast,
            png::FilterType::Adaptive,
        ))?,
    }
    chunks.add_to(file)
}

struct Image<'a> {
    pixels: &'a [u8],
    size: [u32; 2],
    kind: ExtendedColorType,
    profile: Option<Vec<u8>>,
    exif: Option<Vec<u8>>,
}

impl Image<'_> {
    fn write(self, mut encoder: impl ImageEncoder) -> anyhow::Result<()> {
        self.profile.map_or(Ok(()), |profile| encoder.set_icc_profile(profile))?;
        self.exif.map_or(Ok(()), |exif| encoder.set_exif_metadata(exif))?;
        Ok(encoder.write_image(self.pixels, self.size[0], self.size[1], self.kind)?)
    }
}
