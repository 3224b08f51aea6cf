//! A reader for each format. Each gives a file's rows in order, in constant memory, and a bad row fails alone.

pub mod csv;
pub mod jsonl;
pub mod lines;
pub mod parquet;

use std::fs::File;
use std::io::{self, Read};
use std::path::Path;

use anyhow::{Context, anyhow, ensure};
use encoding_rs_io::DecodeReaderBytesBuilder;

use ortyard_shared::Failure;
use ortyard_shared::failure::quoted;
use ortyard_shared::limits::MIB;
use serde_json::value::RawValue;

/// A row of a table or of JSON Lines, with all its fields.
pub const MAX_ROW_BYTES: usize = 16 * MIB;

pub struct Row {
    pub line: Option<usize>,
    pub id: Option<Box<RawValue>>,
    pub text: Result<String, Failure>,
}

pub type Rows<'a> = Box<dyn Iterator<Item = anyhow::Result<Row>> + 'a>;

#[derive(Clone, Copy)]
pub struct Fields<'a> {
    pub text: &'a str,
    /// `None` takes `id` if there is one.
    pub id: Option<&'a str>,
}

/// The places of the text and of the id among a file's columns.
#[derive(Clone, Copy)]
pub struct Columns {
    pub text: usize,
    pub id: Option<usize>,
}

impl Fields<'_> {
    pub fn among(self, names: &[impl AsRef<str>]) -> anyhow::Result<Columns> {
        let missing = |wanted, flag| no_field(names, wanted, flag);
        let text = place(names, self.text)?.ok_or_else(|| missing(self.text, "--text-field"))?;
        let id = match self.id {
            Some(wanted) => Some(place(names, wanted)?.ok_or_else(|| missing(wanted, "another --id-field"))?),
            None => place(names, "id")?,
        };
        Ok(Columns { text, id })
    }
}

fn no_field(names: &[impl AsRef<str>], wanted: &str, flag: &str) -> anyhow::Error {
    let names: Vec<String> = names.iter().take(30).map(|name| quoted(name.as_ref())).collect();
    anyhow!("it has no field {}, only {}; give {flag}", quoted(wanted), names.join(", "))
}

fn is_named(name: &str, wanted: &str) -> bool {
    name == wanted
        || name.trim().chars().flat_map(char::to_lowercase).eq(wanted.trim().chars().flat_map(char::to_lowercase))
}

/// The exact name, or else the name in any case.
fn place(names: &[impl AsRef<str>], wanted: &str) -> anyhow::Result<Option<usize>> {
    for fits in [|name: &str, wanted: &str| name == wanted, is_named] {
        let mut places = (0..names.len()).filter(|&index| fits(names[index].as_ref(), wanted));
        if let Some(place) = places.next() {
            ensure!(places.next().is_none(), "it has several fields named {}; rename all but one", quoted(wanted));
            return Ok(Some(place));
        }
    }
    Ok(None)
}

pub fn json_id(id: &impl serde::Serialize) -> Option<Box<RawValue>> {
    serde_json::value::to_raw_value(id).ok()
}

/// `-` is stdin.
pub fn open(path: &Path) -> anyhow::Result<Box<dyn Read>> {
    if path == Path::new("-") {
        return Ok(Box::new(io::stdin()));
    }
    ensure!(!path.is_dir(), "{} is a folder; name the files in it, as in '{0}/**/*.txt'", path.display());
    Ok(Box::new(File::open(path).with_context(|| format!("cannot read {}", path.display()))?))
}

/// Follows a byte order mark, if there is one, and drops it.
pub fn decoded(bytes: impl Read) -> impl Read {
    DecodeReaderBytesBuilder::new().utf8_passthru(true).strip_bom(true).build(bytes)
}
