//! What a user can say of a model. These describe one model, so unlike settings they have no environment form.

use std::num::NonZeroUsize;

use clap::{Args, ValueEnum};
use ortyard_runner::capability::embed::Pooling;
use ortyard_runner::capability::image::options::{Fit, ImageWishes, Range, Tile, Transfer};
use ortyard_runner::describe::Wishes;
use ortyard_shared::Name;

use super::keyword;

#[derive(Args, Default, PartialEq)]
#[command(next_help_heading = "Model options, where detection is not enough")]
pub struct ModelFlags {
    /// The graph, among the source's files [default: onnx/model.onnx, model.onnx, or the only one]
    #[arg(long)]
    file: Option<String>,
    /// embed, rerank, classify, image, speak, transcribe or tensor
    #[arg(long, value_name = "NAME")]
    capability: Option<Name>,
    /// embed: mean, cls, max, last, or graph if the graph pools by itself
    #[arg(long)]
    pooling: Option<Pooling>,
    /// The most tokens that the model reads
    #[arg(long, value_name = "N")]
    max_tokens: Option<NonZeroUsize>,
    /// embed: put before each text of the kind query, such as "query: " [default: from the model's files]
    #[arg(long, value_name = "TEXT")]
    query_prefix: Option<String>,
    /// embed: the same for the kind passage
    #[arg(long, value_name = "TEXT")]
    passage_prefix: Option<String>,
    /// embed: int8 is quicker on a CPU, and its vectors differ a little [default: as the graph is]
    #[arg(long, ignore_case = true)]
    pub precision: Option<Precision>,
    /// tensor: the model's rows are independent, so jobs of one shape may share a run
    #[arg(long)]
    batch_rows: bool,
    /// Let GPUs use TF32, which is faster and less precise
    #[arg(long)]
    allow_tf32: bool,
    /// image: how many times as wide its output is
    #[arg(long, value_name = "N")]
    scale: Option<NonZeroUsize>,
    /// image: its input's values for black and white, such as 0:1, 0:255 or -1:1
    #[arg(long, value_name = "BLACK:WHITE", allow_hyphen_values = true)]
    range: Option<Range>,
    /// image: those of its output [default: the same, or 0:1 for a matte or a depth]
    #[arg(long, value_name = "BLACK:WHITE", allow_hyphen_values = true)]
    output_range: Option<Range>,
    /// image: the curve that it was trained on: srgb, linear, or none for values as they are stored
    #[arg(long, value_name = "CURVE", value_parser = keyword::<Transfer>)]
    transfer: Option<Transfer>,
    /// image: it takes blue first
    #[arg(long)]
    bgr: bool,
    /// image: tile, or resize if it has to see the whole picture [default: resize for a matte or a depth]
    #[arg(long, value_name = "HOW", value_parser = keyword::<Fit>)]
    fit: Option<Fit>,
    /// image: the size that it is run at, such as 512 or 640x360
    #[arg(long, value_name = "SIZE")]
    tile: Option<Tile>,
    /// image: the pixels at a tile's inner edges that are read and not kept
    #[arg(long, value_name = "N")]
    overlap: Option<usize>,
    /// image: its input's sides have to be a multiple of this
    #[arg(long, value_name = "N")]
    multiple: Option<NonZeroUsize>,
    /// image: a name for each three input channels after the first, such as albedo,normal
    #[arg(long, value_name = "NAMES", value_delimiter = ',')]
    extra_inputs: Vec<String>,
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
pub enum Precision {
    Int8,
}

impl ModelFlags {
    pub fn wishes(&self) -> Wishes {
        Wishes {
            file: self.file.clone(),
            capability: self.capability.clone(),
            pooling: self.pooling,
            max_tokens: self.max_tokens.map(NonZeroUsize::get),
            query_prefix: self.query_prefix.clone(),
            passage_prefix: self.passage_prefix.clone(),
            batch_rows: self.batch_rows,
            allow_tf32: self.allow_tf32,
            image: ImageWishes {
                scale: self.scale,
                range: self.range,
                output_range: self.output_range,
                transfer: self.transfer,
                bgr: self.bgr,
                fit: self.fit,
                tile: self.tile,
                overlap: self.overlap,
                multiple: self.multiple,
                extra_inputs: self.extra_inputs.clone(),
            },
        }
    }
}
