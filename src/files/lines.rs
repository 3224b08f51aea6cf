//! The lines of a text file, however it was saved.

use std::fs::File;
use std::io::{self, BufRead, BufReader, Read};
use std::path::Path;

use anyhow::{Context, ensure};
use encoding_rs_io::DecodeReaderBytesBuilder;
use ortyard_shared::{Code, Failure};

/// `-` is stdin.
pub fn open(path: &Path) -> anyhow::Result<Box<dyn Read>> {
    if path == Path::new("-") {
        return Ok(Box::new(io::stdin()));
    }
    ensure!(!path.is_dir(), "{} is a folder; name the files in it", path.display());
    Ok(Box::new(File::open(path).with_context(|| format!("cannot read {}", path.display()))?))
}

/// Follows a byte order mark, if there is one, and drops it.
pub fn decoded(bytes: impl Read) -> impl Read {
    DecodeReaderBytesBuilder::new().utf8_passthru(true).strip_bom(true).build(bytes)
}

pub struct Line {
    /// Counted from 1, as editors do.
    pub number: usize,
    pub text: Result<String, Failure>,
}

/// The lines that are not blank. One of more than `max_bytes` is an error, and is not kept in memory.
pub fn lines(bytes: impl Read, max_bytes: usize) -> impl Iterator<Item = io::Result<Line>> {
    let (mut reader, mut number) = (BufReader::new(decoded(bytes)), 0);
    let all = std::iter::from_fn(move || {
        number += 1;
        read_line(&mut reader, max_bytes).transpose().map(|text| Ok(Line { number, text: text? }))
    });
    all.filter(|line| !matches!(line, Ok(Line { text: Ok(text), .. }) if text.trim().is_empty()))
}

fn read_line(reader: &mut impl BufRead, max_bytes: usize) -> io::Result<Option<Result<String, Failure>>> {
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
        return Ok(Some(Err(Failure::new(
            Code::TooLarge,
            format!("the line is {size} bytes and the limit is {max_bytes}; split it"),
        ))));
    }
    let text = String::from_utf8(line).ok().filter(|text| !text.contains('\0'));
    Ok(Some(text.ok_or_else(|| {
        Failure::invalid("the line is not UTF-8 text; save the file as UTF-8, or as UTF-16 with a byte order mark")
    })))
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    fn read(bytes: &[u8], max_bytes: usize) -> Vec<(usize, Result<String, Code>)> {
        lines(bytes, max_bytes)
            .map(Result::unwrap)
            .map(|line| (line.number, line.text.map_err(|failure| failure.code)))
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
