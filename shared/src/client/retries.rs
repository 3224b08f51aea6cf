//! Sends a request again while that is worth it.

use std::time::{Duration, Instant};

use crate::{Code, Failure};

/// How long retryable failures are retried.
const PATIENCE: Duration = Duration::from_secs(60);

#[derive(Default)]
pub struct Retries {
    since: Option<Instant>,
}

impl Retries {
    /// Waits and returns true if the request is worth sending again.
    pub async fn pause_after(&mut self, failure: &Failure) -> bool {
        // An empty farm is the caller's to hear of at once. After another fault, the workers
        // may only be reconnecting.
        if !failure.retryable || (failure.code == Code::NoWorker && self.since.is_none()) {
            return false;
        }
        let waited = self.since.get_or_insert_with(Instant::now).elapsed();
        if waited > PATIENCE {
            return false;
        }
        tracing::warn!(error = %failure, "retrying");
        tokio::time::sleep(waited.clamp(Duration::from_millis(100), Duration::from_secs(2))).await;
        true
    }
}

pub async fn patiently<T, F: Future<Output = Result<T, Failure>>>(request: impl Fn() -> F) -> Result<T, Failure> {
    let mut retries = Retries::default();
    loop {
        match request().await {
            Err(failure) if retries.pause_after(&failure).await => {}
            outcome => return outcome,
        }
    }
}
