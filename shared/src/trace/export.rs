//! Sends spans over OTLP, as the standard `OTEL_*` variables say. Sending is done by threads of its
//! own, behind a bounded queue, so a collector that is slow or dead costs spans and never time.

use std::sync::{LazyLock, OnceLock};
use std::time::Duration;

use anyhow::ensure;
use opentelemetry::trace::{SpanContext, SpanKind, TraceContextExt, TraceId};
use opentelemetry::{InstrumentationScope, KeyValue};
use opentelemetry_otlp::SpanExporter;
use opentelemetry_sdk::Resource;
use opentelemetry_sdk::trace::{
    BatchConfigBuilder, BatchSpanProcessor, Config, SamplingDecision, SpanData, SpanProcessor,
};

const VIEWER_VARIABLE: &str = "ORTYARD_TRACE_URL";
const JAEGER_PORT: u16 = 16686;
/// The standard 2,048 is a moment's worth on a busy worker.
const QUEUED_SPANS: usize = 16_384;
/// So that a link works by the time that someone has clicked it.
const SEND_EVERY: Duration = Duration::from_secs(1);
const FLUSH_WAIT: Duration = Duration::from_secs(2);

/// One process may be several.
#[derive(Clone, Copy)]
pub enum Service {
    Client,
    Coordinator,
    Worker,
    Runner,
}

const NAMES: [&str; 4] = ["ortyard-client", "ortyard-coordinator", "ortyard-worker", "ortyard-runner"];

struct Export {
    config: Config,
    processors: [BatchSpanProcessor; NAMES.len()],
}

static EXPORT: OnceLock<Export> = OnceLock::new();

fn variable(name: &str) -> Option<String> {
    std::env::var(name).ok().filter(|value| !value.trim().is_empty())
}

fn otlp_variable(ending: &str) -> Option<String> {
    variable(&format!("OTEL_EXPORTER_OTLP_TRACES_{ending}")).or(variable(&format!("OTEL_EXPORTER_OTLP_{ending}")))
}

fn endpoint() -> Option<String> {
    let is = |name: &str, word: &str| variable(name).is_some_and(|value| value.trim().eq_ignore_ascii_case(word));
    otlp_variable("ENDPOINT").filter(|_| !is("OTEL_SDK_DISABLED", "true") && !is("OTEL_TRACES_EXPORTER", "none"))
}

/// Call it outside any async runtime. It does nothing unless an endpoint is set.
pub fn start() -> anyhow::Result<()> {
    if endpoint().is_none() {
        return Ok(());
    }
    let protocol = otlp_variable("PROTOCOL");
    ensure!(
        protocol.as_ref().is_none_or(|protocol| protocol == "http/protobuf"),
        "traces go by http/protobuf only, usually to port 4318; change OTEL_EXPORTER_OTLP_PROTOCOL and the endpoint"
    );
    let processor = |name: &'static str| {
        let mut batches = BatchConfigBuilder::default();
        if variable("OTEL_BSP_MAX_QUEUE_SIZE").is_none() {
            batches = batches.with_max_queue_size(QUEUED_SPANS);
        }
        if variable("OTEL_BSP_SCHEDULE_DELAY").is_none() {
            batches = batches.with_scheduled_delay(SEND_EVERY);
        }
        let mut resource = Resource::builder().with_attribute(KeyValue::new("service.version", crate::VERSION));
        if variable("OTEL_SERVICE_NAME").is_none()
            && variable("OTEL_RESOURCE_ATTRIBUTES").is_none_or(|given| !given.contains("service.name="))
        {
            resource = resource.with_service_name(name);
        }
        let mut processor = BatchSpanProcessor::new(SpanExporter::builder().with_http().build()?, batches.build());
        processor.set_resource(&resource.build());
        anyhow::Ok(processor)
    };
    let processors = NAMES.into_iter().map(processor).collect::<Result<Vec<_>, _>>()?;
    EXPORT.get_or_init(|| Export {
        config: Config::default(),
        processors: processors.try_into().expect("there is one for each name"),
    });
    Ok(())
}

pub fn is_on() -> bool {
    EXPORT.get().is_some()
}

/// Sends what is queued, and gives up on a collector that does not take it in time.
pub fn flush() {
    std::thread::scope(|threads| {
        for processor in EXPORT.get().iter().flat_map(|export| &export.processors) {
            threads.spawn(|| drop(processor.shutdown_with_timeout(FLUSH_WAIT)));
        }
    });
}

/// With a trace's id after it, its page in Jaeger.
pub fn viewer_url() -> Option<String> {
    let beside_collector = || {
        let collector: async_nats::ServerAddr = format!("nats://{}", endpoint()?.split_once("://")?.1).parse().ok()?;
        let host = collector.host();
        Some(if host.contains(':') {
            format!("http://[{host}]:{JAEGER_PORT}")
        } else {
            format!("http://{host}:{JAEGER_PORT}")
        })
    };
    variable(VIEWER_VARIABLE)
        .or_else(beside_collector)
        .map(|url| format!("{}/trace/", url.trim_end_matches('/').trim_end_matches("/trace")))
}

pub(super) fn scope() -> InstrumentationScope {
    static SCOPE: LazyLock<InstrumentationScope> = LazyLock::new(|| InstrumentationScope::builder("ortyard").build());
    SCOPE.clone()
}

pub(super) fn samples(parent: Option<SpanContext>, trace: TraceId, name: &str) -> bool {
    let parent = parent.map(|parent| opentelemetry::Context::new().with_remote_span_context(parent));
    let decide = |export: &Export| {
        export.config.sampler.should_sample(parent.as_ref(), trace, name, &SpanKind::Server, &[], &[]).decision
    };
    EXPORT.get().map(decide) == Some(SamplingDecision::RecordAndSample)
}

pub(super) fn send(service: Service, span: SpanData) {
    EXPORT.get().into_iter().zip([span]).for_each(|(export, span)| export.processors[service as usize].on_end(span));
}
