//! What decides an embedding model's answers, besides its files.

use std::str::FromStr;

use ortyard_shared::capability::tensor::TensorSpec;
use serde::{Deserialize, Serialize, de::IntoDeserializer};

use super::dense::Activation;

#[derive(Serialize, Deserialize)]
pub struct Options {
    pub pooling: Pooling,
    pub normalise: bool,
    pub distance: String,
    /// The most tokens that the model reads, its special tokens included.
    pub max_tokens: usize,
    pub dimensions: Option<usize>,
    pub lowercase: bool,
    pub prompts: Prompts,
    /// False if batch-mates would change a text's vector.
    pub batch: bool,
    /// Its graph rounds to integers, which magnifies the little that padding changes.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub int8: bool,
    pub inputs: Vec<TensorSpec>,
    pub output: String,
    // The rest is left out where it does not apply, so that it changes no other model's digest.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub pools_without_prompt: bool,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub dense: Vec<DenseLayer>,
}

#[derive(Serialize, Deserialize)]
pub struct DenseLayer {
    /// Among the model's files.
    pub file: String,
    pub activation: Activation,
}

/// What is put before a text of each kind.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Prompts {
    pub default: String,
    pub query: String,
    pub passage: String,
}

impl Prompts {
    pub fn all(&self) -> impl Iterator<Item = &str> {
        [&self.default, &self.query, &self.passage].into_iter().map(String::as_str)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Pooling {
    Mean,
    Cls,
    Max,
    #[serde(alias = "lasttoken")]
    Last,
    /// The graph gives one vector a text by itself.
    Graph,
}

impl FromStr for Pooling {
    type Err = serde::de::value::Error;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        Self::deserialize(text.to_ascii_lowercase().into_deserializer())
    }
}
