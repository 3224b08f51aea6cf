//! `embed`: texts in, a vector for each out.

use std::borrow::Cow;

use base64::{Engine, engine::general_purpose::STANDARD};
use serde::de::Error;
use serde::{Deserialize, Serialize, Serializer};
use serde_json::value::RawValue;

use super::Input;
use super::text::{Item, LongTexts, check_texts};
use crate::Failure;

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
    /// Comes back unchanged in the output.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub echo: Option<&'a RawValue>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum TextKind {
    Query,
    Passage,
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
        check_texts(&parsed.texts).map(|()| parsed)
    }
}

#[derive(Debug, Serialize)]
pub struct EmbedOutput<'a> {
    pub items: Vec<Item<'a, Embedded<'a>>>,
    /// Unknown only if the graph does not state it and no text had a vector.
    pub dimensions: Option<usize>,
    pub distance: &'a str,
    pub normalised: bool,
    /// That the model read, special ones included.
    pub tokens: usize,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub echo: Option<&'a RawValue>,
}

#[derive(Debug, Serialize)]
#[serde(untagged)]
pub enum Embedded<'a> {
    Whole {
        vector: Vector<'a>,
        #[serde(skip_serializing_if = "std::ops::Not::not")]
        truncated: bool,
    },
    InWindows {
        windows: Vec<Window<Vector<'a>>>,
    },
}

/// The vector of the text's UTF-8 bytes from `start` up to `end`.
#[derive(Debug, Serialize, Deserialize)]
pub struct Window<V> {
    pub start: usize,
    pub end: usize,
    pub vector: V,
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

/// A vector that is read in either encoding, and written as floats.
#[derive(Debug, Serialize)]
pub struct Floats(pub Vec<f32>);

impl<'de> Deserialize<'de> for Floats {
    fn deserialize<D: serde::Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let json = <&RawValue>::deserialize(deserializer)?.get();
        let floats = match json.strip_prefix('"').and_then(|rest| rest.strip_suffix('"')) {
            Some(base64) => bytemuck::pod_collect_to_vec(&STANDARD.decode(base64).map_err(D::Error::custom)?),
            None => serde_json::from_str(json).map_err(D::Error::custom)?,
        };
        Ok(Self(floats))
    }
}
