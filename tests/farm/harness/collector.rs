//! An OTLP receiver that keeps the spans it is sent.

use std::collections::BTreeMap;

use opentelemetry_proto::tonic::collector::trace::v1::ExportTraceServiceRequest;
use opentelemetry_proto::tonic::common::v1::KeyValue;
use opentelemetry_proto::tonic::common::v1::any_value::Value::{BoolValue, IntValue, StringValue};
use prost::Message as _;
use tokio::process::Command;
use tokio::sync::watch;

use super::*;

/// Ids are in hex, and the parent's is empty if there is none.
#[derive(Clone, Debug)]
pub struct Span {
    pub service: String,
    pub name: String,
    pub trace: String,
    pub id: String,
    pub parent: String,
    pub attributes: BTreeMap<String, String>,
    pub links: Vec<String>,
    pub is_error: bool,
}

pub struct Collector {
    pub url: String,
    spans: watch::Receiver<Vec<Span>>,
    bodies: watch::Receiver<Vec<u8>>,
}

fn attributes(pairs: Vec<KeyValue>) -> BTreeMap<String, String> {
    let text = |pair: &KeyValue| match pair.value.clone().and_then(|any| any.value) {
        Some(StringValue(text)) => text,
        Some(IntValue(number)) => number.to_string(),
        Some(BoolValue(switch)) => switch.to_string(),
        other => panic!("an attribute of another type: {other:?}"),
    };
    pairs.iter().map(|pair| (pair.key.clone(), text(pair))).collect()
}

fn decode(body: &[u8]) -> Vec<Span> {
    let (mut spans, hex) = (Vec::new(), |id: &[u8]| String::from_iter(id.iter().map(|byte| format!("{byte:02x}"))));
    for sent in ExportTraceServiceRequest::decode(body).unwrap().resource_spans {
        let service = attributes(sent.resource.unwrap().attributes)["service.name"].clone();
        spans.extend(sent.scope_spans.into_iter().flat_map(|scope| scope.spans).map(|span| Span {
            service: service.clone(),
            trace: hex(&span.trace_id),
            id: hex(&span.span_id),
            parent: hex(&span.parent_span_id),
            links: span.links.iter().map(|link| hex(&link.span_id)).collect(),
            is_error: span.status.is_some_and(|status| status.code == 2),
            name: span.name,
            attributes: attributes(span.attributes),
        }));
    }
    spans
}

impl Collector {
    pub async fn start() -> Self {
        let listener = tokio::net::TcpListener::bind("127.0.0.1:0").await.unwrap();
        let url = format!("http://{}", listener.local_addr().unwrap());
        let ((keep_spans, spans), (keep_bodies, bodies)) = (watch::channel(Vec::new()), watch::channel(Vec::new()));
        let take = axum::routing::post(async move |body: Bytes| {
            keep_bodies.send_modify(|bodies| bodies.extend(&body));
            keep_spans.send_modify(|spans| spans.extend(decode(&body)));
        });
        tokio::spawn(axum::serve(listener, axum::Router::new().route("/v1/traces", take)).into_future());
        Self { url, spans, bodies }
    }

    /// Waits for `count` spans of this name, in any trace.
    pub async fn named(&self, name: &str, count: usize) -> Vec<Span> {
        let find = |spans: &Vec<Span>| Vec::from_iter(spans.iter().filter(|span| span.name == name).cloned());
        find(&soon(self.spans.clone().wait_for(|spans| find(spans).len() >= count)).await.unwrap())
    }

    /// What has come so far.
    pub fn trace(&self, id: &str) -> Vec<Span> {
        self.spans.borrow().iter().filter(|span| span.trace == id).cloned().collect()
    }

    pub fn has_heard(&self, words: &str) -> bool {
        String::from_utf8_lossy(&self.bodies.borrow()).contains(words)
    }
}

pub fn traced_to(endpoint: &str) -> Command {
    let mut command = ortyard();
    command.env("OTEL_EXPORTER_OTLP_ENDPOINT", endpoint);
    command
}
