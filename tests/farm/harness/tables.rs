use std::fs::File;
use std::path::Path;
use std::sync::Arc;

use parquet::data_type::{ByteArray, ByteArrayType, Int64Type};
use parquet::file::reader::SerializedFileReader;
use parquet::file::writer::SerializedFileWriter;
use parquet::schema::parser::parse_message_type;

/// Each row as the library prints it.
pub fn read_parquet(path: &Path) -> Vec<String> {
    SerializedFileReader::new(File::open(path).unwrap())
        .unwrap()
        .into_iter()
        .map(|row| row.unwrap().to_string())
        .collect()
}

/// With the columns `Key`, counted from 1, and `body`.
pub fn parquet(texts: &[Option<&str>]) -> Vec<u8> {
    let schema = parse_message_type("message texts { required int64 Key; optional binary body (STRING); }").unwrap();
    let mut file = SerializedFileWriter::new(Vec::new(), Arc::new(schema), Default::default()).unwrap();
    let mut group = file.next_row_group().unwrap();
    let mut keys = group.next_column().unwrap().unwrap();
    keys.typed::<Int64Type>().write_batch(&Vec::from_iter(1..=texts.len() as i64), None, None).unwrap();
    keys.close().unwrap();
    let present: Vec<i16> = texts.iter().map(|text| text.is_some().into()).collect();
    let values: Vec<ByteArray> = texts.iter().flatten().map(|text| (*text).into()).collect();
    let mut bodies = group.next_column().unwrap().unwrap();
    bodies.typed::<ByteArrayType>().write_batch(&values, Some(&present), None).unwrap();
    bodies.close().unwrap();
    group.close().unwrap();
    file.into_inner().unwrap()
}
