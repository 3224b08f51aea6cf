//! Live sessions, over plain NATS and from a pipe.

use std::process::Stdio;

use async_nats::Request;
use ortyard_shared::live::numbered;
use tokio::io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader};

use crate::harness::speech::*;
use crate::harness::*;

const OPEN: [(&str, &str); 2] = [("Ortyard-Live", "true"), ("Content-Type", "audio/pcm; rate=22050")];

struct Session<'a> {
    farm: &'a Farm,
    subject: String,
    replies: Replies,
}

impl<'a> Session<'a> {
    async fn open(farm: &'a Farm, more: &[(&str, &str)]) -> Self {
        Self::opened(farm, farm.send_bytes("run.whisper", &[&OPEN[..], more].concat(), "").await).await
    }

    async fn opened(farm: &'a Farm, mut replies: Replies) -> Self {
        let (_, opened) = replies.next().await;
        Self { farm, subject: opened["subject"].as_str().unwrap_or_else(|| panic!("{opened}")).to_owned(), replies }
    }

    async fn send(&self, seq: u32, piece: &[u8]) -> Value {
        let request = Request::new().headers(numbered(seq)).payload(piece.to_vec().into()).timeout(Some(PATIENCE));
        parse(&self.farm.nats().send_request(self.subject.clone(), request).await.unwrap())
    }
}

#[tokio::test]
async fn pieces_of_any_size_give_the_same_text_and_segments_come_while_the_client_talks() {
    let farm = Farm::for_speech(&["--slots", "2"]).await;
    farm.add_whisper().await;
    let pause = vec![0; 3 * RATE as usize];
    let pcm = [farm.spoken(&STORY[..1]).await, pause, farm.spoken(&STORY[1..2]).await].concat();
    let mut outputs = Vec::new();
    for size in [882, 44_100, 1237] {
        let (mut session, mut seq) = (Session::open(&farm, &[]).await, 0);
        for piece in pcm.chunks(size) {
            seq += 1;
            assert_eq!(session.send(seq, piece).await, json!({}));
        }
        assert_eq!(session.send(seq, b"a repeat is left out").await, json!({}));
        assert_eq!(words(session.replies.next().await.1["text"].as_str().unwrap()), words(STORY[0]));
        let mut closed = session.send(seq + 1, b"").await;
        assert_eq!(closed, session.replies.all(1).await.1);
        outputs.push(closed["output"].take());
    }
    assert_eq!(words(outputs[0]["text"].as_str().unwrap()), words(STORY[..2].join(" ")));
    assert!(outputs.iter().all(|output| *output == outputs[0]), "{outputs:?}");

    // A pipe ends with its input, or with Ctrl-C.
    for (flags, bytes, is_interrupted) in [(&["--rate", "22050"][..], pcm.clone(), true), (&[], wav(RATE, &pcm), false)]
    {
        let mut child = ortyard()
            .args(["run", "whisper", "-", "--server", &farm.url])
            .args(flags)
            .stdin(Stdio::piped())
            .spawn()
            .unwrap();
        let (mut stdin, mut stdout, mut text) =
            (child.stdin.take(), BufReader::new(child.stdout.take().unwrap()), String::new());
        stdin.as_mut().unwrap().write_all(&bytes).await.unwrap();
        soon(stdout.read_line(&mut text)).await.unwrap();
        if is_interrupted {
            signal(child.id().unwrap(), Signal::INT)
        } else {
            stdin = None
        }
        soon(stdout.read_to_string(&mut text)).await.unwrap();
        assert!(child.wait().await.unwrap().success(), "{text} {stdin:?}");
        assert_eq!(words(text), words(STORY[..2].join(" ")));
    }

    farm.write("kept.txt", "old");
    farm.cli(&["run", "whisper", "-", "-o", "kept.txt", "--overwrite"]).await.fails_with("there is no audio");
    assert_eq!(std::fs::read_to_string(farm.path("kept.txt")).unwrap(), "old");
    let mut idle = ortyard();
    idle.args(["run", "whisper", "-", "--rate", "22050", "--idle", "10s", "--overwrite", "--server", &farm.url, "-o"])
        .arg(farm.path("kept.txt"));
    let mut child = idle.stdin(Stdio::piped()).spawn().unwrap();
    let mut stdin = child.stdin.take().unwrap();
    stdin.write_all(&pcm).await.unwrap();
    assert!(String::from_utf8(child.wait_with_output().await.unwrap().stderr).unwrap().contains("idle_timeout"));
    assert!(words(std::fs::read_to_string(farm.path("kept.txt")).unwrap()).starts_with(&words(STORY[0])));
}

#[tokio::test]
async fn a_session_holds_a_slot_and_each_way_of_losing_it_has_a_name() {
    let farm = Farm::for_speech(&["--no-worker"]).await;
    farm.add_whisper().await;
    assert_fails(&parse(&farm.raw("run.voice", &OPEN, "").await), "invalid_input", "no live input");
    assert_fails(&parse(&farm.raw("submit.whisper", &OPEN, "").await), "invalid_input", "use run");
    assert_fails(&parse(&farm.raw("run.whisper", &OPEN, "audio").await), "invalid_input", "empty body");
    let mut worker = farm.speech_worker("1").await;

    let first = Session::open(&farm, &[]).await;
    farm.until_workers(|workers| (workers[0].slots.free == 0).then_some(())).await;
    let late = parse(&farm.raw("run.whisper", &[OPEN[0], OPEN[1], ("Ortyard-Deadline", "500ms")], "").await);
    assert_fails(&late, "deadline_exceeded", "500ms");
    let waiting = farm.send_bytes("run.whisper", &[OPEN[0], OPEN[1], ("Ortyard-Idle", "200ms")], "").await;
    assert_eq!(first.send(1, &[0; 64]).await, json!({}));
    assert_fails(&first.send(3, &[0; 64]).await, "piece_missing", "piece 2 is missing");
    assert_fails(&first.replies.result().await, "piece_missing", "piece 2 is missing");
    assert_fails(&Session::opened(&farm, waiting).await.replies.result().await, "idle_timeout", "200ms");

    let runner = async || farm.until_workers(|workers| workers[0].runners.first().map(|runner| runner.pid)).await;
    let flooded = Session::open(&farm, &[]).await;
    signal(runner().await, Signal::STOP);
    for seq in 1..=17 {
        farm.nats()
            .publish_with_headers(flooded.subject.clone(), numbered(seq), vec![0; 1 << 20].into())
            .await
            .unwrap();
    }
    assert_fails(&flooded.replies.result().await, "buffer_full", "wait for its reply");
    worker.logged("killing a runner", 0).await;
    farm.until_workers(|workers| (workers[0].slots.free == 1 && workers[0].resting.is_empty()).then_some(())).await;

    let crashed = Session::open(&farm, &[]).await;
    signal(worker.logged_field("model loaded", 1, "pid").await.parse().unwrap(), Signal::KILL);
    assert_fails(&crashed.replies.result().await, "runner_crashed", "SIGKILL");

    let orphaned = Session::open(&farm, &[]).await;
    worker.stop(Signal::KILL).await;
    assert_fails(&orphaned.send(1, &[0; 64]).await, "worker_lost", "open a new session");
    assert_fails(&orphaned.replies.result().await, "worker_lost", "open a new session");
}
