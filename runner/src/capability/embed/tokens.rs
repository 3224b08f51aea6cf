//! Texts to tokens, and tokens to a model's inputs.

use std::path::Path;

use ortyard_shared::capability::embed::TokenExcess;
use ortyard_shared::capability::tensor::{Datatype, Elements, Tensor, TensorSpec};
use ortyard_shared::limits::MAX_TEXT_BYTES;
use ortyard_shared::{Code, Failure};
use tokenizers::{PostProcessor, Tokenizer};

use super::options::{Options, TOKENIZER_FILE};

pub const INPUT_NAMES: [&str; 4] = ["input_ids", "attention_mask", "token_type_ids", "position_ids"];

pub struct Tokens {
    /// Each token's id and type id.
    pairs: Vec<(u32, u32)>,
    pub truncated: bool,
}

impl Tokens {
    pub fn count(&self) -> usize {
        self.pairs.len()
    }
}

/// Why one text has no vector.
pub struct Refusal {
    pub failure: Failure,
    pub tokens: Option<TokenExcess>,
}

impl From<Failure> for Refusal {
    fn from(failure: Failure) -> Self {
        Self { failure, tokens: None }
    }
}

pub struct TextReader {
    tokenizer: Tokenizer,
    lowercase: bool,
    special_tokens: usize,
    /// The most tokens of a text, without the special ones around it.
    content_limit: usize,
    pad_id: u32,
}

impl TextReader {
    pub fn load(path: &Path, options: &Options) -> Result<Self, Failure> {
        let unusable = |why: &dyn std::fmt::Display| {
            Failure::new(Code::ModelFailed, format!("cannot use {TOKENIZER_FILE}: {why}"))
        };
        let mut tokenizer = Tokenizer::from_file(path).map_err(|error| unusable(&error))?;
        let named_pad = ["[PAD]", "<pad>"].into_iter().find_map(|token| tokenizer.token_to_id(token));
        let pad_id = tokenizer.get_padding().map(|padding| padding.pad_id).or(named_pad).unwrap_or(0);
        // Settings left in the file would cut texts in silence.
        tokenizer.with_padding(None).with_truncation(None).map_err(|error| unusable(&error))?;
        let special_tokens = tokenizer.get_post_processor().map_or(0, |processor| processor.added_tokens(false));
        match options.max_tokens.saturating_sub(special_tokens) {
            0 => Err(unusable(&format_args!("its special tokens leave no room in a limit of {}", options.max_tokens))),
            content_limit => {
                Ok(Self { tokenizer, lowercase: options.lowercase, special_tokens, content_limit, pad_id })
            }
        }
    }

    pub fn read(&self, prompt: &str, text: &str, truncate: bool) -> Result<Tokens, Refusal> {
        let empty = || Failure::invalid("the text is empty, or has nothing that the model reads");
        if text.len() > MAX_TEXT_BYTES {
            let message = format!("the text is {} bytes and the limit is {MAX_TEXT_BYTES}; split it", text.len());
            return Err(Failure::new(Code::TooLarge, message).into());
        }
        if text.trim().is_empty() {
            return Err(empty().into());
        }
        let prompted = format!("{prompt}{text}");
        let prompted = if self.lowercase { prompted.to_lowercase() } else { prompted };
        let encoding = self.tokenizer.encode_fast(prompted.trim(), true);
        let encoding =
            encoding.map_err(|error| Failure::invalid(format!("the tokenizer failed on this text: {error}")))?;
        let (tokens_total, tokens_limit) = (encoding.len() - self.special_tokens, self.content_limit);
        if tokens_total == 0 {
            return Err(empty().into());
        }
        if tokens_total > tokens_limit && !truncate {
            let message = format!(
                "the text has {tokens_total} tokens and the model reads {tokens_limit}; split it, or ask for \"long\": \"truncate\""
            );
            return Err(Refusal {
                failure: Failure::new(Code::TooLarge, message),
                tokens: Some(TokenExcess { tokens_total, tokens_limit }),
            });
        }
        let mut content = 0;
        let kept = (0..encoding.len()).filter(|&index| {
            let special = encoding.get_special_tokens_mask()[index] == 1;
            content += usize::from(!special);
            special || content <= tokens_limit
        });
        let pairs = kept.map(|index| (encoding.get_ids()[index], encoding.get_type_ids()[index])).collect();
        Ok(Tokens { pairs, truncated: tokens_total > tokens_limit })
    }

    /// One of the model's inputs for a batch, padded on the right to `length`.
    pub fn input(&self, spec: &TensorSpec, batch: &[&Tokens], length: usize) -> Tensor {
        let value = |position: usize, token: Option<&(u32, u32)>| match spec.name.as_str() {
            "input_ids" => token.map_or(self.pad_id, |token| token.0),
            "attention_mask" => token.is_some().into(),
            "token_type_ids" => token.map_or(0, |token| token.1),
            _ => position as u32,
        };
        let values =
            batch.iter().flat_map(|text| (0..length).map(|position| value(position, text.pairs.get(position))));
        let bytes = match spec.datatype {
            Datatype::Int32 => values.flat_map(u32::to_le_bytes).collect(),
            _ => values.map(u64::from).flat_map(u64::to_le_bytes).collect(),
        };
        Tensor {
            name: spec.name.clone(),
            datatype: spec.datatype,
            shape: vec![batch.len(), length],
            data: Elements::Packed(bytes),
        }
    }
}
