//! Chooses one window's tokens, greedily and by Whisper's grammar: a time, text, a time, and so on.

use std::ops::Range;

use super::options::Tokens;
use crate::audio::RATE;

const SAMPLES_A_STEP: usize = RATE / 50;
/// In steps: the first segment starts within a second.
const LATEST_START: u32 = 50;
/// Half of what the decoder can hold, as it was trained.
const MOST_TOKENS: usize = 224;
/// A segment that ends in so many tokens of repeats, and at least so many repeats, is a loop.
const LOOP_TOKENS: usize = 48;
const LOOP_REPEATS: usize = 4;

#[derive(Debug, PartialEq)]
pub struct Phrase {
    /// In samples from the window's start.
    pub time: Range<usize>,
    pub tokens: Vec<u32>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Stop {
    /// The model closed its last phrase, and said that there was no more.
    Finished,
    /// It began another phrase, and did not close it.
    Unfinished,
    Looped,
}

pub struct Sampler<'a> {
    tokens: &'a Tokens,
    window_samples: usize,
    /// A phrase that begins before this sample has speech in it.
    speech_until: usize,
    chosen: Vec<u32>,
    pub phrases: Vec<Phrase>,
    /// The phrase that has begun. It lasts to the end of the window.
    pub open: Option<Phrase>,
    pub stop: Option<Stop>,
    pub no_speech: f32,
    log_probability: f32,
}

fn log_sum_exp(logits: &[f32]) -> f32 {
    let most = logits.iter().copied().fold(f32::NEG_INFINITY, f32::max);
    most + logits.iter().map(|logit| logit - most).filter(|below| *below > -16.0).map(f32::exp).sum::<f32>().ln()
}

/// The likeliest of `among`, or the first of several.
pub fn best(logits: &[f32], among: impl Iterator<Item = u32>) -> Option<u32> {
    among.reduce(|best, token| if logits[token as usize] > logits[best as usize] { token } else { best })
}

impl<'a> Sampler<'a> {
    pub fn new(tokens: &'a Tokens, window_samples: usize, speech_until: usize) -> Self {
        Self {
            tokens,
            window_samples,
            speech_until,
            chosen: Vec::new(),
            phrases: Vec::new(),
            open: None,
            stop: None,
            no_speech: 0.0,
            log_probability: 0.0,
        }
    }

    /// From the logits that follow the start token.
    pub fn hear(&mut self, logits: &[f32]) {
        self.no_speech = (logits[self.tokens.no_speech() as usize] - log_sum_exp(logits)).exp();
    }

    pub fn mean_log_probability(&self) -> f32 {
        self.log_probability / self.chosen.len().max(1) as f32
    }

    pub fn choose(&mut self, logits: &[f32]) -> u32 {
        let Tokens { end, first_time, ref suppressed, .. } = *self.tokens;
        let (mut logits, all) = (logits.to_vec(), logits.len() as u32);
        let last_time = self.chosen.iter().rfind(|token| **token >= first_time);
        let (others, times) = match (last_time, &self.open) {
            (None, _) => (0..0, first_time..all.min(first_time + LATEST_START + 1)),
            (Some(&closed), None) => (end..end + 1, closed..all),
            // It would leave the last phrase to the next window, as if this one had been cut in the middle of it.
            (_, Some(open))
                if open.tokens.is_empty() && open.time.start < self.speech_until && !self.phrases.is_empty() =>
            {
                (0..end, all..all)
            }
            (_, Some(open)) if open.tokens.is_empty() => (0..end + 1, all..all),
            (Some(&begun), Some(_)) => (0..end + 1, begun + 1..all),
        };
        for token in suppressed.iter().filter(|token| **token < end) {
            logits[*token as usize] = f32::NEG_INFINITY;
        }
        let mass = |range: &Range<u32>| log_sum_exp(&logits[range.start as usize..range.end as usize]);
        // All times together are weighed against the best other token.
        let other = best(&logits, others.clone()).filter(|other| logits[*other as usize] >= mass(&times));
        let token = other.or(best(&logits, times.clone())).unwrap_or(end);
        self.log_probability += logits[token as usize] - log_sum_exp(&[mass(&others), mass(&times)]);
        self.take(token);
        token
    }

    fn take(&mut self, token: u32) {
        self.chosen.push(token);
        let time = token
            .checked_sub(self.tokens.first_time)
            .map(|steps| self.window_samples.min(steps as usize * SAMPLES_A_STEP));
        match (time, self.open.take()) {
            (Some(end), Some(open)) => self.phrases.push(Phrase { time: open.time.start..end, ..open }),
            // What it hears in the padding is made up.
            (Some(start), None) if start == self.window_samples => self.stop = Some(Stop::Finished),
            (Some(start), None) => self.open = Some(Phrase { time: start..self.window_samples, tokens: Vec::new() }),
            (None, Some(mut open)) if token != self.tokens.end => {
                open.tokens.push(token);
                if let Some(repeats) = repeats_at_end(&open.tokens) {
                    open.tokens.truncate(open.tokens.len() - repeats);
                    self.stop = Some(Stop::Looped);
                }
                self.open = Some(open);
            }
            (None, open) => {
                self.stop = Some(if open.is_some() { Stop::Unfinished } else { Stop::Finished });
                self.open = open;
            }
        }
        if self.chosen.len() >= MOST_TOKENS {
            self.stop.get_or_insert(if self.phrases.is_empty() { Stop::Looped } else { Stop::Unfinished });
        }
    }
}

/// How many tokens at the end only repeat those before them, if that is a loop.
fn repeats_at_end(tokens: &[u32]) -> Option<usize> {
    (1..=tokens.len() / LOOP_REPEATS).find_map(|period| {
        let same =
            tokens.iter().rev().zip(tokens.iter().rev().skip(period)).take_while(|(one, other)| one == other).count();
        (same + period >= LOOP_TOKENS.max(LOOP_REPEATS * period)).then_some(same)
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    const END: u32 = 10;
    const TIME: u32 = 20;

    /// Each wish gets a high logit, and the next token a lower one.
    fn sample(wishes: impl IntoIterator<Item = u32>) -> (Vec<Phrase>, Option<Phrase>, Option<Stop>) {
        let tokens = Tokens { start: 11, end: END, task: None, first_time: TIME, suppressed: vec![5] };
        let mut sampler = Sampler::new(&tokens, 100 * SAMPLES_A_STEP, 0);
        for wish in wishes {
            let mut logits = vec![-50.0; 200];
            logits[wish as usize..][..2].copy_from_slice(&[9.0, 4.0]);
            if sampler.stop.is_none() {
                sampler.choose(&logits);
            }
        }
        (sampler.phrases, sampler.open, sampler.stop)
    }

    fn phrase(steps: Range<usize>, tokens: &[u32]) -> Phrase {
        Phrase { time: steps.start * SAMPLES_A_STEP..steps.end * SAMPLES_A_STEP, tokens: tokens.to_vec() }
    }

    #[test]
    fn times_go_forward_and_stay_in_the_window() {
        let wishes = [TIME + 3, 1, 5, TIME + 3, TIME + 3, 2, TIME + 150, TIME + 150, 3];
        assert_eq!(sample(wishes), (vec![phrase(3..4, &[1, 6]), phrase(4..100, &[2])], None, Some(Stop::Finished)));
        assert_eq!(sample([TIME, 1, END]), (vec![], Some(phrase(0..100, &[1])), Some(Stop::Unfinished)));
    }

    #[test]
    fn a_loop_is_stopped_and_a_few_repeats_are_not() {
        let said = |times| [TIME, 7].into_iter().chain([1, 2, 3].repeat(times)).chain([TIME + 9, END]);
        assert_eq!(sample(said(1000)), (vec![], Some(phrase(0..100, &[7, 1, 2, 3])), Some(Stop::Looped)));
        assert_eq!(sample(said(10)).0[0].tokens.len(), 31);
    }
}
