//! Proves that a graph treats the rows of its inputs independently, so that jobs may share a run.
//!
//! The proof knows only the operators below. Any other makes it fail, which costs speed and
//! never changes an answer.

use std::collections::HashMap;

use ortyard_shared::capability::tensor::Signature;

use super::proto::{Graph, Node};

#[derive(Clone, Copy)]
enum Value<'g> {
    /// The same for every job; these are its dimensions.
    Constant(&'g [i64]),
    /// Its first axis is the jobs' rows; this is its rank.
    Rows(usize),
}

pub fn are_independent(graph: &Graph, signature: &Signature) -> bool {
    prove(graph, signature).is_some()
}

fn prove(graph: &Graph, signature: &Signature) -> Option<()> {
    let mut values: HashMap<&str, Value> =
        graph.initializer.iter().map(|tensor| (tensor.name.as_str(), Value::Constant(&tensor.dims))).collect();
    for input in &signature.inputs {
        let shape =
            input.shape.as_ref().filter(|shape| !input.optional && shape.first().is_some_and(|&rows| rows < 0))?;
        values.insert(&input.name, Value::Rows(shape.len()));
    }
    for node in &graph.node {
        let ([output], "" | "ai.onnx") = (node.output.as_slice(), node.domain.as_str()) else { return None };
        let given = node.input.iter().filter(|name| !name.is_empty());
        let inputs: Vec<Value> = given.map(|name| values.get(name.as_str()).copied()).collect::<Option<_>>()?;
        values.insert(output, output_of(node, &inputs)?);
    }
    graph.output.iter().all(|output| matches!(values.get(output.name.as_str()), Some(Value::Rows(_)))).then_some(())
}

fn output_of<'g>(node: &'g Node, inputs: &[Value<'g>]) -> Option<Value<'g>> {
    use Value::{Constant, Rows};
    let attribute = |name: &str| node.attribute.iter().find(|attribute| attribute.name == name);
    let number = |name: &str, default: i64| attribute(name).and_then(|attribute| attribute.i).unwrap_or(default);
    let spares_rows = |rank: usize| rank > 1 && number("axis", -1).rem_euclid(rank as i64) != 0;
    let constant = |values: &[Value]| values.iter().all(|value| matches!(value, Constant(_)));
    match (node.op_type.as_str(), inputs) {
        ("Constant", []) => Some(Constant(&attribute("value")?.t.as_ref()?.dims)),
        (
            "Abs" | "Cast" | "Ceil" | "Elu" | "Erf" | "Exp" | "Floor" | "Gelu" | "HardSigmoid" | "HardSwish"
            | "Identity" | "LeakyRelu" | "Log" | "Neg" | "Reciprocal" | "Relu" | "Selu" | "Sigmoid" | "Softplus"
            | "Sqrt" | "Tanh",
            &[value],
        ) => Some(value),
        // Before operator set 7, `axis` chose how to broadcast.
        ("Add" | "Clip" | "Div" | "Max" | "Min" | "Mul" | "Pow" | "Sub" | "Sum", _) if attribute("axis").is_none() => {
            broadcast(inputs)
        }
        ("MatMul", &[Rows(rank @ 2..), Constant([_, _])]) => Some(Rows(rank)),
        ("Gemm", [Rows(2), Constant(_), bias @ ..]) if number("transA", 0) == 0 => {
            broadcast(&[&[Rows(2)], bias].concat())
        }
        ("Softmax" | "LogSoftmax" | "LayerNormalization", &[Rows(rank), ..]) if spares_rows(rank) => broadcast(inputs),
        (
            "AveragePool" | "BatchNormalization" | "Conv" | "GlobalAveragePool" | "MaxPool",
            [Rows(rank), weights @ ..],
        ) if constant(weights) && number("training_mode", 0) == 0 => Some(Rows(*rank)),
        ("Flatten", [Rows(_)]) if number("axis", 1) == 1 => Some(Rows(2)),
        ("Gather", &[Constant([_, rest @ ..]), Rows(rank)]) if number("axis", 0) == 0 => Some(Rows(rank + rest.len())),
        _ => None,
    }
}

/// Element-wise operands keep rows apart if no operand's other axes line up with the rows.
fn broadcast<'g>(operands: &[Value<'g>]) -> Option<Value<'g>> {
    let rank = operands.iter().find_map(|operand| if let Value::Rows(rank) = operand { Some(*rank) } else { None })?;
    let fits = |operand: &Value| match *operand {
        Value::Rows(other) => other == rank,
        Value::Constant(dims) => dims.len() < rank || (dims.len() == rank && dims[0] == 1),
    };
    operands.iter().all(fits).then_some(Value::Rows(rank))
}
