//! How a convolutional graph's output lies over its input, worked out from its operators.

use std::collections::HashMap;

use super::proto::{Graph, Node, Tensor};

const POINTWISE: [&str; 33] = [
    "Abs",
    "Add",
    "BatchNormalization",
    "Cast",
    "Clip",
    "Concat",
    "Div",
    "Elu",
    "Erf",
    "Exp",
    "Gelu",
    "HardSigmoid",
    "HardSwish",
    "Identity",
    "LeakyRelu",
    "Log",
    "Max",
    "Min",
    "Mul",
    "Neg",
    "PRelu",
    "Pad",
    "Pow",
    "Relu",
    "Sigmoid",
    "Slice",
    "Softplus",
    "Split",
    "Sqrt",
    "Sub",
    "Sum",
    "Tanh",
    "Transpose",
];

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Reach {
    /// Pixels for each of the input's, along one side.
    pub zoom: f64,
    /// How many of the input's pixels away an influence can come from. It may be infinite.
    pub radius: f64,
    /// The input's pixels for each of the smallest picture on the way.
    pub coarsest: f64,
    /// Each value is a fixed, weighted sum of the input's, so it has no range of values of its own.
    pub is_filter: bool,
}

/// Of each output that only known operators lead to.
pub fn of_outputs(graph: &Graph) -> HashMap<String, Reach> {
    let mut constants: HashMap<&str, &Tensor> =
        graph.initializer.iter().map(|tensor| (tensor.name.as_str(), tensor)).collect();
    let start = Reach { zoom: 1.0, radius: 0.0, coarsest: 1.0, is_filter: true };
    let inputs = graph.input.iter().filter(|input| !constants.contains_key(input.name.as_str()));
    // `None` is a value that depends on the input in an unknown way.
    let mut values: HashMap<&str, Option<Reach>> = inputs.map(|input| (input.name.as_str(), Some(start))).collect();
    for node in &graph.node {
        let varying: Vec<_> = node.input.iter().filter_map(|name| values.get(name.as_str()).copied()).collect();
        if !varying.is_empty() {
            let reach =
                varying.into_iter().collect::<Option<Vec<_>>>().and_then(|inputs| through(node, &inputs, &constants));
            values.extend(node.output.iter().map(|name| (name.as_str(), reach)));
        } else if let Some((name, tensor)) =
            node.output.first().zip(node.attribute.first().and_then(|value| value.t.as_ref()))
        {
            constants.insert(name, tensor);
        }
    }
    graph
        .output
        .iter()
        .filter_map(|output| Some((output.name.clone(), (*values.get(output.name.as_str())?)?)))
        .collect()
}

fn through(node: &Node, inputs: &[Reach], constants: &HashMap<&str, &Tensor>) -> Option<Reach> {
    // A mean over the whole picture, with a zoom of 0, fits beside any.
    let before = inputs.iter().copied().reduce(|a, b| Reach {
        zoom: a.zoom.max(b.zoom),
        radius: a.radius.max(b.radius),
        coarsest: a.coarsest.max(b.coarsest),
        is_filter: a.is_filter && b.is_filter,
    })?;
    let attribute = |name: &str| node.attribute.iter().find(|attribute| attribute.name == name);
    let largest = |name: &str| {
        attribute(name).and_then(|found| found.ints.iter().copied().max().or(found.i)).map(|most| most as f64)
    };
    let constant = |index: usize| node.input.get(index).and_then(|name| constants.get(name.as_str()));
    let half_kernel = || {
        let kernel =
            largest("kernel_shape").or_else(|| constant(1)?.dims.iter().skip(2).max().map(|side| *side as f64))?;
        Some(((kernel - 1.0) * largest("dilations").unwrap_or(1.0) / 2.0).ceil())
    };
    let (stride, all_vary) = (largest("strides").unwrap_or(1.0), inputs.len() == node.input.len());
    let has_no_bias = node.input.get(2).is_none_or(String::is_empty);
    // The factor of the zoom, and the radius in the pixels that come in.
    let (factor, radius, is_filter) = match node.op_type.as_str() {
        "Conv" => (1.0 / stride, half_kernel()?, has_no_bias),
        "AveragePool" => (1.0 / stride, half_kernel()?, true),
        "MaxPool" => (1.0 / stride, half_kernel()?, false),
        "ConvTranspose" => (stride, (half_kernel()? / stride).ceil(), has_no_bias),
        "DepthToSpace" => (largest("blocksize")?, 0.0, true),
        "SpaceToDepth" => (1.0 / largest("blocksize")?, largest("blocksize")?, true),
        "Resize" | "Upsample" => {
            let scales = constant(2).or(constant(1)).map(|tensor| floats(tensor))?;
            // The last axis but one is a side in either layout.
            (f64::from(*scales.iter().nth_back(1)?), 2.0, true)
        }
        "GlobalAveragePool" => (0.0, f64::INFINITY, false),
        "InstanceNormalization" => (1.0, f64::INFINITY, false),
        "Pad" => {
            let pads = constant(1)
                .into_iter()
                .flat_map(|pads| pads.raw_data.as_chunks().0)
                .map(|pad| i64::from_le_bytes(*pad));
            (1.0, pads.max().map(|pad| pad as f64).or(largest("pads")).unwrap_or(0.0).max(0.0), true)
        }
        "Identity" | "Transpose" | "Slice" | "Split" => (1.0, 0.0, true),
        "Add" | "Sub" | "Sum" | "Concat" => (1.0, 0.0, all_vary),
        "Mul" => (1.0, 0.0, inputs.len() == 1),
        other => POINTWISE.contains(&other).then_some((1.0, 0.0, false))?,
    };
    let zoom = before.zoom * factor;
    Some(Reach {
        zoom,
        radius: if before.zoom > 0.0 { before.radius + radius / before.zoom } else { f64::INFINITY },
        coarsest: if zoom > 0.0 { before.coarsest.max(1.0 / zoom) } else { before.coarsest },
        is_filter: before.is_filter && is_filter,
    })
}

fn floats(tensor: &Tensor) -> Vec<f32> {
    let raw = tensor.raw_data.as_chunks().0.iter().map(|bytes| f32::from_le_bytes(*bytes));
    raw.chain(tensor.float_data.iter().copied()).take(8).collect()
}
