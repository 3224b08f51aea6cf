//! Texts to tokens, and tokens to a model's inputs.

use std::ops::Range;
use std::path::Path;

use ortyard_shared::capability::tensor::{Datatype, Elements, Tensor, TensorSpec};
use ortyard_shared::capability::text::TokenExcess;
use ortyard_shared::limits::MAX_TEXT_BYTES;
use ortyard_shared::{Code, Failure};
use tokenizers::{Encoding, PostProcessor, Tokenizer, TruncationDirection};

use super::TOKENIZER_FILE;

pub const INPUT_NAMES: [&str; 4] = ["input_ids", "attention_mask", "token_type_ids", "position_ids"];

#[derive(Debug, PartialEq)]
pub struct Tokens {
    /// Each token's id and type id.
    pairs: Vec<(u32, u32)>,
    /// Where the text begins, after the prompt and the special tokens before it. 0 without a prompt.
    pub prompt_end: usize,
    pub truncated: bool,
    /// Its bytes, if it is a window of a longer text.
    pub window: Option<Range<usize>>,
}

impl Tokens {
    pub fn count(&self) -> usize {
        self.pairs.len()
    }

    pub fn at(self, window: Range<usize>) -> Self {
        Self { window: Some(window), ..self }
    }
}

/// Why one text has no answer.
#[derive(Debug)]
pub struct Refusal {
    pub failure: Failure,
    pub tokens: Option<TokenExcess>,
}

impl From<Failure> for Refusal {
    fn from(failure: Failure) -> Self {
        Self { failure, tokens: None }
    }
}

impl Refusal {
    pub fn too_long(excess: TokenExcess, way_out: &str) -> Self {
        let TokenExcess { tokens_total, tokens_limit } = excess;
        let message = format!("the text has {tokens_total} tokens and the model reads {tokens_limit}; {way_out}");
        Self { failure: Failure::new(Code::TooLarge, message), tokens: Some(excess) }
    }
}

/// What is put before each text, and its number of tokens.
pub struct Prompt<'a> {
    text: &'a str,
    tokens: usize,
}

/// What each text is paired with.
pub struct Query(Encoding);

pub struct TextReader {
    pub(super) tokenizer: Tokenizer,
    lowercase: bool,
    max_tokens: usize,
    pad_id: u32,
}

pub(super) fn unreadable(error: tokenizers::Error) -> Failure {
    Failure::invalid(format!("the tokenizer failed on this text: {error}"))
}

fn empty() -> Failure {
    Failure::invalid("the text is empty, or has nothing that the model reads")
}

impl TextReader {
    pub fn load(path: &Path, max_tokens: usize, lowercase: bool) -> Result<Self, Failure> {
        let tokenizer = Tokenizer::from_file(path).and_then(|tokenizer| Self::new(tokenizer, max_tokens, lowercase));
        tokenizer.map_err(|why| Failure::new(Code::ModelFailed, format!("cannot use {TOKENIZER_FILE}: {why}")))
    }

    pub(super) fn new(mut tokenizer: Tokenizer, max_tokens: usize, lowercase: bool) -> tokenizers::Result<Self> {
        let named_pad = ["[PAD]", "<pad>"].into_iter().find_map(|token| tokenizer.token_to_id(token));
        let pad_id = tokenizer.get_padding().map(|padding| padding.pad_id).or(named_pad).unwrap_or(0);
        // Settings left in the file would cut texts in silence.
        tokenizer.with_padding(None).with_truncation(None)?;
        let reader = Self { tokenizer, lowercase, max_tokens, pad_id };
        match reader.room(false) {
            0 => Err(format!("its special tokens leave no room in a limit of {max_tokens}").into()),
            _ => Ok(reader),
        }
    }

    /// The most tokens of a text or a pair, without the special ones around it.
    fn room(&self, is_pair: bool) -> usize {
        let special = self.tokenizer.get_post_processor().map_or(0, |processor| processor.added_tokens(is_pair));
        self.max_tokens.saturating_sub(special)
    }

    /// Without special tokens.
    fn encode(&self, prompt: &str, text: &str) -> Result<Encoding, Failure> {
        if text.len() > MAX_TEXT_BYTES {
            let message = format!("the text is {} bytes and the limit is {MAX_TEXT_BYTES}; split it", text.len());
            return Err(Failure::new(Code::TooLarge, message));
        }
        let prompted = format!("{prompt}{text}");
        let prompted = if self.lowercase { prompted.to_lowercase() } else { prompted };
        self.tokenizer.encode_fast(prompted.trim(), false).map_err(unreadable)
    }

    pub fn prompt<'a>(&self, text: &'a str) -> Result<Prompt<'a>, Failure> {
        let tokens = if text.is_empty() { 0 } else { self.encode("", text)?.len() };
        match tokens < self.room(false) {
            true => Ok(Prompt { text, tokens }),
            false => Err(Failure::new(Code::ModelFailed, "the model's prefix leaves no room for a text")),
        }
    }

    pub fn read(&self, prompt: &Prompt<'_>, text: &str, truncate: bool) -> Result<Tokens, Refusal> {
        let encoding = self.encode(prompt.text, text)?;
        // A short text can melt into the last token of a prompt that does not end in a space.
        let melts = !prompt.text.is_empty() && !prompt.text.ends_with(char::is_whitespace);
        if text.trim().is_empty() || (encoding.len() <= prompt.tokens && !melts) {
            return Err(empty().into());
        }
        let (encoding, truncated) = fit(encoding, self.room(false), prompt.tokens, truncate)?;
        let whole = self.tokenizer.post_process(encoding, None, true).map_err(unreadable)?;
        let leading = whole.get_special_tokens_mask().iter().take_while(|special| **special == 1).count();
        let prompt_end = if prompt.tokens > 0 { leading + prompt.tokens } else { 0 };
        Ok(Tokens { prompt_end, ..tokens(&whole, truncated) })
    }

    pub fn query(&self, text: &str) -> Result<Query, Failure> {
        let (encoding, room) = (self.encode("", text)?, self.room(true));
        match encoding.len() {
            0 => Err(Failure::invalid("the query is empty, or has nothing that the model reads")),
            tokens if tokens < room => Ok(Query(encoding)),
            tokens => Err(Failure::new(
                Code::TooLarge,
                format!(
                    "the query has {tokens} tokens and the model reads {room} of a query and a text together; shorten it"
                ),
            )),
        }
    }

    pub fn read_pair(&self, Query(query): &Query, text: &str, truncate: bool) -> Result<Tokens, Refusal> {
        let mut encoding = self.encode("", text)?;
        if encoding.is_empty() {
            return Err(empty().into());
        }
        // As the tokenizer marks the second text of a pair.
        encoding.set_type_ids(vec![1; encoding.len()]);
        let (encoding, truncated) = fit(encoding, self.room(true) - query.len(), 0, truncate)?;
        Ok(tokens(&self.tokenizer.post_process(query.clone(), Some(encoding), true).map_err(unreadable)?, truncated))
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

/// Says whether it had to be truncated. Its first `prompt_tokens` are left out of the counts in a refusal.
fn fit(mut encoding: Encoding, room: usize, prompt_tokens: usize, truncate: bool) -> Result<(Encoding, bool), Refusal> {
    if encoding.len() <= room {
        return Ok((encoding, false));
    }
    if !truncate {
        let excess = TokenExcess { tokens_total: encoding.len() - prompt_tokens, tokens_limit: room - prompt_tokens };
        return Err(Refusal::too_long(excess, r#"split it, or ask for "long": "truncate""#));
    }
    encoding.truncate(room, 0, TruncationDirection::Right);
    encoding.take_overflowing();
    Ok((encoding, true))
}

fn tokens(encoding: &Encoding, truncated: bool) -> Tokens {
    let pairs = encoding.get_ids().iter().copied().zip(encoding.get_type_ids().iter().copied()).collect();
    Tokens { pairs, prompt_end: 0, truncated, window: None }
}
