//! Whisper's decoder with its key-value cache, a token at a time for several windows.

use ortyard_shared::{Code, Failure};

use super::options::Options;
use crate::session::{Held, Session};

pub const IDS: &str = "input_ids";
pub const HIDDEN: &str = "encoder_hidden_states";
pub const USES_CACHE: &str = "use_cache_branch";
pub const CACHE_POSITION: &str = "cache_position";
const LOGITS: &str = "logits";

pub fn cache_names(stem: &str, kind: &str, layers: usize) -> impl Iterator<Item = String> {
    (0..layers).flat_map(move |layer| ["key", "value"].map(|part| format!("{stem}.{layer}.{kind}.{part}")))
}

pub struct Decoder {
    session: Session,
    /// Each list has the tokens' own cache first, and then the audio's.
    past: Vec<String>,
    present: Vec<String>,
    empty_cache: [usize; 3],
    takes_position: bool,
    least_logits: usize,
}

/// The windows that are being decoded, all at the same token.
pub struct Rows {
    hidden: Held,
    cache: Vec<Held>,
    position: i64,
}

impl Decoder {
    pub fn new(session: Session, options: &Options) -> Self {
        let names =
            |stem| ["decoder", "encoder"].iter().flat_map(|kind| cache_names(stem, kind, options.layers)).collect();
        Self {
            session,
            past: names("past_key_values"),
            present: names("present"),
            empty_cache: [options.heads, 0, options.head_width],
            takes_position: options.takes_position,
            least_logits: options.tokens.first_time as usize + 1,
        }
    }

    pub fn begin(&self, encoded: Vec<Held>) -> Result<Rows, Failure> {
        let shape = [&[encoded.len()], &self.empty_cache[..]].concat();
        let cache = self.past.iter().map(|_| Held::new::<f32>(&shape, Vec::new())).collect::<Result<_, _>>()?;
        Ok(Rows { hidden: Held::stacked(encoded)?, cache, position: 0 })
    }

    /// Gives each row its next token, and `read` each row's logits for the one after.
    pub fn step(&self, rows: &mut Rows, tokens: &[u32], mut read: impl FnMut(usize, &[f32])) -> Result<(), Failure> {
        let is_first = rows.position == 0;
        let ids = Held::new(&[tokens.len(), 1], tokens.iter().copied().map(i64::from).collect())?;
        let (uses_cache, position) = (Held::new(&[1], vec![!is_first])?, Held::new(&[1], vec![rows.position])?);
        let inputs = [(IDS, &ids), (HIDDEN, &rows.hidden), (USES_CACHE, &uses_cache)].into_iter();
        let inputs = inputs.chain(self.takes_position.then_some((CACHE_POSITION, &position)));
        // The audio's cache is made once.
        let changed = &self.present[..if is_first { self.present.len() } else { self.present.len() / 2 }];
        let outputs = Vec::from_iter(changed.iter().map(String::as_str).chain([LOGITS]));
        let mut outputs =
            self.session.run_held(inputs.chain(self.past.iter().map(String::as_str).zip(&rows.cache)), &outputs)?;
        let logits = outputs.pop().expect("they were asked for");
        rows.cache.splice(..outputs.len(), outputs);
        rows.position += 1;
        let logits = logits.floats()?;
        if logits.len() < tokens.len() * self.least_logits || !logits.iter().all(|logit| *logit < f32::INFINITY) {
            return Err(Failure::new(
                Code::ModelFailed,
                "the model did not give a finite logit for each of its tokens",
            ));
        }
        logits.chunks_exact(logits.len() / tokens.len()).enumerate().for_each(|(row, logits)| read(row, logits));
        Ok(())
    }
}
