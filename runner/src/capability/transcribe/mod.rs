//! `transcribe`, with Whisper.

mod decoder;
mod options;
mod sampling;
mod whisper;

use std::collections::BTreeMap;
use std::sync::Arc;

use options::Options;
use ortyard_shared::Failure;
use ortyard_shared::capability::Input;
use ortyard_shared::capability::speak::wav_header;
use ortyard_shared::capability::transcribe::{self, SegmentChunk, TranscribeInput, Transcript, TranscriptFormat};
use ortyard_shared::frames::{LoadOrder, OutputKind, PathRules};
use ortyard_shared::model_source::ModelSource;
use whisper::{Heard, Hearing, Language, Whisper, seconds};

use super::text::TOKENIZER_FILE;
use super::{Capability, FileForm};
use crate::audio::RATE;
use crate::audio::decode::{Audio, check_start};
use crate::audio::windows::{Cutter, Window};
use crate::describe::{Candidate, Paths};
use crate::engine::{AddPart, Budget, Model, Outcome, Part, Size, Source};
use crate::files::Place;
use crate::session::Session;

const ONE: Size = Size { group: 0, length: 1 };
/// Windows that are decoded together read the decoder's weights once. Each has a large cache, so they are of
/// different jobs: a long recording is to need no more memory than a short one.
const WINDOWS_A_BATCH: usize = 4;

/// So much speech settles a job's language. Until then each window finds its own.
const TELLS_LANGUAGE: usize = RATE;

pub struct Transcriber {
    whisper: Whisper,
    rules: PathRules,
}

pub struct Request {
    format: TranscriptFormat,
    language: Option<String>,
    is_repeatable: bool,
}

pub struct Piece {
    window: Window,
    language: Language,
    finds_language: bool,
    /// In seconds: an earlier run has the segments up to here.
    known_until: f64,
}

pub enum Answer {
    Heard(Heard),
    End { samples: u64, damaged_packets: u64 },
}

fn parse(options: &Options, input: Input<'_>) -> Result<(TranscribeInput, Request), Failure> {
    let parsed = TranscribeInput::parse(input)?;
    check_start(&parsed, (parsed.path.is_none() && !input.is_live).then_some(input.body))?;
    let request = Request {
        format: TranscriptFormat::accepted(input.accept)?,
        language: options.language(parsed.language.as_deref())?,
        is_repeatable: parsed.path.is_none() && !input.is_live,
    };
    Ok((parsed, request))
}

/// A second of a tone that swells.
fn sample_audio() -> impl Iterator<Item = f32> {
    (0..RATE).map(|index| (index as f32 / 10.0).sin() * index as f32 / RATE as f32 / 2.0)
}

impl Capability for Transcriber {
    const NAME: &'static str = "transcribe";
    const FILE_FORM: FileForm = FileForm::Transcripts;
    const TAKES_LIVE: bool = true;

    type Options = Options;

    fn usual_graph(source: &dyn ModelSource, graphs: &[String]) -> anyhow::Result<Option<String>> {
        options::usual_graph(source, graphs)
    }

    fn recognises(candidate: &Candidate<'_>) -> anyhow::Result<bool> {
        options::recognises(candidate)
    }

    fn describe(candidate: &Candidate<'_>, paths: &mut Paths) -> anyhow::Result<Options> {
        Options::describe(candidate, paths)
    }

    fn check_files(_: &Options, paths: &Paths) -> Result<(), Failure> {
        whisper::read_tokenizer(&paths[TOKENIZER_FILE]).map(drop)
    }

    fn check(options: &Options, input: Input<'_>) -> Result<(), Failure> {
        parse(options, input).map(drop)
    }

    fn sample(_: &Options) -> Vec<u8> {
        let samples = sample_audio().flat_map(|sample| ((sample * 32767.0) as i16).to_le_bytes());
        wav_header(RATE as u32, Some(2 * RATE as u32)).into_iter().chain(samples).collect()
    }

    fn load(options: Options, order: &LoadOrder, session: Session) -> Result<Self, Failure> {
        Ok(Self { whisper: Whisper::load(options, order, session)?, rules: order.paths.clone() })
    }
}

impl Model for Transcriber {
    const STREAMS: bool = true;

    type Request = Request;
    type Piece = Piece;
    type Answer = Answer;

    fn budget(&self) -> Budget {
        Budget { cost: if self.whisper.options.batch { WINDOWS_A_BATCH } else { 0 }, padding: 0 }
    }

    fn sample_piece(&self) -> Result<(Size, Piece), Failure> {
        let window = Window { start: 0, samples: sample_audio().collect() };
        Ok((ONE, Piece { window, language: Arc::new(None.into()), finds_language: false, known_until: 0.0 }))
    }

    fn split(&self, input: Input<'_>) -> Result<(Request, Vec<Part<Self>>), Failure> {
        let (parsed, request) = parse(&self.whisper.options, input)?;
        let file = parsed.path.clone().map(|path| Place::of(path, &self.rules)?.open()).transpose()?;
        let earlier: Result<Vec<SegmentChunk>, _> =
            input.earlier.iter().map(|chunk| serde_json::from_slice(chunk)).collect();
        let earlier = earlier.map_err(|error| Failure::unavailable("read a stored chunk", error))?;
        let known_until = earlier.last().map_or(f64::MIN, |chunk| chunk.segment.end);
        let found = earlier.last().and_then(|chunk| self.whisper.options.language(chunk.language.as_deref()).ok()?);
        let (language, cutter) = (request.language.clone().or(found), Cutter::new(input.is_live));
        let read = move |_: &Self, source, add: &mut AddPart<'_, Self>| {
            let audio = Audio::open(&parsed, file.map_or(source, Source::File))?;
            read_windows(audio, cutter, language, known_until, add)
        };
        let earlier = earlier.into_iter().map(|chunk| {
            Part::Answered(Ok(Answer::Heard(Heard { segments: vec![chunk.segment], language: chunk.language })))
        });
        Ok((request, earlier.chain([Part::Read(Box::new(read))]).collect()))
    }

    fn run(&self, batch: &[&Piece]) -> Result<Vec<Answer>, Failure> {
        let hearings = batch.iter().map(|Piece { window, language, finds_language, .. }| Hearing {
            window,
            language,
            finds_language: *finds_language,
        });
        let answer = |(mut heard, piece): (Heard, &&Piece)| {
            heard.segments.retain(|segment| segment.start.midpoint(segment.end) > piece.known_until);
            heard.segments.iter_mut().for_each(|segment| segment.start = segment.start.max(piece.known_until));
            Answer::Heard(heard)
        };
        Ok(self.whisper.transcribe(&Vec::from_iter(hearings))?.into_iter().zip(batch).map(answer).collect())
    }

    fn may_be_cached(request: &Request) -> bool {
        request.is_repeatable
    }

    fn chunks(&self, _: &Request, _: usize, answers: &mut [Outcome<Self>]) -> Vec<Vec<u8>> {
        match answers.last() {
            Some(Ok(Answer::Heard(Heard { segments, language }))) => transcribe::chunks(segments, language.as_deref()),
            _ => Vec::new(),
        }
    }

    fn output(&self, request: &Request, answers: Vec<Outcome<Self>>) -> Result<(OutputKind, Vec<u8>), Failure> {
        let language = request.language.clone();
        let mut transcript =
            Transcript { text: String::new(), segments: Vec::new(), language, duration: 0.0, damaged_packets: None };
        let mut spoken = BTreeMap::<_, usize>::new();
        for answer in answers {
            match answer? {
                Answer::Heard(Heard { segments, language }) => {
                    *spoken.entry(language).or_default() +=
                        segments.iter().map(|segment| segment.text.len()).sum::<usize>();
                    transcript.segments.extend(segments);
                }
                Answer::End { samples, damaged_packets } => {
                    (transcript.duration, transcript.damaged_packets) =
                        (seconds(samples), Some(damaged_packets).filter(|count| *count > 0));
                }
            }
        }
        let most = spoken.into_iter().filter(|(_, bytes)| *bytes > 0).max_by_key(|(_, bytes)| *bytes);
        transcript.language = transcript.language.or(most.and_then(|(language, _)| language));
        transcript.text = transcribe::joined(&transcript.segments, transcript.language.as_deref());
        let kind = if request.format == TranscriptFormat::Json { OutputKind::Json } else { OutputKind::Binary };
        Ok((kind, request.format.write(&transcript)))
    }
}

fn read_windows(
    mut audio: Audio,
    mut cutter: Cutter,
    language: Option<String>,
    known_until: f64,
    add: &mut AddPart<'_, Transcriber>,
) -> Result<(), Failure> {
    let mut is_unknown = language.is_none();
    let language: Language = Arc::new(if is_unknown { Default::default() } else { language.into() });
    let mut add_window = |window: Window| match window.trimmed().filter(|window| seconds(window.end()) > known_until) {
        Some(window) => {
            let finds_language = window.last_speech(TELLS_LANGUAGE) > 0 && std::mem::take(&mut is_unknown);
            let language = if is_unknown { Arc::new(None.into()) } else { language.clone() };
            add(Part::ToRun(ONE, Piece { window, language, finds_language, known_until }))
        }
        // It is a part all the same, or nothing would stop a long silence from being read.
        None => add(Part::Answered(Ok(Answer::Heard(Heard::default())))),
    };
    while let Some(samples) = audio.read()? {
        cutter.push(&samples).into_iter().try_for_each(&mut add_window)?;
    }
    add_window(cutter.finish())?;
    add(Part::Answered(Ok(Answer::End { samples: audio.samples, damaged_packets: audio.damaged_packets() })))
}
