//! `transcribe`, with a real Whisper.

use crate::harness::speech::*;
use crate::harness::*;

const STREAM: (&str, &str) = ("Ortyard-Stream", "true");

async fn transcript(farm: &Farm, content_type: &str, audio: Vec<u8>) -> Value {
    let mut result = parse(&farm.raw("run.whisper", &[("Content-Type", content_type)], audio).await);
    assert_eq!(result["state"], "succeeded", "{result}");
    result["output"].take()
}

fn as_segments(chunks: Vec<Value>) -> Value {
    let segment = |mut chunk: Value| {
        assert_eq!(chunk.as_object_mut().unwrap().remove("language").unwrap(), "en");
        chunk
    };
    chunks.into_iter().map(segment).collect()
}

#[tokio::test]
async fn any_format_rate_and_layout_gives_the_same_words_down_to_the_last_and_silence_gives_none() {
    let farm = Farm::for_speech(&["--slots", "2"]).await;
    farm.add_whisper().await;
    let mut pcm = farm.spoken(&STORY[2..3]).await;
    let last_sound = pcm.as_chunks().0.iter().rposition(|pair| i16::from_le_bytes(*pair).abs() > 1000).unwrap();
    pcm.truncate(2 * last_sound);
    farm.write("mono.wav", wav(RATE, &pcm));
    // Twice the rate, and the voice only on the right.
    farm.write("stereo.raw", Vec::from_iter(pcm.chunks(2).flat_map(|sample| [&[0, 0], sample].concat().repeat(2))));
    for line in [
        "flac -s --endian=little --sign=signed --channels=2 --bps=16 --sample-rate=44100 stereo.raw -o stereo.flac",
        "flac -s -d stereo.flac -o stereo.wav",
        "lame --quiet --resample 48 --tt title --add-id3v2 stereo.wav high.MP3",
        "oggenc -Q --resample 16000 mono.wav -o low.ogg",
        "lame --quiet mono.wav plain.mp3 && cat plain.mp3 plain.mp3 high.MP3 > joined.mp3",
    ] {
        let mut shell = with_tools(process::program("sh"));
        Ran::of(shell.args(["-c", line]).current_dir(farm.folder.path())).await.succeeded();
    }
    // As a recorder leaves it that was stopped before it could write the length.
    let mut unfinished = wav(RATE, &pcm);
    [4, 40].into_iter().for_each(|at| unfinished[at..][..4].fill(0));
    farm.write("unfinished.wav", unfinished);
    let files = ["mono.wav", "stereo.wav", "stereo.flac", "high.MP3", "low.ogg", "unfinished.wav"];
    let rows = process::json_lines(&farm.cli(&[&["--json", "run", "whisper"], &files[..]].concat()).await.succeeded());
    assert_eq!(rows.len(), files.len());
    for row in rows {
        assert_eq!((words(row["text"].as_str().unwrap()), &row["language"]), (words(STORY[2]), &json!("en")), "{row}");
        assert_close(
            &[row["duration"].as_f64().unwrap()],
            &[last_sound as f64 / f64::from(RATE)],
            if row["file"] == "high.MP3" { 0.03 } else { 0.002 },
        );
    }
    assert_eq!(
        words(farm.cli(&["run", "whisper", "stereo.raw", "--rate", "44100", "--channels", "2"]).await.succeeded()),
        words(STORY[2])
    );

    let joined = farm.cli(&["--json", "run", "whisper", "joined.mp3"]).await.json();
    assert_close(&[joined["duration"].as_f64().unwrap()], &[3.0 * last_sound as f64 / f64::from(RATE)], 0.4);
    let mut damaged = std::fs::read(farm.path("stereo.flac")).unwrap();
    damaged[30_000..31_000].fill(7);
    let damaged = transcript(&farm, "audio/flac", damaged).await;
    assert_eq!(damaged["damaged_packets"], 1);
    assert_close(&[damaged["duration"].as_f64().unwrap()], &[last_sound as f64 / f64::from(RATE)], 0.002);
    let opposed =
        pcm.as_chunks().0.iter().flat_map(|&pair| [pair, (-i16::from_le_bytes(pair)).to_le_bytes()]).flatten();
    let opposed = transcript(&farm, "audio/pcm; rate=22050; channels=2", opposed.collect()).await;
    assert_eq!(words(opposed["text"].as_str().unwrap()), words(STORY[2]));

    let hiss = (0..160_000u32).scan(1u32, |seed, _| {
        *seed = seed.wrapping_mul(1_664_525).wrapping_add(1_013_904_223);
        Some(((*seed >> 16) as i16 / 200).to_le_bytes())
    });
    let hiss = Vec::from_iter(hiss.flatten());
    let cough = [&[0; 16_000], &hiss[..16_000], &[0; 32_000]].concat();
    for (silence, seconds) in [(cough, 2.0), (vec![0; 960_000], 30.0), (hiss, 10.0), (Vec::new(), 0.0)] {
        let expected = json!({"text": "", "segments": [], "language": null, "duration": seconds});
        assert_eq!(transcript(&farm, "audio/wav", wav(16_000, &silence)).await, expected);
    }
    for (content_type, body, cause) in [
        ("audio/wav", &b""[..], "empty"),
        ("audio/wav", b"hello", "is not WAV"),
        ("audio/wav", b"RIFF\0\0\0\0WAVEfmt ", "cannot be read"),
        ("audio/pcm; rate=1", b"", "1 Hz"),
        ("audio/wav; language=xx", b"RIFF", "no language `xx`"),
    ] {
        assert_fails(
            &parse(&farm.raw("run.whisper", &[("Content-Type", content_type)], body).await),
            "invalid_input",
            cause,
        );
    }
    assert_fails(
        &farm.ask("run.whisper", &[], &json!({"path": farm.path("mono.wav")})).await,
        "path_denied",
        "--allow-path",
    );
}

#[tokio::test]
async fn every_output_has_the_same_segments_through_each_interface_and_from_the_cache() {
    let farm = Farm::for_speech(&["--slots", "2", "--cache", "memory", "--http-port", "0"]).await;
    farm.add_whisper().await;
    let audio = wav(RATE, &[vec![0; 10 * RATE as usize], farm.spoken(&STORY[..2]).await].concat());
    farm.write("talk.wav", &audio);
    let output = transcript(&farm, "audio/wav", audio.clone()).await;
    assert_eq!(words(output["text"].as_str().unwrap()), words(STORY[..2].join(" ")));
    assert_close(&[output["segments"][0]["start"].as_f64().unwrap()], &[5.0], 0.6);

    let id = farm.cli(&["submit", "whisper", "talk.wav"]).await.succeeded();
    let (chunks, _) = farm.send(&format!("job.wait.{}", id.trim()), &[STREAM], &json!({})).await.all(0).await;
    assert_eq!(as_segments(chunks), output["segments"]);
    assert_eq!(farm.cli(&["run", "whisper", "talk.wav", "--to", "json"]).await.json(), output);
    let web = web::Web::of(&farm).await;
    for (name, media_type, start) in [
        ("a.txt", "text/plain", "Could"),
        ("a.SRT", "application/x-subrip", "1\n00:00:0"),
        ("a.vtt", "text/vtt", "WEBVTT\n\n00:00:0"),
    ] {
        let request = web.request(reqwest::Method::POST, "/v1/models/whisper/run").header("Accept", media_type);
        let served = request.body(audio.clone()).send().await.unwrap().text().await.unwrap();
        assert!(served.starts_with(start), "{served}");
        for command in [["run", "whisper", "talk.wav"], ["job", "get", id.trim()]] {
            farm.cli(&[&command[..], &["-o", name, "--overwrite"]].concat()).await.succeeded();
            assert_eq!(std::fs::read_to_string(farm.path(name)).unwrap(), served);
        }
    }
    farm.cli(&["run", "whisper", "talk.wav", "talk.wav", "-o", "b.srt"]).await.fails_with("transcript of one file");
    assert_eq!(transcript(&farm, "audio/wav; language=de-AT", audio).await["language"], "de");
}

#[tokio::test]
async fn a_long_recording_goes_on_from_its_stored_segments_when_its_worker_is_killed() {
    let farm = Farm::for_speech(&["--no-worker"]).await;
    farm.add_whisper().await;
    let mut first = farm.speech_worker("1").await;
    // Large enough to go by the worker's disk.
    let pcm = [farm.spoken(&STORY).await, vec![0; 70 * RATE as usize]].concat().repeat(5);
    assert!(pcm.len() > 8 << 20);
    farm.write("long.wav", wav(RATE, &pcm));
    let id = farm.cli(&["submit", "whisper", "long.wav"]).await.succeeded();
    let mut replies = farm.send(&format!("job.wait.{}", id.trim()), &[STREAM], &json!({})).await;
    let (_, heard) = replies.next().await;
    first.stop(Signal::KILL).await;
    let _second = farm.speech_worker("2").await;
    let (rest, result) = replies.all(1).await;
    assert_eq!(result["attempts"], 2, "{result}");
    assert_eq!(as_segments([vec![heard], rest].concat()), result["output"]["segments"]);
    assert_eq!(words(result["output"]["text"].as_str().unwrap()), words(STORY.repeat(5).join(" ")));
    let times = result["output"]["segments"]
        .as_array()
        .unwrap()
        .iter()
        .flat_map(|segment| [&segment["start"], &segment["end"]]);
    assert!(times.map(|time| time.as_f64().unwrap()).is_sorted());
}
