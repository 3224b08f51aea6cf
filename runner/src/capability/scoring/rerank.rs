//! `rerank`: texts in the order of how well a cross-encoder finds them to answer a query.

use anyhow::{bail, ensure};
use ortyard_shared::Failure;
use ortyard_shared::caller::json;
use ortyard_shared::capability::Input;
use ortyard_shared::capability::scoring::{Rank, RerankInput, RerankOutput};
use ortyard_shared::capability::text::LongTexts;
use ortyard_shared::frames::{LoadOrder, OutputKind};

use super::{Logits, Options, Scorer, Scores};
use crate::capability::text::config::read_json;
use crate::capability::text::tokens::{Refusal, Tokens};
use crate::capability::text::{self, SAMPLE_TEXT};
use crate::capability::{Capability, FileForm};
use crate::describe::{Candidate, Paths};
use crate::engine::{Budget, Model, Outcome, Part, Size};
use crate::session::Session;

pub struct Reranker(Scorer);

impl Capability for Reranker {
    const NAME: &'static str = "rerank";
    const FILE_FORM: FileForm = FileForm::Bodies;
    const DIVISIBLE: bool = true;
    const FEW_SHAPES: bool = true;
    type Options = Options;

    fn recognises(candidate: &Candidate<'_>) -> anyhow::Result<bool> {
        Ok(super::logit_count(candidate)? == Some(1))
    }

    fn describe(candidate: &Candidate<'_>, paths: &mut Paths) -> anyhow::Result<Options> {
        let usage = read_json(candidate.source, "config_sentence_transformers.json")?;
        super::describe(candidate, paths, |config, logits| {
            ensure!(logits == 1, "`rerank` needs one logit for a pair, and this model gives {logits}");
            // Where sentence-transformers has put it over the years.
            let stated = [
                &usage["activation_fn"],
                &config["sentence_transformers"]["activation_fn"],
                &config["sbert_ce_default_activation_function"],
            ];
            match stated.iter().find_map(|path| path.as_str()?.rsplit('.').next()) {
                None | Some("Sigmoid") => Ok(Scores::Sigmoid),
                Some("Identity") => Ok(Scores::Logits),
                Some(other) => bail!("its scores go through {other}, and ortyard has only Sigmoid and Identity"),
            }
        })
    }

    fn check_files(options: &Options, paths: &Paths) -> Result<(), Failure> {
        super::check_files(options, paths)
    }

    fn check(_: &Options, input: Input<'_>) -> Result<(), Failure> {
        RerankInput::parse(input).map(drop)
    }

    fn sample(_: &Options) -> Vec<u8> {
        serde_json::json!({"query": "What is the shot waiting for?", "texts": [SAMPLE_TEXT]}).to_string().into()
    }

    fn load(options: Options, LoadOrder { folder, .. }: &LoadOrder, session: Session) -> Result<Self, Failure> {
        Scorer::load(options, folder, session).map(Self)
    }
}

impl Model for Reranker {
    type Request = ();
    type Piece = Tokens;
    type Answer = Result<Logits, Refusal>;

    fn budget(&self) -> Budget {
        self.0.encoder.budget()
    }

    fn sample_piece(&self) -> Result<(Size, Tokens), Failure> {
        self.0.encoder.sample_piece()
    }

    fn split(&self, input: Input<'_>) -> Result<((), Vec<Part<Self>>), Failure> {
        let (RerankInput { query, texts, long }, reader) = (RerankInput::parse(input)?, &self.0.encoder.reader);
        let (query, truncate) = (reader.query(&query)?, long == Some(LongTexts::Truncate));
        Ok(((), texts.iter().map(|text| self.0.part(reader.read_pair(&query, text, truncate))).collect()))
    }

    fn run(&self, batch: &[&Tokens]) -> Result<Vec<Self::Answer>, Failure> {
        self.0.run(batch)
    }

    fn is_failure(answer: &Self::Answer) -> bool {
        answer.is_err()
    }

    fn output(&self, (): &(), answers: Vec<Outcome<Self>>) -> Result<(OutputKind, Vec<u8>), Failure> {
        let mut output = RerankOutput::default();
        for (index, answer) in answers.iter().enumerate() {
            match text::answer_of(answer, index) {
                Ok(logits) => {
                    let (score, logit) = (self.0.options.scores.of(&logits.values)[0], logits.values[0]);
                    output.ranks.push(Rank { index, score, logit, truncated: logits.truncated });
                }
                Err(error) => output.errors.push(error),
            }
        }
        // By the logit, because a sigmoid ties large ones.
        output.ranks.sort_by(|a, b| b.logit.total_cmp(&a.logit));
        Ok((OutputKind::Json, json(&output).into()))
    }
}
