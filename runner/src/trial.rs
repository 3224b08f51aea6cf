//! A real run of a built-in graph, which a worker must pass before it advertises a flavour.

use ortyard_shared::capability::tensor::{Datatype, Elements, Tensor};
use ortyard_shared::frames::Runtime;
use ortyard_shared::{Code, Failure};
use prost::Message;

use crate::onnx::element_type;
use crate::onnx::proto::{self, node};
use crate::session::Session;

const SHAPE: [usize; 4] = [1, 1, 2, 2];

/// On a card, the sum needs a kernel that ONNX Runtime has built for that card, the product
/// cuBLAS, and the convolution cuDNN.
pub fn run(runtime: &Runtime) -> Result<(), Failure> {
    let floats = |values: [f32; 4]| Elements::Packed(values.map(f32::to_le_bytes).concat().into());
    let input = |name: &str, values| Tensor {
        name: name.into(),
        datatype: Datatype::Fp32,
        shape: SHAPE.into(),
        data: floats(values),
    };
    let session = Session::of_bytes(runtime, &graph().encode_to_vec())?;
    if session.runs_on_cpu != runtime.cuda.is_none() {
        return Err(Failure::new(Code::Unavailable, "ONNX Runtime did not place a trial graph on the chosen device"));
    }
    let outputs = session.run(&[input("a", [1.0, 2.0, 3.0, 4.0]), input("b", [5.0, 6.0, 7.0, 8.0])], &["scaled"])?;
    let Elements::Packed(bytes) = &outputs[0].data else { unreachable!("the output is declared as floats") };
    let (found, expected) = (bytemuck::pod_collect_to_vec::<u8, f32>(bytes), [76.0, 88.0, 172.0, 200.0]);
    if found.len() == expected.len()
        && found.iter().zip(expected).all(|(found, expected)| (found - expected).abs() < 1e-3)
    {
        return Ok(());
    }
    Err(Failure::new(Code::Unavailable, format!("a trial run gave {found:?} in place of {expected:?}")))
}

fn graph() -> proto::Model {
    let value = |name: &str| {
        let shape = proto::Shape { dim: SHAPE.map(|size| proto::Dimension { dim_value: Some(size as i64) }).into() };
        let tensor_type = Some(proto::TensorType { elem_type: element_type(Datatype::Fp32), shape: Some(shape) });
        proto::ValueInfo { name: name.into(), r#type: Some(proto::Type { tensor_type, ..Default::default() }) }
    };
    let graph = proto::Graph {
        name: "trial".into(),
        input: vec![value("a"), value("b")],
        initializer: vec![proto::Tensor::new("two".into(), Datatype::Fp32, &[1; 4], 2f32.to_le_bytes().into())],
        node: vec![
            node("Add", &["a", "a"], "sum"),
            node("MatMul", &["sum", "b"], "product"),
            node("Conv", &["product", "two"], "scaled"),
        ],
        output: vec![value("scaled")],
        ..Default::default()
    };
    let opset_import = vec![proto::OperatorSet { domain: String::new(), version: 17 }];
    proto::Model { ir_version: 8, graph: Some(graph), opset_import, ..Default::default() }
}
