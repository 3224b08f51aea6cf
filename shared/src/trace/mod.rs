//! OpenTelemetry spans. A job's stages pass through several tasks and processes, so a span is made
//! from the times that were noted on the way, and sent when it is over. None holds a caller's input.

mod export;

use std::borrow::Cow;
use std::sync::OnceLock;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::time::SystemTime;

pub use export::{Service, flush, is_on, start, viewer_url};
pub use opentelemetry::trace::SpanKind;
use opentelemetry::trace::{Link, SpanContext, SpanId, Status, TraceFlags, TraceId, TraceState};
use opentelemetry::{KeyValue, Value};
use opentelemetry_sdk::trace::SpanData;

use crate::clock::Timestamp;
use crate::limits::MAX_JOBS_IN_A_TRACE;
use crate::{Code, JobId, Name};

/// A span's place in its trace, as W3C's `traceparent` gives it.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Context {
    pub trace: u128,
    /// 0 before a trace's first span.
    pub span: u64,
    pub is_sampled: bool,
}

impl Context {
    /// As W3C asks, a malformed one counts as none.
    pub fn parse(traceparent: &str) -> Option<Self> {
        let mut fields = traceparent.split('-');
        let mut field = |digits: usize| {
            let text = fields
                .next()
                .filter(|text| text.len() == digits && text.bytes().all(|byte| byte.is_ascii_hexdigit()))?;
            u128::from_str_radix(text, 16).ok()
        };
        let (version, trace, span, flags) = (field(2)?, field(32)?, field(16)? as u64, field(2)?);
        (version != 0xff && trace != 0 && span != 0).then_some(Self { trace, span, is_sampled: flags & 1 == 1 })
    }

    pub fn new_trace() -> Self {
        Self { trace: uuid::Uuid::new_v4().as_u128(), span: 0, is_sampled: true }
    }

    pub fn trace_id(self) -> String {
        uuid::Uuid::from_u128(self.trace).simple().encode_lower(&mut uuid::Uuid::encode_buffer()).to_owned()
    }

    pub fn traceparent(self) -> String {
        format!("00-{:032x}-{:016x}-{:02x}", self.trace, self.span, u8::from(self.is_sampled))
    }

    /// A child of this one. It ends when it is sent, unless it is told another time.
    pub fn span(self, service: Service, name: impl Into<Cow<'static, str>>, from: Timestamp) -> Span {
        // The low half of a random UUID is never 0.
        let own = Self { span: uuid::Uuid::new_v4().as_u64_pair().1, ..self };
        let data = SpanData {
            span_context: own.into(),
            parent_span_id: SpanId::from(self.span),
            parent_span_is_remote: false,
            span_kind: SpanKind::Internal,
            name: name.into(),
            start_time: from.into(),
            end_time: SystemTime::UNIX_EPOCH,
            attributes: Vec::new(),
            dropped_attributes_count: 0,
            events: Default::default(),
            links: Default::default(),
            status: Status::Unset,
            instrumentation_scope: export::scope(),
        };
        Span { service, own, data: Box::new(data) }
    }

    /// The first span of this process in a trace, which is a new one without a `parent`. The sampler
    /// decides whether it and its children are sent.
    pub fn enter(parent: Option<Self>, service: Service, name: String) -> Span {
        let context = parent.unwrap_or_else(Self::new_trace);
        let is_sampled = export::samples(parent.map(Into::into), TraceId::from(context.trace), &name);
        Self { is_sampled, ..context }.span(service, name, Timestamp::now())
    }
}

impl From<Context> for SpanContext {
    fn from(Context { trace, span, is_sampled }: Context) -> Self {
        Self::new(trace.into(), span.into(), TraceFlags::default().with_sampled(is_sampled), true, TraceState::NONE)
    }
}

#[must_use]
pub struct Span {
    service: Service,
    pub own: Context,
    data: Box<SpanData>,
}

impl Span {
    pub fn with(mut self, key: &'static str, value: impl Into<Value>) -> Self {
        self.data.attributes.push(KeyValue::new(key, value));
        self
    }

    pub fn of_job(self, id: &JobId) -> Self {
        self.with("ortyard.job.id", id.shared())
    }

    pub fn of_model(self, model: &Name) -> Self {
        self.with("ortyard.model", model.shared())
    }

    pub fn on_worker(self, worker: &Name) -> Self {
        self.with("ortyard.worker", worker.shared())
    }

    pub fn kind(mut self, kind: SpanKind) -> Self {
        self.data.span_kind = kind;
        self
    }

    /// Only the code, because a message may quote an input.
    pub fn failed_if(mut self, code: Option<Code>) -> Self {
        let Some(code) = code else { return self };
        self.data.status = Status::error(code.to_string());
        self.with("error.type", code.to_string())
    }

    pub fn linked_to(mut self, others: impl IntoIterator<Item = Context>) -> Self {
        self.data.links.links.extend(others.into_iter().map(|other| Link::with_context(other.into())));
        self
    }

    pub fn send(self) {
        self.send_until(Timestamp::now());
    }

    pub fn send_until(mut self, end: Timestamp) {
        if self.own.is_sampled {
            // Machines' clocks differ.
            self.data.end_time = self.data.start_time.max(end.into());
            export::send(self.service, *self.data);
        }
    }
}

static COMMAND: OnceLock<Context> = OnceLock::new();
static JOBS_OF_COMMAND: AtomicUsize = AtomicUsize::new(0);

/// Makes the first jobs that this process sends children of one span.
pub fn begin_command(name: &str) -> Option<Span> {
    let parent = std::env::var("TRACEPARENT").ok().and_then(|given| Context::parse(&given));
    let span =
        is_on().then(|| Context::enter(parent, Service::Client, format!("ortyard {name}")).kind(SpanKind::Client))?;
    COMMAND.get_or_init(|| span.own);
    Some(span)
}

/// Later jobs have traces of their own, because no viewer shows a trace of a million.
pub fn parent_for_next_job() -> Option<String> {
    COMMAND
        .get()
        .filter(|_| JOBS_OF_COMMAND.fetch_add(1, Relaxed) < MAX_JOBS_IN_A_TRACE)
        .map(|command| command.traceparent())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_well_formed_traceparent_is_followed() {
        let given = "00-4bf92f3577b34da6a3ce929d0e0e4736-00f067aa0ba902b7-01";
        assert_eq!(Context::parse(&given.to_uppercase()).unwrap().traceparent(), given);
        assert!(!Context::parse(&given.replace("-01", "-02")).unwrap().is_sampled);
        for wrong in [
            &given[..52],
            &given.replace("00-", "ff-"),
            &given.replace("00f067aa0ba902b7", &"0".repeat(16)),
            &given.replace("4b", "+b"),
        ] {
            assert_eq!(Context::parse(wrong), None, "{wrong}");
        }
    }
}
