//! JSON Lines: an object a line, or a string.

use std::collections::BTreeMap;
use std::io::Read;

use ortyard_shared::Failure;
use ortyard_shared::failure::quoted;
use serde_json::value::RawValue;

use super::lines::{Line, lines};
use super::{Fields, MAX_ROW_BYTES, Row, Rows};

/// If none of so many rows has the text, it is the field's name that is wrong.
const TRIAL_ROWS: usize = 100;

pub fn rows<'a>(bytes: impl Read + 'a, fields: Fields<'a>) -> anyhow::Result<Rows<'a>> {
    let mut rows = lines(bytes, MAX_ROW_BYTES).map(move |line| anyhow::Ok(row(line?, fields)));
    let mut trial: Vec<Row> = Vec::new();
    while trial.last().is_none_or(|row| row.text.is_err()) {
        match rows.next().filter(|_| trial.len() < TRIAL_ROWS) {
            Some(row) => trial.push(row?),
            None if trial.is_empty() => break,
            None => anyhow::bail!("line {}: {}", trial[0].line.unwrap_or(1), trial.remove(0).text.unwrap_err()),
        }
    }
    Ok(Box::new(trial.into_iter().map(Ok).chain(rows)))
}

fn row(line: Line, fields: Fields<'_>) -> Row {
    let (number, mut id) = (line.number, None);
    let text = line.checked().and_then(|json| {
        let not_json = |error| Failure::invalid(format!("the line is not a JSON object: {error}"));
        if json.trim_start().starts_with('"') {
            return serde_json::from_str(&json).map_err(not_json);
        }
        let object: BTreeMap<String, &RawValue> = serde_json::from_str(&json).map_err(not_json)?;
        let (names, values): (Vec<String>, Vec<&RawValue>) = object.into_iter().unzip();
        // A row without its text still says which row it is.
        let id_place = super::place(&names, fields.id.unwrap_or("id")).ok().flatten();
        id = id_place.map(|place| values[place]).filter(|id| id.get() != "null").map(ToOwned::to_owned);
        let columns = fields.among(&names).map_err(|error| Failure::invalid(error.to_string()))?;
        let not_text = |error| Failure::invalid(format!("its {} is not a text: {error}", quoted(&names[columns.text])));
        serde_json::from_str(values[columns.text].get()).map_err(not_text)
    });
    Row { line: Some(number), id, text }
}
