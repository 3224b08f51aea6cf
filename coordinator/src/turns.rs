//! Gives each group's parts a lane of their own. Workers pull from the lanes of one priority in
//! rotation, so a small group does not wait for a large one.

use std::collections::HashMap;
use std::time::{Duration, Instant};

use ortyard_shared::lane::{Lane, Way};
use ortyard_shared::limits::MAX_TURNS;
use ortyard_shared::{Failure, JobId};
use tokio::sync::Mutex;

use crate::State;

/// A group that has stored no part for this long has none that its lane does not show.
const REMEMBER: Duration = Duration::from_secs(5);

#[derive(Default)]
pub struct Turns(Mutex<HashMap<(JobId, Lane), (u8, Instant)>>);

/// The first turn that has no work, so that there are only as many lanes as there have been groups at once.
pub async fn lane_for(state: &State, group: &JobId, plain: Lane) -> Result<Lane, Failure> {
    let (mut given, key) = (state.turns.0.lock().await, (group.clone(), plain.clone()));
    if let Some((turn, used)) = given.get_mut(&key) {
        *used = Instant::now();
        return Ok(Lane { turn: *turn, ..plain });
    }
    given.retain(|_, (_, used)| used.elapsed() < REMEMBER);
    let busy: HashMap<Lane, _> = state.lanes.with_work(Way::Submit).await?.into_iter().collect();
    let load = |turn: &u8| {
        let waiting = busy.get(&Lane { turn: *turn, ..plain.clone() }).map_or(0, |info| info.num_pending);
        waiting + given.iter().filter(|((_, lane), (taken, _))| *lane == plain && taken == turn).count() as u64
    };
    let turn = (1..=MAX_TURNS).min_by_key(load).expect("there are turns");
    given.insert(key, (turn, Instant::now()));
    Ok(Lane { turn, ..plain })
}
