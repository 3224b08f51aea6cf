//! The subjects, streams and buckets of one farm, all derived from its prefix.

use crate::lane::Way;
use crate::{Digest, JobId, Name};

const JETSTREAM_API: &str = "$JS.API";
pub const DEFAULT_PREFIX: &str = "ortyard";

#[derive(Clone, Debug)]
pub struct Names {
    prefix: Name,
    jetstream_api: String,
}

impl Names {
    pub fn new(prefix: Name) -> Self {
        Self { prefix, jetstream_api: JETSTREAM_API.to_owned() }
    }

    pub fn in_domain(self, domain: Option<&str>) -> Self {
        Self { jetstream_api: domain.map_or(self.jetstream_api, |domain| format!("$JS.{domain}.API")), ..self }
    }

    pub fn jetstream_api(&self) -> &str {
        &self.jetstream_api
    }

    /// A request to JetStream.
    pub fn api(&self, rest: impl std::fmt::Display) -> String {
        format!("{}.{rest}", self.jetstream_api)
    }

    /// A bucket's own subjects do not cross to another domain.
    pub fn key_write(&self, subject: String) -> String {
        if self.jetstream_api == JETSTREAM_API { subject } else { self.api(subject) }
    }

    /// A server in the domain maps a request to its plain form before it checks permissions.
    pub fn api_forms(&self, rest: &str) -> Vec<String> {
        let mut forms = vec![self.api(rest), format!("{JETSTREAM_API}.{rest}")];
        forms.dedup();
        forms
    }

    pub fn prefix(&self) -> &Name {
        &self.prefix
    }

    /// A subject of the wire protocol, such as `run.<model>`.
    pub fn request(&self, rest: impl std::fmt::Display) -> String {
        format!("{}.{rest}", self.prefix)
    }

    /// `subject` without the prefix, if it is one of ours.
    pub fn strip<'s>(&self, subject: &'s str) -> Option<&'s str> {
        subject.strip_prefix(self.prefix.as_str())?.strip_prefix('.')
    }

    /// Whether a reply may go to `subject`. NATS checks a caller's rights on the subject it
    /// publishes to but not on its reply subject, so answering to a system subject or one of
    /// ours would lend the caller our rights.
    pub fn is_safe_reply(&self, subject: &str) -> bool {
        let plain_token = |token: &str| !matches!(token, "" | "*" | ">");
        !subject.starts_with('$') && self.strip(subject).is_none() && subject.split('.').all(plain_token)
    }

    pub fn queue_stream(&self, way: Way) -> String {
        format!("{}-{}", self.prefix, way.token())
    }

    pub fn queue_subjects(&self, way: Way) -> String {
        format!("{}.{}.>", self.prefix, way.token())
    }

    /// Matches the stored job with this id, whatever its lane.
    pub fn any_job(&self, id: &JobId) -> String {
        format!("{}.{}.*.*.*.*.{id}", self.prefix, Way::Submit.token())
    }

    /// Matches the stored jobs of one version of a model, whatever its name.
    pub fn jobs_of(&self, model: &Digest) -> String {
        format!("{}.{}.*.*.{}.>", self.prefix, Way::Submit.token(), model.hex())
    }

    pub fn groups(&self) -> String {
        format!("{}.{}.{}.>", self.prefix, Way::Submit.token(), crate::group::GROUP_TOKEN)
    }

    pub fn group(&self, id: &JobId) -> String {
        format!("{}.{}.{}.*.*.*.{id}", self.prefix, Way::Submit.token(), crate::group::GROUP_TOKEN)
    }

    pub fn results_stream(&self) -> String {
        format!("{}-results", self.prefix)
    }

    /// Where a job's result, chunks and attempts are stored.
    pub fn results(&self, rest: impl std::fmt::Display) -> String {
        format!("{}.results.{rest}", self.prefix)
    }

    /// Where the server repeats whatever it stores under [`Self::results`].
    pub fn stored(&self, rest: impl std::fmt::Display) -> String {
        format!("{}.stored.{rest}", self.prefix)
    }

    /// Where workers report on the `run` jobs that one coordinator admitted.
    pub fn reports(&self, coordinator: &Name) -> String {
        format!("{}.reports.{coordinator}", self.prefix)
    }

    pub fn transfers(&self, coordinator: &Name) -> String {
        format!("{}.transfer.{coordinator}.*", self.prefix)
    }

    /// Nobody can guess it.
    pub fn new_transfer(&self, coordinator: &Name) -> String {
        self.transfers(coordinator).replace('*', &uuid::Uuid::new_v4().simple().to_string())
    }

    /// Where a coordinator takes the pieces of a live session. Nobody can guess it.
    pub fn new_session(&self) -> String {
        format!("{}.transfer.live.{}", self.prefix, uuid::Uuid::new_v4().simple())
    }

    /// Where it passes them on.
    pub fn pieces(&self, worker: &Name, job: &JobId) -> String {
        format!("{}.farm.pieces.{worker}.{job}", self.prefix)
    }

    pub fn announcements(&self) -> String {
        format!("{}.farm.lanes", self.prefix)
    }

    pub fn adverts(&self) -> String {
        format!("{}.farm.adverts", self.prefix)
    }

    pub fn tallies(&self) -> String {
        format!("{}.farm.tallies", self.prefix)
    }

    pub fn roll_call(&self) -> String {
        format!("{}.farm.roll-call", self.prefix)
    }

    pub fn model_changes(&self) -> String {
        format!("{}.farm.models", self.prefix)
    }

    /// Where a worker hears that a job which failed there has succeeded elsewhere.
    pub fn verdicts(&self, worker: &Name) -> String {
        format!("{}.farm.verdicts.{worker}", self.prefix)
    }

    pub fn operator(&self, worker: &Name) -> String {
        format!("{}.operator.{worker}", self.prefix)
    }

    pub fn models_bucket(&self) -> String {
        format!("{}-models", self.prefix)
    }

    pub fn model_files_bucket(&self) -> String {
        format!("{}-model-files", self.prefix)
    }

    pub fn cache_bucket(&self) -> String {
        format!("{}-cache", self.prefix)
    }

    pub fn blobs_bucket(&self) -> String {
        format!("{}-blobs", self.prefix)
    }
}
