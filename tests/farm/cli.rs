//! Files in, files out.

use crate::harness::process::json_lines;
use crate::harness::*;

#[tokio::test]
async fn the_readmes_first_command_writes_a_vector_for_each_line() {
    let folder = tempfile::tempdir().unwrap();
    let (input, out) =
        (concat!(env!("CARGO_MANIFEST_DIR"), "/examples/sentences.txt"), folder.path().join("vectors.jsonl"));
    Ran::of(ortyard().args(["run", "--local", MINILM, input, "-o"]).arg(&out).env("TMPDIR", folder.path()))
        .await
        .succeeded();
    let rows = json_lines(&std::fs::read_to_string(&out).unwrap());
    assert!(rows.iter().map(|row| &row["text"]).eq(std::fs::read_to_string(input).unwrap().lines()));
    let likeness = |a: usize, b: usize| {
        floats(&rows[a]["vector"]).iter().zip(floats(&rows[b]["vector"])).map(|(a, b)| a * b).sum::<f64>()
    };
    assert!(likeness(4, 5) > likeness(4, 6) + 0.3);
    assert_eq!(folder.path().read_dir().unwrap().count(), 1, "the private farm's data was left behind");
}

#[tokio::test]
async fn rows_keep_the_order_of_their_files_and_bad_lines_fail_alone() {
    let farm = Farm::with(&["--model", MINILM]).await;
    farm.write("many.txt", (0..300).map(|n| format!("number {n}\r\n\r\n")).collect::<String>());
    farm.write("odd.txt", [b"caf\xe9\n", "word ".repeat(300).as_bytes(), b"\nnumber 7"].concat());
    let ran = farm.cli(&["run", "all-MiniLM-L6-v2", "many.txt", "odd.txt", "--long", "refuse"]).await;
    ran.fails_with("2 of 303 inputs failed; the first: odd.txt line 1");
    let rows = json_lines(&ran.stdout);
    assert!(
        (0..300)
            .all(|n| rows[n]["index"] == n && rows[n]["line"] == 2 * n + 1 && rows[n]["text"] == format!("number {n}"))
    );
    assert_fails(&rows[300], "invalid_input", "not UTF-8");
    assert_fails(&rows[301], "too_large", "300 tokens");
    assert_close(&floats(&rows[302]["vector"]), &floats(&rows[7]["vector"]), 1e-5);
    let figures = farm
        .cli(&["bench", "all-minilm-l6-v2", "--texts", "many.txt", "--in-flight", "4", "--seconds", "1", "--json"])
        .await
        .json();
    assert_eq!(figures["errors"], 0);
}

#[tokio::test]
async fn an_output_file_is_whole_or_untouched() {
    let farm = Farm::start().await;
    farm.add("double", &graphs::double()).await;
    farm.write("row.json", format!("\u{feff}{:#}", row(&[1.0])));
    farm.write("empty.jsonl", "\n");
    let out = farm.write("out.jsonl", "precious");
    for (arguments, words) in [
        (&["double", "row.json", "-o", "out.jsonl"][..], "--overwrite"),
        (&["double", "row.json", "missing.json", "-o", "out.jsonl", "--overwrite"], "cannot read missing.json"),
        (&["double", "empty.jsonl", "-o", "out.jsonl", "--overwrite"], "the input is empty"),
        (&["nope", "row.json", "-o", "out.jsonl", "--overwrite"], "(unknown_model)"),
        (&["double", "out.jsonl", "-o", "./out.jsonl", "--overwrite"], "would replace an input"),
    ] {
        farm.cli(&[&["run"], arguments].concat()).await.fails_with(words);
        assert_eq!(std::fs::read_to_string(&out).unwrap(), "precious");
    }
    farm.cli(&["run", "double", "row.json", "-o", "out.jsonl", "--overwrite"]).await.succeeded();
    let expected = json!({"index": 0, "file": "row.json", "outputs": [tensor("y", "FP32", &[1, 1], json!([2.0]))]});
    assert_eq!(json_lines(&std::fs::read_to_string(&out).unwrap()), [expected]);
    farm.cli(&["run", "double", "row.json", "-o", "y.safetensors"]).await.succeeded();
    let written = std::fs::read(farm.path("y.safetensors")).unwrap();
    assert_eq!(
        safetensors::SafeTensors::deserialize(&written).unwrap().tensor("y").unwrap().data(),
        2f32.to_le_bytes()
    );
    assert_eq!(farm.cli(&["run", "double"]).await.code, 2);
}

#[tokio::test]
async fn submit_prints_ids_that_job_wait_takes() {
    let farm = Farm::start().await;
    farm.add("double", &graphs::double()).await;
    farm.write("rows.jsonl", format!("{}\n{{}}\n{}\n", row(&[1.0]), row(&[2.0])));
    for _ in 0..2 {
        let ran = farm.cli(&["submit", "double", "rows.jsonl", "--id", "shot"]).await;
        ran.fails_with("rows.jsonl line 2");
        assert_eq!(ran.stdout, "shot\nshot-3\n");
    }
    let results = json_lines(&farm.cli(&["job", "wait", "shot", "shot-3"]).await.succeeded());
    assert_eq!([0, 1].map(|n| results[n]["output"]["outputs"][0]["data"][0].clone()), [2.0, 4.0]);
    assert_eq!(farm.cli(&["job", "get", "shot"]).await.json(), results[0]);
    farm.cli(&["job", "get", "shot-2"]).await.fails_with("unknown_job");
    assert_eq!(farm.cli(&["status", "--json"]).await.json()["stored_jobs"], 2);
    assert!(farm.cli(&["status"]).await.succeeded().contains("double"));
    for way in [&[][..], &["--submit"]] {
        let figures = farm
            .cli(&[&["bench", "double", "--in-flight", "8", "--seconds", "1", "--json"], way].concat())
            .await
            .json();
        assert!(
            figures["errors"] == 0 && figures["jobs_per_s"].is_f64() && figures.get("p99_ms").is_some(),
            "{figures}"
        );
    }
}

#[tokio::test]
async fn completions_know_the_commands_and_their_flags() {
    for shell in ["bash", "zsh", "fish"] {
        let script = Ran::of(ortyard().args(["completions", shell])).await.succeeded();
        assert!(script.contains("submit") && script.contains("precision"), "{shell}");
    }
}
