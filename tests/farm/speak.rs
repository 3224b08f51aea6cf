//! `speak`, with a real voice and the real espeak-ng.

use base64::Engine;

use crate::harness::speech::*;
use crate::harness::*;

const STREAM: (&str, &str) = ("Ortyard-Stream", "true");

fn audio(chunks: &[Value]) -> Vec<u8> {
    let decoded =
        |chunk: &Value| base64::engine::general_purpose::STANDARD.decode(chunk["audio"].as_str().unwrap()).unwrap();
    chunks.iter().flat_map(decoded).collect()
}

async fn file_of(farm: &Farm, result: &Value) -> Vec<u8> {
    let object = serde_json::from_value(result["output_ref"].clone()).unwrap_or_else(|_| panic!("{result}"));
    farm.client.download(&object).await.unwrap().into()
}

#[tokio::test]
async fn each_sentence_is_a_chunk_and_the_command_line_writes_them_however_the_text_is_saved() {
    let farm = Farm::for_speech(&["--slots", "2"]).await;
    let sentences = ["--help, or -w out.wav?", "Dr. Lee is here.", "Good night"];
    let (chunks, result) = farm.send("run.voice", &[STREAM], &json!({"text": sentences.join(" ")})).await.all(0).await;
    assert_eq!(Vec::from_iter(chunks.iter().map(|chunk| &chunk["text"])), sentences);
    assert!(chunks.iter().all(|chunk| audio(std::slice::from_ref(chunk)).len() > RATE as usize));
    let expected = wav(RATE, &audio(&chunks));
    assert!(file_of(&farm, &result).await == expected);

    let saved = "\u{feff}--help, or -w out.wav? Dr. Lee is\r\nhere.\r\n\r\n\r\nGood night\r\n";
    farm.write("text.txt", Vec::from_iter(saved.encode_utf16().flat_map(u16::to_le_bytes)));
    farm.cli(&["run", "voice", "text.txt", "-o", "out.WAV"]).await.succeeded();
    assert!(std::fs::read(farm.path("out.WAV")).unwrap() == expected);
    let piped = ortyard()
        .args(["run", "voice", "-o", "-", "--server", &farm.url])
        .arg(farm.path("text.txt"))
        .output()
        .await
        .unwrap();
    assert!(piped.stdout[40..44] == [255; 4] && piped.stdout[44..] == expected[44..]);
    let id = farm.cli(&["submit", "voice", "text.txt"]).await.succeeded();
    farm.cli(&["job", "get", id.trim(), "-o", "stored.wav"]).await.succeeded();
    assert!(std::fs::read(farm.path("stored.wav")).unwrap() == expected);

    // espeak-ng would take what is in two brackets for phonemes.
    assert!(farm.spoken(&["Say [[kpkpkpkp]] now."]).await == farm.spoken(&["Say ((kpkpkpkp)) now."]).await);
    assert!(farm.spoken(&["..."]).await.is_empty());
    farm.cli(&["run", "voice", "text.txt", "-o", "out.mp3"]).await.fails_with("give -o a .wav file");
    for (body, code, cause) in [
        (json!({"text": " \n"}), "invalid_input", "empty"),
        (json!({"text": "Hi", "speaker": "ann"}), "invalid_input", "no speaker `ann`"),
        (json!({"text": "Hi", "speed": 0}), "invalid_input", "0.5 to 3"),
        (json!({"text": "a ".repeat(70_000)}), "too_large", "131072"),
    ] {
        assert_fails(&farm.ask("run.voice", &[], &body).await, code, cause);
    }
}

#[tokio::test]
async fn a_killed_worker_repeats_no_chunk_and_the_file_is_what_the_watcher_heard() {
    let farm = Farm::for_speech(&["--no-worker", "--cache", "memory"]).await;
    farm.cli(&["model", "add", VOICES, "--file", VOICE_FILE, "--name", "random"]).await.succeeded();
    let mut first = farm.speech_worker("1").await;
    let sentences = Vec::from_iter((1..=16).map(|number| format!("This is line {number}.")));
    let id = farm.submit("random", &json!({"text": sentences.join(" ")})).await;
    let mut early = farm.send(&format!("job.wait.{id}"), &[STREAM], &json!({})).await;
    let heard = [early.next().await.1, early.next().await.1];
    first.stop(Signal::KILL).await;
    let _second = farm.speech_worker("2").await;
    let (rest, result) = early.all(2).await;
    let chunks = [&heard[..], &rest].concat();
    assert_eq!(Vec::from_iter(chunks.iter().map(|chunk| chunk["text"].as_str().unwrap())), sentences);
    assert_eq!(result["attempts"], 2);
    assert!(file_of(&farm, &result).await == wav(RATE, &audio(&chunks)));
    let late = farm.send(&format!("job.wait.{id}"), &[STREAM, ("Ortyard-After", "5")], &json!({})).await;
    assert!(late.all(5).await.0 == chunks[5..]);
    let printed = process::json_lines(&farm.cli(&["job", "watch", "--chunks", &id]).await.succeeded());
    assert!(printed[..16] == chunks);

    let said = async || file_of(&farm, &farm.ask("run.random", &[], &json!({"text": "Once more."})).await).await;
    assert!(said().await != said().await);
}

#[tokio::test]
async fn a_cancel_frees_the_slot_and_ends_the_chunks() {
    let farm = Farm::for_speech(&["--slots", "1"]).await;
    let id = farm.submit("voice", &json!({"text": STORY.repeat(500).join(" ")})).await;
    let mut replies = farm.send(&format!("job.wait.{id}"), &[STREAM], &json!({})).await;
    replies.next().await;
    assert_eq!(farm.job("cancel", &id).await["state"], "cancelled");
    let seen = 1 + replies.all(1).await.0.len();
    farm.until_workers(|workers| (workers[0].slots.free == 1 && workers[0].runners[0].busy_slots == 0).then_some(()))
        .await;
    let stored = farm.send(&format!("job.wait.{id}"), &[STREAM], &json!({})).await.all(0).await.0.len();
    assert!(stored <= seen + 1, "{stored} after {seen}");
    assert!(!farm.spoken(&["Next."]).await.is_empty());
}

#[tokio::test]
async fn a_worker_without_espeak_leaves_the_jobs_and_doctor_says_how_to_install_it() {
    let farm = Farm::for_speech(&["--no-worker"]).await;
    let bare = |arguments: &[&str]| {
        let mut command = ortyard();
        command.args(arguments).args(["--server", &farm.url]).env("PATH", farm.path("nothing"));
        command
    };
    tokio::task::spawn_blocking(process::onnxruntime).await.unwrap();
    let lacking = Daemon::start(&mut bare(&["worker"])).await;
    let id = farm.submit("voice", &json!({"text": "Hello."})).await;
    assert!(lacking.logged("could not load a model", 0).await.contains("espeak-ng"));
    let report = Ran::of(&mut bare(&["doctor", "voice"])).await;
    assert!(report.code == 1 && report.stdout.contains("install espeak-ng with"), "{report:?}");
    let able = farm.speech_worker("1").await;
    let result = farm.wait(&id).await;
    assert_eq!(result["worker"], farm.advert(&able).await.id.as_str(), "{result}");
    assert_eq!((&result["state"], &result["attempts"]), (&json!("succeeded"), &json!(1)));
}
