//! Results as JSON Lines.

use std::io::{self, Write};

use ortyard_shared::Failure;
use serde::Serialize;
use serde_json::value::RawValue;

use super::{Answer, Row};
use crate::files::Record;

/// The fields that say which record a row is for, and why it was not run.
#[derive(Serialize)]
struct Origin<'a> {
    index: usize,
    #[serde(skip_serializing_if = "Option::is_none")]
    id: Option<&'a RawValue>,
    file: &'a str,
    #[serde(skip_serializing_if = "Option::is_none")]
    line: Option<usize>,
    #[serde(skip_serializing_if = "Option::is_none")]
    text: Option<&'a str>,
    #[serde(skip_serializing_if = "Option::is_none")]
    error: Option<&'a Failure>,
}

fn origin<'a>(index: usize, record: &'a Record, error: Option<&'a Failure>) -> Origin<'a> {
    Origin {
        index,
        id: record.id.as_deref(),
        file: &record.file,
        line: record.line,
        text: record.text.as_deref(),
        error,
    }
}

pub(super) fn write(sink: &mut impl Write, Row { index, record, answer, failure }: &Row<'_>) -> io::Result<()> {
    // An item's own error has the text's place in its job, which means nothing in a file.
    let mut error: Option<serde_json::Map<_, _>> =
        answer.error.map(|error| serde_json::from_str(error.get())).transpose()?;
    error.iter_mut().for_each(|error| _ = error.remove("index"));
    let fields = match error {
        Some(error) => serde_json::to_vec(&serde_json::json!({"error": error}))?,
        None => serde_json::to_vec::<Answer>(answer)?,
    };
    write_joined(sink, &origin(*index, record, failure.as_ref().filter(|_| answer.error.is_none())), &fields)
}

/// The model's output is copied, not parsed into numbers and printed again.
pub(super) fn write_body(
    sink: &mut impl Write,
    index: usize,
    record: &Record,
    output: Result<&[u8], &Failure>,
) -> io::Result<()> {
    write_joined(sink, &origin(index, record, output.err()), output.unwrap_or_default())
}

/// One object with the fields of `origin` and those of the object `more`.
fn write_joined(sink: &mut impl Write, origin: &Origin<'_>, more: &[u8]) -> io::Result<()> {
    let mut row = serde_json::to_vec(origin)?;
    if let [b'{', fields @ .., b'}'] = more
        && !fields.is_empty()
    {
        row.pop();
        row.push(b',');
        sink.write_all(&row)?;
        sink.write_all(fields)?;
        return sink.write_all(b"}\n");
    }
    row.push(b'\n');
    sink.write_all(&row)
}
