//! The lines of a text file, however it was saved.

use std::io::{self, BufRead, BufReader, Read};

use ortyard_shared::{Code, Failure};

use super::{Row, decoded};

pub struct Line {
    /// Counted from 1, as editors do.
    pub number: usize,
    /// With a problem, only as much as can be made of it.
    pub text: String,
    pub problem: Option<Failure>,
}

impl Line {
    fn of(number: usize, bytes: Vec<u8>) -> Self {
        let (text, is_utf8) = match String::from_utf8(bytes) {
            Ok(text) => (text, true),
            Err(error) => (String::from_utf8_lossy(error.as_bytes()).into_owned(), false),
        };
        let not_text = || {
            Failure::invalid("the line is not UTF-8 text; save the file as UTF-8, or as UTF-16 with a byte order mark")
        };
        Self { number, problem: (!is_utf8 || text.contains('\0')).then(not_text), text }
    }

    pub fn is_blank(&self) -> bool {
        self.problem.is_none() && self.text.trim().is_empty()
    }

    pub fn checked(self) -> Result<String, Failure> {
        self.problem.map_or(Ok(self.text), Err)
    }
}

impl From<Line> for Row {
    fn from(line: Line) -> Self {
        Self { line: Some(line.number), id: None, text: line.checked() }
    }
}

/// A line of more than `max_bytes` has a problem, and is not kept in memory.
pub fn all_lines(bytes: impl Read, max_bytes: usize) -> impl Iterator<Item = io::Result<Line>> {
    let mut reader = BufReader::new(decoded(bytes));
    (1..).map_while(move |number| read_line(&mut reader, number, max_bytes).transpose())
}

/// The lines that are not blank.
pub fn lines(bytes: impl Read, max_bytes: usize) -> impl Iterator<Item = io::Result<Line>> {
    all_lines(bytes, max_bytes).filter(|line| !line.as_ref().is_ok_and(Line::is_blank))
}

/// A whole file as one text. Its line endings stay, so that a window's bytes are those of a plain UTF-8 file.
pub fn whole(bytes: impl Read, max_bytes: usize) -> io::Result<Row> {
    let mut text = Vec::new();
    decoded(bytes).take(max_bytes as u64 + 1).read_to_end(&mut text)?;
    let too_large =
        || Failure::new(Code::TooLarge, format!("the file is over the limit of {max_bytes} bytes a text; split it"));
    let text = if text.len() > max_bytes { Err(too_large()) } else { Line::of(1, text).checked() };
    Ok(Row { line: None, id: None, text })
}

fn read_line(reader: &mut impl BufRead, number: usize, max_bytes: usize) -> io::Result<Option<Line>> {
    let (mut line, mut size) = (Vec::new(), 0);
    loop {
        let buffer = reader.fill_buf()?;
        if buffer.is_empty() && size == 0 {
            return Ok(None);
        }
        let length = buffer.iter().position(|byte| matches!(byte, b'\n' | b'\r')).unwrap_or(buffer.len());
        let (ending, at_end) = (buffer.get(length).copied(), buffer.is_empty());
        size += length;
        if size <= max_bytes {
            line.extend_from_slice(&buffer[..length]);
        }
        reader.consume(length + usize::from(ending.is_some()));
        if ending == Some(b'\r') && reader.fill_buf()?.starts_with(b"\n") {
            reader.consume(1);
        }
        if ending.is_some() || at_end {
            break;
        }
    }
    if size > max_bytes {
        let problem =
            Failure::new(Code::TooLarge, format!("the line is {size} bytes and the limit is {max_bytes}; split it"));
        return Ok(Some(Line { number, text: String::new(), problem: Some(problem) }));
    }
    Ok(Some(Line::of(number, line)))
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    fn read(bytes: &[u8], max_bytes: usize) -> Vec<(usize, Result<String, Code>)> {
        lines(bytes, max_bytes)
            .map(Result::unwrap)
            .map(|line| (line.number, line.checked().map_err(|failure| failure.code)))
            .collect()
    }

    #[test]
    fn a_bad_line_fails_alone() {
        let expected =
            [(1, Ok("one".into())), (2, Err(Code::InvalidInput)), (3, Err(Code::TooLarge)), (5, Ok("five".into()))];
        assert_eq!(read(b"one\ncaf\xe9\ntoo long\n \nfive", 4), expected);
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(7), ..ProptestConfig::default() })]

        #[test]
        fn any_way_of_saving_gives_the_same_lines(
            texts in prop::collection::vec("[a-zé模🙂 \t]{0,9}", 0..9),
            ending in "\n|\r\n|\r",
            encoding in 0..4,
        ) {
            let marked = format!("\u{feff}{}", texts.join(&ending));
            let bytes: Vec<u8> = match encoding {
                0 => texts.join(&ending).into(),
                1 => marked.into(),
                2 => marked.encode_utf16().flat_map(u16::to_le_bytes).collect(),
                _ => marked.encode_utf16().flat_map(u16::to_be_bytes).collect(),
            };
            let expected: Vec<_> = (1..).zip(texts).filter(|(_, text)| !text.trim().is_empty()).map(|(number, text)| (number, Ok(text))).collect();
            prop_assert_eq!(read(&bytes, 99), expected);
        }
    }
}
