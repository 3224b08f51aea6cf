//! Cuts a text into sentences, and those into clauses.

use unicode_segmentation::UnicodeSegmentation;

/// A longer sentence is cut, so that no chunk is long in coming. espeak-ng reads lines of up to 1,000.
const MOST_BYTES: usize = 400;
/// A full stop after these ends no sentence.
const ABBREVIATIONS: [&str; 16] =
    ["Mr", "Mrs", "Ms", "Dr", "Prof", "St", "Mt", "Jr", "Sr", "Sra", "Mme", "Capt", "Gen", "Rev", "Fig", "vs"];
const CLOSERS: [char; 10] = ['"', '\'', ')', ']', '”', '’', '»', '」', '』', '）'];

/// An empty line ends a sentence, and a line end does not: text is often wrapped.
pub fn of(text: &str) -> Vec<String> {
    let (mut sentences, lines) = (Vec::new(), Vec::from_iter(text.lines()));
    for paragraph in lines.split(|line| line.trim().is_empty()) {
        let is_gap = |character: char| character.is_whitespace() || character.is_control() || character == '\u{feff}';
        let words = paragraph.iter().flat_map(|line| line.split(is_gap)).filter(|word| !word.is_empty());
        let (paragraph, mut start) = (Vec::from_iter(words).join(" "), 0);
        for (at, found) in paragraph.split_sentence_bound_indices() {
            let end = at + found.len();
            if end == paragraph.len() || !ends_in_abbreviation(found) {
                sentences.extend(cut(paragraph[start..end].trim_end(), MOST_BYTES).map(String::from));
                start = end;
            }
        }
    }
    sentences
}

fn ends_in_abbreviation(text: &str) -> bool {
    let word = text.trim_end().strip_suffix('.').and_then(|text| text.rsplit([' ', '.', '(', '"', '“']).next());
    let is_initial = |word: &str| word.chars().count() == 1 && word.chars().all(char::is_uppercase) && word != "I";
    word.is_some_and(|word| is_initial(word) || ABBREVIATIONS.contains(&word))
}

/// Into pieces of at most `most` bytes: after a clause if one ends late enough, or else between words.
pub fn cut(mut text: &str, most: usize) -> impl Iterator<Item = &str> {
    std::iter::from_fn(move || {
        let head = &text[..text.floor_char_boundary(most)];
        let after = |marks: &[&str]| marks.iter().filter_map(|mark| Some(head.rfind(mark)? + mark.len())).max();
        let clause = || after(&[", ", "; ", ": ", ". ", "，", "、", "；"]).filter(|end| *end > most / 3);
        let end = if head.len() == text.len() { None } else { clause().or_else(|| after(&[" "])) };
        let (piece, rest) = text.split_at(end.unwrap_or(head.len()));
        text = rest.trim_start();
        (!piece.is_empty()).then(|| piece.trim_end())
    })
}

/// Each with the mark that ends it, as a voice knows it.
pub fn clauses(sentence: &str) -> Vec<(&str, Option<char>)> {
    let (mut clauses, mut start) = (Vec::new(), 0);
    for (at, character) in sentence.char_indices() {
        let rest = sentence[at + character.len_utf8()..].trim_start_matches(CLOSERS);
        let mark = match character {
            ',' | ';' | ':' | '?' | '!' if rest.starts_with(' ') => character,
            ',' | ';' | ':' | '?' | '!' | '.' if rest.is_empty() => character,
            '，' | '、' | '،' => ',',
            '；' | '؛' => ';',
            '：' => ':',
            '。' | '।' => '.',
            '？' | '؟' => '?',
            '！' => '!',
            _ => continue,
        };
        let end = sentence.len() - rest.len();
        clauses.push((sentence[start..end].trim_start(), Some(mark)));
        start = end;
    }
    clauses.extend((start < sentence.len()).then(|| (sentence[start..].trim_start(), None)));
    clauses
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    #[test]
    fn sentences_end_where_a_reader_would_stop() {
        let text = "\u{feff}A title\r\n\r\nDr. Lee paid 3.50 to J. R. Smith,\r\nsaid I. \"Why?\" No\u{1}idea.";
        assert_eq!(of(text), ["A title", "Dr. Lee paid 3.50 to J. R. Smith, said I.", "\"Why?\"", "No idea."]);
        let expected = [("At 10:30,", Some(',')), ("\"1,000 came;\"", Some(';')), ("no more", None)];
        assert_eq!(clauses("At 10:30, \"1,000 came;\" no more"), expected);
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(10), ..ProptestConfig::default() })]

        #[test]
        fn nothing_is_lost_and_nothing_is_long(text in "([a-cA-Cé東]{1,300}[ .,?。\n\")]{0,3}){0,12}") {
            let (sentences, bare) = (of(&text), |text: &str| text.replace(char::is_whitespace, ""));
            prop_assert!(sentences.iter().all(|sentence| (1..=MOST_BYTES).contains(&sentence.len())));
            let clauses = sentences.iter().flat_map(|sentence| clauses(sentence)).map(|(clause, _)| clause);
            prop_assert_eq!(bare(&String::from_iter(clauses)), bare(&text));
        }
    }
}
