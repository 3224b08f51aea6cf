//! Empties a worker of its jobs and models.

use std::sync::Arc;

use crate::mode::Stage;
use crate::{State, adverts};

/// Puts back the jobs that have not started.
pub async fn begin(state: &State, stage: Stage) {
    state.mode.advance(stage);
    state.models.live().iter().for_each(|(_, runner)| runner.withdraw_all());
    adverts::advertise(state).await;
}

/// Frees the device as soon as a drain has let the last job finish.
pub async fn free_when_empty(state: Arc<State>) {
    loop {
        state.mode.until_draining_is(true).await;
        let free = async {
            state.deliveries.wait().await;
            state.models.stop_all("drained").await;
            adverts::advertise(&state).await;
            std::future::pending().await
        };
        tokio::select! {
            biased;
            () = state.mode.until_draining_is(false) => {}
            () = free => {}
        }
    }
}
