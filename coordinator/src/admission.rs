//! Makes a job of a request, or refuses it.

use std::sync::Arc;

use bytes::Bytes;
use ortyard_shared::blobs::{BlobRef, check_size};
use ortyard_shared::capability::Input;
use ortyard_shared::clock::Timestamp;
use ortyard_shared::failure::quoted;
use ortyard_shared::job::{Job, JobSpec};
use ortyard_shared::lane::{Lane, Placement, Way};
use ortyard_shared::limits::DEFAULT_DEADLINE;
use ortyard_shared::manifest::ModelRecord;
use ortyard_shared::options::{Options, Switch};
use ortyard_shared::{Code, Failure, JobId};

use crate::State;
use crate::models::Model;

/// Larger inputs are checked on another thread, so that other requests do not wait.
const QUICK_CHECK_BYTES: usize = 64 << 10;

pub struct Admitted {
    pub lane: Lane,
    pub job: Job,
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
    let mut blob = match &options.input {
        Some(name) => Some(Box::pin(find_input(state, name, &body)).await?),
        None => check(&model, &options, &body).await.map(|()| None)?,
    };
    let trace_id = options.trace_id();
    let placement = Placement { flavour: options.flavour.unwrap_or_default(), pool: options.pool };
    if way == Way::Run {
        state.workers.require(&placement).await?;
    }
    let lane = Lane {
        way,
        capability: model.capability.clone(),
        model: record.name.clone(),
        digest: record.digest.clone(),
        priority: options.priority.unwrap_or_default(),
        placement,
    };
    if way == Way::Run
        && let Some(overrun) = state.workers.why_all_rest(&lane).filter(|why| why.code == Code::Busy)
    {
        return Err(overrun);
    }
    // The request fitted a message, but would not with what is put around it.
    let spilled = body.len() > state.farm.inline_limit();
    if spilled {
        blob = Some(Box::pin(state.blobs().put_new("input", &std::mem::take(&mut body))).await?);
    }
    let spec = JobSpec {
        id: options.id.filter(|_| way == Way::Submit).unwrap_or_else(JobId::generate),
        revision: record.revision.clone(),
        trace_id,
        admitted_us,
        deadline_us: admitted_us.plus(options.deadline.map_or(DEFAULT_DEADLINE, |span| span.0)),
        timeout_ms: options.timeout.map(|span| span.0.as_millis() as u64),
        content_type: options.content_type,
        accept: options.accept,
        chunks: way == Way::Submit || options.stream == Some(Switch::On),
        blob,
    };
    Ok(Admitted { lane, job: Job { spec, body }, spilled })
}

impl Admitted {
    /// Removes what admission stored, once no worker will need it.
    pub async fn discard(&self, state: &State) {
        if let Some(blob) = self.job.spec.blob.as_ref().filter(|_| self.spilled)
            && let Err(error) = Box::pin(state.blobs().delete(&blob.name)).await
        {
            tracing::warn!(%error, "could not remove an input");
        }
    }
}

async fn check(model: &Arc<Model>, options: &Options, body: &Bytes) -> Result<(), Failure> {
    fn check_now(model: &Model, options: &Options, body: &[u8]) -> Result<(), Failure> {
        (model.check)(Input { body, content_type: options.content_type.as_deref(), accept: options.accept.as_deref() })
    }
    if body.len() <= QUICK_CHECK_BYTES {
        return check_now(model, options, body);
    }
    let (model, options, body) = (model.clone(), options.clone(), body.clone());
    let checked = tokio::task::spawn_blocking(move || check_now(&model, &options, &body)).await;
    checked.map_err(|error| Failure::unavailable("check the input", error))?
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
