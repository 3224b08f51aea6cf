//! Gives their results to the groups that nobody is asking about.

use async_nats::jetstream::consumer;
use ortyard_shared::Failure;

use crate::State;
use crate::scan::Scan;
use crate::submitted::result_by_now;

pub async fn conclude(state: &State, lane: &consumer::Info) -> Result<(), Failure> {
    let unsettled = lane.ack_floor.stream_sequence + 1..=u64::MAX;
    for entry in Scan::open(&state.farm, &lane.stream_name, &lane.config.filter_subject, unsettled).await?.all().await?
    {
        if let Some(id) = entry.job(&state.farm.names).map(|group| group.spec.id)
            && !state.jobs.has_result(&id).await?
            && let Some((group, body)) = state.jobs.job(&id).await?
        {
            result_by_now(state, &group, &body).await?;
        }
    }
    Ok(())
}
