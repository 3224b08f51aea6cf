//! Which files to read, and how.

use std::path::{Path, PathBuf};

use anyhow::{Context, bail, ensure};
use clap::{Args, ValueEnum};
use ortyard_runner::capability::FileForm;
use ortyard_runner::{audio, picture};
use ortyard_shared::capability::embed::TextKind;
use ortyard_shared::capability::text::LongTexts;

use super::has_extension;
use super::read::{self, Fields};
use super::speech::SpeechFlags;
use crate::flags::keyword;

/// Read a line at a time, these would give an answer for each row of markup.
const NOT_TEXT: [&str; 14] =
    ["json", "xlsx", "xls", "ods", "docx", "doc", "pdf", "zip", "tar", "zst", "bz2", "xz", "arrow", "npy"];

#[derive(Args, Clone)]
pub struct InputFiles {
    /// Files or quoted patterns; `-` is stdin. For a model that reads text: .txt, .jsonl, .csv, .tsv or
    /// .parquet. For another: .json or .safetensors with one job, or .jsonl with one a line; pictures, with #### or %04d for a range; a text to speak; or audio
    #[arg(required = true, value_name = "FILE")]
    pub(super) files: Vec<PathBuf>,
    /// How texts are laid out [default: by each file's extension, or lines]
    #[arg(long, env = "ORTYARD_JOB_FORMAT", ignore_case = true)]
    format: Option<Format>,
    /// The column or key that holds the text [default: text]
    #[arg(long, env = "ORTYARD_JOB_TEXT_FIELD", value_name = "NAME")]
    text_field: Option<String>,
    /// The column or key that names each row in the output [default: id, if there is one]
    #[arg(long, env = "ORTYARD_JOB_ID_FIELD", value_name = "NAME")]
    id_field: Option<String>,
    /// embed: query or passage, for models that tell them apart
    #[arg(long, env = "ORTYARD_JOB_KIND", value_parser = keyword::<TextKind>)]
    pub(super) kind: Option<TextKind>,
    /// A text that is longer than the model reads: windows, refuse or truncate [default: windows for embed, or refuse]
    #[arg(long, env = "ORTYARD_JOB_LONG", value_parser = keyword::<LongTexts>)]
    pub(super) long: Option<LongTexts>,
    #[command(flatten)]
    pub speech: SpeechFlags,
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
pub enum Format {
    /// A text a line
    Lines,
    /// A text a file
    Files,
    /// An object a line
    Jsonl,
    /// A table with a header, and any usual separator
    #[value(alias = "tsv")]
    Csv,
    Parquet,
}

/// The name that a file has once it is unpacked.
pub(super) fn unpacked(path: &Path) -> &Path {
    path.file_stem().filter(|_| has_extension(path, &["gz"])).map_or(path, Path::new)
}

impl InputFiles {
    /// Expands the patterns of a shell, in the names that do not `stand` as they are.
    pub(super) fn expand(&mut self, stands: impl Fn(&Path) -> bool) -> anyhow::Result<()> {
        for path in std::mem::take(&mut self.files) {
            match path.to_str().filter(|pattern| pattern.contains(['*', '?', '[']) && !path.exists() && !stands(&path))
            {
                Some(pattern) => self.files.extend(matches(pattern)?),
                None => self.files.push(path),
            }
        }
        Ok(())
    }

    /// Expands patterns, and fails before anything slow if a file is missing.
    pub fn resolve(&mut self) -> anyhow::Result<()> {
        self.expand(|_| false)?;
        // Opening a pipe to try it would use it up.
        let mut not_pipes =
            self.files.iter().filter(|path| path.metadata().ok().is_none_or(|found| found.is_file() || found.is_dir()));
        not_pipes.try_for_each(|path| read::open(path).map(drop))
    }

    pub fn paths(&self) -> &[PathBuf] {
        &self.files
    }

    /// How many jobs files of speech make. `None` if any is a list of jobs.
    pub fn count(&self) -> Option<usize> {
        self.files.iter().all(|path| self.format_of(path) != Format::Jsonl).then_some(self.files.len())
    }

    /// Whether each file can be sent as it is.
    pub fn are_whole(&self) -> bool {
        self.count().is_some() && !self.files.iter().any(|path| has_extension(path, &["gz"]))
    }

    pub fn contains(&self, other: &Path) -> bool {
        other
            .canonicalize()
            .is_ok_and(|other| self.files.iter().any(|file| file.canonicalize().is_ok_and(|file| file == other)))
    }

    /// `None` if any is a pipe.
    pub fn bytes(&self) -> Option<u64> {
        self.files
            .iter()
            .map(|path| path.metadata().ok().filter(|found| found.is_file()).map(|found| found.len()))
            .sum()
    }

    pub fn check_for(&self, form: FileForm) -> anyhow::Result<()> {
        self.speech.check_for(form)?;
        if form.is_text() || form == FileForm::Speech {
            self.files.iter().filter(|_| self.format.is_none()).try_for_each(|path| check_is_text(path))?;
        }
        if !form.is_text() {
            let is_plain = self.kind.is_none() && self.long.is_none() && !self.names_fields();
            ensure!(
                is_plain,
                "--kind, --long and the fields are for `embed` and `classify` models; this one takes whole jobs"
            );
            ensure!(
                matches!(self.format, None | Some(Format::Jsonl)),
                "this model takes a job a file, or --format jsonl"
            );
            return Ok(());
        }
        ensure!(form == FileForm::Vectors || self.kind.is_none(), "--kind is for `embed` models");
        ensure!(form == FileForm::Vectors || self.long != Some(LongTexts::Windows), "only `embed` models make windows");
        for path in &self.files {
            if self.names_fields() && matches!(self.format_of(path), Format::Lines | Format::Files) {
                bail!(
                    "{} is read as plain text, which has no fields; give --format jsonl, csv or parquet",
                    path.display()
                );
            }
        }
        Ok(())
    }

    fn names_fields(&self) -> bool {
        self.text_field.is_some() || self.id_field.is_some()
    }

    pub(super) fn fields(&self) -> Fields<'_> {
        Fields { text: self.text_field.as_deref().unwrap_or("text"), id: self.id_field.as_deref() }
    }

    pub(super) fn format_of(&self, path: &Path) -> Format {
        let is = |extensions: &[&str]| has_extension(unpacked(path), extensions);
        self.format.unwrap_or(match () {
            () if is(&["jsonl", "ndjson"]) => Format::Jsonl,
            () if is(&["csv", "tsv", "tab"]) => Format::Csv,
            () if is(&["parquet", "pq"]) => Format::Parquet,
            () => Format::Lines,
        })
    }
}

fn check_is_text(path: &Path) -> anyhow::Result<()> {
    let name = path.display();
    ensure!(picture::Format::of_path(path).is_none(), "{name} is a picture, and this model reads text");
    ensure!(audio::media_type(path).is_none(), "{name} is audio, and this model reads text");
    ensure!(
        !has_extension(unpacked(path), &NOT_TEXT),
        "{name} is not plain text, JSON Lines, CSV or Parquet; save it as one of those, or give --format"
    );
    Ok(())
}

/// In alphabetical order. As in a shell, `*` leaves out hidden files, such as those of an unfinished output.
fn matches(pattern: &str) -> anyhow::Result<Vec<PathBuf>> {
    let options = glob::MatchOptions { require_literal_leading_dot: true, ..glob::MatchOptions::new() };
    let found = glob::glob_with(pattern, options).with_context(|| format!("`{pattern}` is not a file or a pattern"))?;
    let mut files: Vec<PathBuf> = found.collect::<Result<_, _>>()?;
    files.retain(|path| !path.is_dir());
    ensure!(!files.is_empty(), "no file matches `{pattern}`");
    Ok(files)
}
