//! Phonemes from espeak-ng. It is under the GPL, so it is run and not linked.

use std::io::{self, Write};
use std::process::{Command, Stdio};

use ortyard_shared::failure::quoted;
use ortyard_shared::{Code, Failure};

use super::sentences::clauses;

pub const PROGRAM: &str = "espeak-ng";
pub const HOW_TO_INSTALL: &str = "install espeak-ng with apt, dnf, brew or winget, and have it on the PATH";
/// A line of phonemes that no text gives. What comes back for it shows where a clause ends.
const DIVIDER: &str = "[[kpkpkpkp]]\n";

/// A lack of the program is the worker's fault, and no job's.
fn run(arguments: &[&str], input: &str) -> Result<String, Failure> {
    let run = || {
        let mut command = Command::new(PROGRAM);
        let mut child =
            command.args(arguments).stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped()).spawn()?;
        let mut stdin = child.stdin.take().expect("it is piped");
        std::thread::scope(|scope| {
            // If it stops reading, its status says why.
            scope.spawn(move || drop(stdin.write_all(input.as_bytes())));
            child.wait_with_output()
        })
    };
    let output = run().map_err(|error: io::Error| {
        Failure::new(
            Code::Unavailable,
            format!("a voice needs {PROGRAM}, which cannot be started ({error}); {HOW_TO_INSTALL}"),
        )
    })?;
    if !output.status.success() {
        let why = quoted(String::from_utf8_lossy(&output.stderr).trim());
        return Err(Failure::new(Code::ModelFailed, format!("{PROGRAM} failed ({}): {why}", output.status)));
    }
    Ok(String::from_utf8_lossy(&output.stdout).into_owned())
}

pub fn version() -> Result<String, Failure> {
    Ok(run(&["--version"], "")?.split("Data at").next().unwrap_or_default().trim().to_owned())
}

/// In IPA, with the marks that end clauses, which espeak-ng leaves out.
pub fn phonemes(voice: &str, sentences: &[String]) -> Result<Vec<String>, Failure> {
    let sentences = Vec::from_iter(sentences.iter().map(|sentence| clauses(sentence)));
    // Two brackets would begin phonemes.
    let line = |(clause, _): &(&str, _)| format!("{}\n{DIVIDER}", clause.replace('[', "(").replace(']', ")"));
    let input = String::from_iter([DIVIDER.to_owned()].into_iter().chain(sentences.iter().flatten().map(line)));
    // It makes audio even when it is quiet, and less of it at this speed.
    let output = run(&["-q", "--ipa", "-b", "1", "-s", "440", "-v", voice], &input)?;
    let lines = Vec::from_iter(output.lines().map(str::trim).filter(|line| !line.is_empty()));
    let mut spoken = lines.split(|line| Some(line) == lines.first()).skip(1);
    let sentence = |clauses: &Vec<(&str, Option<char>)>| {
        let mut phonemes = Vec::new();
        for (_, mark) in clauses {
            // It also ends a clause at a dash.
            let clause = without_languages(&spoken.next()?.join("; "));
            phonemes.extend((!clause.is_empty()).then(|| clause + &String::from_iter(mark)));
        }
        Some(phonemes.join(" "))
    };
    let phonemes: Option<Vec<String>> = sentences.iter().map(sentence).collect();
    phonemes
        .filter(|_| spoken.eq([&[] as &[&str]]))
        .ok_or_else(|| Failure::new(Code::ModelFailed, format!("{PROGRAM} did not answer each clause of the text")))
}

/// A foreign word comes as `(en)…(de)`.
fn without_languages(phonemes: &str) -> String {
    phonemes.split('(').map(|part| part.split_once(')').map_or(part, |(_, rest)| rest)).collect()
}
