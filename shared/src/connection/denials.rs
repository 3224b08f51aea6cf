//! NATS tells of a denied subject on the side, and leaves the request to time out.

use std::collections::VecDeque;

use async_nats::{Event, ServerError};
use tokio::sync::watch;

use super::Connection;
use crate::{Code, Failure};

const MOST_KEPT: usize = 64;

#[derive(Default)]
pub struct Denials {
    inbox_prefix: String,
    /// It is denied once, and then no reply ever comes.
    inbox: Option<String>,
    count: usize,
    /// Newest first, each with whether it was a subscription.
    recent: VecDeque<(String, bool)>,
}

impl Denials {
    pub(super) fn new(inbox_prefix: String) -> Self {
        Self { inbox_prefix, ..Self::default() }
    }

    pub fn contains(&self, subject: &str) -> bool {
        self.recent.iter().any(|(denied, _)| denied == subject)
    }

    /// Returns whether the event is a denial.
    pub(super) fn note(denials: &watch::Sender<Self>, event: &Event) -> bool {
        let Event::ServerError(ServerError::Other(message)) = event else { return false };
        let lower = message.to_ascii_lowercase();
        let Some(subject) = message.split('"').nth(1).filter(|_| lower.contains("permissions violation")) else {
            return false;
        };
        denials.send_modify(|denials| {
            let is_subscription = lower.contains("for subscription");
            if is_subscription && subject.starts_with(&format!("{}.", denials.inbox_prefix)) {
                denials.inbox = Some(format!("{}.>", denials.inbox_prefix));
            }
            denials.count += 1;
            denials.recent.push_front((subject.to_owned(), is_subscription));
            denials.recent.truncate(MOST_KEPT);
        });
        true
    }

    fn since(&self, count: usize, matters: impl Fn(&str) -> bool) -> Option<Failure> {
        let mut new = self.recent.iter().take(self.count - count);
        let what = match (&self.inbox, new.rfind(|(subject, _)| matters(subject))) {
            (Some(inbox), _) => format!("hear replies on {inbox}; give the --inbox-prefix that it was granted"),
            (_, Some((subject, is_subscription))) => format!(
                "{} {subject}; use a role that may, or grant what `ortyard permissions ROLE` prints",
                if *is_subscription { "subscribe to" } else { "publish to" }
            ),
            _ => return None,
        };
        Some(Failure::new(Code::PermissionDenied, format!("NATS does not let this user {what}")))
    }
}

impl Connection {
    /// Gives `work` up as soon as the server denies a subject that `matters`, or this connection's inboxes.
    pub async fn unless_denied<T, E: From<Failure>>(
        &self,
        matters: impl Fn(&str) -> bool,
        work: impl Future<Output = Result<T, E>>,
    ) -> Result<T, E> {
        let (mut denials, mut failure) = (self.denied.clone(), None);
        let before = denials.borrow().count;
        let denied = async {
            let is_denied = |denials: &Denials| {
                failure = denials.since(before, &matters);
                failure.is_some()
            };
            denials.wait_for(is_denied).await.is_ok()
        };
        tokio::select! {
            biased;
            true = denied => {}
            outcome = work => return outcome,
        }
        Err(failure.expect("the wait ends when there is one").into())
    }
}
