//! Parquet. Only the columns of the text and the id are read.

use std::fs::File;
use std::path::Path;
use std::sync::Arc;

use anyhow::{Context, ensure};
use ortyard_shared::Failure;
use ortyard_shared::failure::quoted;
use parquet::basic::Type as Physical;
use parquet::file::reader::{FileReader, SerializedFileReader};
use parquet::record::Field;
use parquet::record::reader::RowIter;
use parquet::schema::types::Type;
use serde_json::value::RawValue;

use super::{Fields, Row, Rows, json_id};

/// So many values of a column are held at once, and a text may be large.
const ROWS_AT_ONCE: usize = 64;

/// `on_progress` hears how many of the file's bytes each row stands for.
pub fn rows<'a>(path: &Path, fields: Fields<'_>, on_progress: impl Fn(f64) + 'a) -> anyhow::Result<Rows<'a>> {
    ensure!(path.is_file(), "Parquet is read from its end, so it must be a file and not a pipe");
    let file = SerializedFileReader::new(File::open(path)?).context("it is not a Parquet file, or is cut short")?;
    let metadata = file.metadata().file_metadata();
    let (all, bytes_a_row) =
        (metadata.schema().get_fields(), path.metadata()?.len() as f64 / metadata.num_rows().max(1) as f64);
    let columns = fields.among(&all.iter().map(|column| column.name()).collect::<Vec<_>>())?;
    let text = &all[columns.text];
    ensure!(
        text.is_primitive() && text.get_physical_type() == Physical::BYTE_ARRAY,
        "its column {} is not text",
        quoted(text.name())
    );
    let wanted: Vec<Arc<Type>> = [columns.text]
        .into_iter()
        .chain(columns.id.filter(|id| *id != columns.text))
        .map(|place| all[place].clone())
        .collect();
    let projection = Type::group_type_builder(metadata.schema().name()).with_fields(wanted).build()?;
    let rows = RowIter::from_file_into(Box::new(file)).with_batch_size(ROWS_AT_ONCE).project(Some(projection))?;
    Ok(Box::new(rows.zip(1..).map(move |(row, number)| {
        on_progress(bytes_a_row);
        let mut cells = row?.into_columns();
        let id = columns.id.and_then(|_| id(&cells.last()?.1));
        let text = match cells.swap_remove(0).1 {
            Field::Str(text) => Ok(text),
            Field::Bytes(bytes) => {
                String::from_utf8(bytes.data().to_vec()).map_err(|_| Failure::invalid("the text is not UTF-8"))
            }
            _ => Err(Failure::invalid("the text is null, or not a string")),
        };
        Ok(Row { line: Some(number), id, text })
    })))
}

fn id(cell: &Field) -> Option<Box<RawValue>> {
    use Field::*;
    match cell {
        Null => None,
        Str(text) => json_id(text),
        Bytes(bytes) => match (uuid::Uuid::from_slice(bytes.data()), str::from_utf8(bytes.data())) {
            (_, Ok(text)) => json_id(&text),
            (Ok(uuid), _) => json_id(&uuid.to_string()),
            _ => json_id(&bytes.data().iter().map(|byte| format!("{byte:02x}")).collect::<String>()),
        },
        Byte(_) | Short(_) | Int(_) | Long(_) | UByte(_) | UShort(_) | UInt(_) | ULong(_) => {
            RawValue::from_string(cell.to_string()).ok()
        }
        Double(number) => json_id(number),
        other => json_id(&other.to_string()),
    }
}
