//! `classify`: texts in, scored labels for each out. `rerank`: a query and texts in, their order out.

use std::borrow::Cow;

use serde::{Deserialize, Serialize};
use serde_json::value::RawValue;

use super::Input;
use super::text::{Item, ItemError, LongTexts, check_texts};
use crate::Failure;

#[derive(Debug, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct ClassifyInput<'a> {
    #[serde(borrow)]
    pub texts: Vec<Cow<'a, str>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub long: Option<LongTexts>,
    /// Comes back unchanged in the output.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub echo: Option<&'a RawValue>,
}

#[derive(Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct RerankInput<'a> {
    #[serde(borrow)]
    pub query: Cow<'a, str>,
    pub texts: Vec<Cow<'a, str>>,
    pub long: Option<LongTexts>,
}

fn check(texts: &[Cow<'_, str>], long: Option<LongTexts>) -> Result<(), Failure> {
    if long == Some(LongTexts::Windows) {
        return Err(Failure::invalid("only `embed` makes windows; set `long` to `refuse` or `truncate`"));
    }
    check_texts(texts)
}

impl<'a> ClassifyInput<'a> {
    pub fn parse(input: Input<'a>) -> Result<Self, Failure> {
        let parsed: Self = input.parse_json(r#"{"texts": ["…"]}"#)?;
        check(&parsed.texts, parsed.long).map(|()| parsed)
    }
}

impl<'a> RerankInput<'a> {
    pub fn parse(input: Input<'a>) -> Result<Self, Failure> {
        let parsed: Self = input.parse_json(r#"{"query": "…", "texts": ["…"]}"#)?;
        if parsed.query.trim().is_empty() {
            return Err(Failure::invalid("`query` is empty"));
        }
        check(&parsed.texts, parsed.long).map(|()| parsed)
    }
}

#[derive(Debug, Serialize)]
pub struct ClassifyOutput<'a> {
    pub items: Vec<Item<'a, Classified<'a>>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub echo: Option<&'a RawValue>,
}

#[derive(Debug, Serialize)]
pub struct Classified<'a> {
    /// Best first.
    pub labels: Vec<Label<'a>>,
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub truncated: bool,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Label<'a> {
    pub label: Cow<'a, str>,
    pub score: f64,
}

#[derive(Debug, Default, Serialize)]
pub struct RerankOutput<'a> {
    /// Best first.
    pub ranks: Vec<Rank>,
    /// The texts that have no rank.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub errors: Vec<ItemError<'a>>,
}

#[derive(Debug, Serialize)]
pub struct Rank {
    pub index: usize,
    pub score: f64,
    pub logit: f32,
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub truncated: bool,
}
