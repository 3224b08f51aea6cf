//! Keeps jobs open in one loop, on one subscription: the load shares its cores with what it measures.

use std::time::{Duration, Instant};

use async_nats::{HeaderMap, Subject};
use bytes::Bytes;
use futures_util::{FutureExt, StreamExt};
use ortyard_shared::connection::Connection;
use ortyard_shared::result::JobResult;
use serde_json::Value;

/// Jobs without a reply after this long a silence count as errors.
const PATIENCE: Duration = Duration::from_secs(120);
const ROUNDING: f64 = 1e-4;

pub struct Load<'a> {
    pub farm: &'a Connection,
    pub subject: Subject,
    pub submit: bool,
    pub headers: HeaderMap,
    pub bodies: Vec<Bytes>,
    /// For each body, if answers are checked.
    pub first_outputs: Vec<Option<String>>,
    /// With the number of a job, it makes its body unlike any other.
    pub salt: Option<usize>,
}

#[derive(Default)]
pub struct Sample {
    pub latencies: Vec<Duration>,
    pub errors: usize,
    pub first_error: Option<String>,
}

impl Sample {
    fn fail(&mut self, why: &str) {
        self.errors += 1;
        self.first_error.get_or_insert_with(|| if why.is_empty() { "no coordinator answers" } else { why }.to_owned());
    }
}

/// It has one request open at a time.
struct Caller {
    inbox: Subject,
    job: usize,
    sent: Instant,
    has_receipt: bool,
}

fn is_near(one: &Value, other: &Value) -> bool {
    match (one, other, one.as_f64().zip(other.as_f64())) {
        (.., Some((one, other))) => (one - other).abs() <= ROUNDING * one.abs().max(1.0),
        (Value::Array(one), Value::Array(other), _) => {
            one.len() == other.len() && one.iter().zip(other).all(|(one, other)| is_near(one, other))
        }
        (Value::Object(one), Value::Object(other), _) => {
            one.keys().eq(other.keys()) && one.iter().all(|(key, one)| is_near(one, &other[key]))
        }
        _ => one == other,
    }
}

impl Load<'_> {
    /// Counts the answers that come in `measured`, and sends no job after that.
    pub async fn keep_open(&mut self, in_flight: usize, measured: std::ops::Range<Instant>) -> anyhow::Result<Sample> {
        let (nats, inbox) = (&self.farm.nats, self.farm.nats.new_inbox());
        let (mut replies, mut callers) = (nats.subscribe(format!("{inbox}.*")).await?, Vec::new());
        for job in 0..in_flight {
            callers.push(Caller {
                inbox: format!("{inbox}.{job}").into(),
                job,
                sent: Instant::now(),
                has_receipt: false,
            });
            self.send(&callers[job]).await?;
        }
        let (mut sample, mut open, mut next_job) = (Sample::default(), in_flight, in_flight);
        while open > 0 {
            let reply = match replies.next().now_or_never() {
                Some(reply) => reply,
                None => tokio::time::timeout(PATIENCE, replies.next()).await.ok().flatten(),
            };
            let Some(reply) = reply else { break };
            let number = reply.subject[inbox.len() + 1..].parse::<usize>().ok();
            let Some(caller) = number.and_then(|number| callers.get_mut(number)) else { continue };
            if self.submit
                && !std::mem::replace(&mut caller.has_receipt, true)
                && let Ok(JobResult { id: Some(id), .. }) = JobResult::decode(&reply.payload)
            {
                let wait = self.farm.names.request(format_args!("job.wait.{id}"));
                nats.publish_with_reply(wait, caller.inbox.clone(), Bytes::new()).await?;
                continue;
            }
            let (reply, now) = (str::from_utf8(&reply.payload).unwrap_or_default(), Instant::now());
            // Parsing each reply would take the cores from what is measured. This also finds failed items.
            if reply.is_empty() || reply.contains(r#""error":{"#) || !self.is_as_before(caller.job, reply) {
                sample.fail(reply);
            } else if measured.contains(&now) {
                sample.latencies.push(now - caller.sent);
            }
            if now < measured.end {
                (caller.job, caller.sent, caller.has_receipt, next_job) = (next_job, now, false, next_job + 1);
                self.send(caller).await?;
            } else {
                open -= 1;
            }
        }
        (0..open).for_each(|_| sample.fail("no reply came"));
        Ok(sample)
    }

    async fn send(&self, caller: &Caller) -> anyhow::Result<()> {
        let mut body = self.bodies[caller.job % self.bodies.len()].clone();
        if let Some(unique) = self.salt.map(|salt| salt.wrapping_add(caller.job)) {
            // White space after JSON changes its bytes and not its meaning.
            let spaces: [u8; 16] = std::array::from_fn(|place| b" \t\n\r"[unique >> (2 * place) & 3]);
            body = [&body[..], &spaces].concat().into();
        }
        let (subject, inbox) = (self.subject.clone(), caller.inbox.clone());
        Ok(self.farm.nats.publish_with_reply_and_headers(subject, inbox, self.headers.clone(), body).await?)
    }

    fn is_as_before(&mut self, job: usize, reply: &str) -> bool {
        let Some(first) = self.first_outputs.get_mut(job % self.bodies.len()) else { return true };
        // The output comes last, and one in the object store has a new name each time.
        let Some(reply) =
            reply.strip_suffix('}').filter(|reply| !first.as_ref().is_some_and(|first| reply.ends_with(first)))
        else {
            return true;
        };
        let Some((_, output)) = reply.split_once(r#""output":"#) else { return true };
        let both = [first.get_or_insert_with(|| output.to_owned()), output].map(|json| serde_json::from_str(json).ok());
        matches!(both, [Some(one), Some(other)] if is_near(&one, &other))
    }
}
