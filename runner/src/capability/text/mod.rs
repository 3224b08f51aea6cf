//! What the capabilities that read text have in common.

pub mod config;
pub mod tokens;
mod windows;

use ortyard_shared::Code;
use ortyard_shared::Failure;
use ortyard_shared::capability::tensor::{Datatype, Elements, Tensor, TensorSpec};
use ortyard_shared::capability::text::{ITEMS_A_CHUNK, Item, ItemError};
use tokens::{Refusal, TextReader, Tokens};

use crate::engine::{Budget, Size};
use crate::session::Session;

pub const TOKENIZER_FILE: &str = "tokenizer.json";
pub const SAMPLE_TEXT: &str = "The last frames of the shot are still waiting for a free worker.";

/// On a CPU, larger batches fall out of the cache and run slower.
const BATCH_TOKENS: usize = 256;
/// About what one more run costs, in tokens: more padding than this is better run apart.
const PADDING_TOKENS: usize = 8;

/// A graph that takes tokens, and the one output that is wanted of it.
pub struct Encoder {
    pub reader: TextReader,
    pub session: Session,
    pub inputs: Vec<TensorSpec>,
    pub output: String,
    /// False if batch-mates would change a text's answer.
    pub batch: bool,
}

impl Encoder {
    pub fn budget(&self) -> Budget {
        // Without a mask the model would read the padding.
        let masked = self.inputs.iter().any(|spec| spec.name == "attention_mask");
        Budget { cost: if self.batch { BATCH_TOKENS } else { 0 }, padding: if masked { PADDING_TOKENS } else { 0 } }
    }

    pub fn sample_piece(&self) -> Result<(Size, Tokens), Failure> {
        let tokens = self.reader.read(&self.reader.prompt("")?, SAMPLE_TEXT, true);
        let tokens = tokens.map_err(|refusal| Failure::new(Code::ModelFailed, refusal.failure.message))?;
        Ok((self.size(&tokens), tokens))
    }

    pub fn size(&self, tokens: &Tokens) -> Size {
        Size { group: 0, length: self.padded(tokens.count()) }
    }

    /// Some graphs take only one length.
    fn padded(&self, tokens: usize) -> usize {
        self.inputs[0].shape.as_ref().and_then(|shape| usize::try_from(shape[1]).ok()).unwrap_or(tokens)
    }

    /// Returns the output's floats, and their width. There is a row of that width for each text, or
    /// for each of its tokens and their padding.
    pub fn run(&self, batch: &[&Tokens], for_each_token: bool) -> Result<(Vec<f32>, usize), Failure> {
        let length = self.padded(batch.iter().map(|tokens| tokens.count()).max().unwrap_or(0));
        let inputs: Vec<_> = self.inputs.iter().map(|spec| self.reader.input(spec, batch, length)).collect();
        let Tensor { name, datatype, shape, data } = self.session.run(&inputs, &[&self.output])?.remove(0);
        let expected: Vec<usize> = [batch.len()].into_iter().chain(for_each_token.then_some(length)).collect();
        match (shape.split_last(), data) {
            (Some((&width @ 1.., leading)), Elements::Packed(bytes)) if leading == expected => {
                let halves =
                    || bytes.as_chunks().0.iter().map(|&pair| half::f16::from_le_bytes(pair).to_f32()).collect();
                Ok((if datatype == Datatype::Fp16 { halves() } else { bytemuck::pod_collect_to_vec(&bytes) }, width))
            }
            _ => {
                Err(Failure::new(Code::ModelFailed, format!("the output `{name}` has the unexpected shape {shape:?}")))
            }
        }
    }
}

pub fn finite(values: Vec<f32>) -> Result<Vec<f32>, Refusal> {
    match values.iter().all(|value| value.is_finite()) {
        true => Ok(values),
        false => Err(Failure::new(Code::ModelFailed, "the model gave NaN or infinity for this text").into()),
    }
}

/// A text's answer, or why it has none: it was refused, or its run failed.
pub fn answer_of<A>(outcome: &Result<Result<A, Refusal>, Failure>, index: usize) -> Result<&A, ItemError<'_>> {
    match outcome {
        Ok(Ok(answer)) => Ok(answer),
        Ok(Err(Refusal { failure, tokens })) => Err(ItemError { failure, index, tokens: *tokens }),
        Err(failure) => Err(ItemError { failure, index, tokens: None }),
    }
}

pub fn item<A>(answer: Result<A, ItemError<'_>>) -> Item<'_, A> {
    answer.map_or_else(|error| Item::Failed { error }, Item::Answered)
}

/// The texts of each chunk after the first `made`. A job that would be one chunk has none.
pub fn chunks(texts: usize, made: usize) -> impl Iterator<Item = std::ops::Range<usize>> {
    let streamed = if texts > ITEMS_A_CHUNK { texts } else { 0 };
    (made * ITEMS_A_CHUNK..streamed).step_by(ITEMS_A_CHUNK).map(move |first| first..texts.min(first + ITEMS_A_CHUNK))
}
