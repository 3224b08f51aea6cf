//! Checks, and how they are printed.

use std::fmt::Display;

use ortyard_provision::plan::Plan;
use serde::Serialize;

use crate::print;

/// Raise it when a field or an id changes its meaning.
const SCHEMA_VERSION: u32 = 1;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Status {
    Skip,
    Pass,
    Warn,
    Fail,
}

#[derive(Serialize)]
pub struct Check {
    pub id: String,
    pub status: Status,
    summary: String,
    details: Vec<String>,
    fix: Option<String>,
}

impl Check {
    pub fn new(id: &str, status: Status, summary: impl Display) -> Self {
        Self { id: id.to_owned(), status, summary: format!("{summary:#}"), details: Vec::new(), fix: None }
    }

    pub fn pass(id: &str, summary: impl Display) -> Self {
        Self::new(id, Status::Pass, summary)
    }

    pub fn warn(id: &str, summary: impl Display, fix: impl Display) -> Self {
        Self::new(id, Status::Warn, summary).fix(fix)
    }

    pub fn fail(id: &str, summary: impl Display, fix: impl Display) -> Self {
        Self::new(id, Status::Fail, summary).fix(fix)
    }

    pub fn skip(id: &str, why: impl Display) -> Self {
        Self::new(id, Status::Skip, why)
    }

    pub fn skip_all(ids: &[&str], why: &str) -> Vec<Self> {
        ids.iter().map(|id| Self::skip(id, why)).collect()
    }

    pub fn fix(self, fix: impl Display) -> Self {
        Self { fix: Some(fix.to_string()), ..self }
    }

    pub fn details(self, details: impl IntoIterator<Item: Display>) -> Self {
        Self { details: details.into_iter().map(|detail| detail.to_string()).collect(), ..self }
    }
}

#[derive(Default, Serialize)]
pub struct Report {
    pub checks: Vec<Check>,
    pub plan: Option<Plan>,
}

#[derive(Serialize)]
struct Versioned<'a> {
    schema_version: u32,
    status: &'a str,
    #[serde(flatten)]
    report: &'a Report,
}

impl Report {
    /// An error if any check failed.
    pub fn print(&self, json: bool) -> anyhow::Result<()> {
        let count = |status| self.checks.iter().filter(|check| check.status == status).count();
        let (failures, warnings) = (count(Status::Fail), count(Status::Warn));
        if json {
            let status = if failures > 0 {
                "error"
            } else if warnings > 0 {
                "warning"
            } else {
                "ok"
            };
            print::json(&Versioned { schema_version: SCHEMA_VERSION, status, report: self })?;
        } else {
            print::table(None, self.checks.iter().flat_map(rows))?;
        }
        anyhow::ensure!(failures == 0, "{failures} of {} checks failed", self.checks.len());
        Ok(())
    }
}

fn rows(check: &Check) -> impl Iterator<Item = [String; 3]> {
    let status = match check.status {
        Status::Skip => "skip",
        Status::Pass => "pass",
        Status::Warn => "WARN",
        Status::Fail => "FAIL",
    };
    let below = check.details.iter().cloned().chain(check.fix.iter().map(|fix| format!("fix: {fix}")));
    [[status.to_owned(), check.id.clone(), check.summary.clone()]]
        .into_iter()
        .chain(below.map(|line| [String::new(), String::new(), line]))
}
