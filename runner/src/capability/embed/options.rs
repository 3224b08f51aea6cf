//! What decides an embedding model's answers, besides its files.

use std::str::FromStr;

use ortyard_shared::capability::tensor::TensorSpec;
use serde::{Deserialize, Serialize, de::IntoDeserializer};

pub const TOKENIZER_FILE: &str = "tokenizer.json";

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
    pub inputs: Vec<TensorSpec>,
    pub output: String,
}

/// What is put before a text of each kind.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Prompts {
    pub default: String,
    pub query: String,
    pub passage: String,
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
