//! Files of texts: their formats, resuming, and groups.

use std::io::Write;

use futures_util::StreamExt;
use tokio::io::AsyncWriteExt;

use crate::harness::process::json_lines;
use crate::harness::toys::{toy_farm, toy_folder, toy_graph};
use crate::harness::*;

/// Row `n` is a text of its own for each `n`, with a bad one and a long one among every 100.
fn corpus(rows: std::ops::Range<usize>) -> String {
    let text = |n: usize| match n % 100 {
        7 => json!(null),
        9 => json!("a b ".repeat(20)),
        _ => json!(format!("{}{}{n}", "a ".repeat(n % 5), "b ".repeat(n % 7))),
    };
    rows.map(|n| format!("{}\n", json!({"id": n, "text": text(n)}))).collect()
}

fn read(farm: &Farm, name: &str) -> Vec<u8> {
    std::fs::read(farm.path(name)).unwrap()
}

#[tokio::test]
async fn every_format_however_saved_gives_the_same_rows() {
    let farm = toy_farm(&[]).await;
    let utf16 = |text: &str| format!("\u{feff}{text}").encode_utf16().flat_map(u16::to_le_bytes).collect::<Vec<u8>>();
    let mut packed = flate2::write::GzEncoder::new(Vec::new(), Default::default());
    packed.write_all(b"key,body\n1,a\n2,\n3,\"b\na\"\n").unwrap();
    let files: [(&str, Vec<u8>); 6] = [
        ("clean.csv", "key,body\n1,a\n2,\n3,\"b\na\"\n".into()),
        (
            "excel.CSV",
            "\u{feff}sep=;\r\nMay export;;\r\n\r\nKey;Notes;BODY\r\n1;x,y;a\r\n;;\r\n2;;\r\n3;;\"b\r\na\"\r\n".into(),
        ),
        ("unicode.tsv", utf16("key\tbody\r\n1\ta\r\n2\t\r\n3\t\"b\na\"")),
        ("packed.csv.gz", packed.finish().unwrap()),
        (
            "lines.jsonl",
            utf16("{\"key\": 1, \"Body\": \"a\"}\r\n\r\n{\"key\": 2}\r\n{\"body\": \"b\\na\", \"key\": \"3\"}"),
        ),
        ("table.parquet", tables::parquet(&[Some("a"), None, Some("b\na")])),
    ];
    for (name, bytes) in files {
        farm.write(name, bytes);
        let ran = farm.cli(&["run", "toy", name, "--text-field", "body", "--id-field", "key"]).await;
        ran.fails_with("1 of 3 inputs failed");
        let brief = |row: &Value| json!([row["id"].to_string().trim_matches('"'), row["vector"], row["error"]["code"]]);
        let rows: Value = json_lines(&ran.stdout).iter().map(brief).collect();
        assert_eq!(
            rows,
            json!([["1", [3.0, 1.0], null], ["2", null, "invalid_input"], ["3", [2.25, 3.0], null]]),
            "{name}"
        );
        farm.cli(&["run", "toy", name]).await.fails_with("give --text-field");
    }
    farm.write("cut.parquet", &read(&farm, "table.parquet")[..60]);
    farm.cli(&["run", "toy", "cut.parquet"]).await.fails_with("cut short");
    farm.write("sheet.xlsx", "PK");
    farm.cli(&["run", "toy", "sheet.xlsx"]).await.fails_with("save it as one of those");

    farm.write("docs/deep/2.txt", "b\r\na\r\n");
    farm.write("docs/1.txt", "a");
    let rows = json_lines(&farm.cli(&["run", "toy", "docs/**/*.txt", "--format", "files"]).await.succeeded());
    assert_eq!(
        rows,
        [
            json!({"index": 0, "file": "docs/1.txt", "vector": [3.0, 1.0]}),
            json!({"index": 1, "file": "docs/deep/2.txt", "vector": [2.25, 3.0]})
        ]
    );
    farm.cli(&["run", "toy", "docs/*.md"]).await.fails_with("no file matches");
    farm.cli(&["run", "toy", "docs/1.txt", "--text-field", "body"]).await.fails_with("give --format");
}

#[tokio::test]
async fn parquet_and_npy_keep_a_row_for_each_input() {
    let farm = toy_farm(&[]).await;
    farm.write("texts.csv", format!("id,text\nempty,\nshort,a\nlong,{}\n", "a ".repeat(15)));
    for out in ["out.parquet", "out.npy"] {
        farm.cli(&["run", "toy", "texts.csv", "-o", out]).await.fails_with("1 of 3 inputs failed");
    }
    let rows = tables::read_parquet(&farm.path("out.parquet"));
    assert!(
        rows[0].contains(r#"id: "empty""#)
            && rows[0].contains(r#"error_code: "invalid_input""#)
            && rows[0].ends_with("vector: null, windows: null}"),
        "{rows:?}"
    );
    assert!(rows[1].ends_with("error: null, vector: [3.0, 1.0], windows: null}"), "{rows:?}");
    assert!(
        rows[2].ends_with(
            "windows: [{start: 0, end: 28, vector: [5.4375, 0.1875]}, {start: 24, end: 30, vector: [4.2, 0.6]}]}"
        ),
        "{rows:?}"
    );

    let matrix = read(&farm, "out.npy");
    assert!(
        matrix.starts_with(b"\x93NUMPY\x01\x00\x76\x00{'descr': '<f4', 'fortran_order': False, 'shape': (3, 2), } ")
    );
    let values: Vec<f32> = matrix[128..].chunks(4).map(|bytes| f32::from_le_bytes(bytes.try_into().unwrap())).collect();
    assert_eq!(format!("{values:?}"), "[NaN, NaN, 3.0, 1.0, NaN, NaN]");
    let rest = json_lines(&String::from_utf8(read(&farm, "out.npy.jsonl")).unwrap());
    assert_eq!(rest[1], json!({"index": 1, "id": "short", "file": "texts.csv", "line": 3}));
    assert!(rest[0]["error"].is_object() && rest[2]["windows"][1]["end"] == 30);
    std::fs::remove_file(farm.path("out.npy")).unwrap();
    farm.cli(&["run", "toy", "texts.csv", "-o", "out.npy"]).await.fails_with("out.npy.jsonl exists");
}

#[tokio::test]
async fn a_killed_run_goes_on_without_redoing_what_was_finished() {
    let farm = toy_farm(&[]).await;
    let start = |out: &str| {
        let mut command = ortyard();
        command
            .args(["run", "toy", "-", "--format", "jsonl", "-o", out, "--server", &farm.url])
            .current_dir(farm.path(""));
        command.stdin(std::process::Stdio::piped()).spawn().unwrap()
    };
    let run = async |out: &str, input: String| {
        let (mut child, before) = (start(out), farm.inspected().await[0].jobs_done);
        child.stdin.take().unwrap().write_all(input.as_bytes()).await.unwrap();
        child.wait().await.unwrap();
        (farm.inspected().await[0].jobs_done - before, read(&farm, out))
    };
    let (jobs, whole) = run("whole.jsonl", corpus(0..1280)).await;
    assert_eq!(jobs, 10);

    for (out, changed) in [("same.jsonl", false), ("changed.jsonl", true)] {
        let mut killed = start(out);
        killed.stdin.as_mut().unwrap().write_all(corpus(0..641).as_bytes()).await.unwrap();
        let journal = farm.path(&format!(".{out}.resume"));
        farm.until(async || {
            String::from_utf8_lossy(&std::fs::read(&journal).unwrap_or_default()).matches("normalised").count() == 5
        })
        .await;
        farm.cli(&["run", "toy", "-", "-o", out]).await.fails_with("another `ortyard run` is writing");
        killed.kill().await.unwrap();
        assert!(!farm.path(out).exists());
        let input = if changed { corpus(0..1280).replace(r#"300""#, r#"300 b""#) } else { corpus(0..1280) };
        let (jobs, resumed) = run(out, input).await;
        assert_eq!((jobs, resumed == whole), if changed { (8, false) } else { (5, true) });
    }
    let hidden = farm
        .path("")
        .read_dir()
        .unwrap()
        .map(|file| file.unwrap().file_name())
        .filter(|name| name.as_encoded_bytes()[0] == b'.');
    assert_eq!(hidden.count(), 0);
}

#[tokio::test]
async fn a_submitted_corpus_has_one_id_and_one_version_and_is_collected_later() {
    let farm = toy_farm(&[]).await;
    farm.write("big.jsonl", corpus(0..1000));
    farm.write("small.txt", "a\n\nb\n");
    farm.cli(&["run", "toy", "big.jsonl", "-o", "expected.parquet"]).await.fails_with("10 of 1000");
    let submit = ["submit", "toy", "big.jsonl", "--id", "corpus", "--pool", "later"];
    for _ in 0..2 {
        let submitted = farm.cli(&submit).await;
        submitted.fails_with("big.jsonl line 8");
        assert_eq!((&*submitted.stdout, farm.stored("ortyard-jobs").await), ("corpus\n", 9));
    }
    assert_eq!(farm.job("get", "corpus").await, json!({"id": "corpus", "state": "queued"}));
    assert_eq!(farm.cli(&["job", "list", "--ids"]).await.succeeded(), "corpus\n");

    let small = farm.cli(&["submit", "toy", "small.txt"]).await.succeeded();
    assert_eq!(
        farm.cli(&["job", "get", small.trim(), "-o", "-"]).await.succeeded(),
        farm.cli(&["run", "toy", "small.txt"]).await.succeeded()
    );
    toy_folder(&farm, "toy", &toy_graph(false), &[], Some("cls_token"));
    farm.cli(&["model", "add", "toy", "--replace"]).await.succeeded();
    farm.cli(&submit).await.fails_with("another model, version or input");

    let mut ended = farm.nats().subscribe("ortyard.stored.corpus.result").await.unwrap();
    let _worker = farm.worker(&["--pool", "later"]).await;
    assert_eq!(parse(&soon(ended.next()).await.unwrap())["state"], "succeeded");
    farm.cli(&["job", "get", "corpus", "-o", "collected.parquet"]).await.fails_with("10 of 1000");
    assert_eq!(read(&farm, "collected.parquet"), read(&farm, "expected.parquet"));
    farm.cli(&["job", "delete", "corpus", small.trim()]).await.succeeded();
    assert_eq!(farm.stored("ortyard-jobs").await + farm.stored("ortyard-results").await, 0);
}

#[tokio::test]
async fn cancelling_a_group_cancels_its_parts_and_a_retry_repeats_only_those_that_failed() {
    let farm = toy_farm(&[]).await;
    let texts = |text: &str| json!({"texts": [text], "echo": []});
    for (number, pool) in [(1, None), (2, Some("later")), (3, None)] {
        let id = format!("group~part{number}");
        let headers: Vec<_> =
            [("Ortyard-Id", id.as_str())].into_iter().chain(pool.map(|pool| ("Ortyard-Pool", pool))).collect();
        farm.submit_with("toy", &headers, &texts(&"a ".repeat(number))).await;
    }
    let close = async |parts: &str| {
        parse(&farm.raw("submit.toy", &[("Ortyard-Id", "group"), ("Ortyard-Parts", parts)], "").await)
    };
    assert_fails(&close("4").await, "invalid_input", "group~part4");
    assert_eq!(close("3").await["state"], "queued");
    tokio::join!(farm.wait("group~part1"), farm.wait("group~part3"));
    assert_eq!(farm.job("get", "group").await["state"], "running");
    assert_eq!(farm.job("cancel", "group").await["state"], "cancelled");
    assert_eq!(farm.job("get", "group~part2").await["state"], "cancelled");

    let failed = farm.cli(&["job", "retry", "group"]).await.succeeded();
    farm.job("cancel", &format!("{}~part2", failed.trim())).await;
    assert_fails(&farm.wait(failed.trim()).await, "parts_failed", "1 of 3 parts");
    let collected = farm.cli(&["job", "get", failed.trim(), "-o", "-"]).await;
    collected.fails_with("1 of 3 inputs failed");
    assert_fails(&json_lines(&collected.stdout)[1], "cancelled", "job retry");
    let again = farm.cli(&["job", "retry", failed.trim()]).await.succeeded();
    farm.cli(&["job", "delete", "group", failed.trim()]).await.succeeded();
    // Only now, because a worker starts a cancelled job that is very new, and would count it.
    let worker = farm.worker(&["--pool", "later"]).await;
    let rows = json_lines(&farm.cli(&["job", "get", again.trim(), "-o", "-"]).await.succeeded());
    assert_eq!(rows.iter().map(|row| floats(&row["vector"])[0]).collect::<Vec<_>>(), [3.0, 3.75, 4.2]);
    assert_eq!(farm.inspected().await.iter().find(|advert| advert.pid == worker.pid).unwrap().jobs_done, 1);
    farm.cli(&["job", "delete", again.trim()]).await.succeeded();
    assert_eq!(farm.stored("ortyard-jobs").await, 0);
}

#[tokio::test]
async fn the_parts_of_a_group_outlast_retention_until_it_ends() {
    let farm = toy_farm(&["--keep-jobs", "0"]).await;
    let body = json!({"texts": ["a"]});
    farm.submit_with("toy", &[("Ortyard-Id", "group~part2"), ("Ortyard-Pool", "later")], &body).await;
    let before = farm.submit("toy", &body).await;
    farm.wait(&before).await;
    farm.submit_with("toy", &[("Ortyard-Id", "group~part1")], &body).await;
    farm.raw("submit.toy", &[("Ortyard-Id", "group"), ("Ortyard-Parts", "2")], "").await;
    farm.until(async || farm.job("get", &before).await["error"]["code"] == "unknown_job").await;
    let mut looks = farm.nats().subscribe("$JS.API.STREAM.MSG.GET.ortyard-results").await.unwrap();
    while !String::from_utf8_lossy(&soon(looks.next()).await.unwrap().payload).contains("group.result") {}
    assert_eq!(farm.job("get", "group~part1").await["state"], "succeeded");
    farm.job("cancel", "group").await;
    farm.until(async || farm.stored("ortyard-jobs").await == 0).await;
}
