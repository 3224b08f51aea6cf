//! One part of an OpenEXR file. It stays packed until its pixels are needed.

use std::sync::Arc;

use anyhow::{Context, ensure};
use exr::block::chunk::{Chunk, CompressedBlock, CompressedScanLineBlock, CompressedTileBlock, TileCoordinates};
use exr::compression::Compression;
use exr::meta::BlockDescription;
use exr::meta::attribute::{
    ChannelDescription, ChannelList, IntegerBounds, LevelMode, LineOrder, SampleType, TileDescription,
};
use exr::meta::header::Header;
use exr::prelude::Vec2;

use super::zip;
use crate::picture::{Depth, Plane};

pub struct Part {
    pub header: Header,
    /// As they were read. Emptied by any change.
    chunks: Vec<CompressedBlock>,
    /// One for each channel, once they are unpacked.
    planes: Vec<Arc<Plane>>,
}

fn is_zip(header: &Header) -> bool {
    matches!(header.compression, Compression::ZIP1 | Compression::ZIP16)
}

fn depth_of(sample: SampleType) -> Depth {
    match sample {
        SampleType::F16 => Depth::F16,
        SampleType::F32 => Depth::F32,
        SampleType::U32 => Depth::U32,
    }
}

/// Where each line of a block is in its plane, in the block's order: by row, and then by channel.
fn lines(header: &Header, block: IntegerBounds) -> impl Iterator<Item = (usize, std::ops::Range<usize>)> {
    let (Vec2(x, y), Vec2(width, height), stride) = (block.position, block.size, header.layer_size.0);
    (y as usize..y as usize + height).flat_map(move |y| {
        header.channels.list.iter().enumerate().map(move |(index, channel)| {
            let (bytes, first) = (channel.sample_type.bytes_per_sample(), y * stride + x as usize);
            (index, first * bytes..(first + width) * bytes)
        })
    })
}

fn place(tile: TileCoordinates) -> (usize, usize, usize, usize) {
    (tile.level_index.1, tile.level_index.0, tile.tile_index.1, tile.tile_index.0)
}

impl Part {
    /// The chunks may come in any order.
    pub fn packed(header: Header, chunks: Vec<CompressedBlock>) -> anyhow::Result<Self> {
        let mut placed = Vec::with_capacity(chunks.len());
        for chunk in chunks {
            placed.push((place(header.get_block_data_indices(&chunk)?), chunk));
        }
        placed.sort_by_key(|(place, _)| *place);
        let expected = header.blocks_increasing_y_order().map(|block| place(block.location));
        ensure!(placed.iter().map(|(place, _)| *place).eq(expected), "blocks of its pixels are missing");
        Ok(Self { header, chunks: placed.into_iter().map(|(_, chunk)| chunk).collect(), planes: Vec::new() })
    }

    /// Written again in a lossy way, the channels that no model touched would change.
    pub fn of_planes(mut header: Header, planes: Vec<Arc<Plane>>) -> Self {
        header.layer_size = Vec2(planes[0].width, planes[0].height);
        let mut channels = header.channels.list;
        for (channel, plane) in channels.iter_mut().zip(&planes) {
            channel.sample_type = [SampleType::F16, SampleType::F32]
                .into_iter()
                .find(|sample| depth_of(*sample) == plane.depth)
                .unwrap_or(SampleType::U32);
        }
        header.channels = ChannelList::new(channels);
        let compression = if header.compression.may_loose_data() { Compression::ZIP16 } else { header.compression };
        let blocks = match header.blocks {
            BlockDescription::Tiles(tiles) => {
                BlockDescription::Tiles(TileDescription { level_mode: LevelMode::Singular, ..tiles })
            }
            lines => lines,
        };
        Self { header: header.with_encoding(compression, blocks, LineOrder::Increasing), chunks: Vec::new(), planes }
    }

    /// Of the largest level only.
    pub fn planes(&mut self) -> anyhow::Result<&[Arc<Plane>]> {
        if !self.planes.is_empty() {
            return Ok(&self.planes);
        }
        let header = &self.header;
        let blank = |channel: &ChannelDescription| {
            Plane::blank([header.layer_size.0, header.layer_size.1], depth_of(channel.sample_type))
        };
        let mut planes: Vec<Plane> = header.channels.list.iter().map(blank).collect();
        for (chunk, block) in self.chunks.iter().zip(header.blocks_increasing_y_order()) {
            let (CompressedBlock::ScanLine(CompressedScanLineBlock { compressed_pixels_le: packed, .. })
            | CompressedBlock::Tile(CompressedTileBlock { compressed_pixels_le: packed, .. })) = chunk
            else {
                unreachable!("deep files are refused")
            };
            if !block.location.is_largest_resolution_level() {
                break;
            }
            let bounds = header.get_absolute_block_pixel_coordinates(block.location)?;
            let bytes = match is_zip(header) {
                true => zip::unpack(packed, bounds.size.area() * header.channels.bytes_per_pixel)?,
                false => header.compression.decompress_image_section_from_le(header, packed.clone(), bounds, false)?,
            };
            let mut rest = &bytes[..];
            for (channel, line) in lines(header, bounds) {
                let samples = rest.split_off(..line.len()).context("a block of its pixels is cut short")?;
                planes[channel].bytes_mut()[line].copy_from_slice(samples);
            }
        }
        self.planes = planes.into_iter().map(Arc::new).collect();
        Ok(&self.planes)
    }

    /// Gives `write` each chunk in the file's order, with its place in the table of offsets.
    pub fn write(
        self,
        layer_index: usize,
        mut write: impl FnMut(usize, Chunk) -> anyhow::Result<()>,
    ) -> anyhow::Result<()> {
        let Self { header, chunks, planes } = self;
        let (mut kept, mut deflate): (Vec<_>, _) = (chunks.into_iter().map(Some).collect(), zip::Deflate::new());
        for (index, block) in header.enumerate_ordered_blocks() {
            if let Some(compressed_block) = kept.get_mut(index).and_then(Option::take) {
                write(index, Chunk { layer_index, compressed_block })?;
                continue;
            }
            let bounds = header.get_absolute_block_pixel_coordinates(block.location)?;
            let mut bytes = Vec::with_capacity(bounds.size.area() * header.channels.bytes_per_pixel);
            lines(&header, bounds).for_each(|(channel, line)| bytes.extend_from_slice(&planes[channel].bytes()[line]));
            let compressed_pixels_le = match is_zip(&header) {
                true => deflate.pack(bytes),
                false => header.compression.compress_image_section_to_le(&header, bytes, bounds)?,
            };
            let y_coordinate = bounds.position.1 + header.own_attributes.layer_position.1;
            let compressed_block = match header.blocks {
                BlockDescription::ScanLines => {
                    CompressedBlock::ScanLine(CompressedScanLineBlock { y_coordinate, compressed_pixels_le })
                }
                BlockDescription::Tiles(_) => {
                    CompressedBlock::Tile(CompressedTileBlock { coordinates: block.location, compressed_pixels_le })
                }
            };
            write(index, Chunk { layer_index, compressed_block })?;
        }
        Ok(())
    }
}
