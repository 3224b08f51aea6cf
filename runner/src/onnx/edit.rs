//! Changes the nodes and weights of an ONNX file, and keeps all else byte for byte, also what [`proto`] does not know.

use std::collections::HashMap;

use anyhow::{Context, ensure};
use bytes::Bytes;
use prost::Message;
use prost::encoding::{DecodeContext, WireType, decode_key, decode_varint, encode_key, encode_varint, skip_field};

use super::proto;

const GRAPH: u32 = 7;
const OPERATOR_SET: u32 = 8;
const NODE: u32 = 1;
const INITIALIZER: u32 = 5;

pub struct Editor {
    file: Bytes,
    pub opsets: Vec<proto::OperatorSet>,
    /// Its weights' bytes are slices of the file.
    pub graph: proto::Graph,
}

/// Nodes and weights are known by their places in [`Editor::graph`], and each may be replaced by any number.
#[derive(Default)]
pub struct Changes {
    pub nodes: HashMap<usize, Vec<proto::Node>>,
    pub weights: HashMap<usize, Vec<proto::Tensor>>,
    pub new_opset: Option<proto::OperatorSet>,
}

/// Calls `visit` with each field's number, all its bytes and, if it is a message, its content.
fn each_field(
    mut message: &[u8],
    mut visit: impl FnMut(u32, &[u8], &[u8]) -> anyhow::Result<()>,
) -> anyhow::Result<()> {
    while !message.is_empty() {
        let start = message;
        let (number, kind) = decode_key(&mut message)?;
        let mut content = message;
        skip_field(kind, number, &mut message, DecodeContext::default())?;
        if kind == WireType::LengthDelimited {
            decode_varint(&mut content)?;
        }
        visit(number, &start[..start.len() - message.len()], &content[..content.len() - message.len()])?;
    }
    Ok(())
}

fn put(number: u32, content: &[u8], message: &mut Vec<u8>) {
    encode_key(number, WireType::LengthDelimited, message);
    encode_varint(content.len() as u64, message);
    message.extend_from_slice(content);
}

impl Editor {
    pub fn new(file: Bytes) -> anyhow::Result<Self> {
        let model = proto::Model::decode(file.clone())?;
        Ok(Self { file, opsets: model.opset_import, graph: model.graph.context("it has no graph")? })
    }

    /// Where bytes of a weight start in the file.
    pub fn offset_of(&self, bytes: &Bytes) -> Option<usize> {
        self.file.as_ptr_range().contains(&bytes.as_ptr()).then(|| bytes.as_ptr().addr() - self.file.as_ptr().addr())
    }

    /// For each name, the operators that read it, and as which input. An empty operator is a use outside the nodes.
    pub fn uses(&self) -> HashMap<&str, Vec<(&str, usize)>> {
        let (mut uses, mut graphs) = (HashMap::<_, Vec<_>>::new(), vec![(&self.graph, true)]);
        while let Some((graph, is_main)) = graphs.pop() {
            graph.input.iter().chain(&graph.output).for_each(|port| uses.entry(&*port.name).or_default().push(("", 0)));
            for node in &graph.node {
                let operator = if is_main { node.op_type.as_str() } else { "" };
                node.input
                    .iter()
                    .zip(0..)
                    .for_each(|(name, place)| uses.entry(name.as_str()).or_default().push((operator, place)));
                graphs.extend(
                    node.attribute
                        .iter()
                        .flat_map(|inner| inner.g.iter().chain(&inner.graphs))
                        .map(|inner| (inner, false)),
                );
            }
        }
        uses
    }

    pub fn apply(&self, changes: &Changes) -> anyhow::Result<Vec<u8>> {
        fn replace<T: Message>(number: u32, whole: &[u8], by: Option<&Vec<T>>, graph: &mut Vec<u8>) {
            match by {
                Some(others) => others.iter().for_each(|other| put(number, &other.encode_to_vec(), graph)),
                None => graph.extend_from_slice(whole),
            }
        }
        let (mut model, mut nodes, mut weights) = (Vec::new(), 0.., 0..);
        each_field(&self.file, |number, whole, content| {
            if number != GRAPH {
                model.extend_from_slice(whole);
                return Ok(());
            }
            let mut graph = Vec::new();
            each_field(content, |number, whole, _| {
                match number {
                    NODE => {
                        replace(number, whole, nodes.next().and_then(|place| changes.nodes.get(&place)), &mut graph)
                    }
                    INITIALIZER => {
                        replace(number, whole, weights.next().and_then(|place| changes.weights.get(&place)), &mut graph)
                    }
                    _ => graph.extend_from_slice(whole),
                }
                Ok(())
            })?;
            put(GRAPH, &graph, &mut model);
            Ok(())
        })?;
        changes.new_opset.iter().for_each(|opset| put(OPERATOR_SET, &opset.encode_to_vec(), &mut model));
        ensure!(i32::try_from(model.len()).is_ok(), "the graph would be over ONNX's limit of 2 GB");
        Ok(model)
    }
}
