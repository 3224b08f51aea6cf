//! What the inputs and outputs of the capabilities that read text have in common.

use std::borrow::Cow;

use serde::{Deserialize, Serialize};
use serde_json::value::RawValue;

use crate::limits::MAX_TEXTS_PER_JOB;
use crate::{Code, Failure};

pub const ITEMS_A_CHUNK: usize = 32;

/// What becomes of a text that is longer than the model reads.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum LongTexts {
    Windows,
    Refuse,
    Truncate,
}

pub(super) fn check_texts(texts: &[Cow<'_, str>]) -> Result<(), Failure> {
    match texts.len() {
        0 => Err(Failure::invalid("`texts` is empty; send at least one text")),
        1..=MAX_TEXTS_PER_JOB => Ok(()),
        count => Err(Failure::new(
            Code::TooLarge,
            format!("{count} texts is over the limit of {MAX_TEXTS_PER_JOB} a job; split the job"),
        )),
    }
}

#[derive(Debug, Serialize)]
#[serde(untagged)]
pub enum Item<'a, A> {
    Answered(A),
    Failed { error: ItemError<'a> },
}

#[derive(Debug, Serialize)]
pub struct ItemError<'a> {
    #[serde(flatten)]
    pub failure: &'a Failure,
    pub index: usize,
    #[serde(flatten)]
    pub tokens: Option<TokenExcess>,
}

/// Counts of the text's own tokens: special tokens, and those of a prefix or a query, are left out of both.
#[derive(Clone, Copy, Debug, Serialize)]
pub struct TokenExcess {
    pub tokens_total: usize,
    pub tokens_limit: usize,
}

/// The items of a job from `offset` on, sent as soon as they and all before them are done.
#[derive(Debug, Serialize)]
pub struct Chunk<I> {
    pub offset: usize,
    pub items: Vec<I>,
}

/// An output with an item for each text, which is left as JSON.
#[derive(Deserialize)]
pub struct Items<'a> {
    #[serde(borrow)]
    pub items: Vec<&'a RawValue>,
    pub echo: Option<&'a RawValue>,
}

pub(super) fn chunks_of(output: &[u8]) -> Vec<Vec<u8>> {
    let items = serde_json::from_slice(output).map(|output: Items| output.items).unwrap_or_default();
    let chunk = |(items, offset): (&[&RawValue], usize)| {
        serde_json::to_vec(&Chunk { offset, items: items.to_vec() }).expect("chunks are plain data")
    };
    let streamed = if items.len() > ITEMS_A_CHUNK { &items[..] } else { &[] };
    streamed.chunks(ITEMS_A_CHUNK).zip((0..).step_by(ITEMS_A_CHUNK)).map(chunk).collect()
}
