//! Rewrites a graph to multiply by its weights in 8-bit integers.
//!
//! Each column of a weight and each token has a scale of its own, so no text's numbers depend on another's.

use std::collections::HashSet;
use std::path::{Path, PathBuf};

use anyhow::{Context, ensure};
use bytes::Bytes;
use ortyard_shared::capability::tensor::Datatype::{Fp32, Int8, Int64, Uint8};

use super::edit::{Changes, Editor};
use super::element_type;
use super::proto::{self, Attribute, Node, OperatorSet, Tensor, node};
use crate::files::map_file;

const MICROSOFT: &str = "com.microsoft";
/// Without VNNI, x86 adds two products in 16 bits. Larger weights would overflow that, and give other answers there.
const LARGEST_WEIGHT: f32 = 64.0;
const LARGEST_VALUE: f32 = 127.0;
/// It keeps a scale of 0 from being divided by.
const TINY: f32 = 1e-30;
/// The first with `QuantizeLinear`, and the first in which `ReduceMax` takes its axes as an input.
const LEAST_OPSET: i64 = 10;
const AXES_AS_INPUT: i64 = 18;

/// The name of something that is made from `name`.
fn made(name: &str, what: &str) -> String {
    format!("{name}/int8/{what}")
}

/// `external` finds a file of weights by the name that the graph has for it.
pub fn quantised(graph: &Path, external: impl Fn(&str) -> Option<PathBuf>) -> anyhow::Result<Vec<u8>> {
    let (editor, mut changes) = (Editor::new(map_file(graph)?)?, Changes::default());
    let opset =
        editor.opsets.iter().find(|opset| matches!(&*opset.domain, "" | "ai.onnx")).map_or(0, |opset| opset.version);
    ensure!(opset >= LEAST_OPSET, "the graph has opset {opset}, and int8 needs {LEAST_OPSET}; export it again");
    let (uses, mut quantised) = (editor.uses(), HashSet::new());
    for (place, weight) in editor.graph.initializer.iter().enumerate() {
        let unreadable = || format!("the weight `{}` cannot be read", weight.name);
        let only_multiplies = uses.get(&*weight.name).is_some_and(|uses| uses.iter().all(|one| *one == ("MatMul", 1)));
        if let (true, &[rows @ (1..), columns @ (1..)]) =
            (only_multiplies && weight.data_type == element_type(Fp32), &weight.dims[..])
        {
            let bytes = bytes_of(weight, &external).with_context(unreadable)?;
            let values = [&weight.float_data[..], &bytemuck::pod_collect_to_vec(&bytes)].concat();
            ensure!(Some(values.len() as i64) == rows.checked_mul(columns), unreadable());
            changes.weights.insert(place, integers_and_scales(weight, &values, columns as usize).into());
            quantised.insert(&weight.name);
        } else if weight.external().is_some() {
            // The file that it shares with the replaced weights can then be left out.
            let raw_data = bytes_of(weight, &external).with_context(unreadable)?;
            changes.weights.insert(
                place,
                vec![Tensor { raw_data, external_data: Vec::new(), data_location: 0, ..weight.clone() }],
            );
        }
    }
    let first = changes.weights.keys().min().filter(|_| !quantised.is_empty());
    let first = first.context("the graph multiplies by no matrix of 32-bit floats, so int8 gains nothing")?;
    changes.weights.entry(*first).or_default().extend(constants());
    let mut rounded = HashSet::new();
    for (place, original) in editor.graph.node.iter().enumerate() {
        if let ([values, weight], [product]) = (&original.input[..], &original.output[..])
            && quantised.contains(weight)
        {
            let mut nodes = if rounded.insert(values) { rounding(values, opset) } else { Vec::new() };
            let inputs = [
                made(values, "values"),
                made(weight, "values"),
                made(values, "scales"),
                made(weight, "scales"),
                made("", "zero"),
            ];
            nodes.push(Node {
                domain: MICROSOFT.into(),
                ..node("MatMulIntegerToFloat", &inputs.each_ref().map(String::as_str), product)
            });
            changes.nodes.insert(place, nodes);
        }
    }
    let is_imported = editor.opsets.iter().any(|opset| opset.domain == MICROSOFT);
    changes.new_opset = (!is_imported).then(|| OperatorSet { domain: MICROSOFT.into(), version: 1 });
    editor.apply(&changes)
}

fn bytes_of(weight: &Tensor, external: impl Fn(&str) -> Option<PathBuf>) -> Option<Bytes> {
    let Some(proto::External { location, offset, length }) = weight.external() else {
        return Some(weight.raw_data.clone());
    };
    let file = map_file(&external(location)?).ok()?;
    let rest = file.get(offset as usize..)?;
    Some(file.slice_ref(if length == 0 { rest } else { rest.get(..length as usize)? }))
}

fn integers_and_scales(weight: &Tensor, values: &[f32], columns: usize) -> [Tensor; 2] {
    let mut scales = vec![TINY; columns];
    for row in values.chunks(columns) {
        scales.iter_mut().zip(row).for_each(|(scale, value)| *scale = scale.max(value.abs() / LARGEST_WEIGHT));
    }
    let integers = values.iter().zip(scales.iter().cycle()).map(|(value, scale)| (value / scale).round() as i8 as u8);
    [
        Tensor::new(made(&weight.name, "values"), Int8, &weight.dims, integers.collect()),
        Tensor::new(
            made(&weight.name, "scales"),
            Fp32,
            &weight.dims[1..],
            scales.iter().flat_map(|scale| scale.to_le_bytes()).collect(),
        ),
    ]
}

fn constants() -> [Tensor; 5] {
    let float = |name, value: f32| Tensor::new(made("", name), Fp32, &[], value.to_le_bytes().into());
    let (zero, last) = (Tensor::new(made("", "zero"), Uint8, &[], vec![128]), (-1i64).to_le_bytes().into());
    [
        float("one", 1.0),
        float("step", LARGEST_VALUE.recip()),
        float("tiny", TINY),
        zero,
        Tensor::new(made("", "last"), Int64, &[1], last),
    ]
}

/// The nodes that turn each row of `floats` into integers and a scale.
fn rounding(floats: &str, opset: i64) -> Vec<Node> {
    let [sizes, largest, steps, scales, inverse, scaled, values] =
        ["sizes", "largest", "steps", "scales", "inverse", "scaled", "values"].map(|what| made(floats, what));
    let [one, step, tiny, zero, last] = ["one", "step", "tiny", "zero", "last"].map(|what| made("", what));
    let axes = Attribute { name: "axes".into(), ints: vec![-1], r#type: 7, ..Attribute::default() };
    vec![
        node("Abs", &[floats], &sizes),
        match opset < AXES_AS_INPUT {
            true => Node { attribute: vec![axes], ..node("ReduceMax", &[&sizes], &largest) },
            false => node("ReduceMax", &[&sizes, &last], &largest),
        },
        node("Mul", &[&largest, &step], &steps),
        node("Add", &[&steps, &tiny], &scales),
        node("Reciprocal", &[&scales], &inverse),
        node("Mul", &[floats, &inverse], &scaled),
        node("QuantizeLinear", &[&scaled, &one, &zero], &values),
    ]
}
