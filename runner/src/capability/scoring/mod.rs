//! Models that give logits for a text, a pair of texts or a picture: `classify` and `rerank`.

pub mod classify;
pub mod pictures;
pub mod rerank;

use std::path::Path;

use anyhow::{Context, ensure};
use ortyard_shared::Failure;
use ortyard_shared::capability::scoring::Label;
use ortyard_shared::capability::tensor::TensorSpec;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::text::config::{self, read_json};
use super::text::tokens::{Refusal, TextReader, Tokens};
use super::text::{self, Encoder, TOKENIZER_FILE};
use crate::describe::{Candidate, Paths};
use crate::engine::{Model, Part};
use crate::session::Session;

#[derive(Serialize, Deserialize)]
pub struct Options {
    /// One for each logit.
    labels: Vec<String>,
    scores: Scores,
    /// The most tokens that the model reads, its special tokens included.
    max_tokens: usize,
    batch: bool,
    inputs: Vec<TensorSpec>,
    output: String,
}

/// How logits become scores.
#[derive(Clone, Copy, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
enum Scores {
    Logits,
    Sigmoid,
    Softmax,
}

pub struct Logits {
    values: Vec<f32>,
    truncated: bool,
}

pub struct Scorer {
    options: Options,
    encoder: Encoder,
}

/// The output with a row of logits for each text, and the number of them.
fn logits_output<'a>(candidate: &'a Candidate<'_>, config: &Value) -> Option<(&'a TensorSpec, usize)> {
    let outputs = || config::float_outputs(&candidate.graph.signature, 2);
    let named = outputs().find(|spec| spec.name == "logits");
    let output = named.or(outputs().next().filter(|_| candidate.wishes.capability.is_some()))?;
    let in_graph = output.shape.as_ref().and_then(|shape| usize::try_from(shape[1]).ok());
    Some((output, in_graph.or(config["id2label"].as_object().map(|labels| labels.len()))?))
}

/// The number of logits, if it is a model that reads text and gives them.
fn logit_count(candidate: &Candidate<'_>) -> anyhow::Result<Option<usize>> {
    if !config::reads_text(candidate)? {
        return Ok(None);
    }
    Ok(logits_output(candidate, &read_json(candidate.source, "config.json")?).map(|(_, count)| count))
}

fn labels(config: &Value, count: usize) -> anyhow::Result<Vec<String>> {
    let named = config["id2label"].as_object();
    ensure!(
        named.is_none_or(|labels| labels.len() == count),
        "config.json names another number of labels than the graph's {count}"
    );
    let label = |index: usize| {
        named
            .and_then(|labels| labels.get(&index.to_string())?.as_str())
            .map_or_else(|| format!("LABEL_{index}"), String::from)
    };
    Ok((0..count).map(label).collect())
}

/// `scores` chooses by config.json and the number of logits.
fn describe(
    candidate: &Candidate<'_>,
    paths: &mut Paths,
    scores: impl FnOnce(&Value, usize) -> anyhow::Result<Scores>,
) -> anyhow::Result<Options> {
    candidate.wishes.check_not_for_embed()?;
    let (inputs, settings) =
        (config::token_inputs(&candidate.graph.signature)?, read_json(candidate.source, "config.json")?);
    let (output, count) =
        logits_output(candidate, &settings).context("the graph has no output with a row of logits for each text")?;
    paths.insert(TOKENIZER_FILE.to_owned(), config::tokenizer(candidate.source)?);
    Ok(Options {
        labels: labels(&settings, count)?,
        scores: scores(&settings, count)?,
        max_tokens: config::token_limit(candidate, None, &inputs[0])?,
        batch: config::may_batch(candidate, &inputs[0])?,
        output: output.name.clone(),
        inputs,
    })
}

fn check_files(options: &Options, paths: &Paths) -> Result<(), Failure> {
    TextReader::load(&paths[TOKENIZER_FILE], options.max_tokens, false).map(drop)
}

impl Scorer {
    fn load(options: Options, folder: &Path, session: Session) -> Result<Self, Failure> {
        let reader = TextReader::load(&folder.join(TOKENIZER_FILE), options.max_tokens, false)?;
        let (inputs, output) = (options.inputs.clone(), options.output.clone());
        Ok(Self { encoder: Encoder { reader, session, inputs, output, batch: options.batch }, options })
    }

    fn part<M: Model<Piece = Tokens, Answer = Result<Logits, Refusal>>>(
        &self,
        read: Result<Tokens, Refusal>,
    ) -> Part<M> {
        read.map_or_else(
            |refusal| Part::Answered(Ok(Err(refusal))),
            |tokens| Part::ToRun(self.encoder.size(&tokens), tokens),
        )
    }

    fn run(&self, batch: &[&Tokens]) -> Result<Vec<Result<Logits, Refusal>>, Failure> {
        let (floats, width) = self.encoder.run(batch, false)?;
        if width != self.options.labels.len() {
            let message = format!("the model gave {width} logits for its {} labels", self.options.labels.len());
            return Err(Failure::new(ortyard_shared::Code::ModelFailed, message));
        }
        let answer = |(row, tokens): (&[f32], &&Tokens)| {
            Ok(Logits { values: text::finite(row.to_vec())?, truncated: tokens.truncated })
        };
        Ok(floats.chunks(width).zip(batch).map(answer).collect())
    }
}

impl Scores {
    fn of_classifier(config: &Value, labels: usize) -> Self {
        match config["problem_type"].as_str() {
            Some("regression") => Self::Logits,
            Some("multi_label_classification") => Self::Sigmoid,
            _ if labels == 1 => Self::Sigmoid,
            _ => Self::Softmax,
        }
    }

    fn best_first<'a>(self, labels: &'a [String], logits: &[f32]) -> Vec<Label<'a>> {
        let mut scored: Vec<_> = labels.iter().zip(self.of(logits)).zip(logits).collect();
        scored.sort_by(|(_, a), (_, b)| b.total_cmp(a));
        scored.into_iter().map(|((label, score), _)| Label { label: label.into(), score }).collect()
    }

    /// In 64 bits, where a sigmoid tells large logits apart for longer.
    fn of(self, logits: &[f32]) -> Vec<f64> {
        let values = logits.iter().copied().map(f64::from);
        match self {
            Scores::Logits => values.collect(),
            Scores::Sigmoid => values.map(|logit| 1.0 / (1.0 + (-logit).exp())).collect(),
            Scores::Softmax => {
                let most = values.clone().fold(f64::MIN, f64::max);
                let total: f64 = values.clone().map(|logit| (logit - most).exp()).sum();
                values.map(|logit| (logit - most).exp() / total).collect()
            }
        }
    }
}
