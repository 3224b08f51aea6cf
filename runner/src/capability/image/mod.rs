//! `image`: a picture in, a picture out.

mod describe;
pub mod options;
mod patch;
pub(super) mod source;
mod target;
pub(super) mod tensors;
mod tiles;

use std::sync::{Arc, Mutex};

use bytes::Bytes;
use options::{ImageWishes, Options};
use ortyard_shared::Failure;
use ortyard_shared::caller::json;
use ortyard_shared::capability::Input;
use ortyard_shared::capability::image::{PathInput, WrittenFile};
use ortyard_shared::frames::{LoadOrder, OutputKind, PathRules};
use patch::{Frame, Piece};
use source::Reader;
use target::Target;

use super::{Capability, FileForm};
use crate::describe::{Candidate, Paths};
use crate::engine::{Budget, Model, Outcome, Part, Size};
use crate::files::Place;
use crate::picture::{Change, Depth, Document, FORMATS, Format, Picture, Plane, blame};
use crate::session::Session;

const ALONE: Size = Size { group: 0, length: 1 };

pub struct ImageModel {
    options: Options,
    session: Session,
    rules: PathRules,
}

pub enum Request {
    Skipped(WrittenFile),
    Run(Box<Work>),
}

pub struct Work {
    /// Taken when the output is made, so that its memory can go before the file's is needed.
    source: Mutex<Option<(Document, Arc<Frame>)>>,
    layer: Option<String>,
    format: Format,
    /// `None` if the picture goes back to the caller.
    target: Option<Target>,
}

/// Whether `model add` could take it as `image`, given what it would ask for.
pub fn is_possible(candidate: &Candidate<'_>) -> bool {
    describe::has_the_shape(candidate)
}

/// A small grey PNG.
pub(super) fn sample_picture() -> Vec<u8> {
    let plane = || Plane::of_floats([256, 256], Depth::U8, &vec![0.5; 256 * 256]);
    let change = Change { colour: vec![plane(), plane(), plane()], scale: 1, is_data: false };
    Document::of(Picture::plain(vec![plane().into()], None))
        .encode(None, change, Format::Png)
        .expect("it is a plain picture")
}

fn wanted_format(input: Input<'_>, job: Option<&PathInput>) -> Result<Option<Format>, Failure> {
    let accepted =
        input.accept.filter(|accept| accept.to_ascii_lowercase().starts_with("image/") && !accept.contains('*'));
    let (name, format) = match (job.and_then(|job| job.out.as_deref()), accepted) {
        (Some(out), _) => (out, Format::of_path(out)),
        (_, Some(accept)) => (accept, Format::of_media_type(accept)),
        _ => return Ok(None),
    };
    format.map(Some).ok_or_else(|| Failure::invalid(format!("{name:?} does not name {FORMATS}")))
}

fn parse(options: &Options, input: Input<'_>) -> Result<(Option<PathInput>, Option<Format>), Failure> {
    let job = source::parse(input)?;
    let has_mask = job.as_ref().is_some_and(|job| job.mask.is_some());
    let known: Vec<&String> = options.extras.iter().map(|extra| &extra.name).collect();
    let problem = match &job {
        _ if options.mask.is_some() && !has_mask => "this model inpaints; give `path`, `out` and `mask`".to_owned(),
        _ if options.mask.is_none() && has_mask => "this model takes no mask".to_owned(),
        Some(PathInput { out: None, .. }) => "give `out`, the path of the file to write".to_owned(),
        Some(PathInput { top: Some(_), .. }) => "`top` is for models that classify".to_owned(),
        Some(job) if !job.extras.keys().all(|name| known.contains(&name)) => {
            format!("this model's extra inputs are {known:?}")
        }
        _ => {
            job.iter().filter(|job| !job.is_range()).try_for_each(PathInput::check_no_output_is_an_input)?;
            return wanted_format(input, job.as_ref()).map(|format| (job, format));
        }
    };
    Err(Failure::invalid(problem))
}

impl Capability for ImageModel {
    const NAME: &'static str = "image";
    const FILE_FORM: FileForm = FileForm::Pictures;

    type Options = Options;

    fn recognises(candidate: &Candidate<'_>) -> anyhow::Result<bool> {
        Ok(candidate.wishes.image != ImageWishes::default() || describe::describe(candidate).is_ok())
    }

    fn describe(candidate: &Candidate<'_>, _: &mut Paths) -> anyhow::Result<Options> {
        candidate.wishes.check_not_for_texts()?;
        describe::describe(candidate)
    }

    fn check(options: &Options, input: Input<'_>) -> Result<(), Failure> {
        parse(options, input).map(drop)
    }

    fn sample(_: &Options) -> Vec<u8> {
        sample_picture()
    }

    fn load(options: Options, order: &LoadOrder, session: Session) -> Result<Self, Failure> {
        Ok(Self { options, session, rules: order.paths.clone() })
    }
}

impl ImageModel {
    fn frame(
        &self,
        document: &mut Document,
        picture: Picture,
        reader: Option<&Reader<'_>>,
        format: Format,
    ) -> Result<Frame, Failure> {
        let mut extras = Vec::new();
        for name in self.options.extras.iter().map(|extra| &extra.name) {
            let given = reader.and_then(|reader| reader.job.extras.get(name)).cloned().unwrap_or_default();
            let extra = match reader.zip(given.path) {
                Some((reader, path)) => reader.read(&path, given.layer.as_deref())?.1,
                None => document.picture(Some(given.layer.as_deref().unwrap_or(name))).map_err(|error| {
                    blame(&format!("find the model's input `{name}`, for which see --extra and --extra-layer"), error)
                })?,
            };
            extras.push(source::aligned(extra, &picture, name)?);
        }
        let mask = reader.and_then(|reader| Some(reader.read(reader.job.mask.as_ref()?, None))).transpose()?;
        let mask = mask
            .map(|(_, mask)| source::aligned(mask, &picture, "mask").map(|mask| source::weights(&mask)))
            .transpose()?;
        // On the way to another format, values are rounded once, at the end.
        let is_plain = format == document.format
            && !self.options.makes_data()
            && picture.colour.iter().all(|plane| plane.depth == picture.colour[0].depth);
        let depth = if is_plain { picture.colour[0].depth } else { Depth::F32 };
        Ok(Frame::new(&self.options, picture, mask, extras, depth))
    }

    fn pieces(&self, frame: &Arc<Frame>) -> Vec<Piece> {
        let colours = frame.picture.colour.len();
        let passes: Vec<_> = (0..colours)
            .step_by(self.options.input.channels)
            .map(|first| first..colours.min(first + self.options.input.channels))
            .collect();
        let cuts = tiles::cuts(&self.options, frame.picture.size(), frame.mask.as_ref());
        cuts.into_iter()
            .flat_map(|cut| {
                passes.iter().map(move |colours| Piece { frame: frame.clone(), cut, colours: colours.clone() })
            })
            .collect()
    }
}

impl Model for ImageModel {
    const READS_FILES: bool = true;

    type Request = Request;
    type Piece = Piece;
    type Answer = ();

    fn budget(&self) -> Budget {
        Budget { cost: 0, padding: 0 }
    }

    fn sample_piece(&self) -> Result<(Size, Piece), Failure> {
        let grey = Plane::of_floats([1, 1], Depth::F32, &[0.5]);
        let picture = Picture::plain(vec![grey.clone().into(); 3], None);
        let (mask, extras) =
            (self.options.mask.as_ref().map(|_| grey), vec![picture.clone(); self.options.extras.len()]);
        Ok((ALONE, self.pieces(&Arc::new(Frame::new(&self.options, picture, mask, extras, Depth::F32))).remove(0)))
    }

    fn split(&self, input: Input<'_>) -> Result<(Request, Vec<Part<Self>>), Failure> {
        let (job, format) = parse(&self.options, input)?;
        let target = |job: &PathInput| {
            let place = Place::of(job.numbered(job.out.as_deref().unwrap_or_default()), &self.rules)?;
            Ok(Target {
                place,
                overwrite: job.overwrite,
                skips_existing: job.skip_existing,
                is_repeat: input.is_repeat,
            })
        };
        let target = job.as_ref().map(target).transpose()?;
        let reader = job.as_ref().map(|job| Reader {
            job,
            rules: &self.rules,
            output: target.as_ref().map(|target| &target.place),
        });
        let layer = job.as_ref().and_then(|job| job.layer.clone());
        let (mut document, picture) = match reader.as_ref().zip(target.as_ref()) {
            Some((reader, target)) => {
                reader.job.inputs().try_for_each(|path| reader.place(path).map(drop))?;
                if let Some(skipped) = target.look()? {
                    return Ok((Request::Skipped(skipped), Vec::new()));
                }
                reader.read(&reader.job.path, layer.as_deref())?
            }
            None => source::decode(Bytes::copy_from_slice(input.body), None, "the picture")?,
        };
        document.check_scaled(self.options.scale)?;
        let format = format.unwrap_or(document.format);
        let frame = Arc::new(self.frame(&mut document, picture, reader.as_ref(), format)?);
        let parts = self.pieces(&frame).into_iter().map(|piece| Part::ToRun(ALONE, piece)).collect();
        Ok((Request::Run(Box::new(Work { source: Mutex::new(Some((document, frame))), layer, format, target })), parts))
    }

    fn run(&self, pieces: &[&Piece]) -> Result<Vec<()>, Failure> {
        pieces.iter().map(|piece| piece.run(&self.options, &self.session)).collect()
    }

    fn may_be_cached(_: &Request) -> bool {
        false
    }

    fn output(&self, request: &Request, pieces: Vec<Outcome<Self>>) -> Result<(OutputKind, Vec<u8>), Failure> {
        let Work { source, layer, format, target } = match request {
            Request::Skipped(file) => return Ok((OutputKind::Json, json(file).into())),
            Request::Run(work) => &**work,
        };
        let (document, frame) = source.lock().expect("a panic ends the runner").take().expect("a job has one output");
        pieces.into_iter().collect::<Result<(), _>>()?;
        let change =
            Change { colour: frame.take_output(), scale: self.options.scale, is_data: self.options.makes_data() };
        drop(frame);
        let file =
            document.encode(layer.as_deref(), change, *format).map_err(|error| blame("write the picture", error))?;
        match target {
            Some(target) => Ok((OutputKind::Json, json(&target.write(file, layer.as_deref())?).into())),
            None => Ok((OutputKind::Binary, file)),
        }
    }
}
