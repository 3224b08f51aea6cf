//! Draining, and how models share a worker's slots and memory.

use futures_util::future::join_all;
use ortyard_shared::advert::{Advert, WorkerState};
use ortyard_shared::operator::Order;

use crate::harness::process::{is_running, json_lines};
use crate::harness::*;

async fn only_worker(farm: &Farm) -> Advert {
    farm.inspected().await.remove(0)
}

#[tokio::test]
async fn a_drained_worker_finishes_its_job_frees_its_device_and_can_resume() {
    let farm = Farm::start().await;
    let id = farm.submit("slow", &farm.add_slow(1.5).await).await;
    farm.until_running(&id).await;
    let worker = only_worker(&farm).await;
    let drained = farm.cli(&["--json", "drain", &worker.host.to_uppercase(), "--wait"]).await.json();
    assert_eq!((&drained["state"], &drained["models"]), (&json!("drained"), &json!([])));
    assert_eq!(farm.job("get", &id).await["attempts"], 1);
    assert!(!is_running(worker.runners[0].pid));
    assert_fails(&farm.ask("run.slow", &[], &graphs::steps(1)).await, "no_worker", "no worker");
    farm.cli(&["model", "load", "slow", "--worker", worker.id.as_str()]).await.fails_with("resume it first");
    let waiting = farm.submit("slow", &graphs::steps(100)).await;
    assert_eq!(farm.cli(&["--json", "resume", worker.id.as_str()]).await.json()["state"], "ready");
    assert_slow_answer(&farm.wait(&waiting).await);
    farm.cli(&["drain", "nobody"]).await.fails_with("(unknown_worker)");
}

#[tokio::test]
async fn jobs_that_a_drain_or_a_stop_cuts_short_lose_no_attempt() {
    let farm = Farm::with(&["--no-worker"]).await;
    let mut first = farm.worker(&["--slots", "2", "--grace", "0s"]).await;
    let input = farm.add_slow(3.0).await;
    let (id, run) = (farm.submit("slow", &input).await, farm.send("run.slow", &[], &input).await);
    let both_running = async || {
        farm.until_running(&id).await;
        let runner = farm
            .until_workers(|workers| Some(workers[0].runners.iter().find(|runner| runner.busy_slots == 2)?.pid))
            .await;
        signal(runner, Signal::STOP);
        runner
    };
    let (runner, worker) = (both_running().await, only_worker(&farm).await.id);
    let drained = farm.client.order(&worker, &Order::Drain { now: true }).await.unwrap();
    assert!(drained.advert.state == WorkerState::Drained && drained.endings.is_empty() && !is_running(runner));
    assert_eq!(farm.job("get", &id).await["state"], "queued");
    farm.client.order(&worker, &Order::Resume).await.unwrap();
    both_running().await;
    assert_eq!(first.stop(Signal::TERM).await, Some(0));
    let _second = farm.worker(&["--slots", "2"]).await;
    for result in [farm.wait(&id).await, run.result().await] {
        assert_slow_answer(&result);
        assert_eq!((&result["attempts"], result.get("history")), (&json!(1), None));
    }
}

#[tokio::test]
async fn a_resize_waits_for_older_jobs_and_holds_back_only_its_own_model() {
    let farm = Farm::with(&["--slots", "4"]).await;
    farm.add("slow", &graphs::slow()).await;
    farm.add("double", &graphs::double()).await;
    let older = farm.submit("slow", &graphs::endless()).await;
    farm.until_running(&older).await;
    let before = only_worker(&farm).await;
    let meanwhile = async {
        farm.until_workers(|workers| (workers[0].slots.waiting_management == 1).then_some(())).await;
        let newer = farm.submit("slow", &graphs::steps(100)).await;
        farm.output("double", &row(&[1.0])).await;
        assert_eq!(farm.job("get", &newer).await["state"], "queued");
        assert!(is_running(before.runners[0].pid));
        farm.job("cancel", &older).await;
        farm.wait(&newer).await
    };
    let (resized, newer) = tokio::join!(farm.cli(&["--json", "model", "load", "slow", "--slots", "1"]), meanwhile);
    assert_eq!(resized.json()["runners"][1]["slots"], 1);
    assert_slow_answer(&newer);
    farm.cli(&["model", "load", "slow", "--slots", "5"]).await.fails_with("1 to 4 slots");
}

#[tokio::test]
async fn models_together_stay_within_the_devices_slots() {
    let farm = Farm::with(&["--slots", "2"]).await;
    farm.add("slow", &graphs::slow()).await;
    farm.add("rows", &graphs::slow_rows()).await;
    // These two never end, so that the moment in which both models run cannot fall between two adverts.
    let endless = [farm.submit("slow", &graphs::endless()).await, farm.submit("rows", &row(&[1e18])).await];
    join_all(endless.iter().map(|id| farm.until_running(id))).await;
    let (steps, rows) = (graphs::steps(20_000), row(&[20_000.0]));
    let jobs =
        (0..30).map(|index| if index % 2 == 0 { farm.output("slow", &steps) } else { farm.output("rows", &rows) });
    let watch = farm.until_workers(|workers| {
        let Advert { slots, runners, .. } = &workers[0];
        assert!(slots.active <= 2 && slots.active + slots.free == 2);
        (runners.len() == 2 && runners.iter().all(|runner| runner.busy_slots == 1)).then_some(())
    });
    let make_way = async {
        watch.await;
        join_all(endless.iter().map(|id| farm.job("cancel", id))).await;
    };
    tokio::join!(join_all(jobs), make_way);
}

#[tokio::test]
async fn a_run_passes_large_low_jobs_that_fill_every_slot() {
    let farm = Farm::with(&["--slots", "1", "--model", MINILM]).await;
    farm.add("double", &graphs::double()).await;
    let large = json!({"texts": vec!["word ".repeat(250); 10_000 / 5]});
    let low = farm.submit_with("all-minilm-l6-v2", &[("Ortyard-Priority", "low")], &large).await;
    farm.until_running(&low).await;
    farm.output("all-minilm-l6-v2", &json!({"texts": ["now"]})).await;
    farm.output("double", &row(&[1.0])).await;
    assert_eq!(farm.job("cancel", &low).await["state"], "cancelled");
    farm.until_workers(|workers| (workers[0].slots.free == 1 && workers[0].runners.len() == 2).then_some(())).await;
}

#[tokio::test]
async fn three_models_share_the_room_for_two_with_few_reloads() {
    let farm = Farm::with(&["--no-worker"]).await;
    let mut names = Vec::new();
    for factor in 1..=3 {
        farm.write(&format!("org/m-v1.{factor}/model.onnx"), graphs::encode(&graphs::times(factor as f32)));
        let added = farm.cli(&["--json", "model", "add", &format!("org/m-v1.{factor}")]).await.json();
        names.push(added["name"].as_str().unwrap().to_owned());
    }
    assert_eq!(names[2], "m-v1-3");
    let mut ids = Vec::new();
    for index in 0..300 {
        ids.push(farm.submit(&names[index % 3], &row(&[1.0])).await);
    }
    let worker = farm.worker(&["--slots", "2", "--memory", "130MiB"]).await;
    for (index, result) in join_all(ids.iter().map(|id| farm.wait(id))).await.into_iter().enumerate() {
        assert_eq!(result["output"]["outputs"][0]["data"], json!([(index % 3 + 1) as f64]), "{result}");
        assert_eq!(result["attempts"], 1);
    }
    assert_eq!(farm.advert(&worker).await.runners.len(), 2);
    assert!(worker.times_logged("model loaded") <= 8, "{}", worker.times_logged("model loaded"));
}

#[tokio::test]
async fn the_least_recently_used_model_makes_room_and_a_preloaded_one_never_does() {
    let farm = Farm::with(&["--no-worker"]).await;
    for (name, factor) in [("warm", 1.0), ("a", 2.0), ("b", 3.0), ("c", 4.0)] {
        farm.add(name, &graphs::times(factor)).await;
    }
    let _worker = farm.worker(&["--slots", "1", "--memory", "170MiB", "--preload", "warm"]).await;
    let loaded =
        async || farm.inspected().await[0].models.iter().map(|name| name.as_str()).collect::<Vec<_>>().join(" ");
    assert_eq!(loaded().await, "warm");
    for name in ["a", "b", "a", "c"] {
        farm.output(name, &row(&[1.0])).await;
    }
    assert_eq!(loaded().await, "a c warm");
}

#[tokio::test]
async fn an_idle_model_is_unloaded_and_a_preloaded_one_follows_its_name() {
    let farm = Farm::with(&["--unload-after", "1s", "--preload", "warm"]).await;
    farm.add("warm", &graphs::times(1.0)).await;
    farm.add("double", &graphs::double()).await;
    farm.output("double", &row(&[1.0])).await;
    let digest = farm.replace("warm", &graphs::times(3.0)).await["digest"].take();
    farm.until_workers(|workers| {
        matches!(&workers[0].runners[..], [only] if digest == only.digest.as_str()).then_some(())
    })
    .await;
}

#[cfg(target_os = "linux")]
#[tokio::test]
async fn fifty_loads_and_unloads_give_their_memory_back() {
    let farm = Farm::with(&["--no-worker"]).await;
    farm.add("double", &graphs::double()).await;
    let worker = farm.worker(&[]).await;
    let (id, model) = (farm.advert(&worker).await.id, "double".parse::<ortyard_shared::Name>().unwrap());
    let cycles = async |count| {
        for _ in 0..count {
            let loaded = farm.client.order(&id, &Order::Load { model: model.clone(), slots: None }).await.unwrap();
            farm.output("double", &row(&[1.0; 10_000])).await;
            let unloaded = farm.client.order(&id, &Order::Unload { model: model.clone() }).await.unwrap();
            assert!(unloaded.advert.runners.is_empty() && !is_running(loaded.advert.runners[0].pid));
        }
        (process::memory(worker.pid, "RssAnon"), std::fs::read_dir(format!("/proc/{}/fd", worker.pid)).unwrap().count())
    };
    let (before, after) = (cycles(5).await, cycles(50).await);
    assert!(after.0 < before.0 + (8 << 20) && after.1 <= before.1, "{before:?} became {after:?}");
}

#[cfg(target_os = "linux")]
#[tokio::test]
async fn an_idle_runner_gives_back_what_its_last_job_took() {
    let farm = Farm::start().await;
    farm.add("hungry", &graphs::hungry()).await;
    for _ in 0..2 {
        let output =
            farm.output("hungry", &json!({"inputs": [tensor("shape", "INT64", &[1], json!([50 << 20]))]})).await;
        assert_eq!(output["outputs"][0]["data"], json!([0.0]));
        let runner = only_worker(&farm).await.runners[0].pid;
        assert!(process::memory(runner, "VmHWM") > 200 << 20);
        farm.until(async || process::memory(runner, "RssAnon") < 50 << 20).await;
    }
}

#[tokio::test]
async fn replacing_a_model_under_load_fails_no_job_and_mixes_no_versions() {
    let farm = Farm::start().await;
    let mut factors = vec![(farm.add("model", &graphs::times(1.0)).await["digest"].take(), 1.0)];
    let (input, swapped) = (row(&[1.0, 2.0]), tokio_util::sync::CancellationToken::new());
    let load = async |by_run: bool| {
        let mut results = Vec::new();
        while !swapped.is_cancelled() {
            results.push(if by_run {
                farm.ask("run.model", &[], &input).await
            } else {
                farm.wait(&farm.submit("model", &input).await).await
            });
        }
        results
    };
    // A file is still being read when its model is replaced.
    let mut command = ortyard();
    let mut file =
        command.args(["run", "model", "-", "--server", &farm.url]).stdin(std::process::Stdio::piped()).spawn().unwrap();
    let swap = async {
        for factor in [2.0, 3.0, 4.0] {
            factors.push((farm.replace("model", &graphs::times(factor)).await["digest"].take(), factor as f64));
            farm.output("model", &input).await;
        }
        swapped.cancel();
    };
    let (results, ()) = tokio::join!(join_all([true, false].repeat(4).into_iter().map(load)), swap);
    for result in results.iter().flatten() {
        let (_, factor) = factors.iter().find(|(digest, _)| *digest == result["model"]["digest"]).unwrap();
        assert_eq!(result["output"]["outputs"][0]["data"], json!([factor, 2.0 * factor]), "{result}");
    }
    tokio::io::AsyncWriteExt::write_all(&mut file.stdin.take().unwrap(), input.to_string().as_bytes()).await.unwrap();
    let written = file.wait_with_output().await.unwrap();
    assert!(
        written.status.success() && json_lines(&String::from_utf8_lossy(&written.stdout)).len() == 1,
        "{written:?}"
    );

    let old = ("Ortyard-Digest", factors[1].0.as_str().unwrap());
    assert_fails(&farm.ask("run.model", &[old], &input).await, "digest_mismatch", "is now");
    let pinned = farm.ask("run.model", &[old, ("Ortyard-Superseded", "true")], &input).await;
    assert_eq!(pinned["output"]["outputs"][0]["data"], json!([2.0, 4.0]), "{pinned}");
    let other = farm.add("other", &graphs::times(9.0)).await["digest"].take();
    let foreign = [("Ortyard-Digest", other.as_str().unwrap()), ("Ortyard-Superseded", "true")];
    assert_fails(&farm.ask("run.model", &foreign, &input).await, "digest_mismatch", "is now");
}
