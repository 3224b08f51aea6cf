//! `classify` with a model that reads pictures.

use std::num::NonZeroUsize;

use anyhow::{Context, ensure};
use bytes::Bytes;
use ortyard_shared::caller::json;
use ortyard_shared::capability::Input;
use ortyard_shared::capability::image::PathInput;
use ortyard_shared::capability::scoring::{Classified, ClassifyOutput};
use ortyard_shared::capability::tensor::{Datatype, TensorSpec};
use ortyard_shared::capability::text::Item;
use ortyard_shared::frames::{LoadOrder, OutputKind, PathRules};
use ortyard_shared::{Code, Failure};
use serde::{Deserialize, Serialize};

use super::Scores;
use crate::capability::image::options::{ImageWishes, Layout, Port};
use crate::capability::image::source::{self, Reader};
use crate::capability::image::{sample_picture, tensors};
use crate::capability::preprocessor::{self, Preparation, Preprocessor};
use crate::capability::text::config::read_json;
use crate::capability::{Capability, FileForm};
use crate::describe::{Candidate, Paths};
use crate::engine::{Budget, Model, Outcome, Part, Size};
use crate::session::Session;

/// As the pipeline of `transformers` gives.
const USUAL_TOP: usize = 5;
const ONE: Size = Size { group: 0, length: 1 };

#[derive(Serialize, Deserialize)]
pub struct Options {
    labels: Vec<String>,
    scores: Scores,
    picture: Preparation,
    batch: bool,
    input: Port,
    output: String,
}

pub struct PictureClassifier {
    options: Options,
    session: Session,
    rules: PathRules,
}

pub struct Request {
    top: usize,
    is_by_path: bool,
}

fn pixels<'a>(candidate: &'a Candidate<'_>) -> Option<&'a TensorSpec> {
    let mut needed = candidate.graph.signature.inputs.iter().filter(|spec| !spec.optional);
    let fits = |spec: &&TensorSpec| {
        matches!(spec.shape.as_deref(), Some([..=1, 3 | -1, _, _]))
            && matches!(spec.datatype, Datatype::Fp32 | Datatype::Fp16)
    };
    needed.next().filter(fits).filter(|_| needed.next().is_none())
}

fn parse(input: Input<'_>) -> Result<Option<PathInput>, Failure> {
    match source::parse(input)? {
        Some(job)
            if job.out.is_some()
                || job.mask.is_some()
                || !job.extras.is_empty()
                || job.overwrite
                || job.skip_existing =>
        {
            Err(Failure::invalid(
                "this model gives labels and writes no file; it takes `path`, `layer`, `frames` and `top`",
            ))
        }
        job => Ok(job),
    }
}

impl Capability for PictureClassifier {
    const NAME: &'static str = "classify";
    const FILE_FORM: FileForm = FileForm::Bodies;

    type Options = Options;

    fn owns(options: &serde_json::Value) -> bool {
        options.get("picture").is_some()
    }

    fn recognises(candidate: &Candidate<'_>) -> anyhow::Result<bool> {
        if pixels(candidate).is_none()
            || super::logits_output(candidate, &read_json(candidate.source, "config.json")?).is_none()
        {
            return Ok(false);
        }
        Ok(candidate.wishes.capability.is_some()
            || Preprocessor::read(candidate.source)?.is_some_and(|found| found.preparation().is_ok()))
    }

    fn describe(candidate: &Candidate<'_>, _: &mut Paths) -> anyhow::Result<Options> {
        candidate.wishes.check_not_for_texts()?;
        ensure!(
            candidate.wishes.image == ImageWishes::default(),
            "a classifier's pictures are prepared as its {} says",
            preprocessor::FILE
        );
        let config = read_json(candidate.source, "config.json")?;
        let (spec, (output, count)) = pixels(candidate)
            .zip(super::logits_output(candidate, &config))
            .context("the graph does not give logits for a picture")?;
        let preprocessor = Preprocessor::read(candidate.source)?;
        let picture = preprocessor
            .with_context(|| format!("a model that classifies pictures needs a {}", preprocessor::FILE))?
            .preparation()?;
        let shape = spec.shape.as_deref().unwrap_or_default();
        let fits = |side: i64, wanted: usize| side < 0 || side == wanted as i64;
        ensure!(
            fits(shape[2], picture.crop.height) && fits(shape[3], picture.crop.width),
            "{} makes another size than {spec}",
            preprocessor::FILE
        );
        Ok(Options {
            labels: super::labels(&config, count)?,
            scores: Scores::of_classifier(&config, count),
            picture,
            batch: shape[0] < 0 && !candidate.graph.shares_scales,
            input: Port { name: spec.name.clone(), datatype: spec.datatype, channels: 3 },
            output: output.name.clone(),
        })
    }

    fn check(_: &Options, input: Input<'_>) -> Result<(), Failure> {
        parse(input).map(drop)
    }

    fn sample(_: &Options) -> Vec<u8> {
        sample_picture()
    }

    fn load(options: Options, order: &LoadOrder, session: Session) -> Result<Self, Failure> {
        Ok(Self { options, session, rules: order.paths.clone() })
    }
}

impl Model for PictureClassifier {
    const READS_FILES: bool = true;

    type Request = Request;
    /// Red, green and blue.
    type Piece = Vec<f32>;
    /// Logits.
    type Answer = Vec<f32>;

    fn budget(&self) -> Budget {
        Budget { cost: self.options.batch.into(), padding: 0 }
    }

    fn sample_piece(&self) -> Result<(Size, Self::Piece), Failure> {
        Ok((ONE, vec![0.0; 3 * self.options.picture.crop.size().iter().product::<usize>()]))
    }

    fn split(&self, input: Input<'_>) -> Result<(Request, Vec<Part<Self>>), Failure> {
        let job = parse(input)?;
        let (_, picture) = match &job {
            Some(job) => Reader { job, rules: &self.rules, output: None }.read(&job.path, job.layer.as_deref())?,
            None => source::decode(Bytes::copy_from_slice(input.body), None, "the picture")?,
        };
        let request = Request {
            is_by_path: job.is_some(),
            top: job.and_then(|job| job.top).map_or(USUAL_TOP, NonZeroUsize::get),
        };
        Ok((request, vec![Part::ToRun(ONE, self.options.picture.apply(picture)?)]))
    }

    fn run(&self, batch: &[&Self::Piece]) -> Result<Vec<Vec<f32>>, Failure> {
        let Options { input, output, picture, labels, .. } = &self.options;
        let mut pixels = tensors::tensor(
            input,
            Layout::Nchw,
            picture.crop.size(),
            batch.iter().flat_map(|piece| piece.iter().copied()).collect(),
        );
        pixels.shape[..2].copy_from_slice(&[batch.len(), 3]);
        let (shape, values) =
            self.session.run_floats(&[pixels], output, |logits| (logits.shape, logits.values.into_owned()))?;
        if shape != [batch.len(), labels.len()] || !values.iter().all(|value| value.is_finite()) {
            return Err(Failure::new(
                Code::ModelFailed,
                format!("the model did not give {} finite logits", labels.len()),
            ));
        }
        Ok(values.chunks(labels.len()).map(Vec::from).collect())
    }

    fn may_be_cached(request: &Request) -> bool {
        !request.is_by_path
    }

    fn output(&self, request: &Request, mut answers: Vec<Outcome<Self>>) -> Result<(OutputKind, Vec<u8>), Failure> {
        let mut labels = self.options.scores.best_first(&self.options.labels, &answers.remove(0)?);
        labels.truncate(request.top);
        let output =
            ClassifyOutput { items: vec![Item::Answered(Classified { labels, truncated: false })], echo: None };
        Ok((OutputKind::Json, json(&output).into()))
    }
}
