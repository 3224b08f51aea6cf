//! The options of a request, and their form as NATS headers.

use std::{fmt::Display, str::FromStr, time::Duration};

use async_nats::HeaderMap;
use serde::{Deserialize, Serialize};

use crate::failure::{Failure, quoted};
use crate::lane::{FlavourWish, Placement, Priority};
use crate::limits::{MAX_DURATION, MAX_HEADER_VALUE_BYTES};
use crate::{Digest, JobId, Name};

/// On a reply: this is the chunk with that number, counted from 1.
pub const SEQ_HEADER: &str = "Ortyard-Seq";
/// On a request: send heartbeats. On a reply: this is one.
pub const HEARTBEAT_HEADER: &str = "Ortyard-Heartbeat";
/// On a request: the input comes in pieces. On a reply: the session is open.
pub const LIVE_HEADER: &str = "Ortyard-Live";

/// On a request: the bytes of input that follow in pieces. On a reply: what to do with its transfer.
pub const PIECES_HEADER: &str = "Ortyard-Pieces";

/// Lists each option once, with its header and type.
macro_rules! options {
    ($($(#[$doc:meta])* $field:ident: $type:ty = $header:expr,)+) => {
        #[derive(Clone, Debug, Default, PartialEq)]
        pub struct Options {
            $($(#[$doc])* pub $field: Option<$type>,)+
        }

        impl Options {
            /// Header names are read in any case. An unknown `Ortyard-` header is refused,
            /// because ignoring a misspelt `Ortyard-Id` would run a job twice.
            pub fn from_headers(headers: Option<&HeaderMap>) -> Result<Self, Failure> {
                let pairs = headers.into_iter().flat_map(HeaderMap::iter);
                Self::from_pairs(pairs.flat_map(|(name, values)| values.iter().map(move |value| (name.as_ref(), value.as_str()))))
            }

            pub fn from_pairs<'a>(headers: impl Iterator<Item = (&'a str, &'a str)>) -> Result<Self, Failure> {
                let mut options = Self::default();
                for (name, value) in headers {
                    $(if name.eq_ignore_ascii_case($header) {
                        set(&mut options.$field, $header, value)?;
                        continue;
                    })+
                    if name.get(..8).is_some_and(|start| start.eq_ignore_ascii_case("ortyard-")) {
                        return Err(Failure::invalid(format!(
                            "unknown header {}; the options are {}", quoted(name), [$($header),+].join(", ")
                        )));
                    }
                }
                Ok(options)
            }

            pub fn to_headers(&self) -> HeaderMap {
                let mut headers = HeaderMap::new();
                $(if let Some(value) = &self.$field {
                    headers.insert($header, value.to_string());
                })+
                headers
            }
        }
    };
}

options! {
    /// The caller's id for a `submit`.
    id: JobId = "Ortyard-Id",
    priority: Priority = "Ortyard-Priority",
    /// The job's longest life.
    deadline: Span = "Ortyard-Deadline",
    /// The job's longest single run.
    timeout: Span = "Ortyard-Timeout",
    flavour: FlavourWish = "Ortyard-Flavour",
    pool: Name = "Ortyard-Pool",
    /// Run on exactly this version of the model, or refuse.
    digest: Digest = "Ortyard-Digest",
    /// With `digest`: a version that the model's name had before will do, while it is stored.
    superseded: Switch = "Ortyard-Superseded",
    cache: Switch = "Ortyard-Cache",
    /// Send each chunk as a reply before the result. Off for a `submit`: store none.
    stream: Switch = "Ortyard-Stream",
    /// Leave out the chunks up to this number.
    after: u32 = "Ortyard-After",
    /// Answer `job.wait` with the job's state after this long.
    wait: Span = "Ortyard-Wait",
    /// The object in the blobs bucket that holds the input.
    input: String = "Ortyard-Input",
    /// Makes the job a group of this many parts, which have been submitted.
    parts: u32 = "Ortyard-Parts",
    /// A range starts when this job has ended, and leaves out the frames that failed in it.
    after_job: JobId = "Ortyard-After-Job",
    heartbeat: Switch = HEARTBEAT_HEADER,
    /// On `run`: an output that is not JSON follows the result in the same message, if it fits.
    attach: Switch = "Ortyard-Attach",
    pieces: u64 = PIECES_HEADER,
    live: Switch = LIVE_HEADER,
    /// How long a live session waits for a piece.
    idle: Span = "Ortyard-Idle",
    content_type: String = "Content-Type",
    accept: String = "Accept",
    traceparent: String = "traceparent",
}

impl Options {
    pub fn placement(&self) -> Placement {
        Placement { flavour: self.flavour.unwrap_or_default(), pool: self.pool.clone() }
    }
}

fn set<T: FromStr<Err: Display> + PartialEq>(field: &mut Option<T>, header: &str, value: &str) -> Result<(), Failure> {
    let refuse = |why: &dyn Display| Failure::invalid(format!("header {header}: {why}"));
    if value.len() > MAX_HEADER_VALUE_BYTES {
        return Err(refuse(&format_args!("{} bytes is over the limit of {MAX_HEADER_VALUE_BYTES}", value.len())));
    }
    let value = value.trim().parse().map_err(|error: T::Err| refuse(&error))?;
    if field.as_ref().is_some_and(|earlier| *earlier != value) {
        return Err(refuse(&"given twice with different values"));
    }
    *field = Some(value);
    Ok(())
}

/// A length of time written as `30s` or `10m`.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub struct Span(pub Duration);

impl TryFrom<String> for Span {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        text.parse()
    }
}

impl From<Span> for String {
    fn from(span: Span) -> Self {
        span.to_string()
    }
}

impl FromStr for Span {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        match humantime::parse_duration(text) {
            Ok(duration) if duration <= MAX_DURATION => Ok(Self(duration)),
            _ => Err(format!("{} is not a duration of up to a year, such as `500ms`, `30s` or `10m`", quoted(text))),
        }
    }
}

impl Display for Span {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        humantime::format_duration(self.0).fmt(f)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Switch {
    On,
    Off,
}

impl FromStr for Switch {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        match text.to_ascii_lowercase().as_str() {
            "true" | "on" | "1" => Ok(Self::On),
            "false" | "off" | "0" => Ok(Self::Off),
            _ => Err(format!("{} is not one of true, false, on, off", quoted(text))),
        }
    }
}

impl Display for Switch {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str(if *self == Self::On { "true" } else { "off" })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn parse(pairs: &[(&str, &str)]) -> Result<Options, Failure> {
        let mut headers = HeaderMap::new();
        for (name, value) in pairs {
            headers.append(*name, *value);
        }
        Options::from_headers(Some(&headers))
    }

    #[test]
    fn headers_are_read_in_any_case_and_written_back() {
        let options = parse(&[("ortyard-priority", "HIGH"), ("ORTYARD-DEADLINE", "90s"), ("X-Other", "1")]).unwrap();
        assert_eq!(options.priority, Some(Priority::High));
        assert_eq!(options.deadline, Some(Span(Duration::from_secs(90))));
        assert_eq!(Options::from_headers(Some(&options.to_headers())).unwrap(), options);
    }

    #[test]
    fn bad_headers_are_named() {
        let message = |pairs| parse(pairs).unwrap_err().message;
        assert_eq!(
            message(&[("Ortyard-Priority", "urgent")]),
            "header Ortyard-Priority: `urgent` is not a priority: use one of high, normal, low"
        );
        assert!(message(&[("Ortyard-Deadline", "30")]).contains("such as"));
        assert!(message(&[("Ortyard-Idd", "a")]).starts_with("unknown header `Ortyard-Idd`"));
        assert!(message(&[("Ortyard-Id", "a"), ("ortyard-id", "b")]).contains("twice"));
    }
}
