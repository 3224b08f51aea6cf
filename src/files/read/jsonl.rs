//! JSON Lines: an object a line, or a string.

use std::collections::BTreeMap;
use std::io::Read;

use ortyard_shared::Failure;
use ortyard_shared::failure::quoted;
use serde_json::value::RawValue;

use super::lines::{Line, lines};
use super::{Fields, MAX_ROW_BYTES, Row, Rows};

/// If none of so many rows has the field, it is its name that is wrong.
const TRIAL_ROWS: usize = 100;

/// The name of the field `is_proven` if another file has had it.
pub fn rows<'a>(bytes: impl Read + 'a, fields: Fields<'a>, mut is_proven: bool) -> anyhow::Result<Rows<'a>> {
    let (mut lines, mut trial) = (lines(bytes, MAX_ROW_BYTES), Vec::new());
    while !is_proven
        && trial.len() < TRIAL_ROWS
        && let Some(line) = lines.next()
    {
        trial.push(row(line?, fields, &mut is_proven));
    }
    if let Some(Row { line: Some(line), text: Err(failure), .. }) = trial.first().filter(|_| !is_proven) {
        anyhow::bail!("line {line}: {failure}");
    }
    Ok(Box::new(trial.into_iter().map(Ok).chain(lines.map(move |line| Ok(row(line?, fields, &mut false))))))
}

fn row(line: Line, fields: Fields<'_>, has_fields: &mut bool) -> Row {
    let (number, mut id) = (line.number, None);
    let text = line.checked().and_then(|json| {
        let not_json = |error| Failure::invalid(format!("the line is not a JSON object: {error}"));
        if json.trim_start().starts_with('"') {
            return serde_json::from_str(&json).map_err(not_json).inspect(|_| *has_fields = true);
        }
        let object: BTreeMap<String, &RawValue> = serde_json::from_str(&json).map_err(not_json)?;
        let (names, values): (Vec<String>, Vec<&RawValue>) = object.into_iter().unzip();
        // A row without its text still says which row it is.
        let id_place = super::place(&names, fields.id.unwrap_or("id")).ok().flatten();
        id = id_place.map(|place| values[place]).filter(|id| id.get() != "null").map(ToOwned::to_owned);
        let columns = fields.among(&names).map_err(|error| Failure::invalid(error.to_string()))?;
        *has_fields = true;
        let not_text = |error| Failure::invalid(format!("its {} is not a text: {error}", quoted(&names[columns.text])));
        serde_json::from_str(values[columns.text].get()).map_err(not_text)
    });
    Row { line: Some(number), id, text }
}
