//! OpenEXR, at the level of its blocks, so that attributes and other parts come through as they are.

mod layers;
mod part;
pub(super) mod zip;

use std::io::Cursor;
use std::sync::Arc;

use anyhow::ensure;
use exr::compression::Compression;
use exr::meta::attribute::{self, ChannelDescription, IntegerBounds, SampleType, Text};
use exr::meta::header::Header;
use exr::meta::{BlockDescription, MetaData, magic_number};
use exr::prelude::Vec2;
use ortyard_shared::Failure;
use part::Part;

use super::{Picture, Plane, check_size};

// Samples are copied between planes and blocks as they are.
const _: () = assert!(cfg!(target_endian = "little"));

pub struct File {
    parts: Vec<Part>,
}

fn check_sizes<'a>(headers: impl Iterator<Item = &'a Header>, scale: usize) -> Result<(), Failure> {
    let mut bytes = 0usize;
    for header in headers {
        let [data, block] =
            [header.layer_size, header.max_block_pixel_size()].map(|Vec2(width, height)| [width, height]);
        let size = data.map(|side| side.saturating_mul(scale));
        check_size(size, 0).and(check_size(block, header.channels.bytes_per_pixel))?;
        bytes += size[0] * size[1] * header.channels.bytes_per_pixel;
        check_size(size, bytes / (size[0] * size[1]))?;
    }
    Ok(())
}

impl File {
    pub fn read(bytes: &[u8]) -> anyhow::Result<Self> {
        let reader = exr::block::read(Cursor::new(bytes), false)?;
        let headers = reader.headers().to_vec();
        check_sizes(headers.iter(), 1)?;
        let mut chunks = vec![Vec::new(); headers.len()];
        for chunk in reader.all_chunks(false)? {
            let chunk = chunk?;
            chunks[chunk.layer_index].push(chunk.compressed_block);
        }
        let parts = headers.into_iter().zip(chunks).map(|(header, chunks)| Part::packed(header, chunks));
        Ok(Self { parts: parts.collect::<Result<_, _>>()? })
    }

    pub fn of(Picture { colour, alpha, frame: [width, height], .. }: Picture) -> Self {
        let names: &[&str] = if colour.len() == 1 { &["Y"] } else { &["B", "G", "R"] };
        let named =
            alpha.map(|alpha| ("A", alpha)).into_iter().chain(names.iter().copied().zip(colour.into_iter().rev()));
        let (channels, planes) =
            named.map(|(name, plane)| (ChannelDescription::named(name, SampleType::F32), plane)).unzip();
        let mut header = Header::new(Text::default(), (width, height), channels);
        (header.compression, header.blocks, header.own_attributes.layer_name) =
            (Compression::ZIP16, BlockDescription::ScanLines, None);
        Self { parts: vec![Part::of_planes(header, planes)] }
    }

    fn headers(&self) -> impl Iterator<Item = &Header> {
        self.parts.iter().map(|part| &part.header)
    }

    pub fn check_size(&self, scale: usize) -> Result<(), Failure> {
        check_sizes(self.headers(), scale)
    }

    pub fn picture(&mut self, layer: Option<&str>) -> anyhow::Result<Picture> {
        let layer = layers::find(self.headers(), layer)?;
        let part = &mut self.parts[layer.part];
        let (data, shown, planes) =
            (part.header.data_window(), part.header.shared_attributes.display_window, part.planes()?);
        let (colour, alpha) =
            (layer.colour.iter().map(|index| planes[*index].clone()), layer.alpha.map(|index| planes[index].clone()));
        let picture = Picture::plain(colour.collect(), alpha.filter(|alpha| alpha.depth.is_float()));
        ensure!(
            picture.colour.iter().all(|plane| plane.depth.is_float()),
            "that layer holds whole numbers, and no picture"
        );
        let origin = [(data.position.0, shown.position.0), (data.position.1, shown.position.1)];
        let origin = origin.map(|(data, shown)| i64::from(data) - i64::from(shown));
        Ok(Picture { is_premultiplied: true, origin, frame: [shown.size.0, shown.size.1], ..picture })
    }

    /// Data has one plane, which goes into each of the layer's colours and keeps its own depth.
    pub fn with_layer(
        self,
        layer: Option<&str>,
        picture: Picture,
        scale: usize,
        is_data: bool,
    ) -> anyhow::Result<Self> {
        let (layer, mut parts) = (layers::find(self.headers(), layer)?, Vec::new());
        for (index, mut part) in self.parts.into_iter().enumerate() {
            if index != layer.part && scale == 1 {
                parts.push(part);
                continue;
            }
            let colours = layer.colour.iter().zip(picture.colour.iter().cycle());
            let new: Vec<_> =
                colours.chain(layer.alpha.iter().zip(&picture.alpha)).filter(|_| index == layer.part).collect();
            let planes = part.planes()?.iter().enumerate().map(|(channel, old)| {
                match new.iter().find(|(changed, _)| **changed == channel) {
                    Some((_, new)) if is_data || new.depth == old.depth => Arc::clone(new),
                    Some((_, new)) => Plane::of_floats(new.size(), old.depth, &new.floats()).into(),
                    None if scale == 1 => old.clone(),
                    None => old.enlarged(scale).into(),
                }
            });
            let planes = planes.collect();
            let mut header = part.header;
            let scaled = |IntegerBounds { position: Vec2(x, y), size }| {
                IntegerBounds::new(
                    <(i32, i32)>::from([x, y].map(|start| start.saturating_mul(scale as i32))),
                    size * Vec2(scale, scale),
                )
            };
            header.shared_attributes.display_window = scaled(header.shared_attributes.display_window);
            header.own_attributes.layer_position = scaled(header.data_window()).position;
            header.own_attributes.original_data_window = header.own_attributes.original_data_window.map(scaled);
            parts.push(Part::of_planes(header, planes));
        }
        Ok(Self { parts })
    }

    /// The crate's own writer has attributes in a random order, so that no two files would be alike.
    pub fn write(self) -> anyhow::Result<Vec<u8>> {
        let headers: Vec<Header> = self.headers().cloned().collect();
        let mut file = Vec::with_capacity(headers.iter().map(Header::max_pixel_file_bytes).sum());
        magic_number::write(&mut file)?;
        MetaData::validate(&headers, false)?.write(&mut file)?;
        for header in &headers {
            let mut attributes: Vec<_> = header.all_named_attributes().collect();
            attributes.sort_by_key(|(name, _)| *name);
            attributes.iter().try_for_each(|(name, value)| attribute::write(name, value, &mut file))?;
            file.push(0);
        }
        file.extend((headers.len() > 1).then_some(0));
        let mut table = file.len();
        file.resize(table + 8 * headers.iter().map(|header| header.chunk_count).sum::<usize>(), 0);
        for (index, part) in self.parts.into_iter().enumerate() {
            part.write(index, |place, chunk| {
                let offset = file.len() as u64;
                file[table + 8 * place..][..8].copy_from_slice(&offset.to_le_bytes());
                Ok(chunk.write(&mut file, headers.len())?)
            })?;
            table += 8 * headers[index].chunk_count;
        }
        Ok(file)
    }
}
