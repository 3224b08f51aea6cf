//! Makes a job of a request, or refuses it.

use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use ortyard_shared::blobs::{BlobRef, check_size};
use ortyard_shared::cache::CacheKey;
use ortyard_shared::capability::Input;
use ortyard_shared::capability::image::PathInput;
use ortyard_shared::clock::Timestamp;
use ortyard_shared::failure::quoted;
use ortyard_shared::group::{GROUP_TOKEN, group_of};
use ortyard_shared::job::{Job, JobSpec};
use ortyard_shared::lane::{Lane, Way};
use ortyard_shared::limits::{DEFAULT_DEADLINE, DEFAULT_IDLE, MAX_IDLE};
use ortyard_shared::manifest::ModelRecord;
use ortyard_shared::options::{Options, Switch};
use ortyard_shared::tally::Stage;
use ortyard_shared::trace::{Context, Service};
use ortyard_shared::{Code, Failure, JobId};

use crate::cache::Found;
use crate::models::Model;
use crate::{State, submitted, turns};

const QUICK_READ_BYTES: usize = 64 << 10;

/// A range is never moved to an object, and its list of frames has to fit its result.
const MOST_RANGE_BYTES: usize = 512 << 10;

pub struct Admitted {
    pub lane: Lane,
    pub job: Job,
    /// `None` if the cache is not for this job.
    pub key: Option<CacheKey>,
    pub found: Found,
    /// The input was moved to an object that only this job knows of.
    spilled: bool,
}

#[tracing::instrument(level = "debug", skip(state, options, body), fields(bytes = body.len()))]
pub async fn admit(
    state: &State,
    way: Way,
    model: &str,
    options: Options,
    mut body: Bytes,
) -> Result<Admitted, Failure> {
    let admitted_us = Timestamp::now();
    let idle = idle_of_session(way, &options, &body)?;
    let mut model = state.models.named(model).await?;
    if let Some(wanted) = options.digest.as_ref().filter(|wanted| **wanted != model.record.digest) {
        let former = match options.superseded {
            Some(Switch::On) => Box::pin(state.models.superseded(&model, wanted)).await?,
            _ => None,
        };
        let ModelRecord { name, digest, .. } = &model.record;
        let message = format!("the model `{name}` is now {digest}, not {wanted}; leave out Ortyard-Digest to use it");
        model = former.ok_or_else(|| Failure::new(Code::DigestMismatch, message))?;
    }
    let record = &model.record;
    let range = match model.input.takes_paths && body.len() <= MOST_RANGE_BYTES {
        true => PathInput::parse(Input::json(&body))?.filter(PathInput::is_range),
        false => None,
    };
    if options.after_job.is_some() && range.is_none() {
        return Err(Failure::invalid("only a range of frames can wait for another job; leave out Ortyard-After-Job"));
    }
    let mut lane = Lane {
        // A range is stored whichever way it comes.
        way: if range.is_some() { Way::Submit } else { way },
        turn: 0,
        capability: if options.parts.is_some() || range.is_some() {
            GROUP_TOKEN.parse()?
        } else {
            model.capability.clone()
        },
        model: record.name.clone(),
        digest: record.digest.clone(),
        priority: options.priority.unwrap_or_default(),
        placement: options.placement(),
    };
    let mut spec = JobSpec {
        id: options.id.filter(|_| way == Way::Submit).unwrap_or_else(JobId::generate),
        revision: record.revision.clone(),
        trace_id: String::new(),
        span: None,
        admitted_us,
        deadline_us: admitted_us.plus(options.deadline.map_or(DEFAULT_DEADLINE, |span| span.0)),
        timeout_ms: options.timeout.map(|span| span.0.as_millis() as u64),
        content_type: options.content_type,
        accept: options.accept,
        chunks: options.stream.map_or(way == Way::Submit || idle.is_some(), |stream| stream == Switch::On),
        blob: None,
        cache_key: None,
        twin: None,
        is_retry: false,
        after: options.after_job,
        idle,
        attaches_output: lane.way == Way::Run && options.attach == Some(Switch::On),
        takes_any_size: false,
    };
    spec.follow_trace(options.traceparent.as_deref().and_then(Context::parse).unwrap_or_else(Context::new_trace));
    let span = spec.traced().map(|parent| parent.span(Service::Coordinator, "admit", admitted_us));
    if let Some(range) = range {
        check(&model, &spec, &body).await?;
        body = Box::pin(submitted::range_body(state, &spec.id, range, spec.after.as_ref())).await?;
    } else if let Some(group) = (way == Way::Submit && !lane.is_of_groups()).then(|| group_of(&spec.id)).flatten() {
        lane = Box::pin(turns::lane_for(state, &group, lane)).await?;
    }
    if let Some(name) = &options.input {
        spec.blob = Some(Box::pin(find_input(state, name, &body)).await?);
    }
    let uses_cache = options.cache != Some(Switch::Off)
        && idle.is_none()
        && !lane.is_of_groups()
        && state.cache.is_for(&lane.digest);
    let key = match uses_cache {
        true => Some(read((&lane, &spec, &body), |lane, spec, body| CacheKey::of(lane, spec, body)).await?),
        false => None,
    };
    let lookup =
        span.as_ref().filter(|_| uses_cache).map(|span| span.own.span(Service::Coordinator, "cache", Timestamp::now()));
    let found = match key {
        Some(key) => state.cache.find(state, key).await,
        None => Found::Nothing,
    };
    let is_answered = matches!(found, Found::Output(_));
    let lookup = lookup.map(|lookup| (lookup.with("ortyard.cache.hit", is_answered), Timestamp::now()));
    if !is_answered && spec.blob.is_none() && !lane.is_of_groups() {
        check(&model, &spec, &body).await?;
    }
    if way == Way::Run && !is_answered {
        state.workers.require(&lane.placement).await?;
        state.workers.why_all_rest(&lane).filter(|why| why.code == Code::Busy).map_or(Ok(()), Err)?;
    }
    let mut admitted = Admitted { lane, job: Job { spec, body }, key, found, spilled: false };
    if admitted.lane.way == Way::Submit && !admitted.fits_a_message(state) {
        admitted.move_to_an_object(state).await?;
    }
    // Only now, so that a refusal leaves no span without its parent.
    lookup.into_iter().chain(span.map(|span| (span, Timestamp::now()))).for_each(|(span, end)| span.send_until(end));
    state.counts.recent.note(&admitted.lane.model, |tally| tally.took(Stage::Admit, admitted_us.elapsed()));
    Ok(admitted)
}

/// `None` unless the job is a live session.
fn idle_of_session(way: Way, options: &Options, body: &[u8]) -> Result<Option<Duration>, Failure> {
    let idle = options.idle.map_or(DEFAULT_IDLE, |span| span.0);
    Err(Failure::invalid(match options.live {
        None | Some(Switch::Off) if options.idle.is_none() => return Ok(None),
        None | Some(Switch::Off) => "Ortyard-Idle is for a session; add `Ortyard-Live: true`".to_owned(),
        _ if way == Way::Submit => "live input is not stored; use run, not submit".to_owned(),
        _ if !body.is_empty() || options.input.is_some() => {
            "a session is opened with an empty body, and its input follows in pieces".to_owned()
        }
        _ if idle > MAX_IDLE => format!("Ortyard-Idle is over the limit of {MAX_IDLE:?}"),
        _ => return Ok(Some(idle)),
    }))
}

impl Admitted {
    /// With what is put around it.
    pub fn fits_a_message(&self, state: &State) -> bool {
        self.job.body.len() <= state.farm.inline_limit()
    }

    pub async fn move_to_an_object(&mut self, state: &State) -> Result<(), Failure> {
        let Job { spec, body } = &mut self.job;
        spec.blob = Some(Box::pin(state.blobs().put_new("input", &std::mem::take(body)[..])).await?);
        self.spilled = true;
        Ok(())
    }

    /// Removes what admission stored, once no worker will need it.
    pub async fn discard(&self, state: &State) {
        if let Some(blob) = self.job.spec.blob.as_ref().filter(|_| self.spilled)
            && let Err(error) = Box::pin(state.blobs().delete(&blob.name)).await
        {
            tracing::warn!(%error, "could not remove an input");
        }
    }
}

async fn check(model: &Arc<Model>, spec: &JobSpec, body: &Bytes) -> Result<(), Failure> {
    let check = |model: &Arc<Model>, spec: &JobSpec, body: &Bytes| {
        (model.input.check)(Input {
            content_type: spec.content_type.as_deref(),
            accept: spec.accept.as_deref(),
            is_live: spec.idle.is_some(),
            ..Input::sharing(body)
        })
    };
    read((model, spec, body), check).await?
}

/// A large input is read on another thread, so that other requests do not wait.
async fn read<With: Clone + Send + 'static, T: Send + 'static>(
    (with, spec, body): (&With, &JobSpec, &Bytes),
    read: fn(&With, &JobSpec, &Bytes) -> T,
) -> Result<T, Failure> {
    if body.len() <= QUICK_READ_BYTES {
        return Ok(read(with, spec, body));
    }
    let (with, spec, body) = (with.clone(), spec.clone(), body.clone());
    let done = tokio::task::spawn_blocking(move || read(&with, &spec, &body)).await;
    done.map_err(|error| Failure::unavailable("read the input", error))
}

/// An input in the object store is read, and checked, only by the runner.
async fn find_input(state: &State, name: &str, body: &Bytes) -> Result<BlobRef, Failure> {
    if !body.is_empty() {
        return Err(Failure::invalid("the request has both a body and Ortyard-Input; send one of them"));
    }
    let missing = || {
        Failure::invalid(format!(
            "there is no object {} in the bucket {}",
            quoted(name),
            state.farm.names.blobs_bucket()
        ))
    };
    let blob = state.blobs().find(name).await?.ok_or_else(missing)?;
    check_size("input", blob.size).map(|()| blob)
}
