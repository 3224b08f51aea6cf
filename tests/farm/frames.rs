//! Ranges of frames, and the files that their jobs open.

use std::os::unix::fs::symlink;

use crate::harness::pictures::{self, frame, open};
use crate::harness::process::json_lines;
use crate::harness::*;

const AS_STORED: &str = "--scale 1 --range 0:1 --transfer none";

fn range(farm: &Farm, frames: &str, out: &str) -> Value {
    json!({"path": farm.path("show/in.####.png"), "out": farm.path(&format!("show/{out}/%04d.png")), "frames": frames})
}

async fn submit(farm: &Farm, rest: &str) -> String {
    farm.line(&format!("submit {rest}")).await.succeeded().trim().to_owned()
}

#[tokio::test]
async fn failed_frames_are_listed_and_only_they_are_repeated_in_every_pass() {
    let farm = Farm::for_frames(&[]).await;
    farm.add_image("invert", &pictures::inverse(), AS_STORED).await;
    farm.write_frames((-2..=12).filter(|number| *number != 7));
    farm.write("show/in.0008.png", &std::fs::read(farm.path("show/in.0008.png")).unwrap()[..100]);
    let first = submit(&farm, "invert show/in.####.png --frames -2-12 --out show/a/%04d.png").await;
    let second = submit(&farm, &format!("invert show/a/%04d.png --out show/b/##.png --after {first}")).await;

    let result = farm.wait(&first).await;
    assert_fails(&result, "parts_failed", "2 of 15 frames failed");
    let counts =
        json!({"frames": "-2-12", "total": 15, "succeeded": 13, "skipped": 0, "failed": 2, "failed_frames": "7-8"});
    assert_eq!(result["output"], counts);
    let failed = json_lines(&farm.line(&format!("--json job get {first} --failed")).await.succeeded());
    assert_eq!(Vec::from_iter(failed.iter().map(|chunk| chunk["frame"].as_i64().unwrap())), [7, 8]);
    assert_fails(&failed[0], "file_error", "in.0007.png");
    assert_fails(&failed[1], "invalid_input", "in.0008.png");
    let host = farm.client.workers().await.unwrap().remove(0).host;
    assert!(farm.line(&format!("job get {first} --failed")).await.succeeded().contains(&format!("7      {host}")));
    assert_fails(&farm.wait(&second).await, "parts_failed", "did not make this frame");
    assert_eq!(farm.files_in("show/b").len(), 13);

    farm.write_frames([7, 8]);
    let again = farm.line(&format!("job retry {first}")).await.succeeded();
    let second_again = farm.line(&format!("job retry {second} --after {again}")).await.succeeded();
    for id in [&again, &second_again] {
        let result = farm.wait(id.trim()).await;
        assert_eq!((&result["state"], &result["output"]["frames"]), (&json!("succeeded"), &json!("7-8")), "{result}");
    }
    (-2..=12).for_each(|number| assert!(open(farm.path(&format!("show/b/{number:02}.png"))) == frame(number)));
    farm.line(&format!("job retry {again}")).await.fails_with("every frame succeeded");
    farm.line(&format!("job delete {first} {second} {again} {second_again}")).await.succeeded();
    assert_eq!((farm.stored("ortyard-jobs").await, farm.stored("ortyard-results").await), (0, 0));
}

#[tokio::test]
async fn frames_stream_back_once_each_in_an_order_that_can_be_resumed() {
    let farm = Farm::for_frames(&[]).await;
    farm.add_image("same", &pictures::identity(), "").await;
    farm.write_frames(1..=30);
    let mut replies = farm.send("run.same", &[("Ortyard-Stream", "true")], &range(&farm, "1-30", "out")).await;
    let mut order = Vec::new();
    for seq in 1..=30 {
        let (found, chunk) = replies.next().await;
        let file = std::fs::read(chunk["output"]["path"].as_str().unwrap()).unwrap();
        assert_eq!((found, &chunk["output"]["size"]), (Some(seq), &json!(file.len())));
        assert_eq!(chunk["output"]["sha256"], ortyard_shared::Digest::of(&file).hex());
        order.push(chunk["frame"].as_i64().unwrap());
    }
    let id = replies.result().await["id"].as_str().unwrap().to_owned();
    let mut later =
        farm.send(&format!("job.wait.{id}"), &[("Ortyard-Stream", "true"), ("Ortyard-After", "20")], &json!({})).await;
    for (frame, seq) in order[20..].iter().zip(21..) {
        let (found, chunk) = later.next().await;
        assert_eq!((found, chunk["frame"].as_i64()), (Some(seq), Some(*frame)));
    }
    assert_eq!(later.result().await["output"]["succeeded"], 30);
    order.sort();
    assert_eq!(order, Vec::from_iter(1..=30));
}

#[tokio::test]
async fn a_high_job_and_a_short_range_do_not_wait_for_five_thousand_frames() {
    let farm = Farm::for_frames(&["--slots", "1"]).await;
    farm.add_image("slow", &pictures::sticky(5000.0), AS_STORED).await;
    farm.write_frames(1..=5000);
    let long = farm.submit("slow", &range(&farm, "1-5000", "long")).await;
    farm.until(async || farm.stored("ortyard-jobs").await == 5001).await;
    farm.until_running(&long).await;
    let done = async || farm.inspected().await[0].jobs_done;
    let (before, urgent) =
        (done().await, json!({"path": farm.path("show/in.0001.png"), "out": farm.path("show/urgent.png")}));
    let high = farm.submit_with("slow", &[("Ortyard-Priority", "high")], &urgent).await;
    let short = farm.submit("slow", &range(&farm, "1-10", "short")).await;
    assert_eq!([farm.wait(&high).await["state"].take(), farm.wait(&short).await["state"].take()], ["succeeded"; 2]);
    assert!(done().await - before < 1000);
    assert_eq!(farm.client.status().await.unwrap().queues.len(), 1);

    assert_eq!(farm.job("cancel", &long).await["state"], "cancelled");
    farm.until_queues_are_empty().await;
    let written = farm.files_in("show/long").len();
    let failed = json_lines(&farm.line(&format!("--json job get {long} --failed")).await.succeeded());
    assert!(
        written < 2000 && failed.len() >= 5000 - written && failed.iter().all(|frame| frame["state"] == "cancelled")
    );
}

#[tokio::test]
async fn the_chunks_of_a_cancelled_range_are_the_same_live_and_later() {
    let farm = Farm::for_frames(&[]).await;
    farm.add_image("invert", &pictures::inverse(), AS_STORED).await;
    farm.write_frames(1..=600);
    let id = farm.submit("invert", &range(&farm, "1-600", "out")).await;
    let follow = async || farm.send(&format!("job.wait.{id}"), &[("Ortyard-Stream", "true")], &json!({})).await;
    let rest = async |mut replies: Replies| {
        let mut chunks = Vec::new();
        while let (Some(_), chunk) = replies.next().await {
            chunks.push(chunk);
        }
        chunks
    };
    let mut live = follow().await;
    live.next().await;
    farm.job("cancel", &id).await;
    assert!(rest(live).await == rest(follow().await).await[1..]);
}

#[tokio::test]
async fn inputs_are_never_replaced_and_outputs_only_when_asked() {
    let farm = Farm::for_frames(&["--cache", "memory"]).await;
    farm.add_image("same", &pictures::identity(), "").await;
    farm.write_frames(1..=3);
    farm.write("show/out/0002.png", "an artist's work");
    farm.write("show/out/0003.png", "");
    let run = "run same show/in.####.png --out show/out/####.png";
    farm.line(run).await.fails_with("output_exists");
    assert_eq!(std::fs::read(farm.path("show/out/0002.png")).unwrap(), b"an artist's work");
    assert!(farm.line(&format!("{run} --skip-existing")).await.stderr.contains("wrote 0 files"));
    // The same request, for a frame that has been rendered again.
    for seed in [8, 9] {
        frame(seed).save(farm.path("show/in.0002.png")).unwrap();
        let job =
            json!({"path": farm.path("show/in.0002.png"), "out": farm.path("show/out/0002.png"), "overwrite": true});
        farm.output("same", &job).await;
        assert!(open(farm.path("show/out/0002.png")) == frame(seed));
    }
    assert_eq!(farm.files_in("show/out"), ["0001.png", "0002.png", "0003.png"]);

    symlink(".", farm.path("show/here")).unwrap();
    std::fs::hard_link(farm.path("show/in.0001.png"), farm.path("show/twin.png")).unwrap();
    for out in ["in.0001.png", "here/in.0001.png", "out/../in.0001.png", "twin.png"] {
        let job =
            json!({"path": farm.path("show/in.0001.png"), "out": farm.path(&format!("show/{out}")), "overwrite": true});
        assert_fails(&farm.ask("run.same", &[], &job).await, "invalid_input", "never overwritten");
    }
    let around =
        json!({"path": farm.path("show/in.0001.png"), "out": farm.path("show/new/../in.0001.png"), "overwrite": true});
    assert_fails(&farm.ask("run.same", &[], &around).await, "file_error", "folder");
    let crossing = json!({"path": "/a%d.png", "out": "/a1%d.png", "frames": "1-11", "overwrite": true});
    assert_fails(&farm.ask("submit.same", &[], &crossing).await, "invalid_input", "a11.png");
}

#[tokio::test]
async fn no_path_leads_out_of_the_allowed_folders() {
    let farm = Farm::for_frames(&[]).await;
    farm.add_image("same", &pictures::identity(), "").await;
    farm.write_frames([1]);
    std::fs::create_dir(farm.path("showreel")).unwrap();
    frame(2).save(farm.path("showreel/secret.png")).unwrap();
    for (link, target) in [("away", farm.path("showreel")), ("up", "../showreel".into()), ("inside", farm.path("show"))]
    {
        symlink(target, farm.path(&format!("show/{link}"))).unwrap();
    }
    let run = async |path: &str, out: &str| {
        farm.ask("run.same", &[], &json!({"path": farm.path(path), "out": farm.path(out)})).await
    };
    for folder in ["showreel", "show/../showreel", "show/away", "show/up", "show/away/../showreel"] {
        assert_fails(&run(&format!("{folder}/secret.png"), "show/out.png").await, "path_denied", "may open");
        assert_fails(&run(&format!("{folder}/absent.png"), "show/out.png").await, "path_denied", "may open");
        assert_fails(&run("show/in.0001.png", &format!("{folder}/new/out.png")).await, "path_denied", "may open");
    }
    assert_eq!(farm.files_in("showreel"), ["secret.png"]);
    assert_eq!(run("show/inside/in.0001.png", "show/inside/new/out.png").await["state"], "succeeded");
    Ran::of(process::program("mkfifo").arg(farm.path("show/pipe.png"))).await.succeeded();
    assert_fails(&run("show/pipe.png", "show/out.png").await, "invalid_input", "not a plain file");
}

#[tokio::test]
async fn frames_go_past_a_node_without_the_show_to_one_that_mounts_it_elsewhere() {
    let farm = Farm::with(&["--slots", "1"]).await;
    farm.add_image("same", &pictures::identity(), "").await;
    std::fs::create_dir(farm.path("show")).unwrap();
    farm.write_frames(1..=20);
    let job = json!({"path": r"S:\in.####.png", "out": r"s:\out\####.png", "frames": "1-20"});
    assert_fails(&farm.ask("run.same", &[], &job).await, "parts_failed", "without --allow-path");
    let show = farm.path("show").display().to_string();
    let _mounted = farm.worker(&["--slots", "1", "--allow-path", &show, "--path-map", &format!("S:={show}")]).await;
    assert_eq!(farm.wait(&farm.submit("same", &job).await).await["output"]["succeeded"], 20);
    assert_eq!(farm.files_in("show/out").len(), 20);
}

#[tokio::test]
async fn a_frame_whose_worker_was_lost_takes_only_its_own_picture_for_its_output() {
    let farm = Farm::for_frames(&["--no-worker"]).await;
    farm.add_image("sticky", &pictures::sticky(1.0), AS_STORED).await;
    let flags = ["--slots", "2", "--allow-path", farm.folder.path().to_str().unwrap()];
    let white = pictures::Rgb16::from_pixel(8, 6, [u16::MAX; 3].into());
    (1..=2).for_each(|number| white.save(farm.path(&format!("show/in.000{number}.png"))).unwrap());
    let (id, mut lost) = (farm.submit("sticky", &range(&farm, "1-2", "out")).await, farm.worker(&flags).await);
    for part in 1..=2 {
        farm.until_running(&format!("{id}~part{part}")).await;
    }
    lost.stop(Signal::KILL).await;
    // What it would have left, had it died a moment later and rounded otherwise.
    farm.write_frames(1..=2);
    let mut nearly = frame(1);
    nearly.iter_mut().for_each(|sample| *sample += 1);
    let staged = format!("show/out/.ortyard-{}-0", ortyard_shared::Digest::of(b"0001.png").short());
    farm.write(&staged, "half a file");
    nearly.save(farm.path("show/out/0001.png")).unwrap();
    frame(9).save(farm.path("show/out/0002.png")).unwrap();

    let _next = farm.worker(&flags).await;
    let result = farm.wait(&id).await;
    assert_fails(&result, "parts_failed", "0002.png\" exists");
    assert_eq!(result["output"]["failed_frames"], "2");
    assert!(open(farm.path("show/out/0001.png")) == nearly && open(farm.path("show/out/0002.png")) == frame(9));
    assert_eq!(farm.files_in("show/out"), ["0001.png", "0002.png"]);
}

#[tokio::test]
async fn a_range_is_fed_as_room_comes_and_by_another_coordinator() {
    let mut farm = Farm::for_frames(&["--no-worker", "--max-queued", "10"]).await;
    farm.add_image("same", &pictures::identity(), "").await;
    farm.write_frames(1..=25);
    let id = farm.submit_with("same", &[("Ortyard-Id", "shot")], &range(&farm, "1-25", "out")).await;
    farm.up.logged("could not queue all frames", 0).await;
    assert_fails(
        &farm.ask("submit.same", &[("Ortyard-Id", "shot")], &range(&farm, "1-26", "out")).await,
        "id_conflict",
        "shot",
    );
    farm.line("model remove same").await.succeeded();
    farm.up.stop(Signal::TERM).await;
    let show = farm.path("show");
    let farm = Farm::in_folder(farm.folder, &["--allow-path", show.to_str().unwrap()]).await;
    assert_eq!(farm.wait(&id).await["output"]["succeeded"], 25);
    assert_eq!(farm.stored("ortyard-jobs").await, 26);
}

#[tokio::test]
async fn a_doubtful_range_is_refused_by_name() {
    let farm = Farm::for_frames(&["--no-worker"]).await;
    farm.add_image("same", &pictures::identity(), "").await;
    farm.add("double", &graphs::double()).await;
    for (job, code, words) in [
        (json!({"path": "/a.####.png", "out": "/b.####.png"}), "invalid_input", "give `frames`"),
        (json!({"path": "/a.png", "out": "/b.####.png", "frames": "1"}), "invalid_input", "input's file name"),
        (json!({"path": "/a.####.png", "out": "/b.png", "frames": "1-2"}), "invalid_input", "one file"),
        (json!({"path": "/a.####.png", "out": "/b.####.png", "frames": "1-x"}), "invalid_input", "1-x"),
        (json!({"path": "/a.####.png", "out": "/b.####.png", "frames": "1-100001"}), "invalid_input", "100000 frames"),
        (json!({"path": "/a.####.png", "out": "/b.####.dpx", "frames": "1"}), "invalid_input", "OpenEXR"),
        (json!({"path": "a.png", "out": "/b.png"}), "invalid_input", "absolute"),
        (json!({"path": "https://example.com/a.png", "out": "/b.png"}), "invalid_input", "absolute"),
        (json!({"path": "/a.png", "out": "/b.png", "mask": "/m.png"}), "invalid_input", "no mask"),
        (json!({"path": "/a.png"}), "invalid_input", "`out`"),
    ] {
        assert_fails(&farm.ask("submit.same", &[], &job).await, code, words);
    }
    assert_fails(
        &farm.ask("submit.same", &[("Ortyard-After-Job", "nope")], &range(&farm, "1", "out")).await,
        "unknown_job",
        "nope",
    );
    farm.line("submit same show/in.####.png --out show/out.####.png").await.fails_with("no file matches");
    farm.line("submit double show/in.####.png --frames 1 --out show/out.####.png")
        .await
        .fails_with("--capability image");
    assert_eq!(farm.stored("ortyard-jobs").await, 0);
}
