//! Turns windows of audio into timed segments.

use std::path::Path;
use std::sync::{Arc, OnceLock};

use ortyard_shared::capability::transcribe::Segment;
use ortyard_shared::frames::LoadOrder;
use ortyard_shared::{Code, Failure};
use tokenizers::Tokenizer;

use super::decoder::Decoder;
use super::options::{DECODER_FILE, ENCODED, FEATURES, Options};
use super::sampling::{Phrase, Sampler, Stop, best};
use crate::audio::RATE;
use crate::audio::mel::{FRAMES, LogMel};
use crate::audio::windows::Window;
use crate::capability::text::TOKENIZER_FILE;
use crate::session::{Held, Session};

/// Whisper's own test for silence: it says so, and is unsure of its text.
const NO_SPEECH: f32 = 0.6;
const UNSURE: f32 = -1.0;
/// In samples. It is sure of the word that it makes of a click or a cough.
const BRIEF: usize = RATE * 3 / 5;
/// In samples: how much speech after the last phrase is worth another run, by whether the model saw it coming.
const LEFT_UNFINISHED: usize = RATE / 10;
const LEFT_UNNOTICED: usize = RATE * 3 / 4;
/// A longer stretch on which the model loops is tried again in halves.
const LEAST_TO_HALVE: usize = 4 * RATE;

/// A job's language, once it is known. `None` in it leaves each window to find its own.
pub type Language = Arc<OnceLock<Option<String>>>;

pub struct Whisper {
    pub options: Options,
    mel: LogMel,
    encoder: Session,
    decoder: Decoder,
    tokenizer: Tokenizer,
}

/// A window, and how it comes by its language.
#[derive(Clone, Copy)]
pub struct Hearing<'a> {
    pub window: &'a Window,
    pub language: &'a Language,
    /// It is the first of its job, and the others wait for what it finds.
    pub finds_language: bool,
}

#[derive(Default)]
pub struct Heard {
    pub segments: Vec<Segment>,
    pub language: Option<String>,
}

pub fn read_tokenizer(path: &Path) -> Result<Tokenizer, Failure> {
    Tokenizer::from_file(path)
        .map_err(|error| Failure::new(Code::ModelFailed, format!("{TOKENIZER_FILE} cannot be read: {error}")))
}

pub fn seconds(samples: u64) -> f64 {
    (samples as f64 * 1000.0 / RATE as f64).round() / 1000.0
}

impl Whisper {
    pub fn load(options: Options, order: &LoadOrder, encoder: Session) -> Result<Self, Failure> {
        Ok(Self {
            mel: LogMel::new(options.bands),
            decoder: Decoder::new(encoder.load_beside(order, DECODER_FILE)?, &options),
            tokenizer: read_tokenizer(&order.folder.join(TOKENIZER_FILE))?,
            encoder,
            options,
        })
    }

    pub fn transcribe(&self, batch: &[Hearing<'_>]) -> Result<Vec<Heard>, Failure> {
        let decoded = self.decode(batch);
        // Whatever has happened, nobody is left waiting.
        batch.iter().filter(|hearing| hearing.finds_language).for_each(|hearing| _ = hearing.language.set(None));
        let finish = |(hearing, (sampler, language)): (&Hearing<'_>, (_, Option<String>))| {
            Ok(Heard { segments: self.finish(hearing.window, sampler, &Arc::new(language.clone().into()))?, language })
        };
        batch.iter().zip(decoded?).map(finish).collect()
    }

    fn decode(&self, batch: &[Hearing<'_>]) -> Result<Vec<(Sampler<'_>, Option<String>)>, Failure> {
        let Options { tokens, languages, bands, .. } = &self.options;
        // One at a time: a batch would be no quicker, and its attention takes much memory.
        let encode = |hearing: &Hearing<'_>| {
            let features = Held::new(&[1, *bands, FRAMES], self.mel.of(&hearing.window.samples))?;
            Ok(self.encoder.run_held([(FEATURES, &features)], &[ENCODED])?.remove(0))
        };
        let mut rows = self.decoder.begin(batch.iter().map(encode).collect::<Result<_, Failure>>()?)?;
        let coded = || languages.iter().zip(tokens.languages());
        let mut samplers = Vec::from_iter(batch.iter().map(|hearing| {
            Sampler::new(tokens, hearing.window.samples.len(), hearing.window.last_speech(LEFT_UNNOTICED))
        }));
        let (mut next, mut heard) = (vec![tokens.start; batch.len()], vec![None; batch.len()]);
        self.decoder.step(&mut rows, &next.clone(), |row, logits| {
            samplers[row].hear(logits);
            let likeliest = best(logits, tokens.languages().take(languages.len()));
            heard[row] = coded().find(|(_, token)| Some(*token) == likeliest).map(|(code, _)| code.clone());
            if batch[row].finds_language {
                _ = batch[row].language.set(heard[row].clone().filter(|_| samplers[row].no_speech < NO_SPEECH));
            }
            if tokens.task.is_none() {
                next[row] = samplers[row].choose(logits);
            }
        })?;
        for (hearing, heard) in batch.iter().zip(&mut heard) {
            *heard = hearing.language.wait().clone().or(heard.take());
        }
        if let Some(task) = tokens.task {
            let token_of = |language| coded().find(|(code, _)| *code == language).map(|(_, token)| token);
            let named = Vec::from_iter(heard.iter().flatten().filter_map(token_of));
            self.decoder.step(&mut rows, &named, |_, _| {})?;
            next.fill(task);
        }
        // A row that has stopped goes on in vain, which costs less than a copy of the others' caches.
        while samplers.iter().any(|sampler| sampler.stop.is_none()) {
            self.decoder.step(&mut rows, &next.clone(), |row, logits| {
                if samplers[row].stop.is_none() {
                    next[row] = samplers[row].choose(logits);
                }
            })?;
        }
        Ok(samplers.into_iter().zip(heard).collect())
    }

    /// Runs what the model has left of the window again, on its own.
    fn finish(&self, window: &Window, sampler: Sampler<'_>, language: &Language) -> Result<Vec<Segment>, Failure> {
        let is_noise = window.is_steady() || window.last_speech(BRIEF) == 0;
        if sampler.no_speech > NO_SPEECH && (sampler.mean_log_probability() < UNSURE || is_noise) {
            return Ok(Vec::new());
        }
        let Sampler { phrases, open, stop, .. } = sampler;
        let reached = phrases.last().map_or(0, |phrase| phrase.time.end);
        let (rest, is_loop) =
            (window.part(window.pause_near(reached)..window.samples.len()), stop == Some(Stop::Looped));
        let least_left = if stop == Some(Stop::Finished) { LEFT_UNNOTICED } else { LEFT_UNFINISHED };
        let (again, last) = match reached {
            0 if is_loop && rest.samples.len() > LEAST_TO_HALVE => (rest.halves().to_vec(), None),
            0 => (Vec::new(), open),
            _ => (Vec::from_iter((reached < window.last_speech(least_left)).then_some(rest)), None),
        };
        let phrases = phrases.into_iter().map(|phrase| (phrase, false)).chain(last.map(|phrase| (phrase, is_loop)));
        let mut segments: Vec<_> =
            phrases.map(|(phrase, looped)| self.segment(window, phrase, looped)).collect::<Result<_, _>>()?;
        segments.retain(|segment| !segment.text.is_empty());
        for window in again.iter().filter_map(Window::trimmed) {
            tracing::debug!(
                ?stop,
                from = seconds(window.start),
                to = seconds(window.end()),
                "running the rest of a window"
            );
            let later =
                self.transcribe(&[Hearing { window: &window, language, finds_language: false }])?.remove(0).segments;
            if let Some((last, next)) = segments.last_mut().zip(later.first()) {
                last.end = last.end.min(next.start).max(last.start);
            }
            segments.extend(later);
        }
        Ok(segments)
    }

    fn segment(&self, window: &Window, Phrase { time, tokens }: Phrase, looped: bool) -> Result<Segment, Failure> {
        let text =
            self.tokenizer.decode(&tokens, true).map_err(|error| Failure::new(Code::ModelFailed, error.to_string()))?;
        let [start, end] = [time.start, time.end].map(|samples| seconds(window.start + samples as u64));
        Ok(Segment { start, end, text: text.trim().to_owned(), looped })
    }
}
