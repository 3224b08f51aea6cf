//! Small ONNX models, made on the spot.

pub use ortyard_runner::onnx::element_type;
pub use ortyard_runner::onnx::proto::node;
use ortyard_runner::onnx::proto::*;
use ortyard_shared::capability::tensor::Datatype::{self, Bool, Fp32, Int64};
use prost::Message;
use serde_json::{Value, json};

pub fn encode(model: &Model) -> Vec<u8> {
    model.encode_to_vec()
}

/// -1 is any size.
pub fn value(name: &str, datatype: Datatype, shape: &[i64]) -> ValueInfo {
    let dim = shape.iter().map(|&size| Dimension { dim_value: (size >= 0).then_some(size) }).collect();
    let tensor_type = Some(TensorType { elem_type: element_type(datatype), shape: Some(Shape { dim }) });
    ValueInfo { name: name.into(), r#type: Some(Type { tensor_type, ..Default::default() }) }
}

pub fn any_rank(name: &str, datatype: Datatype) -> ValueInfo {
    let mut value = value(name, datatype, &[]);
    value.r#type.as_mut().unwrap().tensor_type.as_mut().unwrap().shape = None;
    value
}

pub fn with_number(mut node: Node, name: &str, number: i64) -> Node {
    node.attribute.push(Attribute { name: name.into(), i: Some(number), r#type: 2, ..Default::default() });
    node
}

pub fn with_numbers(mut node: Node, name: &str, numbers: &[i64]) -> Node {
    node.attribute.push(Attribute { name: name.into(), ints: numbers.to_vec(), r#type: 7, ..Default::default() });
    node
}

pub fn weights(name: &str, dims: &[i64], values: &[f32]) -> Tensor {
    Tensor::new(name.into(), Fp32, dims, values.iter().flat_map(|value| value.to_le_bytes()).collect())
}

fn graph(input: Vec<ValueInfo>, initializer: Vec<Tensor>, node: Vec<Node>, output: Vec<ValueInfo>) -> Graph {
    Graph { name: "test".into(), input, initializer, node, output, ..Default::default() }
}

pub fn model(inputs: Vec<ValueInfo>, weights: Vec<Tensor>, nodes: Vec<Node>, outputs: Vec<ValueInfo>) -> Model {
    let opset_import =
        [("", 17), ("ai.onnx.ml", 3)].map(|(domain, version)| OperatorSet { domain: domain.into(), version }).into();
    Model { ir_version: 8, opset_import, graph: Some(graph(inputs, weights, nodes, outputs)), ..Default::default() }
}

/// `y = x * factor`, on rows of any length.
pub fn times(factor: f32) -> Model {
    let (x, y) = (value("x", Fp32, &[-1, -1]), value("y", Fp32, &[-1, -1]));
    model(vec![x], vec![weights("factor", &[], &[factor])], vec![node("Mul", &["x", "factor"], "y")], vec![y])
}

pub fn double() -> Model {
    times(2.0)
}

/// Makes `end` from `start` in `steps` steps.
pub fn repeat() -> Node {
    let body = graph(
        vec![value("step", Int64, &[]), value("go", Bool, &[]), value("before", Fp32, &[4096])],
        vec![],
        vec![node("Identity", &["go"], "go_on"), node("Cos", &["before"], "after")],
        vec![value("go_on", Bool, &[]), value("after", Fp32, &[4096])],
    );
    let mut repeat = node("Loop", &["steps", "", "start"], "end");
    repeat.attribute.push(Attribute { name: "body".into(), g: Some(body), r#type: 5, ..Default::default() });
    repeat
}

/// Runs for as many steps as its input says.
pub fn slow() -> Model {
    let nodes = vec![repeat(), node("ReduceMax", &["end"], "y")];
    model(
        vec![value("steps", Int64, &[])],
        vec![weights("start", &[4096], &[0.0; 4096])],
        nodes,
        vec![value("y", Fp32, &[1])],
    )
}

/// Takes rows, so its jobs can share a batch, and runs for as many steps as the largest value says.
pub fn slow_rows() -> Model {
    let nodes = vec![
        with_number(node("ReduceMax", &["x"], "most"), "keepdims", 0),
        with_number(node("Cast", &["most"], "steps"), "to", element_type(Int64).into()),
        repeat(),
        node("ReduceMax", &["end"], "factor"),
        node("Mul", &["x", "factor"], "y"),
    ];
    let start = weights("start", &[4096], &[0.0; 4096]);
    model(vec![value("x", Fp32, &[-1, 1])], vec![start], nodes, vec![value("y", Fp32, &[-1, 1])])
}

/// Enough to last some seconds on a fast machine.
pub const SECONDS_OF_STEPS: f64 = 1e6;

#[cfg(target_arch = "x86_64")]
pub fn divide() -> Model {
    let [x, by, y] = ["x", "by", "y"].map(|name| value(name, Int64, &[-1, 1]));
    model(vec![x, by], vec![], vec![node("Div", &["x", "by"], "y")], vec![y])
}

/// Fills as many floats as its input says.
pub fn hungry() -> Model {
    let nodes = vec![node("ConstantOfShape", &["shape"], "zeros"), node("ReduceMax", &["zeros"], "y")];
    model(vec![value("shape", Int64, &[1])], vec![], nodes, vec![value("y", Fp32, &[1])])
}

pub fn lookup() -> Model {
    let (table, gather) = (weights("table", &[2], &[1.0, 2.0]), node("Gather", &["table", "index"], "y"));
    model(vec![value("index", Int64, &[1])], vec![table], vec![gather], vec![value("y", Fp32, &[1])])
}

pub fn steps(count: i64) -> Value {
    json!({"inputs": [super::tensor("steps", "INT64", &[], json!([count]))]})
}

pub fn endless() -> Value {
    steps(i64::MAX)
}

/// What `slow` gives after many steps: the fixed point of the cosine.
pub const SLOW_ANSWER: f64 = 0.739_085;
