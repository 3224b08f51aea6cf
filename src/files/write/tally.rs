use ortyard_shared::Failure;

use crate::files::Record;

/// How many records there were, and how many failed.
#[derive(Default)]
pub struct Tally {
    pub rows: usize,
    pub failed: usize,
    first_failure: Option<anyhow::Error>,
}

impl Tally {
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
