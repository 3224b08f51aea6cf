//! Data on stdout.

use std::fmt::Display;
use std::io::{self, Write};

use comfy_table::{Table, presets};
use ortyard_shared::result::JobResult;

use crate::flags::Global;

/// Unlike `println!`, does not panic when the reader has gone.
pub fn line(text: impl Display) -> anyhow::Result<()> {
    Ok(writeln!(io::stdout(), "{text}")?)
}

pub fn json(value: &impl serde::Serialize) -> anyhow::Result<()> {
    line(serde_json::to_string(value)?)
}

pub fn table<const COLUMNS: usize>(
    header: Option<[&str; COLUMNS]>,
    rows: impl IntoIterator<Item = [String; COLUMNS]>,
) -> anyhow::Result<()> {
    line(laid_out(header, rows))
}

pub fn laid_out<const COLUMNS: usize>(
    header: Option<[&str; COLUMNS]>,
    rows: impl IntoIterator<Item = [String; COLUMNS]>,
) -> String {
    let mut table = Table::new();
    table.load_style(presets::NOTHING).add_rows(header);

    table.add_rows(rows.into_iter().map(|row| row.map(|cell| plain(&cell))));
    table.column_iter_mut().for_each(|column| _ = column.set_padding((0, 2)));
    table.trim_fmt()
}

pub fn receipt(global: &Global, receipt: &JobResult) -> anyhow::Result<()> {
    match &receipt.id {
        Some(id) if !global.json => line(id),
        _ => json(receipt),
    }
}

/// The line that scripts wait for.
pub fn ready(global: &Global, role: &str) -> anyhow::Result<()> {
    if global.json { json(&serde_json::json!({"state": "ready"})) } else { line(format_args!("the {role} is ready")) }
}

/// Text from other machines must not steer the terminal.
pub fn plain(text: &str) -> String {
    text.replace(char::is_control, " ")
}
