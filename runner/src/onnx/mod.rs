//! What an ONNX file says of itself, read without ONNX Runtime and without touching the weights.

mod edit;
pub(crate) mod int8;
pub(crate) mod mapped;
pub mod proto;
pub mod reach;
mod rows;

use std::collections::{BTreeMap, HashMap, HashSet};
use std::path::Path;

use anyhow::{Context, ensure};

use ortyard_shared::capability::tensor::{Datatype, Signature, TensorSpec};
use ortyard_shared::failure::quoted;
use prost::Message;

use crate::files::map_file;

/// Each datatype with its number in ONNX.
const ELEMENT_TYPES: [(Datatype, i32); 14] = [
    (Datatype::Fp32, 1),
    (Datatype::Uint8, 2),
    (Datatype::Int8, 3),
    (Datatype::Uint16, 4),
    (Datatype::Int16, 5),
    (Datatype::Int32, 6),
    (Datatype::Int64, 7),
    (Datatype::Bytes, 8),
    (Datatype::Bool, 9),
    (Datatype::Fp16, 10),
    (Datatype::Fp64, 11),
    (Datatype::Uint32, 12),
    (Datatype::Uint64, 13),
    (Datatype::Bf16, 16),
];

pub fn element_type(datatype: Datatype) -> i32 {
    ELEMENT_TYPES.iter().find(|(known, _)| *known == datatype).expect("every datatype is listed").1
}

#[derive(Debug)]
pub struct GraphFacts {
    pub signature: Signature,
    /// The files of external weights, as the graph names them, each with the least size that it implies.
    pub external_files: BTreeMap<String, u64>,
    /// The graph quantises with one scale for a whole batch, so batch-mates change each other's answers.
    pub shares_scales: bool,
    pub is_random: bool,
    /// Each row of each output provably depends only on the same row of the inputs.
    pub independent_rows: bool,
    /// By the names of the outputs for which it is known.
    pub reach: HashMap<String, reach::Reach>,
    /// With its keys in lower case.
    pub metadata: HashMap<String, String>,
}

impl GraphFacts {
    pub fn read(path: &Path) -> anyhow::Result<Self> {
        let bytes = map_file(path)?;
        ensure!(!bytes.starts_with(b"version https://git-lfs"), "it is a Git LFS pointer; run `git lfs pull` first");
        let model = proto::Model::decode(bytes).context("it is not an ONNX model, or is cut short")?;
        let graph = model.graph.as_ref().context("it is not an ONNX model: it has no graph")?;
        let mut survey = Survey::default();
        survey.graph(graph);
        for function in &model.functions {
            function.node.iter().for_each(|node| survey.node(node));
            function.attribute_proto.iter().for_each(|attribute| survey.attribute(attribute));
        }
        let signature = signature(graph, model.ir_version)?;
        Ok(Self {
            independent_rows: rows::are_independent(graph, &signature),
            signature,
            reach: reach::of_outputs(graph),
            metadata: model
                .metadata_props
                .iter()
                .map(|entry| (entry.key.to_lowercase(), entry.value.clone()))
                .collect(),
            external_files: survey.external_files,
            shares_scales: survey.shares_scales,
            is_random: survey.is_random,
        })
    }
}

fn signature(graph: &proto::Graph, ir_version: i64) -> anyhow::Result<Signature> {
    let initialised: HashSet<&str> = graph.initializer.iter().map(|tensor| tensor.name.as_str()).collect();
    let unsupported = |role: &str, value: &proto::ValueInfo| {
        format!("its {role} {} is not a tensor of a KServe v2 datatype, so no job could carry it", quoted(&value.name))
    };
    let mut inputs = Vec::new();
    for input in &graph.input {
        let optional = initialised.contains(input.name.as_str());
        // Before version 4 every weight had to be listed as an input, and none can be overridden.
        if !(optional && ir_version < 4) {
            let spec = input.r#type.as_ref().and_then(|kind| tensor_spec(&input.name, kind));
            inputs.push(TensorSpec { optional, ..spec.with_context(|| unsupported("input", input))? });
        }
    }
    let outputs = graph.output.iter().map(|output| output_spec(output).with_context(|| unsupported("output", output)));
    Ok(Signature { inputs, outputs: outputs.collect::<Result<_, _>>()? })
}

fn tensor_spec(name: &str, kind: &proto::Type) -> Option<TensorSpec> {
    let tensor = kind.tensor_type.as_ref()?;
    let &(datatype, _) = ELEMENT_TYPES.iter().find(|(_, number)| *number == tensor.elem_type)?;
    let shape = tensor.shape.as_ref().map(|shape| shape.dim.iter().map(|dim| dim.dim_value.unwrap_or(-1)).collect());
    Some(TensorSpec { name: name.to_owned(), datatype, shape, optional: false })
}

/// Sequences, of tensors or of maps, come back as tensors of their elements' datatype.
fn output_spec(output: &proto::ValueInfo) -> Option<TensorSpec> {
    let kind = output.r#type.as_ref()?;
    let Some(sequence) = &kind.sequence_type else { return tensor_spec(&output.name, kind) };
    let element = sequence.elem_type.as_ref()?;
    let element = element.map_type.as_ref().map_or(Some(element), |map| map.value_type.as_ref())?;
    Some(TensorSpec { shape: None, ..tensor_spec(&output.name, element)? })
}

/// Visits every node and tensor, however deep in subgraphs.
#[derive(Default)]
struct Survey {
    external_files: BTreeMap<String, u64>,
    shares_scales: bool,
    is_random: bool,
}

impl Survey {
    fn graph(&mut self, graph: &proto::Graph) {
        graph.node.iter().for_each(|node| self.node(node));
        graph.initializer.iter().for_each(|tensor| self.tensor(tensor));
        graph.sparse_initializer.iter().for_each(|sparse| self.sparse(sparse));
    }

    fn node(&mut self, node: &proto::Node) {
        // DynamicQuantizeLinear, and ONNX Runtime's operators that have it fused in.
        self.shares_scales |= node.op_type.starts_with("DynamicQuantize");
        self.is_random |= match node.op_type.as_str() {
            "Bernoulli" | "Multinomial" | "Sampling" => true,
            // Its third input can turn training on.
            "Dropout" => node.input.get(2).is_some_and(|training| !training.is_empty()),
            other => other.starts_with("Random") || other.ends_with("Dropout"),
        };
        node.attribute.iter().for_each(|attribute| self.attribute(attribute));
    }

    fn attribute(&mut self, attribute: &proto::Attribute) {
        attribute.g.iter().chain(&attribute.graphs).for_each(|graph| self.graph(graph));
        attribute.t.iter().chain(&attribute.tensors).for_each(|tensor| self.tensor(tensor));
        attribute.sparse_tensor.iter().chain(&attribute.sparse_tensors).for_each(|sparse| self.sparse(sparse));
    }

    fn sparse(&mut self, sparse: &proto::SparseTensor) {
        sparse.values.iter().chain(&sparse.indices).for_each(|tensor| self.tensor(tensor));
    }

    fn tensor(&mut self, tensor: &proto::Tensor) {
        if let Some(proto::External { location, offset, length }) = tensor.external() {
            let least = self.external_files.entry(location.to_owned()).or_default();
            *least = offset.saturating_add(length).max(*least);
        }
    }
}
