//! `embed`: a vector for each text, or for each window of a long one.

mod dense;
mod describe;
mod options;
mod pooling;
mod recipe;

use std::ops::Range;

use ortyard_shared::Failure;
use ortyard_shared::caller::json;
use ortyard_shared::capability::Input;
use ortyard_shared::capability::embed::{EmbedInput, EmbedOutput, Embedded, TextKind, Vector, VectorEncoding, Window};
use ortyard_shared::capability::text::{Chunk, Item, ItemError, LongTexts};
use ortyard_shared::frames::{LoadOrder, OutputKind};
use serde_json::value::RawValue;

use dense::Dense;
use options::Options;
pub use options::Pooling;

use super::text::tokens::{Refusal, TextReader, Tokens};
use super::text::{self, Encoder, SAMPLE_TEXT, TOKENIZER_FILE};
use super::{Capability, FileForm};
use crate::describe::{Candidate, Paths};
use crate::engine::{Budget, Model, Outcome, Part, Size};
use crate::session::Session;

pub struct Embedder {
    options: Options,
    encoder: Encoder,
    dense: Vec<Dense>,
}

pub struct Request {
    encoding: VectorEncoding,
    echo: Option<Box<RawValue>>,
    /// The parts of each text.
    texts: Vec<Range<usize>>,
}

pub struct Embedding {
    vector: Vec<f32>,
    tokens: usize,
    truncated: bool,
    window: Option<Range<usize>>,
}

impl Capability for Embedder {
    const NAME: &'static str = "embed";
    const FILE_FORM: FileForm = FileForm::Vectors;
    const DIVISIBLE: bool = true;
    const FEW_SHAPES: bool = true;
    type Options = Options;

    fn recognises(candidate: &Candidate<'_>) -> anyhow::Result<bool> {
        describe::recognises(candidate)
    }

    fn describe(candidate: &Candidate<'_>, paths: &mut Paths) -> anyhow::Result<Options> {
        describe::options(candidate, paths)
    }

    fn check_files(options: &Options, paths: &Paths) -> Result<(), Failure> {
        let reader = TextReader::load(&paths[TOKENIZER_FILE], options.max_tokens, options.lowercase)?;
        options.prompts.all().try_for_each(|prompt| reader.prompt(prompt).map(drop))?;
        options.dense.iter().try_for_each(|layer| Dense::load(&paths[&layer.file], layer.activation).map(drop))
    }

    fn check(_: &Options, input: Input<'_>) -> Result<(), Failure> {
        EmbedInput::parse(input).map(drop)
    }

    fn sample(_: &Options) -> Vec<u8> {
        serde_json::json!({"texts": [SAMPLE_TEXT]}).to_string().into()
    }

    fn load(options: Options, LoadOrder { folder, .. }: &LoadOrder, session: Session) -> Result<Self, Failure> {
        let reader = TextReader::load(&folder.join(TOKENIZER_FILE), options.max_tokens, options.lowercase)?;
        let (inputs, output) = (options.inputs.clone(), options.output.clone());
        let dense = options.dense.iter().map(|layer| Dense::load(&folder.join(&layer.file), layer.activation));
        let encoder = Encoder { reader, session, inputs, output, batch: options.batch };
        Ok(Self { dense: dense.collect::<Result<_, _>>()?, encoder, options })
    }
}

impl Model for Embedder {
    type Request = Request;
    type Piece = Tokens;
    type Answer = Result<Embedding, Refusal>;

    fn budget(&self) -> Budget {
        let usual = self.encoder.budget();
        if self.options.int8 { Budget { padding: 0, ..usual } } else { usual }
    }

    fn sample_piece(&self) -> Result<(Size, Tokens), Failure> {
        self.encoder.sample_piece()
    }

    fn split(&self, input: Input<'_>) -> Result<(Request, Vec<Part<Self>>), Failure> {
        let (EmbedInput { texts, kind, long, encoding, echo }, reader) =
            (EmbedInput::parse(input)?, &self.encoder.reader);
        let prompt = reader.prompt(match kind {
            None => &self.options.prompts.default,
            Some(TextKind::Query) => &self.options.prompts.query,
            Some(TextKind::Passage) => &self.options.prompts.passage,
        })?;
        let mut parts = Vec::with_capacity(texts.len());
        let split = texts.iter().map(|text| {
            let first = parts.len();
            let read = match long.unwrap_or(LongTexts::Windows) {
                LongTexts::Windows => reader.read_whole(&prompt, text),
                long => reader.read(&prompt, text, long == LongTexts::Truncate).map(|tokens| vec![tokens]),
            };
            match read {
                Ok(windows) => {
                    parts.extend(windows.into_iter().map(|tokens| Part::ToRun(self.encoder.size(&tokens), tokens)))
                }
                Err(refusal) => parts.push(Part::Answered(Ok(Err(refusal)))),
            }
            first..parts.len()
        });
        let request = Request {
            encoding: encoding.unwrap_or_default(),
            echo: echo.map(ToOwned::to_owned),
            texts: split.collect(),
        };
        Ok((request, parts))
    }

    fn run(&self, batch: &[&Tokens]) -> Result<Vec<Self::Answer>, Failure> {
        let Options { pooling, normalise, pools_without_prompt, .. } = self.options;
        let (floats, width) = self.encoder.run(batch, pooling != Pooling::Graph)?;
        let answer = |(row, tokens): (&[f32], &&Tokens)| {
            let first = if pools_without_prompt { tokens.prompt_end.min(tokens.count() - 1) } else { 0 };
            let pooled = pooling::pool(pooling, row, first..tokens.count(), width);
            // Before the dense layers too, which can turn infinity into a number.
            let mut vector = self.dense.iter().try_fold(text::finite(pooled)?, |vector, layer| layer.apply(&vector))?;
            if normalise {
                pooling::normalise(&mut vector);
            }
            Ok(Embedding {
                vector: text::finite(vector)?,
                tokens: tokens.count(),
                truncated: tokens.truncated,
                window: tokens.window.clone(),
            })
        };
        Ok(floats.chunks(floats.len() / batch.len()).zip(batch).map(answer).collect())
    }

    fn is_failure(answer: &Self::Answer) -> bool {
        answer.is_err()
    }

    fn chunks(&self, request: &Request, made: usize, answers: &mut [Outcome<Self>]) -> Vec<Vec<u8>> {
        let whole = text::chunks(request.texts.len(), made)
            .take_while(|texts| request.texts[texts.end - 1].end <= answers.len());
        whole.map(|texts| json(&Chunk { offset: texts.start, items: request.items(texts, answers) }).into()).collect()
    }

    fn output(&self, request: &Request, answers: Vec<Outcome<Self>>) -> Result<(OutputKind, Vec<u8>), Failure> {
        let seen = answers.iter().flatten().flatten().next().map(|embedding| embedding.vector.len());
        let output = EmbedOutput {
            items: request.items(0..request.texts.len(), &answers),
            dimensions: seen.or(self.options.dimensions),
            distance: &self.options.distance,
            normalised: self.options.normalise,
            tokens: answers.iter().flatten().flatten().map(|embedding| embedding.tokens).sum(),
            echo: request.echo.as_deref(),
        };
        Ok((OutputKind::Json, json(&output).into()))
    }
}

impl Request {
    fn items<'a>(&self, texts: Range<usize>, answers: &'a [Outcome<Embedder>]) -> Vec<Item<'a, Embedded<'a>>> {
        texts.map(|index| text::item(self.embedded(index, &answers[self.texts[index].clone()]))).collect()
    }

    /// A text fails whole if any of its windows does.
    fn embedded<'a>(&self, index: usize, parts: &'a [Outcome<Embedder>]) -> Result<Embedded<'a>, ItemError<'a>> {
        let mut windows = Vec::new();
        for part in parts {
            let Embedding { vector, truncated, window, .. } = text::answer_of(part, index)?;
            let vector = Vector(vector, self.encoding);
            let Some(window) = window else { return Ok(Embedded::Whole { vector, truncated: *truncated }) };
            windows.push(Window { start: window.start, end: window.end, vector });
        }
        Ok(Embedded::InWindows { windows })
    }
}
