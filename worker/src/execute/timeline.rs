//! When each stage of one try of a job began, and the spans and counts made of that.

use ortyard_shared::Code;
use ortyard_shared::Name;
use ortyard_shared::clock::Timestamp;
use ortyard_shared::frames::Stages;
use ortyard_shared::job::JobSpec;
use ortyard_shared::lane::Lane;
use ortyard_shared::tally::{Stage, Tally};
use ortyard_shared::trace::{Context, Service, Span, SpanKind};

use crate::models::LoadTimes;

pub struct Timeline {
    queued: Timestamp,
    began: Timestamp,
    /// When the job stopped waiting for its model, if it had to, and how that load went.
    pub loaded: Option<(Timestamp, Option<LoadTimes>)>,
    pub in_runner: Option<Stages>,
    /// The try's own, and its parent.
    span: Option<Box<(Span, Context)>>,
}

/// Each try of a job has one, beside those of the others.
pub fn span_of_try(parent: Context, lane: &Lane, job: &JobSpec, worker: Option<&Name>, began: Timestamp) -> Span {
    let span = parent.span(Service::Worker, format!("process {}", lane.model), began).kind(SpanKind::Consumer);
    let span = span
        .of_job(&job.id)
        .of_model(&lane.model)
        .with("messaging.system", "nats")
        .with("messaging.operation.name", "process");
    worker.into_iter().fold(span, Span::on_worker)
}

impl Timeline {
    pub fn begin(lane: &Lane, job: &JobSpec, worker: &Name, queued: Timestamp) -> Self {
        let began = Timestamp::now();
        let span = job.traced().map(|parent| Box::new((span_of_try(parent, lane, job, Some(worker), began), parent)));
        Self { queued, began, loaded: None, in_runner: None, span }
    }

    pub fn context(&self) -> Option<Context> {
        self.span.as_deref().map(|(span, _)| span.own)
    }

    /// A job waits for a slot twice, to be read and to be run, so that wait has the reading within it.
    fn stages(&self) -> impl Iterator<Item = (Stage, Service, &'static str, [Timestamp; 2])> + use<> {
        let ready = self.loaded.map_or(self.began, |(at, _)| at);
        let in_runner = self.in_runner.map(|Stages { read, run, done }| {
            [
                (Stage::Slot, Service::Worker, "slot wait", [ready, run[0]]),
                (Stage::Preprocess, Service::Runner, "preprocess", read),
                (Stage::Inference, Service::Runner, "inference", run),
                (Stage::Postprocess, Service::Runner, "postprocess", [run[1], done]),
            ]
        });
        in_runner.into_iter().flatten()
    }

    pub fn count(&self, tally: &mut Tally) {
        tally.took(Stage::Queue, self.began.since(self.queued));
        self.loaded.iter().for_each(|(ready, _)| tally.took(Stage::Load, ready.since(self.began)));
        self.stages().for_each(|(stage, _, _, [from, to])| tally.took(stage, to.since(from)));
    }

    /// The job did not start here, so this time counts in the queue wait of its next try.
    pub fn discard(&mut self) {
        self.span = None;
    }

    /// All its spans go together, so that a worker that is killed leaves none without its parent.
    pub fn send(&mut self, attempt: u32, failure: Option<Code>) {
        let Some((span, parent)) = self.span.take().map(|spans| *spans) else { return };
        let (own, began) = (span.own, self.began);
        parent.span(Service::Worker, "queue wait", self.queued).send_until(began);
        if let Some((ready, times)) = self.loaded {
            let load = own.span(Service::Worker, "load model", began);
            if let Some(LoadTimes { fetching, fetched }) = times {
                load.own.span(Service::Worker, "fetch model", fetching.max(began)).send_until(fetched);
                load.own.span(Service::Runner, "start runner", fetched.max(began)).send_until(ready);
            }
            load.send_until(ready);
        }
        self.stages().for_each(|(_, service, name, [from, to])| own.span(service, name, from).send_until(to));
        span.with("ortyard.attempt", i64::from(attempt)).failed_if(failure).send();
    }
}
