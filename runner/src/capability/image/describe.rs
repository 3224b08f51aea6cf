//! Finds an `image` model's options in its graph and files, and asks for those that are not there.

use anyhow::{Context, bail, ensure};
use ortyard_shared::capability::tensor::{Datatype, TensorSpec};

use super::options::{ExtraInput, Fit, Layout, Options, Port, Range, Tile, Transfer};
use crate::capability::preprocessor::Preprocessor;
use crate::describe::Candidate;
use crate::onnx::reach::Reach;

/// A mean and a deviation.
const UNCHANGED: ([f32; 3], [f32; 3]) = ([0.0; 3], [1.0; 3]);
const MOST_SCALE: usize = 16;
/// A light model is quickest on tiles that stay in the processor's cache.
const TILES: std::ops::RangeInclusive<usize> = 256..=1024;
/// A tile is this many times its overlap, where it can be, so that little is run twice.
const TILE_IN_OVERLAPS: usize = 16;
/// For a graph that cannot be followed: enough for the usual networks that halve a picture up to six times.
const USUAL_OVERLAP: usize = 64;
const USUAL_MULTIPLE: usize = 64;

/// One of the graph's tensors, seen as a picture.
struct Seen {
    port: Port,
    layout: Layout,
    /// Unless it may be any.
    size: Option<[usize; 2]>,
}

/// `like` is the main input, for a tensor that does not say all by itself.
fn seen(spec: &TensorSpec, like: Option<&Seen>) -> Option<Seen> {
    let is_channels = |count: i64| matches!(count, 1 | 3 | 6 | 9 | 12);
    let (layout, channels, height, width) = match (spec.shape.as_deref(), like) {
        (Some(&[batch, ..]), _) if batch > 1 => return None,
        (Some(&[_, channels, height, width]), _) if is_channels(channels) => (Layout::Nchw, channels, height, width),
        (Some(&[_, height, width, channels]), _) if is_channels(channels) => (Layout::Nhwc, channels, height, width),
        (Some(&[_, height, width]), Some(like)) => (like.layout, 1, height, width),
        (Some(&[_, _, _, _]) | None, Some(like)) if spec.shape.iter().flatten().skip(1).all(|side| *side < 0) => {
            (like.layout, like.port.channels.min(3) as i64, -1, -1)
        }
        _ => return None,
    };
    let size = usize::try_from(width).ok().zip(usize::try_from(height).ok()).map(Into::into);
    let port = Port { name: spec.name.clone(), datatype: spec.datatype, channels: channels as usize };
    matches!(spec.datatype, Datatype::Fp32 | Datatype::Fp16 | Datatype::Uint8).then_some(Seen { port, layout, size })
}

struct Ports {
    input: Seen,
    output: Seen,
    mask: Option<Seen>,
    others: Vec<Seen>,
}

fn ports(Candidate { graph, .. }: &Candidate<'_>) -> anyhow::Result<Ports> {
    let no_picture = |spec: &TensorSpec| {
        format!("{spec} is not a picture: [1, C, H, W] or [1, H, W, C] of floats or bytes, with 1 or 3 channels")
    };
    let needed = graph.signature.inputs.iter().filter(|spec| !spec.optional);
    let (masks, pictures): (Vec<_>, Vec<_>) = needed.partition(|spec| spec.name.to_lowercase().contains("mask"));
    let (main, output) =
        pictures.first().zip(graph.signature.outputs.first()).context("the graph has no input or no output")?;
    let input = seen(main, None).with_context(|| no_picture(main))?;
    let beside = |spec: &TensorSpec| {
        let fits =
            |found: &Seen| found.port.channels <= 3 && (found.layout == input.layout || found.port.channels == 1);
        seen(spec, Some(&input)).filter(fits).with_context(|| no_picture(spec))
    };
    for spec in masks.iter().chain(&pictures) {
        ensure!(spec.shape.as_ref().is_none_or(|shape| shape.len() == 4), no_picture(spec));
    }
    let open_sides = main.shape.iter().flatten().skip(1).filter(|side| **side < 0).count();
    ensure!(open_sides != 1, "{main} fixes one side of the picture and not the other");
    ensure!(masks.len() <= 1, "the graph has several masks");
    let (output, mask) = (beside(output)?, masks.first().map(|spec| beside(spec)).transpose()?);
    let others = pictures[1..].iter().map(|spec| beside(spec)).collect::<Result<_, _>>()?;
    Ok(Ports { input, output, mask, others })
}

pub fn has_the_shape(candidate: &Candidate<'_>) -> bool {
    ports(candidate).is_ok()
}

/// What the model's makers have said of its values.
#[derive(Default)]
struct Values {
    range: Option<Range>,
    output_range: Option<Range>,
    transfer: Option<Transfer>,
}

fn stated_values(candidate: &Candidate<'_>, ports: &Ports, has_preprocessor: bool, reach: Option<Reach>) -> Values {
    // The keys are those of ONNX's own MetadataProps.md.
    let stated = |key: &str| candidate.graph.metadata.get(key).map(|value| value.to_lowercase());
    let range = match stated("image.nominalpixelrange").as_deref() {
        Some("nominalrange_0_255") => Some(Range::BYTE),
        Some("normalized_0_1") => Some(Range::UNIT),
        Some("normalized_1_1") => Some(Range::SIGNED),
        _ => None,
    };
    let transfer = stated("image.colorspacegamma").and_then(|curve| serde_json::from_value(curve.into()).ok());
    let is_lama = ports.input.port.name == "image"
        && ports.input.size == Some([512, 512])
        && ports.mask.as_ref().is_some_and(|mask| mask.port.name == "mask");
    let usual = |range, transfer| Values { range: Some(range), output_range: None, transfer: Some(transfer) };
    let implied = match () {
        () if ports.input.port.datatype == Datatype::Uint8 => usual(Range::BYTE, Transfer::Srgb),
        () if is_lama => Values { output_range: Some(Range::BYTE), ..usual(Range::UNIT, Transfer::Srgb) },
        () if has_preprocessor => usual(Range::UNIT, Transfer::Srgb),
        () if reach.is_some_and(|reach| reach.is_filter) => usual(Range::UNIT, Transfer::None),
        () => Values::default(),
    };
    let of_bytes = (ports.output.port.datatype == Datatype::Uint8).then_some(Range::BYTE);
    Values {
        range: range.or(implied.range),
        output_range: of_bytes.or(implied.output_range),
        transfer: transfer.or(implied.transfer),
    }
}

pub fn describe(candidate: &Candidate<'_>) -> anyhow::Result<Options> {
    let (ports, wishes, preprocessor) =
        (ports(candidate)?, &candidate.wishes.image, Preprocessor::read(candidate.source)?);
    let reach = candidate.graph.reach.get(&ports.output.port.name).copied();
    let values = stated_values(candidate, &ports, preprocessor.is_some(), reach);
    let Ports { mut input, output, mask, others } = ports;
    let joined = (input.port.channels / 3).saturating_sub(1);
    input.port.channels = input.port.channels.min(3);
    let makes_data = output.port.channels < input.port.channels;
    ensure!(output.port.channels <= input.port.channels, "the graph makes colour of grey, which `image` does not do");
    ensure!(!(makes_data && mask.is_some()), "a model with a mask has to give as many colours as it takes");
    let fit = wishes.fit.unwrap_or(if makes_data { Fit::Resize } else { Fit::Tile });

    let of_shapes = input.size.zip(output.size).map(|(before, after)| after[0] as f64 / before[0] as f64);
    let zoom =
        if fit == Fit::Resize || mask.is_some() { Some(1.0) } else { of_shapes.or(reach.map(|reach| reach.zoom)) };
    let whole = zoom.filter(|zoom| (zoom - zoom.round()).abs() < 1e-6 && *zoom > 0.5).map(|zoom| zoom.round() as usize);
    let scale = wishes.scale.map(usize::from).or(whole);
    let (range, transfer) = (wishes.range.or(values.range), wishes.transfer.or(values.transfer));
    let size = input
        .size
        .or(wishes.tile.map(Tile::size))
        .or(preprocessor.as_ref().and_then(Preprocessor::size).filter(|_| fit == Fit::Resize));
    let stated = preprocessor.filter(|_| wishes.range.is_none());
    let (mean, std) = stated.map_or(Ok(UNCHANGED), |found| found.normalisation(None))?;
    let output_range = wishes.output_range.or(values.output_range);
    let missing: Vec<&str> = [
        (
            output_range.is_none() && !makes_data && (mean, std) != UNCHANGED,
            "--output-range, its output's values for black and white",
        ),
        (scale.is_none(), "--scale, how many times as wide its output is"),
        (range.is_none(), "--range, its values for black and white: 0:1 for most, or 0:255, or -1:1"),
        (transfer.is_none(), "--transfer: srgb if it was trained on photographs, linear if on renders, or none"),
        (size.is_none() && fit == Fit::Resize, "--tile, the size to which pictures are resized for it"),
        (
            wishes.extra_inputs.len() != joined,
            "--extra-inputs, a name for each three channels after the first, such as albedo,normal",
        ),
    ]
    .into_iter()
    .filter_map(|(is_missing, question)| is_missing.then_some(question))
    .collect();
    let (Some(scale), Some(range), Some(transfer), []) = (scale, range, transfer, &missing[..]) else {
        bail!("the model's files do not say all that pictures need; give\n  {}", missing.join("\n  "));
    };
    ensure!(scale <= MOST_SCALE, "a scale of {scale} is over the limit of {MOST_SCALE}");
    ensure!(whole.is_none_or(|found| found == scale), "--scale is {scale}, but this model's is {}", whole.unwrap_or(0));
    ensure!(
        wishes.tile.is_none_or(|tile| size == Some(tile.size())),
        "the graph takes only one size; leave out --tile"
    );

    let of_graph =
        reach.map_or(if input.size.is_some() { 1 } else { USUAL_MULTIPLE }, |reach| reach.coarsest.round() as usize);
    let multiple = wishes.multiple.map_or(of_graph, usize::from).clamp(1, Tile::LARGEST);
    let radius = reach
        .map(|reach| reach.radius)
        .filter(|radius| radius.is_finite())
        .map_or(USUAL_OVERLAP, |radius| radius.ceil() as usize);
    let wanted = wishes.overlap.unwrap_or(radius).min(Tile::LARGEST);
    let side =
        (wanted * TILE_IN_OVERLAPS).next_power_of_two().clamp(*TILES.start(), *TILES.end()).next_multiple_of(multiple);
    let [width, height] = size.unwrap_or([side, side]);
    let overlap = wishes.overlap.map_or(wanted.min(width.min(height) / 4), |_| wanted).next_multiple_of(multiple);
    let is_tiled = fit == Fit::Tile && mask.is_none();
    ensure!(
        !is_tiled || (2 * overlap < width.min(height) && width % multiple == 0 && height % multiple == 0),
        "a tile of {width}x{height} has to be a multiple of {multiple}, and more than twice the overlap of {overlap}; see --tile, --overlap and --multiple"
    );
    let joined = wishes.extra_inputs.iter().map(|name| ExtraInput { name: name.clone(), port: None });
    let apart = others.into_iter().map(|other| ExtraInput { name: other.port.name.clone(), port: Some(other.port) });
    Ok(Options {
        extras: joined.chain(apart).collect(),
        layout: input.layout,
        bgr: wishes.bgr
            || candidate
                .graph
                .metadata
                .get("image.bitmappixelformat")
                .is_some_and(|order| order.eq_ignore_ascii_case("bgr8")),
        fixed: input.size.is_some() || !is_tiled,
        input: input.port,
        output: output.port,
        mask: mask.map(|mask| mask.port),
        output_range: output_range.unwrap_or(if makes_data { Range::UNIT } else { range }),
        tile: Tile { width, height },
        transfer,
        range,
        mean,
        std,
        scale,
        fit,
        overlap,
        multiple,
    })
}
