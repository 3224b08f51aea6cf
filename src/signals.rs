//! Ctrl-C and SIGTERM.

use std::time::Duration;

use anyhow::Context;
use tokio_util::sync::CancellationToken;

#[derive(Clone, Default)]
pub struct Signals {
    /// The first signal has come.
    pub stop: CancellationToken,
    /// A second has, or the grace for draining is over.
    pub out_of_time: CancellationToken,
}

impl Signals {
    pub fn listen(grace: Duration) -> anyhow::Result<Self> {
        #[cfg(unix)]
        let (mut interrupt, mut terminate) = {
            use tokio::signal::unix::{SignalKind, signal};
            (signal(SignalKind::interrupt())?, signal(SignalKind::terminate())?)
        };
        #[cfg(windows)]
        let (mut interrupt, mut terminate) = (tokio::signal::windows::ctrl_c()?, tokio::signal::windows::ctrl_close()?);
        let signals = Self::default();
        let Self { stop, out_of_time } = signals.clone();
        tokio::spawn(async move {
            tokio::select! { _ = interrupt.recv() => {}, _ = terminate.recv() => {} }
            stop.cancel();
            tokio::select! { _ = interrupt.recv() => {}, _ = terminate.recv() => {}, () = tokio::time::sleep(grace) => {} }
            out_of_time.cancel();
        });
        Ok(signals)
    }

    /// Gives up on `work` at the first signal.
    pub async fn unless_stopped<T>(&self, work: impl Future<Output = anyhow::Result<T>>) -> anyhow::Result<T> {
        self.stop.run_until_cancelled(work).await.context("interrupted")?
    }

    pub async fn wait(&self) {
        self.stop.cancelled().await;
        tracing::info!("draining; signal again to stop at once");
    }
}
