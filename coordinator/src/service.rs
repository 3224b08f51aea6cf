//! Answers the discovery requests of NATS services, as `nats micro ls` sends them.
//!
//! The service API of async-nats is not used because it replies to any subject that a caller names.

use std::sync::{Arc, Mutex};
use std::time::{Duration, SystemTime};

use futures_util::StreamExt;
use ortyard_shared::{Failure, VERSION};
use serde_json::{Value, json};

use crate::State;
use crate::requests::{ENDPOINTS, QUEUE_GROUP};

#[derive(Default)]
pub struct Service {
    counts: Mutex<[Counts; ENDPOINTS.len()]>,
}

#[derive(Default)]
struct Counts {
    requests: u64,
    errors: u64,
    time: Duration,
    /// Only the code: a message may quote one caller's input, and anyone may ask for these counts.
    last_error: String,
}

impl Service {
    pub fn count(&self, endpoint: usize, time: Duration, refusal: Option<&Failure>) {
        let counts = &mut self.counts.lock().unwrap()[endpoint];
        counts.requests += 1;
        counts.time += time;
        if let Some(failure) = refusal {
            counts.errors += 1;
            counts.last_error = failure.code.to_string();
        }
    }
}

pub async fn answer_discovery(state: Arc<State>) -> anyhow::Result<impl Future<Output = ()>> {
    let (name, mut subscriptions) = (state.farm.names.prefix(), Vec::new());
    for scope in [String::new(), format!(".{name}"), format!(".{name}.{}", state.id)] {
        subscriptions.push(state.front_door.nats.subscribe(format!("$SRV.*{scope}")).await?);
    }
    let (mut requests, started) = (futures_util::stream::select_all(subscriptions), SystemTime::now());
    Ok(async move {
        while let Some(request) = requests.next().await {
            let answer = request.subject.split('.').nth(1).and_then(|verb| describe(&state, verb, started));
            if let (Some(answer), Some(reply)) =
                (answer, request.reply.filter(|reply| state.farm.names.is_safe_reply(reply)))
            {
                state.farm.tell(reply, answer.to_string()).await;
            }
        }
    })
}

fn describe(state: &State, verb: &str, started: SystemTime) -> Option<Value> {
    let (names, counts) = (&state.farm.names, state.service.counts.lock().unwrap());
    let endpoints = ENDPOINTS.iter().zip(&*counts).map(|(subject, counts)| {
        let mut endpoint = json!({"name": subject.trim_end_matches(['.', '>', '*']), "subject": names.request(subject), "queue_group": QUEUE_GROUP});
        if verb == "STATS" {
            let nanoseconds = counts.time.as_nanos().min(i64::MAX as u128) as u64;
            endpoint["num_requests"] = counts.requests.into();
            endpoint["num_errors"] = counts.errors.into();
            endpoint["last_error"] = counts.last_error.as_str().into();
            endpoint["processing_time"] = nanoseconds.into();
            endpoint["average_processing_time"] = (nanoseconds / counts.requests.max(1)).into();
        }
        endpoint
    });
    let mut answer = match verb {
        "PING" => json!({}),
        "INFO" => json!({"description": "ONNX inference jobs", "endpoints": endpoints.collect::<Value>()}),
        "STATS" => {
            json!({"started": humantime::format_rfc3339(started).to_string(), "endpoints": endpoints.collect::<Value>()})
        }
        _ => return None,
    };
    answer["type"] = format!("io.nats.micro.v1.{}_response", verb.to_ascii_lowercase()).into();
    answer["name"] = names.prefix().as_str().into();
    answer["id"] = state.id.as_str().into();
    answer["version"] = VERSION.into();
    answer["metadata"] = json!({});
    Some(answer)
}
