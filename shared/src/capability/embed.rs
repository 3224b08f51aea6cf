//! `embed`: texts in, a vector for each out.

use std::borrow::Cow;

use base64::{Engine, engine::general_purpose::STANDARD};
use serde::{Deserialize, Serialize, Serializer};

use super::Input;
use crate::limits::MAX_TEXTS_PER_JOB;
use crate::{Code, Failure};

#[derive(Debug, Default, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct EmbedInput<'a> {
    #[serde(borrow)]
    pub texts: Vec<Cow<'a, str>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub kind: Option<TextKind>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub long: Option<LongTexts>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub encoding: Option<VectorEncoding>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum TextKind {
    Query,
    Passage,
}

/// What becomes of a text that is longer than the model reads.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum LongTexts {
    /// This version makes no windows, so such a text is refused.
    Windows,
    Refuse,
    Truncate,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum VectorEncoding {
    #[default]
    Float,
    /// Little-endian `f32`.
    Base64,
}

impl<'a> EmbedInput<'a> {
    pub fn parse(input: Input<'a>) -> Result<Self, Failure> {
        let parsed: Self = input.parse_json(r#"{"texts": ["…"]}"#)?;
        match parsed.texts.len() {
            0 => Err(Failure::invalid("`texts` is empty; send at least one text")),
            1..=MAX_TEXTS_PER_JOB => Ok(parsed),
            count => Err(Failure::new(
                Code::TooLarge,
                format!("{count} texts is over the limit of {MAX_TEXTS_PER_JOB} a job; split the job"),
            )),
        }
    }
}

#[derive(Debug, Serialize)]
pub struct EmbedOutput<'a> {
    pub items: Vec<Item<'a>>,
    /// Unknown only if the graph does not state it and no text had a vector.
    pub dimensions: Option<usize>,
    pub distance: &'a str,
    pub normalised: bool,
}

/// The items of a job from `offset` on, sent as soon as they and all before them are done.
#[derive(Debug, Serialize)]
pub struct EmbedChunk<'a> {
    pub offset: usize,
    pub items: Vec<Item<'a>>,
}

#[derive(Debug, Serialize)]
#[serde(untagged)]
pub enum Item<'a> {
    Embedded {
        vector: Vector<'a>,
        #[serde(skip_serializing_if = "std::ops::Not::not")]
        truncated: bool,
    },
    Failed {
        error: ItemError<'a>,
    },
}

#[derive(Debug, Serialize)]
pub struct ItemError<'a> {
    #[serde(flatten)]
    pub failure: &'a Failure,
    pub index: usize,
    #[serde(flatten)]
    pub tokens: Option<TokenExcess>,
}

/// Counts of content tokens: the model's special tokens are left out of both.
#[derive(Clone, Copy, Debug, Serialize)]
pub struct TokenExcess {
    pub tokens_total: usize,
    pub tokens_limit: usize,
}

#[derive(Debug)]
pub struct Vector<'a>(pub &'a [f32], pub VectorEncoding);

impl Serialize for Vector<'_> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        match self.1 {
            VectorEncoding::Float => self.0.serialize(serializer),
            VectorEncoding::Base64 => STANDARD.encode(bytemuck::cast_slice(self.0)).serialize(serializer),
        }
    }
}
