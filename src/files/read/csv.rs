//! Tables as spreadsheets and scripts save them.
//!
//! The usual parsers are lenient: a stray quote is dropped, or swallows the rows after it, in
//! silence. Here a row that is not well formed fails alone, and reading goes on at its next line.

use std::collections::VecDeque;
use std::io::{self, Read};

use anyhow::{Context, bail};
use ortyard_shared::Failure;
use ortyard_shared::failure::quoted;

use super::lines::{Line, all_lines};
use super::{Columns, Fields, MAX_ROW_BYTES, Row, Rows, is_named, json_id};

const SEPARATORS: [char; 4] = [',', '\t', ';', '|'];
/// For a table of one column, in which nothing needs quotes to keep a comma.
const NO_SEPARATOR: char = '\n';
/// Titles and notes may stand above the header.
const HEADER_WITHIN_LINES: usize = 50;

struct Table<L> {
    lines: L,
    /// Lines that have been looked at, and are still to be read.
    ahead: VecDeque<Line>,
    separator: char,
    width: usize,
    columns: Columns,
}

pub fn rows<'a>(bytes: impl Read + 'a, fields: Fields<'_>) -> anyhow::Result<Rows<'a>> {
    let mut lines = all_lines(bytes, MAX_ROW_BYTES);
    let mut ahead: VecDeque<Line> = lines.by_ref().take(HEADER_WITHIN_LINES).collect::<Result<_, _>>()?;
    if ahead.iter().all(Line::is_blank) {
        return Ok(Box::new(std::iter::empty()));
    }
    let (index, separator, names) = find_header(&ahead, fields)?;
    let columns = fields.among(&names)?;
    ahead.drain(..=index);
    let mut table = Table { lines, ahead, separator, width: names.len(), columns };
    Ok(Box::new(std::iter::from_fn(move || table.next_row().map_err(Into::into).transpose())))
}

/// The first line that names the text's column, with its separator and its names.
fn find_header(lines: &VecDeque<Line>, fields: Fields<'_>) -> anyhow::Result<(usize, char, Vec<String>)> {
    let split = |(index, line): (usize, &Line), wanted: Option<&str>| {
        let splits = SEPARATORS
            .into_iter()
            .filter_map(|separator| Some((index, separator, Splitter::of_line(&line.text, separator)?)));
        let fitting =
            splits.filter(|(.., names)| wanted.is_none_or(|wanted| names.iter().any(|name| is_named(name, wanted))));
        fitting.rev().max_by_key(|(.., names)| names.len())
    };
    let filled = |names: &[String]| names.iter().filter(|name| !name.trim().is_empty()).count();
    let mut headers = lines.iter().enumerate().filter_map(|line| split(line, Some(fields.text)));
    let Some((index, separator, names)) = headers.next() else {
        let widest =
            lines.iter().enumerate().rev().filter_map(|line| split(line, None)).max_by_key(|(.., names)| filled(names));
        lines.iter().find_map(|line| line.problem.clone()).map_or(Ok(()), Err)?;
        let names = widest.map(|(.., names)| names).unwrap_or_default();
        return Err(super::no_field(&names, fields.text, "--text-field")).context("no header names the text");
    };
    // A value in a row can be the wanted name too. A title is narrower than its table.
    let mut above = lines.iter().take(index).filter_map(|line| Splitter::of_line(&line.text, separator));
    if let Some(header) = above.find(|cells| filled(cells) >= filled(&names).max(2))
        && !fields.among(&names).is_ok_and(|columns| columns.id.is_some())
    {
        return Err(super::no_field(&header, fields.text, "--text-field"))
            .context(format!("line {} is taken for a row", index + 1));
    }
    match headers.find(|(.., later)| filled(&names) == 1 && filled(later) > 1) {
        None => Ok((index, if names.len() == 1 { NO_SEPARATOR } else { separator }, names)),
        Some(wider) if fields.among(&wider.2).is_ok_and(|columns| columns.id.is_some()) => Ok(wider),
        Some((later, ..)) => bail!(
            "its header could be line {} or line {}, which both name {}; remove any title above the header",
            index + 1,
            later + 1,
            quoted(fields.text)
        ),
    }
}

impl<L: Iterator<Item = io::Result<Line>>> Table<L> {
    fn next_row(&mut self) -> io::Result<Option<Row>> {
        while let Some(first) = self.ahead.pop_front().map(Ok).or_else(|| self.lines.next()).transpose()? {
            // That is how a table of one column holds an empty text.
            let is_quoted_alone = self.width == 1 && !first.is_blank();
            let (line, (cells, problem)) = (Some(first.number), self.cells(first)?);
            let last_filled = cells.iter().rposition(|cell| !cell.trim().is_empty());
            if last_filled.is_none() && problem.is_none() && !is_quoted_alone {
                continue;
            }
            let id = self.columns.id.and_then(|place| json_id(cells.get(place)?));
            let (found, width) = (cells.len(), self.width);
            let misfit = || {
                Failure::invalid(format!(
                    "the row has {found} fields and the header {width}; put quotes around a text with a separator or a line break"
                ))
            };
            let text = cells
                .into_iter()
                .nth(self.columns.text)
                .filter(|_| found >= width && last_filled < Some(width))
                .ok_or_else(misfit);
            return Ok(Some(Row { line, id, text: problem.map_or(text, Err) }));
        }
        Ok(None)
    }

    /// The cells of the row that begins with `first`, as far as they can be told, and what is wrong with it.
    fn cells(&mut self, first: Line) -> io::Result<(Vec<String>, Option<Failure>)> {
        let (mut splitter, mut used, mut bytes) = (Splitter::new(self.separator), 0, 0);
        let mut well_formed = splitter.feed(&first.text);
        while well_formed && splitter.is_in_quotes && bytes <= MAX_ROW_BYTES {
            if used == self.ahead.len() {
                let Some(line) = self.lines.next() else { break };
                self.ahead.push_back(line?);
            }
            well_formed = splitter.feed(&self.ahead[used].text);
            (used, bytes) = (used + 1, bytes + self.ahead[used].text.len() + size_of::<Line>());
        }
        // Scripts write tab-separated files without any quoting, so quotes there may be only text.
        let is_row = |line: &Line| line.text.split('\t').count() == self.width;
        let has_tabs = self.separator == '\t';
        let are_rows = has_tabs && used > 0 && is_row(&first) && self.ahead.iter().take(used).all(is_row);
        if well_formed && !splitter.is_in_quotes && !are_rows {
            let later_problem = self.ahead.drain(..used).find_map(|line| line.problem);
            return Ok((splitter.cells, first.problem.or(later_problem)));
        }
        let stray = Failure::invalid(
            "a quote in the row is not closed, or has text after it; write a quote inside quotes twice",
        );
        let problem = first.problem.or((!has_tabs).then_some(stray));
        Ok((first.text.split(self.separator).map(String::from).collect(), problem))
    }
}

struct Splitter {
    separator: char,
    cells: Vec<String>,
    is_in_quotes: bool,
}

impl Splitter {
    fn new(separator: char) -> Self {
        Self { separator, cells: Vec::new(), is_in_quotes: false }
    }

    fn of_line(line: &str, separator: char) -> Option<Vec<String>> {
        let mut splitter = Self::new(separator);
        (splitter.feed(line) && !splitter.is_in_quotes).then_some(splitter.cells)
    }

    /// False if something other than a separator follows a closing quote.
    fn feed(&mut self, mut line: &str) -> bool {
        if self.is_in_quotes {
            self.append("\n");
        }
        loop {
            if !self.is_in_quotes {
                let Some(quoted) = line.trim_start_matches(' ').strip_prefix('"') else {
                    let (cell, rest) =
                        line.split_once(self.separator).map_or((line, None), |(cell, rest)| (cell, Some(rest)));
                    self.cells.push(cell.to_owned());
                    let Some(rest) = rest else { return true };
                    line = rest;
                    continue;
                };
                self.cells.push(String::new());
                (line, self.is_in_quotes) = (quoted, true);
            }
            let Some((inside, rest)) = line.split_once('"') else {
                self.append(line);
                return true;
            };
            self.append(inside);
            if let Some(rest) = rest.strip_prefix('"') {
                self.append("\"");
                line = rest;
                continue;
            }
            self.is_in_quotes = false;
            match rest.trim_start_matches(' ') {
                "" => return true,
                rest if rest.starts_with(self.separator) => line = &rest[1..],
                _ => return false,
            }
        }
    }

    fn append(&mut self, text: &str) {
        self.cells.last_mut().expect("quotes open a cell").push_str(text);
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    /// Each row's id, and its text or the start of its error.
    fn read(bytes: &[u8]) -> anyhow::Result<Vec<(String, String)>> {
        let pair = |row: Row| {
            let id = row.id.map(|id| serde_json::from_str(id.get()).unwrap()).unwrap_or_default();
            (id, row.text.unwrap_or_else(|failure| format!("!{}", &failure.message[..11])))
        };
        rows(bytes, Fields { text: "text", id: None })?.map(|row| row.map(pair)).collect()
    }

    fn texts(bytes: &[u8]) -> Vec<String> {
        read(bytes).unwrap().into_iter().map(|(_, text)| text).collect()
    }

    #[test]
    fn a_bad_row_fails_alone() {
        let table = b"id,text\n1,\"open\n2,two\n3,\"a\" b\n4,x,y\n5\n6,\"caf\xe9\nmore\"\n7,5\" disk,,\n8,\"open";
        let expected = [
            "!a quote in ",
            "two",
            "!a quote in ",
            "!the row has",
            "!the row has",
            "!the line is",
            "5\" disk",
            "!a quote in ",
        ];
        assert_eq!(
            read(table).unwrap(),
            (1..).map(|id: u8| id.to_string()).zip(expected.map(String::from)).collect::<Vec<_>>()
        );
    }

    #[test]
    fn quotes_are_text_in_tab_separated_rows_that_were_never_quoted() {
        assert_eq!(
            texts(b"id\ttext\n1\t\"Hi\" he said\n2\t\"open\n3\tclose\"\n"),
            ["\"Hi\" he said", "\"open", "close\""]
        );
    }

    #[test]
    fn one_column_keeps_its_commas_and_a_doubtful_header_is_refused() {
        assert_eq!(texts(b"Text\none, two\n\"a\nb\"\n"), ["one, two", "a\nb"]);
        assert_eq!(texts(b"Text\nid,text\n1,a\n"), ["a"]);
        let error = |bytes| format!("{:#}", read(bytes).unwrap_err());
        assert!(error(b"text\nhello, text\n").contains("line 1 or line 2"));
        assert!(error(b"My title\nkey;body\n1;a\n").contains("no field `text`, only `key`, `body`; give --text-field"));
        assert!(error(b"id,type,body\n1,image,a\n2,text,b\n3,text,c\n").contains("only `id`, `type`, `body`"));
        assert_eq!(texts(b"text\na\n\"\"\n\nb\n"), ["a", "", "b"]);
        assert_eq!(texts(b"id,text,label\n1,first half\nsecond half,good\n"), ["!the row has"; 2]);
        assert!(error(b"Text,TEXT\na,b\n").contains("several fields"));
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(12), ..ProptestConfig::default() })]

        #[test]
        fn any_way_of_saving_gives_the_same_rows(
            texts in prop::collection::vec("[a-cé模,;|\" \n]{0,9}", 0..9),
            separator in "[,;\t|]", ending in "\n|\r\n|\r", utf16: bool, quotes_all: bool,
            title in "|sep=;|Export, May 2026|Shots;;", names in "id,text|ID,Text| Id , TEXT ",
        ) {
            let needs_quotes = |text: &str| quotes_all || text.contains(['"', '\n']) || text.contains(&separator);
            let cell = |text: &str| if needs_quotes(text) { format!("\"{}\"", text.replace('"', "\"\"")) } else { text.to_owned() };
            let rows = texts.iter().zip(0..).map(|(text, id)| format!("{id}{separator}{}\n{separator}\n\n", cell(text)));
            let table = format!("\u{feff}{title}\n\n{}\n{}", names.replace(',', &separator), rows.collect::<String>()).replace('\n', &ending);
            let bytes: Vec<u8> = if utf16 { table.encode_utf16().flat_map(u16::to_le_bytes).collect() } else { table.into() };
            prop_assert_eq!(read(&bytes).unwrap(), (0..).map(|id: u8| id.to_string()).zip(texts).collect::<Vec<_>>());
        }
    }
}
