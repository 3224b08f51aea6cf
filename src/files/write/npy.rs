//! Vectors as a NumPy matrix with a row for each input, and all else in JSON Lines beside it.
//!
//! An input without exactly one vector keeps its row, as NaN. Its error or its windows are in the other file.

use std::fs::File;
use std::io::{self, BufWriter, Seek, Write};

use anyhow::ensure;

use super::{Row, Sink, jsonl};

pub const ROWS_EXTENSION: &str = "jsonl";
/// Room for any shape, which is known only at the end. NumPy asks for a multiple of 64.
const HEADER_BYTES: usize = 128;

pub(super) struct Matrix {
    file: BufWriter<File>,
    rows_file: Sink,
    width: Option<usize>,
    rows: usize,
    /// Rows of NaN that wait for the width to be known.
    owed: usize,
    in_windows: usize,
}

impl Matrix {
    pub fn new(file: File, rows_file: Sink) -> io::Result<Self> {
        let mut file = BufWriter::with_capacity(256 << 10, file);
        file.write_all(&[0; HEADER_BYTES])?;
        Ok(Self { file, rows_file, width: None, rows: 0, owed: 0, in_windows: 0 })
    }

    pub fn write(&mut self, mut row: Row<'_>) -> anyhow::Result<()> {
        let vector = row.answer.vector.take().map(|vector| vector.0);
        let window = row.answer.windows.iter().flatten().next().map(|window| window.vector.0.len());
        self.width = self.width.or(vector.as_ref().map(Vec::len)).or(window);
        self.rows += 1;
        self.owed += usize::from(vector.is_none());
        self.in_windows += usize::from(window.is_some());
        if let Some(width) = self.width {
            for _ in 0..std::mem::take(&mut self.owed) * width {
                self.file.write_all(&f32::NAN.to_le_bytes())?;
            }
        }
        if let Some(vector) = vector {
            ensure!(Some(vector.len()) == self.width, "the model's vectors differ in length; name the output .jsonl");
            vector.iter().try_for_each(|value| self.file.write_all(&value.to_le_bytes()))?;
        }
        Ok(jsonl::write(&mut self.rows_file, &row)?)
    }

    pub fn finish(mut self) -> io::Result<()> {
        let shape = format!(
            "{{'descr': '<f4', 'fortran_order': False, 'shape': ({}, {}), }}",
            self.rows,
            self.width.unwrap_or(0)
        );
        let length = HEADER_BYTES - 10;
        self.file.rewind()?;
        self.file.write_all(b"\x93NUMPY\x01\x00")?;
        self.file.write_all(&(length as u16).to_le_bytes())?;
        writeln!(self.file, "{shape:<0$}", length - 1)?;
        if self.in_windows > 0 {
            eprintln!(
                "{} texts are longer than the model reads: their rows are NaN, and their windows are in the .npy.{ROWS_EXTENSION} file. --long truncate gives each one vector",
                self.in_windows
            );
        }
        self.file.flush().and_then(|()| self.rows_file.flush())
    }
}
