//! What the engine needs of a loaded model.

use ortyard_shared::Failure;
use ortyard_shared::capability::Input;
use ortyard_shared::frames::OutputKind;

use super::pool::{Budget, Size};
use super::source::Source;

/// A job is cut into pieces, pieces of any jobs run together, and their answers make the output.
pub trait Model: Sized + Send + Sync + 'static {
    /// However small its input, a job may take long to split.
    const READS_FILES: bool = false;
    /// Its jobs are long, and their parts come from a [`Part::Read`]. A part that fails ends its job, and a job
    /// that runs again goes on from its [`Input::earlier`] chunks.
    const STREAMS: bool = false;
    /// How many pieces of such a job may wait for a slot, and so share a batch.
    const AHEAD: usize = 1;

    /// What the output of a job depends on besides its answers.
    type Request: Send;
    type Piece: Send;
    type Answer: Send;

    /// What suits a CPU. A cost of 0 runs each piece alone on any device.
    fn budget(&self) -> Budget;

    /// A made-up piece of ordinary size, to warm up and to time batches with.
    fn sample_piece(&self) -> Result<(Size, Self::Piece), Failure>;

    fn split(&self, input: Input<'_>) -> Result<(Self::Request, Vec<Part<Self>>), Failure>;

    /// One answer for each piece. A batch that fails is tried again in halves.
    fn run(&self, pieces: &[&Self::Piece]) -> Result<Vec<Self::Answer>, Failure>;

    /// Whether this answer fails its part alone. A job with such a part is not cached.
    fn is_failure(_answer: &Self::Answer) -> bool {
        false
    }

    /// Not if it names a file, which may change.
    fn may_be_cached(_request: &Self::Request) -> bool {
        true
    }

    /// The JSON of the chunks that the last of `answers` completes. `answers` begin with the job's first part, and
    /// `made` chunks came before.
    fn chunks(&self, _request: &Self::Request, _made: usize, _answers: &mut [Outcome<Self>]) -> Vec<Vec<u8>> {
        Vec::new()
    }

    fn output(&self, request: &Self::Request, answers: Vec<Outcome<Self>>) -> Result<(OutputKind, Vec<u8>), Failure>;
}

pub type Outcome<M> = Result<<M as Model>::Answer, Failure>;

pub enum Part<M: Model> {
    ToRun(Size, M::Piece),
    /// Needs no run, as a refused text does not.
    Answered(Outcome<M>),
    /// Makes all further parts. Those before it have to be answered.
    Read(Reader<M>),
}

/// It may block, and is to stop when its last argument, which takes the parts, fails.
pub type Reader<M> = Box<dyn FnOnce(&M, Source, &mut AddPart<'_, M>) -> Result<(), Failure> + Send>;
pub type AddPart<'a, M> = dyn FnMut(Part<M>) -> Result<(), Failure> + 'a;
