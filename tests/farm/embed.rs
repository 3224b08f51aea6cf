use futures_util::future::join_all;

use crate::harness::toys::{toy_farm, toy_folder, toy_graph};
use crate::harness::*;

const NAME: &str = "all-minilm-l6-v2";

/// A text that MiniLM reads as `count` tokens, its two special ones included.
fn tokens(count: usize, last_word: &str) -> String {
    format!("{}{last_word}", "word ".repeat(count - 3))
}

async fn vectors(farm: &Farm, model: &str, body: Value) -> Vec<Vec<f64>> {
    farm.output(model, &body).await["items"].as_array().unwrap().iter().map(|item| floats(&item["vector"])).collect()
}

fn cosine(a: &[f64], b: &[f64]) -> f64 {
    a.iter().zip(b).map(|(a, b)| a * b).sum()
}

#[tokio::test]
async fn minilm_reads_256_tokens_and_never_cuts_in_silence() {
    let farm = Farm::with(&["--model", MINILM]).await;
    let shown = farm.cli(&["model", "show", NAME]).await.succeeded();
    assert!(shown.lines().any(|line| line.split_whitespace().eq(["max_tokens", "256"])), "{shown}");
    for count in [127, 129, 200, 256] {
        let pair = vectors(&farm, NAME, json!({"texts": [tokens(count, "cat"), tokens(count, "volcano")]})).await;
        assert!(cosine(&pair[0], &pair[1]) < 0.9999, "the end of {count} tokens was not read");
    }
    let items = farm
        .output(NAME, &json!({"texts": [tokens(257, "cat"), "short", tokens(300, "cat")], "long": "refuse"}))
        .await["items"]
        .take();
    assert_fails(&items[0], "too_large", "255 tokens");
    assert_eq!(floats(&items[1]["vector"]).len(), 384);
    assert_eq!(
        [&items[2]["error"]["index"], &items[2]["error"]["tokens_total"], &items[2]["error"]["tokens_limit"]],
        [2, 298, 254]
    );
    let cut = farm.output(NAME, &json!({"texts": [tokens(300, "cat"), tokens(256, "word")], "long": "truncate"})).await
        ["items"]
        .take();
    assert_eq!((cut[0].get("truncated"), cut[1].get("truncated")), (Some(&json!(true)), None));
    assert_close(&floats(&cut[0]["vector"]), &floats(&cut[1]["vector"]), 1e-6);
}

#[tokio::test]
async fn minilm_matches_its_reference_alone_and_in_any_company() {
    let farm = Farm::with(&["--model", MINILM]).await;
    let output = farm.output(NAME, &json!({"texts": ["This is an example sentence"]})).await;
    // From onnxruntime and tokenizers in Python, with mean pooling.
    assert_close(
        &floats(&output["items"][0]["vector"])[..4],
        &[0.067_656_9, 0.063_495_9, 0.048_713_1, 0.079_305_0],
        1e-5,
    );
    assert_eq!(
        [&output["dimensions"], &output["distance"], &output["normalised"]],
        [&json!(384), &json!("cosine"), &json!(true)]
    );
    let texts: Vec<String> = (0..40).map(|n| tokens(4 + n * n % 23, &n.to_string())).collect();
    let (as_one_job, as_many) = tokio::join!(
        vectors(&farm, NAME, json!({"texts": texts})),
        join_all(texts.iter().map(|text| vectors(&farm, NAME, json!({"texts": [text]}))))
    );
    for (index, text) in texts.iter().enumerate() {
        let alone = vectors(&farm, NAME, json!({"texts": [text]})).await.remove(0);
        assert_close(&as_one_job[index], &alone, 1e-5);
        assert_close(&as_many[index][0], &alone, 1e-5);
    }
}

#[tokio::test]
async fn a_dynamically_quantised_model_runs_each_text_alone() {
    let farm = Farm::start().await;
    let added =
        farm.cli(&["--json", "model", "add", MINILM, "--file", "model_quantized.onnx", "--name", "int8"]).await.json();
    assert_eq!(added["options"]["batch"], false);
    let alone = vectors(&farm, "int8", json!({"texts": ["a short text"]})).await.remove(0);
    let (long, short) = (
        json!({"texts": vec![tokens(200, "cat"); 8]}),
        json!({"texts": ["three other words", "a short text", "stock markets fell"]}),
    );
    let (_, in_company) =
        tokio::join!(vectors(&farm, "int8", long), join_all((0..8).map(|_| vectors(&farm, "int8", short.clone()))));
    in_company.iter().for_each(|vectors| assert_eq!(vectors[1], alone));
}

#[tokio::test]
async fn pooling_comes_from_the_folder_or_is_asked_for() {
    let farm = Farm::start().await;
    for (name, pools_itself, modules, pooling, expected) in [
        ("mean", false, &[][..], "mean_tokens", [2.25, 3.0]),
        ("cls", false, &["Normalize"], "cls_token", [0.6, 0.8]),
        ("max", false, &[], "max_tokens", [6.0, 9.0]),
        ("last", false, &[], "lasttoken", [0.0, -1.0]),
        ("own", true, &["Dense"], "mean_tokens", [0.0, -1.0]),
    ] {
        toy_folder(&farm, name, &toy_graph(pools_itself), modules, Some(pooling));
        assert_eq!(farm.cli(&["--json", "model", "add", name]).await.json()["capability"], "embed");
        assert_close(
            &vectors(&farm, name, json!({"texts": ["a b", "a a a", "a b a", "b b b b"]})).await[0],
            &expected,
            1e-6,
        );
    }
    toy_folder(&farm, "dense", &toy_graph(false), &["LSTM"], Some("mean_tokens"));
    farm.cli(&["model", "add", "dense"]).await.fails_with("has a LSTM layer that is not in its graph");
    toy_folder(&farm, "silent", &toy_graph(false), &[], None);
    farm.cli(&["model", "add", "silent"]).await.fails_with("give --pooling");
    farm.cli(&["model", "add", "silent/onnx/model.onnx", "--pooling", "CLS"]).await.succeeded();
    assert_close(&vectors(&farm, "model", json!({"texts": ["a"]})).await[0], &[0.6, 0.8], 1e-6);
}

#[tokio::test]
async fn a_bad_text_fails_alone_and_items_stay_aligned() {
    let farm = toy_farm(&[]).await;
    let items = farm.output("toy", &json!({"texts": ["a", "", " ", "b", "nan"]})).await["items"].take();
    assert_eq!([&items[0], &items[3]], [&json!({"vector": [3.0, 1.0]}), &json!({"vector": [1.0, 4.0]})]);
    for (index, code, words) in
        [(1, "invalid_input", "empty"), (2, "invalid_input", "empty"), (4, "model_failed", "NaN")]
    {
        assert_fails(&items[index], code, words);
        assert_eq!(items[index]["error"]["index"], index);
    }
    assert_fails(&farm.output("toy", &json!({"texts": [""]})).await["items"][0], "invalid_input", "empty");
    assert_fails(&farm.ask("run.toy", &[], &json!({"texts": []})).await, "invalid_input", "`texts` is empty");
    assert_fails(&farm.ask("run.toy", &[], &json!({"text": "a"})).await, "invalid_input", "unknown field `text`");
    assert_fails(&farm.ask("run.toy", &[], &json!({"texts": vec!["a"; 10_001]})).await, "too_large", "10000");
}

#[tokio::test]
async fn prompts_and_base64_are_applied() {
    let farm = toy_farm(&[]).await;
    assert_eq!(vectors(&farm, "toy", json!({"texts": ["a"], "kind": "query"})).await, [[2.25, 3.0]]);
    assert_eq!(vectors(&farm, "toy", json!({"texts": ["a"], "kind": "passage"})).await, [[3.0, 1.0]]);
    assert_eq!(
        farm.output("toy", &json!({"texts": ["a"], "encoding": "base64"})).await["items"][0]["vector"],
        "AABAQAAAgD8="
    );
}

#[tokio::test]
async fn chunks_stream_in_order_and_can_be_resumed() {
    let farm = toy_farm(&[]).await;
    let body = json!({"texts": (0..100).map(|n| "a ".repeat(n % 14)).collect::<Vec<_>>()});
    let (stream, resume) = (("Ortyard-Stream", "true"), ("Ortyard-After", "2"));
    let wait = format!("job.wait.{}", farm.submit("toy", &body).await);
    for (subject, headers, first) in
        [("run.toy", &[stream][..], 1), (&wait, &[stream], 1), (&wait, &[stream, resume], 3)]
    {
        let (mut replies, mut items) = (farm.send(subject, headers, &body).await, Vec::new());
        for expected in first..=4 {
            let (seq, chunk) = replies.next().await;
            assert_eq!((seq, &chunk["offset"]), (Some(expected), &json!(32 * (expected - 1))));
            items.extend(chunk["items"].as_array().unwrap().clone());
        }
        let (seq, result) = replies.next().await;
        assert_eq!(
            (seq, &result["output"]["items"].as_array().unwrap()[32 * (first as usize - 1)..]),
            (None, &items[..])
        );
    }
}

#[tokio::test]
async fn a_long_text_is_embedded_whole_as_windows_that_are_each_their_bytes_alone() {
    let farm = Farm::start().await;
    farm.cli(&["model", "add", MINILM, "--query-prefix", "query: "]).await.succeeded();
    let text: String = (0..150).map(|n| format!("Shot {n} — 模型 cafe\u{301} 🙂. ")).collect();
    let mut texts = vec!["short"; 40];
    texts[31] = &text;
    let mut replies = farm
        .send(&format!("run.{NAME}"), &[("Ortyard-Stream", "true")], &json!({"texts": texts, "kind": "query"}))
        .await;
    let (first_chunk, _, result) = (replies.next().await.1, replies.next().await, replies.result().await);
    let item = &result["output"]["items"][31];
    assert!(item.get("vector").is_none() && *item == first_chunk["items"][31]);
    let (windows, mut covered) = (item["windows"].as_array().unwrap(), 0);
    assert!(windows.len() > 4);
    for window in windows {
        let [start, end] = ["start", "end"].map(|key| window[key].as_u64().unwrap() as usize);
        assert!(start < covered.max(1) && end > covered);
        let alone =
            vectors(&farm, NAME, json!({"texts": [&text[start..end]], "kind": "query", "long": "refuse"})).await;
        assert_close(&floats(&window["vector"]), &alone[0], 1e-5);
        covered = end;
    }
    assert_eq!(covered, text.len());
    let refused = farm.output(NAME, &json!({"texts": [tokens(300, "cat")], "kind": "query", "long": "refuse"})).await;
    assert_eq!(
        [&refused["items"][0]["error"]["tokens_total"], &refused["items"][0]["error"]["tokens_limit"]],
        [298, 252]
    );
}

#[tokio::test]
async fn a_text_past_the_cap_on_windows_or_with_one_bad_window_has_no_vector() {
    let farm = toy_farm(&[]).await;
    let texts = ["a ".repeat(30_000), format!("{}nan", "a ".repeat(50)), "a ".repeat(600_000), "a".into()];
    let items = farm.output("toy", &json!({"texts": texts})).await["items"].take();
    assert_fails(&items[0], "too_large", "2048 windows");
    assert_eq!([&items[0]["error"]["tokens_total"], &items[0]["error"]["tokens_limit"]], [30_000, 14]);
    assert_fails(&items[1], "model_failed", "NaN");
    assert_fails(&items[2], "too_large", "1200000 bytes");
    assert_eq!(items[3], json!({"vector": [3.0, 1.0]}));
}

#[tokio::test]
async fn dense_layers_follow_the_pooling_and_a_prompt_can_be_left_out_of_it() {
    let farm = Farm::start().await;
    toy_folder(&farm, "dense", &toy_graph(false), &["Dense", "Normalize"], Some("cls_token"));
    farm.cli(&["model", "add", "dense"]).await.fails_with("has no 1_Dense/model.safetensors");
    let [weight, bias] = [&[1f32, 0.0, 0.0, -1.0, 1.0, 1.0][..], &[0.0, 1.0, -3.0]]
        .map(|values| values.iter().flat_map(|value| value.to_le_bytes()).collect::<Vec<u8>>());
    let view = |shape, bytes| safetensors::tensor::TensorView::new(safetensors::Dtype::F32, shape, bytes).unwrap();
    let layer = [("linear.weight", view(vec![3, 2], &weight)), ("linear.bias", view(vec![3], &bias))];
    farm.write("dense/1_Dense/model.safetensors", safetensors::serialize(layer, None).unwrap());
    farm.write(
        "dense/1_Dense/config.json",
        json!({"out_features": 3, "activation_function": "torch.nn.modules.activation.ReLU"}).to_string(),
    );
    assert_eq!(farm.cli(&["--json", "model", "add", "dense"]).await.json()["options"]["dimensions"], 3);
    assert_close(&vectors(&farm, "dense", json!({"texts": ["a"]})).await[0], &[0.6, 0.0, 0.8], 1e-6);

    toy_folder(&farm, "apart", &toy_graph(false), &[], Some("mean_tokens"));
    farm.write("apart/1_Pooling/config.json", json!({"pooling_mode": "mean", "include_prompt": false}).to_string());
    farm.cli(&["model", "add", "apart", "--query-prefix", "b "]).await.succeeded();
    assert_eq!(vectors(&farm, "apart", json!({"texts": ["a"], "kind": "query"})).await, [[3.0, -0.5]]);
    assert_eq!(vectors(&farm, "apart", json!({"texts": ["a"]})).await, [[3.0, 1.0]]);
    farm.write("weights/model.safetensors", "");
    farm.cli(&["model", "add", "weights"]).await.fails_with("python tools/export.py");
}
