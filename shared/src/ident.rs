//! Strings that are safe as one token of a NATS subject, by construction.

use std::time::{Duration, UNIX_EPOCH};
use std::{fmt, io, path::Path, str::FromStr, sync::Arc};

use serde::{Deserialize, Serialize};
use sha2::{Digest as _, Sha256};

use crate::failure::{Failure, quoted};
use crate::limits::{MAX_ID_BYTES, MAX_NAME_BYTES, RESULT_NOTICED};

macro_rules! checked_string {
    ($(#[$doc:meta])* $type:ident) => {
        $(#[$doc])*
        #[derive(Clone, Debug, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
        #[serde(try_from = "String")]
        pub struct $type(Arc<str>);

        impl $type {
            pub fn as_str(&self) -> &str {
                &self.0
            }

            pub fn shared(&self) -> Arc<str> {
                self.0.clone()
            }
        }

        impl TryFrom<String> for $type {
            type Error = Failure;

            fn try_from(text: String) -> Result<Self, Failure> {
                text.parse()
            }
        }

        impl fmt::Display for $type {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                f.write_str(&self.0)
            }
        }
    };
}

checked_string!(
    /// The name of a model, capability, pool, worker or farm: `[a-z0-9_-]`, read in any case.
    Name
);
checked_string!(JobId);
checked_string!(
    /// `sha256:` and 64 hexadecimal digits.
    Digest
);

fn fits_name(c: char) -> bool {
    c.is_ascii_alphanumeric() || c == '_' || c == '-'
}

impl Name {
    /// The nearest name to any text: `All-MiniLM-v1.5` becomes `all-minilm-v1-5`.
    pub fn nearest(text: &str) -> Option<Self> {
        let words: Vec<&str> = text.split(|c| !fits_name(c)).filter(|w| !w.is_empty()).collect();
        let joined = words.join("-");
        joined[..joined.len().min(MAX_NAME_BYTES)].parse().ok()
    }

    /// `stem` with a random ending, to tell processes apart.
    pub fn unique(stem: &str) -> Self {
        let random = uuid::Uuid::new_v4().as_fields().0;
        let stem = &stem[..stem.floor_char_boundary(MAX_NAME_BYTES / 2)];
        Self::nearest(&format!("{stem}-{random:08x}")).expect("hexadecimal digits fit a name")
    }
}

impl FromStr for Name {
    type Err = Failure;

    fn from_str(text: &str) -> Result<Self, Failure> {
        if (1..=MAX_NAME_BYTES).contains(&text.len()) && text.chars().all(fits_name) {
            return Ok(Self(text.to_ascii_lowercase().into()));
        }
        Err(Failure::invalid(format!(
            "{} is not a name: use 1 to {MAX_NAME_BYTES} of a-z, 0-9, `_` and `-`",
            quoted(text)
        )))
    }
}

impl JobId {
    pub fn generate() -> Self {
        let mut buffer = uuid::Uuid::encode_buffer();
        Self(Arc::from(&*uuid::Uuid::now_v7().simple().encode_lower(&mut buffer)))
    }

    /// Whether it was generated so lately that no job with it can have been removed.
    pub fn is_newly_generated(&self) -> bool {
        let made = uuid::Uuid::try_parse(&self.0).ok().and_then(|id| id.get_timestamp());
        let made = made.and_then(|made| UNIX_EPOCH.checked_add(Duration::from_secs(made.to_unix().0)));
        made.is_some_and(|made| made.elapsed().is_ok_and(|age| age < RESULT_NOTICED))
    }
}

impl FromStr for JobId {
    type Err = Failure;

    fn from_str(text: &str) -> Result<Self, Failure> {
        let splits_subject = |c: char| matches!(c, '.' | '*' | '>') || c.is_whitespace() || c.is_control();
        if (1..=MAX_ID_BYTES).contains(&text.len()) && !text.contains(splits_subject) {
            return Ok(Self(text.into()));
        }
        Err(Failure::invalid(format!(
            "{} is not a job id: use 1 to {MAX_ID_BYTES} bytes without spaces, `.`, `*` or `>`",
            quoted(text)
        )))
    }
}

const DIGEST_PREFIX: &str = "sha256:";

impl Digest {
    pub fn of(bytes: &[u8]) -> Self {
        Self::from_hash(&Sha256::digest(bytes))
    }

    /// Hashes a file in constant memory. Blocks.
    pub fn of_file(path: &Path) -> io::Result<Self> {
        let mut file = std::fs::File::open(path)?;
        let (mut hasher, mut buffer) = (Sha256::new(), vec![0; 256 << 10]);
        loop {
            match io::Read::read(&mut file, &mut buffer)? {
                0 => return Ok(Self::from_hash(&hasher.finalize())),
                read => hasher.update(&buffer[..read]),
            }
        }
    }

    pub(crate) fn from_hash(hash: &[u8]) -> Self {
        Self(format!("{DIGEST_PREFIX}{}", hex::encode(hash)).into())
    }

    pub fn hex(&self) -> &str {
        &self.0[DIGEST_PREFIX.len()..]
    }

    /// Enough digits for a person to tell versions apart.
    pub fn short(&self) -> &str {
        &self.hex()[..12]
    }
}

impl FromStr for Digest {
    type Err = Failure;

    fn from_str(text: &str) -> Result<Self, Failure> {
        let mut hash = [0; 32];
        hex::decode_to_slice(text.strip_prefix(DIGEST_PREFIX).unwrap_or(text), &mut hash).map_err(|_| {
            Failure::invalid(format!("{} is not a digest: use `sha256:` and 64 hexadecimal digits", quoted(text)))
        })?;
        Ok(Self::from_hash(&hash))
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    #[test]
    fn default_names() {
        let nearest = |text| Name::nearest(text).map(|name| name.to_string());
        assert_eq!(nearest("all-MiniLM-L6-v2").as_deref(), Some("all-minilm-l6-v2"));
        assert_eq!(nearest("m-v1.5").as_deref(), Some("m-v1-5"));
        assert_eq!(nearest("模型"), None);
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..ProptestConfig::default() })]

        #[test]
        fn whatever_is_accepted_is_one_subject_token(text in "[a-zA-Zé.*> \t\r\n_$-]{0,6}") {
            let id = text.parse::<JobId>().ok().map(|id| id.to_string());
            let name = text.parse::<Name>().ok().map(|name| name.to_string());
            for token in [id, name, Some(Name::unique(&text).to_string())].into_iter().flatten() {
                prop_assert!(!token.is_empty() && !token.contains(['.', '*', '>', ' ', '\t', '\r', '\n']));
            }
        }
    }
}
