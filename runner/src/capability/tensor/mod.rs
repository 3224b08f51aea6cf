//! `tensor`: any ONNX model, with its own inputs and outputs.

mod stacking;

use std::hash::{DefaultHasher, Hash, Hasher};

use anyhow::ensure;
use ortyard_shared::capability::Input;
use ortyard_shared::capability::tensor::{
    Datatype, Elements, Signature, Tensor, TensorRequest, TensorSpec, to_json, to_safetensors,
};
use ortyard_shared::frames::{LoadOrder, OutputKind};
use ortyard_shared::{Code, Failure};
use serde::{Deserialize, Serialize};

use super::{Capability, FileForm};
use crate::describe::{Candidate, Paths};
use crate::engine::{Budget, Model, Outcome, Part, Size};
use crate::session::Session;

/// Input elements in a batch. Past this, the fixed cost of a run is too small to be worth sharing.
const BATCH_ELEMENTS: usize = 16 << 10;

#[derive(Serialize, Deserialize)]
pub struct Options {
    #[serde(flatten)]
    signature: Signature,
    /// Jobs of one shape may be stacked along their first axis.
    batch_rows: bool,
}

pub struct TensorModel {
    options: Options,
    session: Session,
}

impl Capability for TensorModel {
    const NAME: &'static str = "tensor";
    const FILE_FORM: FileForm = FileForm::Bodies;
    type Options = Options;

    fn recognises(_: &Candidate<'_>) -> anyhow::Result<bool> {
        Ok(true)
    }

    fn describe(Candidate { graph, wishes, .. }: &Candidate<'_>, _: &mut Paths) -> anyhow::Result<Options> {
        wishes.check_not_for_embed()?;
        ensure!(wishes.max_tokens.is_none(), "--max-tokens is for models that read text, and this is a `tensor` model");
        ensure!(
            !(wishes.batch_rows && graph.shares_scales),
            "--batch-rows would change this model's answers: it quantises with one scale for all rows"
        );
        Ok(Options { signature: graph.signature.clone(), batch_rows: wishes.batch_rows || graph.independent_rows })
    }

    fn check(options: &Options, input: Input<'_>) -> Result<(), Failure> {
        options.signature.parse(input).map(drop)
    }

    fn sample(options: &Options) -> Vec<u8> {
        to_json("inputs", &sample_inputs(options))
    }

    fn load(options: Options, _: &LoadOrder, session: Session) -> Result<Self, Failure> {
        Ok(Self { options, session })
    }
}

fn sample_inputs(options: &Options) -> Vec<Tensor> {
    options.signature.inputs.iter().filter(|spec| !spec.optional).map(sample_tensor).collect()
}

/// The smallest tensor that fits. `FP32` values are spread out, to be as long in JSON as real ones.
/// Whole numbers are 1, which is safe as an index, a size and a divisor.
fn sample_tensor(spec: &TensorSpec) -> Tensor {
    let shape: Vec<usize> = spec.shape.iter().flatten().map(|&size| usize::try_from(size).unwrap_or(1)).collect();
    let count: usize = shape.iter().product();
    let data = match (spec.datatype, spec.datatype.width()) {
        (Datatype::Fp32, _) => Elements::Packed((1..=count).flat_map(|n| (n as f32).sin().to_le_bytes()).collect()),
        (_, Some(width)) => Elements::Packed(1u64.to_le_bytes()[..width].repeat(count).into()),
        (_, None) => Elements::Strings(vec!["sample".to_owned(); count]),
    };
    Tensor { name: spec.name.clone(), datatype: spec.datatype, shape, data }
}

/// Requests with the same layout can be stacked.
fn layout(request: &TensorRequest) -> impl Iterator<Item = (&str, &[usize])> {
    let inputs = request.inputs.iter().map(|tensor| (tensor.name.as_str(), tensor.shape.as_slice()));
    inputs.chain([("", request.outputs.as_slice())])
}

/// The number of rows, if every input has the same and there are any.
fn rows(request: &TensorRequest) -> Option<usize> {
    let rows = *request.inputs.first()?.shape.first()?;
    (rows > 0 && request.inputs.iter().all(|tensor| tensor.shape.first() == Some(&rows))).then_some(rows)
}

fn size(request: &TensorRequest) -> Size {
    let mut hasher = DefaultHasher::new();
    layout(request).for_each(|part| part.hash(&mut hasher));
    let elements: usize = request.inputs.iter().map(|tensor| tensor.shape.iter().product::<usize>()).sum();
    // Without rows to stack, it must not fit any budget.
    Size { group: hasher.finish(), length: if rows(request).is_some() { elements.max(1) } else { u32::MAX as usize } }
}

impl Model for TensorModel {
    /// Whether the caller wants safetensors.
    type Request = bool;
    type Piece = TensorRequest;
    type Answer = Vec<Tensor>;

    fn budget(&self) -> Budget {
        Budget { cost: if self.options.batch_rows { BATCH_ELEMENTS } else { 0 }, padding: 0 }
    }

    fn sample_piece(&self) -> Result<(Size, TensorRequest), Failure> {
        let outputs = (0..self.options.signature.outputs.len()).collect();
        let request = TensorRequest { inputs: sample_inputs(&self.options), outputs, wants_safetensors: false };
        Ok((size(&request), request))
    }

    fn split(&self, input: Input<'_>) -> Result<(bool, Vec<Part<Self>>), Failure> {
        let request = self.options.signature.parse(input)?;
        Ok((request.wants_safetensors, vec![Part::ToRun(size(&request), request)]))
    }

    fn run(&self, requests: &[&TensorRequest]) -> Result<Vec<Vec<Tensor>>, Failure> {
        let first = requests[0];
        let outputs: Vec<&str> =
            first.outputs.iter().map(|&index| &*self.options.signature.outputs[index].name).collect();
        if requests.len() == 1 {
            return Ok(vec![self.session.run(&first.inputs, &outputs)?]);
        }
        // The engine answers this failure by splitting the batch.
        let not_a_batch = || Failure::new(Code::ModelFailed, "these jobs cannot share a run");
        let rows = rows(first).filter(|_| requests.iter().all(|other| layout(other).eq(layout(first))));
        let rows = rows.ok_or_else(not_a_batch)?;
        let stacked = |index| stacking::stack(requests.iter().map(|request| &request.inputs[index]));
        let outputs = self.session.run(&(0..first.inputs.len()).map(stacked).collect::<Vec<_>>(), &outputs)?;
        if outputs.iter().any(|tensor| tensor.shape.first() != Some(&(rows * requests.len()))) {
            return Err(not_a_batch());
        }
        let share = |job| outputs.iter().map(|tensor| stacking::share(tensor, job, requests.len())).collect();
        Ok((0..requests.len()).map(share).collect())
    }

    fn output(&self, &safetensors: &bool, mut answers: Vec<Outcome<Self>>) -> Result<(OutputKind, Vec<u8>), Failure> {
        let tensors = answers.remove(0)?;
        Ok(if safetensors {
            (OutputKind::Binary, to_safetensors(&tensors)?)
        } else {
            (OutputKind::Json, to_json("outputs", &tensors))
        })
    }
}
