//! `embed`: a vector for each text.

mod describe;
mod options;
mod pooling;
mod recipe;
mod tokens;

use std::path::Path;

use ortyard_shared::capability::Input;
use ortyard_shared::capability::embed::{
    EmbedChunk, EmbedInput, EmbedOutput, Item, ItemError, LongTexts, TextKind, Vector, VectorEncoding,
};
use ortyard_shared::frames::OutputKind;
use ortyard_shared::{Code, Failure};

pub use options::Pooling;
use options::{Options, TOKENIZER_FILE};
use tokens::{Refusal, TextReader, Tokens};

use super::{Capability, FileForm};
use crate::describe::{Candidate, Paths};
use crate::engine::{Budget, Model, Outcome, Part, Size};
use crate::session::Session;

/// On a CPU, larger batches fall out of the cache and run slower.
const BATCH_TOKENS: usize = 256;
/// About what one more run costs, in tokens: more padding than this is better run apart.
const PADDING_TOKENS: usize = 24;
const TEXTS_A_CHUNK: usize = 32;
const SAMPLE_TEXT: &str = "The last frames of the shot are still waiting for a free worker.";

pub struct Embedder {
    options: Options,
    reader: TextReader,
    session: Session,
}

pub struct Embedding {
    vector: Vec<f32>,
    truncated: bool,
}

impl Capability for Embedder {
    const NAME: &'static str = "embed";
    const FILE_FORM: FileForm = FileForm::Texts;
    const DIVISIBLE: bool = true;
    type Options = Options;

    fn recognises(candidate: &Candidate<'_>) -> anyhow::Result<bool> {
        describe::recognises(candidate)
    }

    fn describe(candidate: &Candidate<'_>, paths: &mut Paths) -> anyhow::Result<Options> {
        describe::options(candidate, paths)
    }

    fn check_files(options: &Options, paths: &Paths) -> Result<(), Failure> {
        TextReader::load(&paths[TOKENIZER_FILE], options).map(drop)
    }

    fn check(_: &Options, input: Input<'_>) -> Result<(), Failure> {
        EmbedInput::parse(input).map(drop)
    }

    fn sample(_: &Options) -> Vec<u8> {
        serde_json::json!({"texts": [SAMPLE_TEXT]}).to_string().into()
    }

    fn load(options: Options, folder: &Path, session: Session) -> Result<Self, Failure> {
        Ok(Self { reader: TextReader::load(&folder.join(TOKENIZER_FILE), &options)?, options, session })
    }
}

impl Model for Embedder {
    type Request = VectorEncoding;
    type Piece = Tokens;
    type Answer = Result<Embedding, Refusal>;

    fn budget(&self) -> Budget {
        // Without a mask the model would read the padding.
        let masked = self.options.inputs.iter().any(|spec| spec.name == "attention_mask");
        Budget {
            cost: if self.options.batch { BATCH_TOKENS } else { 0 },
            padding: if masked { PADDING_TOKENS } else { 0 },
        }
    }

    fn sample_piece(&self) -> Result<(Size, Tokens), Failure> {
        let tokens = self
            .reader
            .read("", SAMPLE_TEXT, true)
            .map_err(|refusal| Failure::new(Code::ModelFailed, refusal.failure.message))?;
        Ok((self.size(&tokens), tokens))
    }

    fn split(&self, input: Input<'_>) -> Result<(VectorEncoding, Vec<Part<Self>>), Failure> {
        let EmbedInput { texts, kind, long, encoding } = EmbedInput::parse(input)?;
        let prompt = match kind {
            None => &self.options.prompts.default,
            Some(TextKind::Query) => &self.options.prompts.query,
            Some(TextKind::Passage) => &self.options.prompts.passage,
        };
        let parts = texts.iter().map(|text| match self.reader.read(prompt, text, long == Some(LongTexts::Truncate)) {
            Ok(tokens) => Part::ToRun(self.size(&tokens), tokens),
            Err(refusal) => Part::Answered(Ok(Err(refusal))),
        });
        Ok((encoding.unwrap_or_default(), parts.collect()))
    }

    fn run(&self, batch: &[&Tokens]) -> Result<Vec<Self::Answer>, Failure> {
        let counts: Vec<usize> = batch.iter().map(|tokens| tokens.count()).collect();
        let length = self.padded(counts.iter().copied().max().unwrap_or(0));
        let inputs: Vec<_> = self.options.inputs.iter().map(|spec| self.reader.input(spec, batch, length)).collect();
        let outputs = self.session.run(&inputs, &[&self.options.output])?;
        let answer = |(vector, tokens): (Vec<f32>, &&Tokens)| match vector.iter().all(|value| value.is_finite()) {
            true => Ok(Embedding { vector, truncated: tokens.truncated }),
            false => Err(Failure::new(Code::ModelFailed, "the model gave NaN or infinity for this text").into()),
        };
        Ok(pooling::vectors(&self.options, &outputs[0], &counts, length)?.into_iter().zip(batch).map(answer).collect())
    }

    fn chunk_length(&self, texts: usize) -> Option<usize> {
        (texts > TEXTS_A_CHUNK).then_some(TEXTS_A_CHUNK)
    }

    fn chunk(&self, &encoding: &VectorEncoding, offset: usize, answers: &[Outcome<Self>]) -> Vec<u8> {
        serde_json::to_vec(&EmbedChunk { offset, items: items(answers, offset, encoding) })
            .expect("chunks are plain data")
    }

    fn output(
        &self,
        &encoding: &VectorEncoding,
        answers: Vec<Outcome<Self>>,
    ) -> Result<(OutputKind, Vec<u8>), Failure> {
        let seen = answers.iter().flatten().flatten().next().map(|embedding| embedding.vector.len());
        let output = EmbedOutput {
            items: items(&answers, 0, encoding),
            dimensions: seen.or(self.options.dimensions),
            distance: &self.options.distance,
            normalised: self.options.normalise,
        };
        Ok((OutputKind::Json, serde_json::to_vec(&output).expect("outputs are plain data")))
    }
}

impl Embedder {
    fn size(&self, tokens: &Tokens) -> Size {
        Size { group: 0, length: self.padded(tokens.count()) }
    }

    /// Some graphs take only one length.
    fn padded(&self, tokens: usize) -> usize {
        self.options.inputs[0].shape.as_ref().and_then(|shape| usize::try_from(shape[1]).ok()).unwrap_or(tokens)
    }
}

fn items(answers: &[Outcome<Embedder>], offset: usize, encoding: VectorEncoding) -> Vec<Item<'_>> {
    let items = answers.iter().zip(offset..).map(|(answer, index)| match answer {
        Ok(Ok(Embedding { vector, truncated })) => {
            Item::Embedded { vector: Vector(vector, encoding), truncated: *truncated }
        }
        Ok(Err(Refusal { failure, tokens })) => Item::Failed { error: ItemError { failure, index, tokens: *tokens } },
        Err(failure) => Item::Failed { error: ItemError { failure, index, tokens: None } },
    });
    items.collect()
}
