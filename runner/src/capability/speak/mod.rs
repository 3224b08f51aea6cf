//! `speak`, with Piper's voices.

pub mod espeak;
mod options;
pub mod sentences;

use options::{Alphabet, INPUTS, Options, SPEAKER, VOICE_FILE};
use ortyard_shared::caller::json;
use ortyard_shared::capability::Input;
use ortyard_shared::capability::speak::{Sentence, SpeakInput, Spoken, wav_header};
use ortyard_shared::frames::{LoadOrder, OutputKind};
use ortyard_shared::limits::MAX_PHONEMES;
use ortyard_shared::{Code, Failure};

use super::text::SAMPLE_TEXT;
use super::text::config::read_decoded;
use super::{Capability, FileForm};
use crate::describe::{Candidate, Paths};
use crate::engine::{AddPart, Budget, Model, Outcome, Part, Size};
use crate::session::{Held, Session};

const ONE: Size = Size { group: 0, length: 1 };
/// Starting espeak-ng takes as long as reading several sentences. The first go in a small group, to be heard soon.
const FIRST_GROUP: usize = 2;
const GROUP: usize = 64;
/// Of one run, whose memory grows with their square. Only digits and symbols make so many of a sentence.
const MOST_PHONEME_BYTES: usize = 1200;
const PAUSE_SECONDS: f32 = 0.2;
/// The voices are quiet, so a sentence's peak is raised to this, unless there is next to nothing.
const PEAK: f32 = 0.95;
const LEAST_PEAK: f32 = 0.01;

pub struct Voice {
    options: Options,
    alphabet: Alphabet,
    session: Session,
}

pub struct Request {
    wants_wav: bool,
}

#[derive(Clone, Copy)]
struct Manner {
    speaker: Option<i64>,
    speed: f32,
}

pub struct Piece {
    text: String,
    phonemes: String,
    manner: Manner,
}

fn parse<'a>(options: &Options, input: Input<'a>) -> Result<(SpeakInput<'a>, Manner), Failure> {
    let parsed = SpeakInput::parse(input)?;
    let manner = Manner { speaker: options.speaker(parsed.speaker.as_deref())?, speed: parsed.speed.unwrap_or(1.0) };
    Ok((parsed, manner))
}

impl Capability for Voice {
    const NAME: &'static str = "speak";
    const FILE_FORM: FileForm = FileForm::Speech;
    const DIVISIBLE: bool = true;

    type Options = Options;

    fn recognises(candidate: &Candidate<'_>) -> anyhow::Result<bool> {
        options::recognises(candidate)
    }

    fn describe(candidate: &Candidate<'_>, paths: &mut Paths) -> anyhow::Result<Options> {
        Options::describe(candidate, paths)
    }

    fn check_programs(options: &Options) -> Result<(), Failure> {
        espeak::phonemes(&options.language, &["1, 2.".to_owned()]).map(drop)
    }

    fn check(options: &Options, input: Input<'_>) -> Result<(), Failure> {
        parse(options, input).map(drop)
    }

    fn sample(_: &Options) -> Vec<u8> {
        serde_json::json!({"text": SAMPLE_TEXT}).to_string().into()
    }

    fn load(options: Options, order: &LoadOrder, session: Session) -> Result<Self, Failure> {
        let read = || anyhow::Ok(serde_json::from_str(&read_decoded(order.folder.join(VOICE_FILE))?)?);
        let alphabet = read().map_err(|error| Failure::unavailable("read the voice's phonemes", error))?;
        Ok(Self { options, alphabet, session })
    }
}

impl Model for Voice {
    const STREAMS: bool = true;
    /// They keep the slots busy while espeak-ng runs.
    const AHEAD: usize = 4;

    type Request = Request;
    type Piece = Piece;
    type Answer = Sentence;

    fn budget(&self) -> Budget {
        Budget { cost: 0, padding: 0 }
    }

    fn sample_piece(&self) -> Result<(Size, Piece), Failure> {
        let phonemes = "həlˈəʊ.".to_owned();
        Ok((
            ONE,
            Piece {
                text: String::new(),
                phonemes,
                manner: Manner { speaker: self.options.speaker(None)?, speed: 1.0 },
            },
        ))
    }

    fn split(&self, input: Input<'_>) -> Result<(Request, Vec<Part<Self>>), Failure> {
        let (parsed, manner) = parse(&self.options, input)?;
        let rest = Vec::from_iter(sentences::of(&parsed.text).into_iter().skip(input.earlier.len()));
        let read = move |voice: &Self, _, add: &mut AddPart<'_, Self>| voice.read_sentences(&rest, manner, add);
        let stored =
            |chunk| serde_json::from_slice(chunk).map_err(|error| Failure::unavailable("read a stored chunk", error));
        let earlier = input.earlier.iter().map(|chunk| Part::Answered(stored(chunk)));
        Ok((Request { wants_wav: parsed.wav != Some(false) }, earlier.chain([Part::Read(Box::new(read))]).collect()))
    }

    fn run(&self, batch: &[&Piece]) -> Result<Vec<Sentence>, Failure> {
        batch.iter().map(|piece| self.speak(piece)).collect()
    }

    fn may_be_cached(_: &Request) -> bool {
        false
    }

    fn chunks(&self, request: &Request, _: usize, answers: &mut [Outcome<Self>]) -> Vec<Vec<u8>> {
        let Some(Ok(sentence)) = answers.last_mut() else { return Vec::new() };
        let chunk = json(sentence).into();
        if !request.wants_wav {
            sentence.audio = Vec::new();
        }
        vec![chunk]
    }

    fn output(&self, request: &Request, answers: Vec<Outcome<Self>>) -> Result<(OutputKind, Vec<u8>), Failure> {
        let sample_rate = self.options.sample_rate;
        if !request.wants_wav {
            return Ok((OutputKind::Json, json(&Spoken { sentences: answers.len(), sample_rate }).into()));
        }
        let bytes: usize = answers.iter().flatten().map(|sentence| sentence.audio.len()).sum();
        let mut wav = wav_header(sample_rate, bytes.try_into().ok());
        wav.reserve_exact(bytes);
        answers.into_iter().flatten().for_each(|sentence| wav.extend(sentence.audio));
        Ok((OutputKind::Binary, wav))
    }
}

impl Voice {
    fn read_sentences(&self, sentences: &[String], manner: Manner, add: &mut AddPart<'_, Self>) -> Result<(), Failure> {
        let ((first, later), mut count) = (sentences.split_at(sentences.len().min(FIRST_GROUP)), 0);
        for group in first.chunks(FIRST_GROUP).chain(later.chunks(GROUP)) {
            for (text, phonemes) in group.iter().cloned().zip(espeak::phonemes(&self.options.language, group)?) {
                count += phonemes.chars().count();
                if count > MAX_PHONEMES {
                    let message = format!("the text is over the limit of {MAX_PHONEMES} phonemes; split it");
                    return Err(Failure::new(Code::TooLarge, message));
                }
                add(Part::ToRun(ONE, Piece { text, phonemes, manner }))?;
            }
        }
        Ok(())
    }

    fn speak(&self, Piece { text, phonemes, manner }: &Piece) -> Result<Sentence, Failure> {
        let Options { sample_rate, scales, ref output, .. } = self.options;
        let [noise, length, length_noise] = scales.map(|scale| scale as f32);
        let scales = Held::new(&[3], vec![noise, length / manner.speed, length_noise])?;
        let (speaker, mut samples) =
            (manner.speaker.map(|number| Held::new(&[1], vec![number])).transpose()?, Vec::new());
        for phonemes in sentences::cut(phonemes, MOST_PHONEME_BYTES) {
            let ids = self.alphabet.ids(phonemes);
            let (length, ids) = (Held::new(&[1], vec![ids.len() as i64])?, Held::new(&[1, ids.len()], ids)?);
            let inputs = INPUTS
                .into_iter()
                .zip([&ids, &length, &scales])
                .chain(speaker.iter().map(|speaker| (SPEAKER, speaker)));
            samples.extend_from_slice(self.session.run_held(inputs, &[output])?[0].floats()?);
        }
        if !samples.iter().all(|sample| sample.is_finite()) {
            return Err(Failure::new(Code::ModelFailed, "the voice gave NaN or infinity"));
        }
        let gain = PEAK * f32::from(i16::MAX) / samples.iter().map(|sample| sample.abs()).fold(LEAST_PEAK, f32::max);
        // What has no sound, such as a row of dashes, has no pause either.
        let pause = if samples.is_empty() { 0 } else { (PAUSE_SECONDS / manner.speed * sample_rate as f32) as usize };
        samples.resize(samples.len() + pause, 0.0);
        let audio = samples.iter().flat_map(|sample| ((sample * gain).round() as i16).to_le_bytes()).collect();
        Ok(Sentence { text: text.clone(), sample_rate, audio })
    }
}
