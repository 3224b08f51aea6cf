//! `run` jobs that go straight to the worker of `up`.

use futures_util::future::join_all;

use crate::harness::*;

/// How many bundles the queue of `run` jobs has ever had.
async fn queued(farm: &Farm) -> u64 {
    farm.client.connection().stream_state("ortyard-runs").await.unwrap().last_sequence
}

async fn double(farm: &Farm, value: f64) -> Value {
    let mut result = farm.ask("run.double", &[], &row(&[value])).await;
    assert_eq!((floats(&result["output"]["outputs"][0]["data"]), &result["attempts"]), (vec![2.0 * value], &json!(1)));
    result["worker"].take()
}

async fn takes_the_queue(farm: &Farm) -> bool {
    let before = queued(farm).await;
    double(farm, 1.0).await;
    queued(farm).await > before
}

#[tokio::test]
async fn only_a_lone_worker_that_has_the_model_is_reached_past_the_queue() {
    let farm = Farm::start().await;
    farm.add("double", &graphs::double()).await;
    assert!(takes_the_queue(&farm).await);
    farm.until(async || !takes_the_queue(&farm).await).await;
    // More than it has room for, so some are put back, at no cost to them.
    let own = join_all((0..2000).map(|value| double(&farm, value.into()))).await.remove(0);

    let mut other = farm.worker(&[]).await;
    let others_id = farm.advert(&other).await.id;
    for _ in 0..20 {
        assert!(takes_the_queue(&farm).await);
    }
    farm.cli(&["drain", own.as_str().unwrap(), "--wait"]).await.succeeded();
    assert_eq!(double(&farm, 3.0).await, others_id.as_str());

    farm.cli(&["resume", own.as_str().unwrap()]).await.succeeded();
    assert_eq!(other.stop(Signal::TERM).await, Some(0));
    farm.until(async || !takes_the_queue(&farm).await).await;
}

#[tokio::test]
async fn a_job_that_passed_the_queue_shows_in_the_status_and_outlives_its_runner() {
    let farm = Farm::start().await;
    farm.add_slow(1.0).await;
    farm.until_queues_are_empty().await;
    let (_replies, mut killed) = (farm.send("run.slow", &[], &graphs::endless()).await, Vec::new());
    for _ in 0..2 {
        killed.push(farm.busy_runner(&killed).await.1);
        let queues = farm.client.status().await.unwrap().queues;
        assert_eq!(Vec::from_iter(queues.iter().map(|queue| (queue.queued, queue.leased))), [(0, 1)]);
        signal(*killed.last().unwrap(), Signal::KILL);
    }
}
