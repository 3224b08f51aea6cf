//! A lane is one queue: the jobs of one model version, placement and priority.

use std::{fmt, str::FromStr};

use serde::{Deserialize, Serialize};

use crate::failure::{Failure, quoted};
use crate::names::Names;
use crate::{Digest, Name};

pub const RANKS: usize = 6;

/// Defines an enum of single words that are read in any case.
macro_rules! keywords {
    ($(#[$meta:meta])* $type:ident, $what:literal, { $($(#[$attr:meta])* $variant:ident = $word:literal),+ $(,)? }) => {
        $(#[$meta])*
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
        pub enum $type {
            $($(#[$attr])* #[serde(rename = $word)] $variant),+
        }

        impl fmt::Display for $type {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                self.serialize(f)
            }
        }

        impl FromStr for $type {
            type Err = Failure;

            fn from_str(text: &str) -> Result<Self, Failure> {
                match text.trim().to_ascii_lowercase().as_str() {
                    $($word => Ok(Self::$variant),)+
                    _ => Err(Failure::invalid(format!(
                        "{} is not a {}: use one of {}", quoted(text), $what, [$($word),+].join(", ")
                    ))),
                }
            }
        }
    };
}

pub(crate) use keywords;

keywords!(
    /// How a job came in. Callers of `run` are waiting, so it sorts first.
    Way, "way", { Run = "run", Submit = "submit" }
);
keywords!(#[derive(Default)] Priority, "priority", { High = "high", #[default] Normal = "normal", Low = "low" });
keywords!(
    /// A build of ONNX Runtime.
    Flavour, "flavour", { Cpu = "cpu", Cuda12 = "cuda12", Cuda13 = "cuda13" }
);
keywords!(
    /// The flavours that a job accepts.
    #[derive(Default)]
    FlavourWish, "flavour", { #[default] Any = "any", Gpu = "gpu", Cpu = "cpu", Cuda12 = "cuda12", Cuda13 = "cuda13" }
);

impl Flavour {
    pub const ALL: [Self; 3] = [Self::Cpu, Self::Cuda12, Self::Cuda13];
}

impl Way {
    pub(crate) fn token(self) -> &'static str {
        match self {
            Self::Run => "runs",
            Self::Submit => "jobs",
        }
    }
}

/// Which workers may take a job.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Placement {
    pub flavour: FlavourWish,
    pub pool: Option<Name>,
}

impl Placement {
    pub fn admits(&self, flavour: Flavour, pool: Option<&Name>) -> bool {
        let flavour_fits = match self.flavour {
            FlavourWish::Any => true,
            FlavourWish::Gpu => flavour != Flavour::Cpu,
            FlavourWish::Cpu => flavour == Flavour::Cpu,
            FlavourWish::Cuda12 => flavour == Flavour::Cuda12,
            FlavourWish::Cuda13 => flavour == Flavour::Cuda13,
        };
        flavour_fits && (self.pool.is_none() || self.pool.as_ref() == pool)
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Lane {
    pub way: Way,
    pub capability: Name,
    pub model: Name,
    pub digest: Digest,
    pub priority: Priority,
    #[serde(flatten)]
    pub placement: Placement,
    /// Tells apart the queues of groups that share the workers. It is 0 for other jobs.
    #[serde(default, skip_serializing_if = "is_zero")]
    pub turn: u8,
}

fn is_zero(turn: &u8) -> bool {
    *turn == 0
}

impl Lane {
    /// `<prefix>.<jobs or runs>.<capability>.<model>.<digest>.<lane>.<last>`
    pub fn subject(&self, names: &Names, last: &str) -> String {
        let Self { way, capability, model, digest, .. } = self;
        names.request(format_args!("{}.{capability}.{model}.{}.{}.{last}", way.token(), digest.hex(), self.token()))
    }

    pub fn from_subject(names: &Names, subject: &str) -> Option<Self> {
        let mut tokens = names.strip(subject)?.split('.');
        let way_token = tokens.next()?;
        let way = [Way::Run, Way::Submit].into_iter().find(|way| way.token() == way_token)?;
        let capability = tokens.next()?.parse().ok()?;
        let model = tokens.next()?.parse().ok()?;
        let digest = tokens.next()?.parse().ok()?;
        let token = tokens.next()?;
        let (token, turn) = token.split_once('~').unwrap_or((token, "0"));
        let (mut parts, turn) = (token.splitn(3, '-'), turn.parse().ok()?);
        let priority = parts.next()?.parse().ok()?;
        let flavour = parts.next()?.parse().ok()?;
        let pool = parts.next().map(str::parse).transpose().ok()?;
        Some(Self { way, capability, model, digest, priority, placement: Placement { flavour, pool }, turn })
    }

    pub fn is_of_groups(&self) -> bool {
        self.capability.as_str() == crate::group::GROUP_TOKEN
    }

    pub fn token(&self) -> String {
        let Placement { flavour, pool } = &self.placement;
        let turn = if self.turn == 0 { String::new() } else { format!("~{}", self.turn) };
        match pool {
            Some(pool) => format!("{}-{flavour}-{pool}{turn}", self.priority),
            None => format!("{}-{flavour}{turn}", self.priority),
        }
    }

    /// Lower goes first. It is less than [`RANKS`].
    pub fn rank(&self) -> u8 {
        self.way as u8 * 3 + self.priority as u8
    }
}

/// Tells workers that a lane may have work, and which consumer to pull it from.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Announcement {
    pub lane: Lane,
    pub consumer: String,
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(2), ..ProptestConfig::default() })]

        #[test]
        fn a_lane_is_read_back_from_its_subject(
            way in "run|submit",
            model in "[a-z0-9_-]{1,12}",
            priority in "high|normal|low",
            flavour in "any|gpu|cpu|cuda12|cuda13",
            pool in proptest::option::of("[a-z0-9_-]{1,12}"),
            turn in 0..3u8,
        ) {
            let names = Names::new("farm".parse()?);
            let lane = Lane {
                turn,
                way: way.parse()?,
                capability: "embed".parse()?,
                digest: Digest::of(model.as_bytes()),
                model: model.parse()?,
                priority: priority.parse()?,
                placement: Placement { flavour: flavour.parse()?, pool: pool.map(|p| p.parse()).transpose()? },
            };
            prop_assert_eq!(Lane::from_subject(&names, &lane.subject(&names, "id")), Some(lane));
        }
    }
}
