//! `classify`: a score for each of the model's labels, for each text.

use std::ops::Range;

use ortyard_shared::Failure;
use ortyard_shared::caller::json;
use ortyard_shared::capability::Input;
use ortyard_shared::capability::scoring::{Classified, ClassifyInput, ClassifyOutput};
use ortyard_shared::capability::text::{Chunk, Item, LongTexts};
use ortyard_shared::frames::{LoadOrder, OutputKind};
use serde_json::value::RawValue;

use super::{Logits, Options, Scorer, Scores};
use crate::capability::text::tokens::{Refusal, Tokens};
use crate::capability::text::{self, SAMPLE_TEXT};
use crate::capability::{Capability, FileForm};
use crate::describe::{Candidate, Paths};
use crate::engine::{Budget, Model, Outcome, Part, Size};
use crate::session::Session;

pub struct Classifier(Scorer);

pub struct Request {
    texts: usize,
    echo: Option<Box<RawValue>>,
}

impl Capability for Classifier {
    const NAME: &'static str = "classify";
    const FILE_FORM: FileForm = FileForm::Labels;
    const DIVISIBLE: bool = true;
    const FEW_SHAPES: bool = true;
    type Options = Options;

    fn recognises(candidate: &Candidate<'_>) -> anyhow::Result<bool> {
        Ok(super::logit_count(candidate)?.is_some_and(|count| count > 1))
    }

    fn describe(candidate: &Candidate<'_>, paths: &mut Paths) -> anyhow::Result<Options> {
        super::describe(candidate, paths, |config, labels| Ok(Scores::of_classifier(config, labels)))
    }

    fn check_files(options: &Options, paths: &Paths) -> Result<(), Failure> {
        super::check_files(options, paths)
    }

    fn check(_: &Options, input: Input<'_>) -> Result<(), Failure> {
        ClassifyInput::parse(input).map(drop)
    }

    fn sample(_: &Options) -> Vec<u8> {
        serde_json::json!({"texts": [SAMPLE_TEXT]}).to_string().into()
    }

    fn load(options: Options, LoadOrder { folder, .. }: &LoadOrder, session: Session) -> Result<Self, Failure> {
        Scorer::load(options, folder, session).map(Self)
    }
}

impl Model for Classifier {
    type Request = Request;
    type Piece = Tokens;
    type Answer = Result<Logits, Refusal>;

    fn budget(&self) -> Budget {
        self.0.encoder.budget()
    }

    fn sample_piece(&self) -> Result<(Size, Tokens), Failure> {
        self.0.encoder.sample_piece()
    }

    fn split(&self, input: Input<'_>) -> Result<(Request, Vec<Part<Self>>), Failure> {
        let (ClassifyInput { texts, long, echo }, reader) = (ClassifyInput::parse(input)?, &self.0.encoder.reader);
        let no_prompt = reader.prompt("")?;
        let parts =
            texts.iter().map(|text| self.0.part(reader.read(&no_prompt, text, long == Some(LongTexts::Truncate))));
        Ok((Request { texts: texts.len(), echo: echo.map(ToOwned::to_owned) }, parts.collect()))
    }

    fn run(&self, batch: &[&Tokens]) -> Result<Vec<Self::Answer>, Failure> {
        self.0.run(batch)
    }

    fn is_failure(answer: &Self::Answer) -> bool {
        answer.is_err()
    }

    fn chunks(&self, request: &Request, made: usize, answers: &mut [Outcome<Self>]) -> Vec<Vec<u8>> {
        let whole = text::chunks(request.texts, made).take_while(|texts| texts.end <= answers.len());
        whole.map(|texts| json(&Chunk { offset: texts.start, items: self.items(texts, answers) }).into()).collect()
    }

    fn output(&self, request: &Request, answers: Vec<Outcome<Self>>) -> Result<(OutputKind, Vec<u8>), Failure> {
        let output = ClassifyOutput { items: self.items(0..request.texts, &answers), echo: request.echo.as_deref() };
        Ok((OutputKind::Json, json(&output).into()))
    }
}

impl Classifier {
    fn items<'a>(&'a self, texts: Range<usize>, answers: &'a [Outcome<Self>]) -> Vec<Item<'a, Classified<'a>>> {
        let classified = |logits: &Logits| {
            let Options { labels, scores, .. } = &self.0.options;
            Classified { labels: scores.best_first(labels, &logits.values), truncated: logits.truncated }
        };
        texts.map(|index| text::item(text::answer_of(&answers[index], index).map(classified))).collect()
    }
}
