//! Cuts a picture into the pieces that a model is run on. They depend only on the manifest and the
//! picture, so every worker cuts alike.

use super::options::{Fit, Options};
use crate::picture::{Plane, Rect};

/// Marks that are about this near count as one region.
const CELL: usize = 64;

#[derive(Clone, Copy, Debug)]
pub struct Cut {
    /// It may reach beyond the picture, to the right and below.
    pub read: Rect,
    /// What `read` is resized to for the model.
    pub size: [usize; 2],
    /// The part of `read` that goes into the output.
    pub keep: Rect,
}

pub fn cuts(options: &Options, picture: [usize; 2], mask: Option<&Plane>) -> Vec<Cut> {
    let (tile, whole) = (options.tile.size(), Rect::of_size(picture));
    if options.fit == Fit::Resize {
        return vec![Cut { read: whole, size: tile, keep: whole }];
    }
    if let Some(mask) = mask {
        return regions(mask, tile)
            .into_iter()
            .map(|keep| Cut { read: around(keep, tile, picture), size: tile, keep })
            .collect();
    }
    let [across, down] =
        [0, 1].map(|axis| spans(picture[axis], tile[axis], options.overlap, options.multiple, options.fixed));
    let rect = |[x, right]: [usize; 2], [y, bottom]: [usize; 2]| Rect { x, y, width: right - x, height: bottom - y };
    let cut = |x: &Span, y: &Span| Cut {
        read: rect(x.read, y.read),
        size: rect(x.read, y.read).size(),
        keep: rect(x.keep, y.keep),
    };
    down.iter().flat_map(|y| across.iter().map(move |x| cut(x, y))).collect()
}

/// Each has a start and an end.
struct Span {
    read: [usize; 2],
    keep: [usize; 2],
}

/// At the picture's edges a tile ends too, so the model pads there as it would for the whole.
fn spans(length: usize, tile: usize, overlap: usize, multiple: usize, is_fixed: bool) -> Vec<Span> {
    let (padded, mut spans, mut kept) = (length.next_multiple_of(multiple), Vec::new(), 0usize);
    while kept < length {
        let start = kept.saturating_sub(overlap);
        let span = match start + tile {
            end if end < padded => Span { read: [start, end], keep: [kept, length.min(end - overlap)] },
            _ if is_fixed => Span { read: [padded.saturating_sub(tile), padded.max(tile)], keep: [kept, length] },
            _ => Span { read: [start, padded], keep: [kept, length] },
        };
        kept = span.keep[1];
        spans.push(span);
    }
    spans
}

fn union(a: Rect, b: Rect) -> Rect {
    let (x, y) = (a.x.min(b.x), a.y.min(b.y));
    Rect { x, y, width: (a.x + a.width).max(b.x + b.width) - x, height: (a.y + a.height).max(b.y + b.height) - y }
}

/// A box around each group of marks, so that marks far apart do not cost each other their detail.
/// No two overlap.
fn regions(mask: &Plane, tile: [usize; 2]) -> Vec<Rect> {
    let (across, down) = (mask.width.div_ceil(CELL), mask.height.div_ceil(CELL));
    let (mut cells, mut row): (Vec<Option<Rect>>, _) = (vec![None; across * down], vec![0.0; mask.width]);
    for y in 0..mask.height {
        mask.read(y * mask.width, &mut row);
        for (x, _) in row.iter().enumerate().filter(|(_, value)| **value > 0.0) {
            let (cell, pixel) = (&mut cells[y / CELL * across + x / CELL], Rect { x, y, width: 1, height: 1 });
            *cell = Some(cell.map_or(pixel, |marked| union(marked, pixel)));
        }
    }
    let mut regions: Vec<Rect> = Vec::new();
    for first in 0..cells.len() {
        let Some(mut region) = cells[first].take() else { continue };
        let mut to_visit = vec![first];
        while let Some(cell) = to_visit.pop() {
            let near = |middle: usize, count: usize| middle.saturating_sub(1)..count.min(middle + 2);
            for next in near(cell / across, down).flat_map(|y| near(cell % across, across).map(move |x| y * across + x))
            {
                if let Some(marked) = cells[next].take() {
                    region = union(region, marked);
                    to_visit.push(next);
                }
            }
        }
        let joins = |one: Rect, other: Rect| {
            let both = union(one, other);
            zoom_for(both, tile) <= 1.0
                || (both.width < one.width + other.width && both.height < one.height + other.height)
        };
        while let Some(index) = regions.iter().position(|other| joins(*other, region)) {
            region = union(regions.remove(index), region);
        }
        regions.push(region);
    }
    regions
}

/// How many times the tile's size shows a region with enough around it to fill it from.
fn zoom_for(region: Rect, tile: [usize; 2]) -> f64 {
    const WITH_SURROUNDINGS: f64 = 4.0 / 3.0;
    WITH_SURROUNDINGS * (region.width as f64 / tile[0] as f64).max(region.height as f64 / tile[1] as f64)
}

fn around(region: Rect, tile: [usize; 2], picture: [usize; 2]) -> Rect {
    let zoom = zoom_for(region, tile).min(zoom_for(Rect::of_size(picture), tile) * 0.75).max(1.0);
    let [(x, width), (y, height)] = [(0, region.x), (1, region.y)].map(|(axis, start)| {
        // A long and narrow picture is squeezed, where padding it would take much memory.
        let length =
            ((tile[axis] as f64 * zoom).round() as usize).clamp(region.size()[axis], picture[axis].max(tile[axis]));
        (start.saturating_sub((length - region.size()[axis]) / 2).min(picture[axis].saturating_sub(length)), length)
    });
    Rect { x, y, width, height }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::picture::Depth;

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: proptest::test_runner::RngSeed::Fixed(1), ..Default::default() })]

        #[test]
        fn spans_keep_each_pixel_once_with_its_overlap(
            length in 1..300usize, multiple in 1..9usize, overlap in 0..4usize, inner in 1..9usize, is_fixed: bool,
        ) {
            let (tile, overlap, mut kept) = ((2 * overlap + inner) * multiple, overlap * multiple, 0);
            for Span { read: [start, end], keep } in spans(length, tile, overlap, multiple, is_fixed) {
                prop_assert!(keep[0] == kept && keep[1] > kept && start % multiple == 0 && end % multiple == 0);
                prop_assert!(end - start == tile || (!is_fixed && end - start < tile));
                prop_assert!((start == 0 || start + overlap <= keep[0]) && (end >= length || keep[1] + overlap <= end));
                kept = keep[1];
            }
            prop_assert_eq!(kept, length);
        }

        #[test]
        fn every_mark_is_in_a_region_that_is_read_whole(
            size in [1..400usize, 1..400usize], marks in prop::collection::vec(0..160_000usize, 0..30),
        ) {
            let mut mask = Plane::blank(size, Depth::U8);
            marks.iter().for_each(|mark| mask.bytes_mut()[mark % (size[0] * size[1])] = 1);
            let (regions, holds) = (regions(&mask, [64, 48]), |outer, inner| union(outer, inner) == outer);
            prop_assert!(regions.iter().all(|region| holds(around(*region, [64, 48], size), *region)));
            for mark in marks.iter().map(|mark| mark % (size[0] * size[1])) {
                let pixel = Rect { x: mark % size[0], y: mark / size[0], width: 1, height: 1 };
                prop_assert_eq!(regions.iter().filter(|region| holds(**region, pixel)).count(), 1);
            }
        }
    }
}
