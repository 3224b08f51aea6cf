//! Results as JSON Lines: one row for each record, in input order.

use std::io::Write;

use anyhow::Context;
use ortyard_runner::capability::FileForm;
use ortyard_shared::Failure;
use serde::{Deserialize, Serialize};
use serde_json::value::RawValue;

use super::jobs::Record;

#[derive(Default)]
pub struct Tally {
    pub rows: usize,
    pub failed: usize,
    first_failure: Option<anyhow::Error>,
}

/// The fields that say which record a row is for.
#[derive(Serialize)]
struct Origin<'a> {
    index: usize,
    file: &'a str,
    #[serde(skip_serializing_if = "Option::is_none")]
    line: Option<usize>,
    #[serde(skip_serializing_if = "Option::is_none")]
    text: Option<&'a str>,
    #[serde(skip_serializing_if = "Option::is_none")]
    error: Option<&'a Failure>,
}

#[derive(Deserialize)]
struct Items<'a> {
    #[serde(borrow)]
    items: Vec<&'a RawValue>,
}

#[derive(Deserialize)]
struct FailedItem {
    error: Failure,
}

impl Tally {
    /// Writes the rows of one job. The model's output is copied, not parsed into numbers and printed again.
    pub fn write_rows(
        &mut self,
        writer: &mut dyn Write,
        form: FileForm,
        records: &[Record],
        output: Result<&[u8], &Failure>,
    ) -> anyhow::Result<()> {
        let mut answers = match (output, form) {
            (Err(_), _) => Vec::new(),
            (Ok(json), FileForm::Texts) => {
                serde_json::from_slice::<Items>(json)?.items.iter().map(|item| item.get().as_bytes()).collect()
            }
            (Ok(json), FileForm::Bodies) => vec![json],
        }
        .into_iter();
        for record in records {
            let answer = match record.problem.as_ref().or(output.err()) {
                Some(failure) => Err(failure.clone()),
                None => match answers.next().context("a result has too few items")? {
                    item if item.starts_with(br#"{"error""#) => Err(serde_json::from_slice::<FailedItem>(item)?.error),
                    item => Ok(item),
                },
            };
            let (file, text, error) = (&record.file, record.text.as_deref(), answer.as_ref().err());
            let mut row = serde_json::to_vec(&Origin { index: self.rows, file, line: record.line, text, error })?;
            if let Ok([b'{', fields @ ..]) = answer {
                row.pop();
                row.push(b',');
                row.extend_from_slice(fields);
            }
            row.push(b'\n');
            writer.write_all(&row)?;
            self.count(record, answer.err());
        }
        Ok(())
    }

    pub fn count(&mut self, record: &Record, failure: Option<Failure>) {
        self.rows += 1;
        if let Some(failure) = failure {
            self.failed += 1;
            let place =
                record.line.map_or_else(|| record.file.to_string(), |line| format!("{} line {line}", record.file));
            self.first_failure.get_or_insert_with(|| anyhow::Error::new(failure).context(place));
        }
    }

    /// An error if any record failed.
    pub fn verdict(self) -> anyhow::Result<()> {
        self.first_failure.map_or(Ok(()), |first| {
            Err(first.context(format!("{} of {} inputs failed; the first", self.failed, self.rows)))
        })
    }
}
