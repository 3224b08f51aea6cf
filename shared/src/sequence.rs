//! Frame numbers and file names, as farm tools write them.

use std::collections::HashSet;
use std::{fmt, str::FromStr};

use serde::{Deserialize, Serialize};

use crate::failure::quoted;
use crate::limits::{MAX_FRAME_NUMBER, MAX_FRAMES};
use crate::{Code, Failure};

/// Fewer are easier to read as a list.
const LEAST_WITH_A_STEP: usize = 5;
const MOST_DIGITS: usize = 16;

/// Frame numbers, each once, in the order to run them.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub struct Frames(pub Vec<i32>);

impl FromStr for Frames {
    type Err = Failure;

    fn from_str(text: &str) -> Result<Self, Failure> {
        let (mut frames, mut seen, mut listed) = (Vec::new(), HashSet::new(), 0);
        // `1 - 10` is a range, and `1 -10` is two frames.
        let tight = text.to_ascii_lowercase().replace(" - ", "-").replace('–', "-");
        let tight = ["step", "by", "x"].iter().fold(tight, |text, word| text.replace(&format!(" {word} "), "x"));
        for item in tight.split(|c: char| c == ',' || c == ';' || c.is_whitespace()).filter(|item| !item.is_empty()) {
            let (first, last, step) = span(item).ok_or_else(|| {
                Failure::invalid(format!(
                    "{} is not a frame or a range: write 1001, 1001-1240, 1-99x2 or -5--1, with numbers up to {MAX_FRAME_NUMBER}",
                    quoted(item)
                ))
            })?;
            let count = first.abs_diff(last) / step + 1;
            listed += count as usize;
            // Repeats count too, a little, so that the work is bounded.
            if listed <= 4 * MAX_FRAMES {
                let step = step as i32 * (last - first).signum();
                frames.extend((0..count as i32).map(|nth| first + nth * step).filter(|frame| seen.insert(*frame)));
            }
            if listed > 4 * MAX_FRAMES || frames.len() > MAX_FRAMES {
                let message = format!("the range has over {MAX_FRAMES} frames, which is the limit; split it");
                return Err(Failure::new(Code::TooLarge, message));
            }
        }
        Ok(Self(frames))
    }
}

/// The first frame, the last, and the step.
fn span(item: &str) -> Option<(i32, i32, u32)> {
    let number = |text: &str| text.parse().ok().filter(|number: &i32| number.unsigned_abs() <= MAX_FRAME_NUMBER);
    let (ends, step) = ["x", "by", "step"].iter().find_map(|word| item.split_once(word)).unwrap_or((item, "1"));
    let (first, last) = match ends.get(1..)?.find('-') {
        Some(dash) => (&ends[..=dash], &ends[dash + 2..]),
        None => (ends, ends),
    };
    Some((number(first)?, number(last)?, number(step).filter(|step| *step > 0)? as u32))
}

impl fmt::Display for Frames {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (mut rest, mut comma) = (&self.0[..], "");
        while let [first, ..] = *rest {
            let step = rest.get(1).map_or(1, |second| second - first);
            let even = rest.windows(2).take_while(|pair| pair[1] - pair[0] == step).count() + 1;
            let taken = if step == 1 || even >= LEAST_WITH_A_STEP { even } else { 1 };
            match (rest[taken - 1], step.abs()) {
                _ if taken == 1 => write!(f, "{comma}{first}")?,
                (last, 1) => write!(f, "{comma}{first}-{last}")?,
                (last, step) => write!(f, "{comma}{first}-{last}x{step}")?,
            }
            (rest, comma) = (&rest[taken..], ",");
        }
        Ok(())
    }
}

impl TryFrom<String> for Frames {
    type Error = Failure;

    fn try_from(text: String) -> Result<Self, Failure> {
        text.parse()
    }
}

impl From<Frames> for String {
    fn from(frames: Frames) -> Self {
        frames.to_string()
    }
}

/// A path whose file name has a place for a frame's number.
#[derive(Clone, Copy, Debug)]
pub struct Pattern<'a> {
    pub before: &'a str,
    digits: usize,
    pub after: &'a str,
}

impl<'a> Pattern<'a> {
    /// The last `####`, `%04d` or `%d` in the file's name. Each `#` is one digit.
    pub fn in_path(path: &'a str) -> Option<Self> {
        let name = path.rfind(['/', '\\']).map_or(0, |slash| slash + 1);
        path[name..].rmatch_indices(['#', '%']).find_map(|(at, mark)| {
            let (before, after) = (&path[..name + at], &path[name + at + 1..]);
            let pattern = if mark == "#" {
                let stem = before.trim_end_matches('#');
                Self { before: stem, digits: before.len() - stem.len() + 1, after }
            } else {
                let (digits, after) = after.split_once('d')?;
                let digits = if digits.is_empty() { 1 } else { digits.strip_prefix('0')?.parse().ok()? };
                Self { before, digits, after }
            };
            Some(pattern).filter(|pattern| pattern.digits <= MOST_DIGITS)
        })
    }

    /// A lone `#` is as likely to be a part of one file's name.
    pub fn is_unmistakable(&self) -> bool {
        self.digits > 1
    }

    /// As printf has it, a minus sign takes the place of a digit.
    pub fn path(&self, frame: i32) -> String {
        format!("{}{frame:0digits$}{}", self.before, self.after, digits = self.digits)
    }

    pub fn frame_of(&self, path: &str) -> Option<i32> {
        let frame: i32 = path.strip_prefix(self.before)?.strip_suffix(self.after)?.parse().ok()?;
        Some(frame).filter(|frame| frame.unsigned_abs() <= MAX_FRAME_NUMBER && self.path(*frame) == path)
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    #[test]
    fn ranges_are_read_as_farm_tools_write_them() {
        for (text, frames) in [
            ("1001-1003", &[1001, 1002, 1003][..]),
            ("1-10x4", &[1, 5, 9]),
            ("1-10X4, 5,2;7", &[1, 5, 9, 2, 7]),
            ("1 - 5 by 2", &[1, 3, 5]),
            ("-3--1 4", &[-3, -2, -1, 4]),
            ("-1-1", &[-1, 0, 1]),
            ("5-1step2", &[5, 3, 1]),
            ("0007", &[7]),
        ] {
            assert_eq!(text.parse::<Frames>().unwrap().0, frames, "{text}");
        }
        for text in ["1-", "a", "1-10x0", "1-10x-2", "1.5", "1-10:2", "é-1", "-", "99999999999", "1-5-7"] {
            assert_eq!(text.parse::<Frames>().unwrap_err().code, Code::InvalidInput, "{text}");
        }
        for text in ["0-100000".to_owned(), "-9999999-9999999".to_owned(), "1-99999,".repeat(1000)] {
            assert_eq!(text.parse::<Frames>().unwrap_err().code, Code::TooLarge);
        }
        assert_eq!(Frames(vec![1017, 1102, 1103]).to_string(), "1017,1102-1103");
    }

    #[test]
    fn only_the_last_mark_in_a_files_name_takes_the_number() {
        let named = |path, frame| Pattern::in_path(path).map(|pattern| pattern.path(frame));
        assert_eq!(named("/take#2/a#b.####.exr", 7).unwrap(), "/take#2/a#b.0007.exr");
        assert_eq!(named("a.%04d.50%.exr", -7).unwrap(), "a.-007.50%.exr");
        assert_eq!(named("a.%d.exr", 12345).unwrap(), "a.12345.exr");
        assert_eq!([named("/####/a.exr", 1), named("my%20dog.png", 1), named("%0999999999d", 1)], [None, None, None]);
        let pattern = Pattern::in_path("a.###.png").unwrap();
        let found =
            ["a.007.png", "a.1007.png", "a.-07.png", "a.07.png", "a.0007.png"].map(|path| pattern.frame_of(path));
        assert_eq!(found, [Some(7), Some(1007), Some(-7), None, None]);
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: proptest::test_runner::RngSeed::Fixed(1), ..Default::default() })]

        #[test]
        fn what_is_written_reads_back(spans in prop::collection::vec((-40..40, -40..40, 1..5), 0..5)) {
            let text: String = spans.iter().map(|(first, last, step)| format!("{first}-{last}x{step},")).collect();
            let frames: Frames = text.parse().unwrap();
            prop_assert_eq!(frames.to_string().parse::<Frames>().unwrap(), frames);
        }
    }
}
