//! Cuts a text that is longer than a model reads into overlapping windows.
//!
//! The whole text's tokens only say where to cut. Each window is then read as a text of its own,
//! because a tokenizer treats the same bytes differently at the start or end of one.

use ortyard_shared::Failure;
use ortyard_shared::capability::text::TokenExcess;
use ortyard_shared::limits::MAX_WINDOWS;

use super::tokens::{Prompt, Refusal, TextReader, Tokens, unreadable};

/// A window repeats this fraction of the one before, and may move either end as far to avoid cutting a word.
const OVERLAP_SHARE: usize = 8;

/// Where a token begins.
#[derive(Clone, Copy)]
struct Cut {
    byte: usize,
    begins_word: bool,
}

impl TextReader {
    /// One `Tokens` with no window if the text fits.
    pub fn read_whole(&self, prompt: &Prompt<'_>, text: &str) -> Result<Vec<Tokens>, Refusal> {
        let excess = match self.read(prompt, text, false) {
            Err(Refusal { tokens: Some(excess), .. }) => excess,
            fitting => return Ok(vec![fitting?]),
        };
        let too_many = || Refusal::too_long(excess, &format!("that is over {MAX_WINDOWS} windows, so split it"));
        if excess.tokens_total > excess.tokens_limit.saturating_mul(MAX_WINDOWS) {
            return Err(too_many());
        }
        let (cuts, mut windows, mut first, mut covered) = (self.cuts(text)?, Vec::new(), 0, 0);
        loop {
            let (window, end) = self.longest_window(prompt, text, &cuts, first, excess)?;
            if end <= covered {
                // The overlap left it no room for anything new.
                first = covered;
                continue;
            }
            covered = end;
            windows.push(window);
            if end + 1 == cuts.len() {
                return Ok(windows);
            }
            if windows.len() == MAX_WINDOWS {
                return Err(too_many());
            }
            let overlap = (end - first).div_ceil(OVERLAP_SHARE);
            first = word_start(&cuts, (end - overlap).max(first + 1), overlap, first + 1);
        }
    }

    /// The start of the text, each later character that begins a token, and the end of the text.
    fn cuts(&self, text: &str) -> Result<Vec<Cut>, Failure> {
        let encoding = self.tokenizer.encode(text, false).map_err(unreadable)?;
        let (mut cuts, words) = (vec![Cut { byte: 0, begins_word: true }], encoding.get_word_ids());
        for (index, &(start, _)) in encoding.get_offsets().iter().enumerate().skip(1) {
            let (byte, last) = (text.floor_char_boundary(start), cuts[cuts.len() - 1].byte);
            if (last + 1..text.len()).contains(&byte) {
                cuts.push(Cut { byte, begins_word: words[index] != words[index - 1] });
            }
        }
        // No window may be white space alone, which some tokenizers count and no text can be.
        let (end, mut looked_at) = (text.trim_end().len(), 0);
        cuts.retain(|cut| {
            let since_last = &text[std::mem::replace(&mut looked_at, cut.byte)..cut.byte];
            cut.byte == 0 || (cut.byte < end && !since_last.trim_end().is_empty())
        });
        cuts.push(Cut { byte: text.len(), begins_word: true });
        Ok(cuts)
    }

    /// The window from the cut `first`, and the cut at which it ends.
    fn longest_window(
        &self,
        prompt: &Prompt<'_>,
        text: &str,
        cuts: &[Cut],
        first: usize,
        whole: TokenExcess,
    ) -> Result<(Tokens, usize), Refusal> {
        let mut length = whole.tokens_limit.min(cuts.len() - 1 - first);
        loop {
            let end = word_start(cuts, first + length, length / OVERLAP_SHARE, first + 1);
            let bytes = cuts[first].byte..cuts[end].byte;
            match self.read(prompt, &text[bytes.clone()], false) {
                Err(Refusal { tokens: Some(_), .. }) if end == first + 1 => {
                    return Err(Refusal::too_long(whole, "it cannot be cut into windows that small"));
                }
                // A character may take several tokens.
                Err(Refusal { tokens: Some(TokenExcess { tokens_total, tokens_limit }), .. }) => {
                    length = ((end - first) * tokens_limit / tokens_total).max(1);
                }
                read => return read.map(|tokens| (tokens.at(bytes), end)),
            }
        }
    }
}

/// The nearest cut up to `reach` before `wanted` that begins a word, or else `wanted`.
fn word_start(cuts: &[Cut], wanted: usize, reach: usize, least: usize) -> usize {
    (wanted.saturating_sub(reach).max(least)..=wanted).rev().find(|&cut| cuts[cut].begins_word).unwrap_or(wanted)
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;
    use serde_json::{Value, json};
    use tokenizers::pre_tokenizers::byte_level::ByteLevel;

    use super::*;

    /// Strips accents, splits words into letters, and has one token for all that it does not know.
    fn word_piece() -> Value {
        let letters = ('a'..='z').chain('а'..='я').flat_map(|letter| [letter.to_string(), format!("##{letter}")]);
        let words = ["[UNK]", "[CLS]", "[SEP]", "ab", "模"].map(String::from).into_iter().chain(letters);
        json!({
            "normalizer": {"type": "BertNormalizer", "clean_text": true, "handle_chinese_chars": true, "lowercase": true},
            "pre_tokenizer": {"type": "BertPreTokenizer"},
            "post_processor": {"type": "BertProcessing", "cls": ["[CLS]", 1], "sep": ["[SEP]", 2]},
            "model": {"type": "WordPiece", "vocab": vocabulary(words), "unk_token": "[UNK]",
                "continuing_subword_prefix": "##", "max_input_chars_per_word": 30},
        })
    }

    /// A token for each byte, so that several share a character, and white space has tokens too.
    fn byte_pairs() -> Value {
        let words = ByteLevel::alphabet().into_iter().map(String::from).chain(["ab".to_owned()]);
        json!({
            "pre_tokenizer": {"type": "ByteLevel", "add_prefix_space": true, "trim_offsets": true},
            "post_processor": {"type": "RobertaProcessing", "cls": ["a", 0], "sep": ["b", 1], "trim_offsets": true, "add_prefix_space": true},
            "model": {"type": "BPE", "vocab": vocabulary(words), "merges": ["a b"]},
        })
    }

    fn vocabulary(words: impl Iterator<Item = String>) -> Value {
        words.zip(0..).map(|(word, id)| (word, json!(id))).collect::<serde_json::Map<_, _>>().into()
    }

    fn reader(tokenizer: Value, max_tokens: usize, lowercase: bool) -> TextReader {
        TextReader::new(tokenizer.to_string().parse().unwrap(), max_tokens, lowercase).unwrap()
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(11), ..ProptestConfig::default() })]

        #[test]
        fn windows_cover_a_text_and_each_is_read_as_its_bytes_alone(
            text in "[a-c](ab|[a-cİßя]| {1,3}|\n|模型|مر|e\u{301}|\u{301}|🙂|👩‍👩‍👧|\u{feff}){0,150}",
            by_bytes: bool, lowercase: bool, prompt in "|q: ", max_tokens in 16..40usize,
        ) {
            let reader = reader(if by_bytes { byte_pairs() } else { word_piece() }, max_tokens, lowercase);
            let prompt = reader.prompt(&prompt)?;
            let windows = reader.read_whole(&prompt, &text).unwrap();
            prop_assert_eq!(windows[0].window.is_none(), reader.read(&prompt, &text, false).is_ok());
            let spans: Vec<_> = windows.iter().map(|tokens| tokens.window.clone().unwrap_or(0..text.len())).collect();
            prop_assert_eq!((spans[0].start, spans[spans.len() - 1].end), (0, text.len()));
            for pair in spans.windows(2) {
                prop_assert!(pair[0].start < pair[1].start && pair[1].start <= pair[0].end && pair[0].end < pair[1].end, "{spans:?}");
            }
            for (tokens, span) in windows.into_iter().zip(spans) {
                prop_assert!(tokens.count() <= max_tokens && !tokens.truncated);
                let alone = reader.read(&prompt, &text[span.clone()], false).unwrap();
                prop_assert_eq!(tokens.at(span.clone()), alone.at(span));
            }
        }
    }

    #[test]
    fn a_long_run_of_white_space_at_the_end_goes_with_the_last_window() {
        let (reader, text) =
            (reader(byte_pairs(), 34, false), format!("{}{}", "one two ".repeat(40), "\n".repeat(100_000)));
        let windows = reader.read_whole(&reader.prompt("").unwrap(), &text).unwrap();
        assert_eq!(windows[windows.len() - 1].window.as_ref().unwrap().end, text.len());
    }

    #[test]
    fn windows_overlap_and_keep_words_whole_and_too_many_are_refused() {
        let reader = reader(word_piece(), 34, false);
        let (prompt, text) = (reader.prompt("q ").unwrap(), "one two ".repeat(40));
        let windows: Vec<_> =
            reader.read_whole(&prompt, &text).unwrap().into_iter().filter_map(|tokens| tokens.window).collect();
        assert!(windows.len() > 7 && windows.windows(2).all(|pair| pair[1].start < pair[0].end), "{windows:?}");
        assert!(windows.iter().all(|window| window.start % 4 == 0 && window.end % 4 == 0), "{windows:?}");
        let excess = reader.read_whole(&prompt, &"a ".repeat(30 * MAX_WINDOWS)).unwrap_err().tokens.unwrap();
        assert_eq!((excess.tokens_total, excess.tokens_limit), (30 * MAX_WINDOWS, 31));
    }
}
