//! Results as Parquet, a row for each input.

use std::io::Write;
use std::sync::Arc;

use ortyard_runner::capability::FileForm;
use parquet::basic::Compression;
use parquet::data_type::{BoolType, ByteArray, ByteArrayType, DataType, DoubleType, FloatType, Int64Type};
use parquet::file::properties::{EnabledStatistics, WriterProperties};
use parquet::file::writer::{SerializedFileWriter, SerializedRowGroupWriter};
use parquet::schema::parser::parse_message_type;
use parquet::schema::types::ColumnPath;

use super::{Row, Sink};

/// A group of rows is held in memory until it is written.
const GROUP_ROWS: usize = 32_768;
const GROUP_VALUES: usize = 2 << 20;

const ORIGIN: &str =
    "required int64 index; optional binary id (STRING); required binary file (STRING); optional int64 line;
    required boolean truncated; optional binary error_code (STRING); optional binary error (STRING);";
const VECTORS: &str = "optional group vector (LIST) { repeated group list { required float element; } }
    optional group windows (LIST) { repeated group list { required group element { required int64 start; required int64 end;
        required group vector (LIST) { repeated group list { required float element; } } } } }";
const LABELS: &str = "optional group labels (LIST) { repeated group list { required group element {
    required binary label (STRING); required double score; } } }";

pub(super) struct Table {
    file: SerializedFileWriter<Sink>,
    form: FileForm,
    group: Group,
}

/// In the order of the schema.
#[derive(Default)]
struct Group {
    index: Column<Int64Type>,
    id: Column<ByteArrayType>,
    file: Column<ByteArrayType>,
    line: Column<Int64Type>,
    truncated: Column<BoolType>,
    error_code: Column<ByteArrayType>,
    error: Column<ByteArrayType>,
    vector: Column<FloatType>,
    window_start: Column<Int64Type>,
    window_end: Column<Int64Type>,
    window_vector: Column<FloatType>,
    label: Column<ByteArrayType>,
    score: Column<DoubleType>,
}

/// With Parquet's levels: how many of a value's optional or repeated ancestors are there, and at
/// which depth of list it continues a list.
struct Column<T: DataType> {
    values: Vec<T::T>,
    definitions: Vec<i16>,
    repetitions: Vec<i16>,
}

impl<T: DataType> Default for Column<T> {
    fn default() -> Self {
        Self { values: Vec::new(), definitions: Vec::new(), repetitions: Vec::new() }
    }
}

impl<T: DataType> Column<T> {
    fn push(&mut self, value: Option<impl Into<T::T>>) {
        self.definitions.push(value.is_some().into());
        self.values.extend(value.map(Into::into));
    }

    /// One list of a row, `depth` lists deep. `first` is the repetition level of its first value.
    fn extend(&mut self, values: impl IntoIterator<Item = T::T>, depth: i16, first: i16) {
        let before = self.values.len();
        self.values.extend(values);
        let count = self.values.len() - before;
        self.definitions.extend(std::iter::repeat_n(depth + 1, count));
        self.repetitions.extend([first].into_iter().chain(std::iter::repeat(depth)).take(count));
    }

    /// An empty list is written as null.
    fn push_list(&mut self, values: impl IntoIterator<Item = T::T>) {
        let before = self.values.len();
        self.extend(values, 1, 0);
        if self.values.len() == before {
            self.definitions.push(0);
            self.repetitions.push(0);
        }
    }

    fn write(self, group: &mut SerializedRowGroupWriter<'_, Sink>) -> parquet::errors::Result<()> {
        let mut column = group.next_column()?.expect("the schema has a column for each");
        let writer = column.typed::<T>();
        let definitions = (writer.get_descriptor().max_def_level() > 0).then_some(&self.definitions[..]);
        writer.write_batch(
            &self.values,
            definitions,
            Some(&self.repetitions[..]).filter(|levels| !levels.is_empty()),
        )?;
        column.close()
    }
}

impl Table {
    pub fn new(sink: Sink, form: FileForm) -> anyhow::Result<Self> {
        let answers = if form == FileForm::Vectors { VECTORS } else { LABELS };
        let schema = parse_message_type(&format!("message results {{ {ORIGIN} {answers} }}"))?;
        let mut properties = WriterProperties::builder().set_compression(Compression::SNAPPY);
        // No two vectors share their numbers.
        for floats in ["vector.list.element", "windows.list.element.vector.list.element"] {
            let column = ColumnPath::new(floats.split('.').map(String::from).collect());
            properties = properties.set_column_dictionary_enabled(column.clone(), false);
            properties = properties.set_column_statistics_enabled(column, EnabledStatistics::None);
        }
        let file = SerializedFileWriter::new(sink, Arc::new(schema), Arc::new(properties.build()))?;
        Ok(Self { file, form, group: Group::default() })
    }

    pub fn write(&mut self, Row { index, record, answer, failure }: Row<'_>) -> anyhow::Result<()> {
        let group = &mut self.group;
        // One column has one type, so a number becomes its digits.
        let id = record.id.as_ref().map(|id| serde_json::from_str(id.get()).unwrap_or_else(|_| id.get().to_owned()));
        group.index.push(Some(index as i64));
        group.id.push(id.map(String::into_bytes));
        group.file.push(Some(&*record.file));
        group.line.push(record.line.map(|line| line as i64));
        group.truncated.push(Some(answer.truncated));
        group.error_code.push(failure.as_ref().map(|failure| failure.code.to_string().into_bytes()));
        group.error.push(failure.map(|failure| failure.message.into_bytes()));
        let (windows, labels) = (answer.windows.unwrap_or_default(), answer.labels.unwrap_or_default());
        group.vector.push_list(answer.vector.map(|vector| vector.0).unwrap_or_default());
        group.window_start.push_list(windows.iter().map(|window| window.start as i64));
        group.window_end.push_list(windows.iter().map(|window| window.end as i64));
        if windows.is_empty() {
            group.window_vector.push_list([]);
        }
        for (number, window) in windows.into_iter().enumerate() {
            group.window_vector.extend(window.vector.0, 2, (number > 0).into());
        }
        group.label.push_list(labels.iter().map(|label| ByteArray::from(&*label.label)));
        group.score.push_list(labels.iter().map(|label| label.score));
        let values = group.vector.values.len() + group.window_vector.values.len() + 8 * group.label.values.len();
        if group.index.values.len() == GROUP_ROWS || values >= GROUP_VALUES { self.write_group() } else { Ok(()) }
    }

    fn write_group(&mut self) -> anyhow::Result<()> {
        let (group, mut writer) = (std::mem::take(&mut self.group), self.file.next_row_group()?);
        group.index.write(&mut writer)?;
        group.id.write(&mut writer)?;
        group.file.write(&mut writer)?;
        group.line.write(&mut writer)?;
        group.truncated.write(&mut writer)?;
        group.error_code.write(&mut writer)?;
        group.error.write(&mut writer)?;
        if self.form == FileForm::Vectors {
            group.vector.write(&mut writer)?;
            group.window_start.write(&mut writer)?;
            group.window_end.write(&mut writer)?;
            group.window_vector.write(&mut writer)?;
        } else {
            group.label.write(&mut writer)?;
            group.score.write(&mut writer)?;
        }
        Ok(writer.close().map(drop)?)
    }

    pub fn finish(mut self) -> anyhow::Result<()> {
        if !self.group.index.values.is_empty() {
            self.write_group()?;
        }
        Ok(self.file.into_inner()?.flush()?)
    }
}
