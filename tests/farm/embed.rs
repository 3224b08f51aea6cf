use futures_util::future::join_all;
use ortyard_runner::onnx::proto::Model;
use ortyard_shared::capability::tensor::Datatype::{Fp32, Int64};

use crate::harness::graphs::{model, node, value, weights, with_number, with_numbers};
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
    let items =
        farm.output(NAME, &json!({"texts": [tokens(257, "cat"), "short", tokens(300, "cat")]})).await["items"].take();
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

/// Each token's vector is its row here.
const WORDS: [(&str, [f32; 2]); 7] = [
    ("[PAD]", [99.0, 99.0]),
    ("[CLS]", [3.0, 4.0]),
    ("[SEP]", [0.0, -1.0]),
    ("[UNK]", [1.0, 1.0]),
    ("a", [6.0, 0.0]),
    ("b", [0.0, 9.0]),
    ("nan", [f32::NAN, 0.0]),
];

pub fn toy_graph(pools_itself: bool) -> Model {
    let inputs = ["input_ids", "attention_mask"].map(|name| value(name, Int64, &[-1, -1])).into();
    let mut nodes = vec![node("Gather", &["table", "input_ids"], "last_hidden_state")];
    let mut outputs = vec![value("last_hidden_state", Fp32, &[-1, -1, 2])];
    if pools_itself {
        let least = node("ReduceMin", &["last_hidden_state"], "sentence_embedding");
        nodes.push(with_number(with_numbers(least, "axes", &[1]), "keepdims", 0));
        outputs.push(value("sentence_embedding", Fp32, &[-1, 2]));
    }
    model(inputs, vec![weights("table", &[7, 2], WORDS.map(|word| word.1).as_flattened())], nodes, outputs)
}

/// Writes a sentence-transformers folder with these modules after the first, and this pooling.
fn toy_folder(farm: &Farm, name: &str, graph: &Model, modules: &[&str], pooling: Option<&str>) {
    let write = |file: &str, json: Value| farm.write(&format!("{name}/{file}"), json.to_string());
    farm.write(&format!("{name}/onnx/model.onnx"), graphs::encode(graph));
    let vocabulary: serde_json::Map<_, _> =
        WORDS.iter().zip(0..).map(|(word, id)| (word.0.to_owned(), json!(id))).collect();
    write(
        "tokenizer.json",
        json!({
            "truncation": {"max_length": 3, "strategy": "LongestFirst", "stride": 0, "direction": "Right"},
            "padding": {"strategy": {"Fixed": 12}, "direction": "Right", "pad_id": 0, "pad_type_id": 0, "pad_token": "[PAD]"},
            "pre_tokenizer": {"type": "Whitespace"},
            "post_processor": {"type": "BertProcessing", "cls": ["[CLS]", 1], "sep": ["[SEP]", 2]},
            "model": {"type": "WordLevel", "vocab": vocabulary, "unk_token": "[UNK]"},
        }),
    );
    write("config.json", json!({"max_position_embeddings": 16}));
    if let Some(mode) = pooling {
        let module =
            |kind: &&str| json!({"type": format!("sentence_transformers.models.{kind}"), "path": format!("1_{kind}")});
        write("modules.json", ["Transformer", "Pooling"].iter().chain(modules).map(module).collect());
        write(
            "1_Pooling/config.json",
            json!({format!("pooling_mode_{mode}"): true, "pooling_mode_weightedmean_tokens": false}),
        );
    }
}

async fn toy_farm() -> Farm {
    let farm = Farm::start().await;
    toy_folder(&farm, "toy", &toy_graph(false), &[], Some("mean_tokens"));
    farm.write("toy/config_sentence_transformers.json", json!({"prompts": {"query": "b "}}).to_string());
    farm.cli(&["model", "add", "toy"]).await.succeeded();
    farm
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
    toy_folder(&farm, "dense", &toy_graph(false), &["Dense"], Some("mean_tokens"));
    farm.cli(&["model", "add", "dense"]).await.fails_with("has a Dense layer that is not in its graph");
    toy_folder(&farm, "silent", &toy_graph(false), &[], None);
    farm.cli(&["model", "add", "silent"]).await.fails_with("give --pooling");
    farm.cli(&["model", "add", "silent/onnx/model.onnx", "--pooling", "CLS"]).await.succeeded();
    assert_close(&vectors(&farm, "model", json!({"texts": ["a"]})).await[0], &[0.6, 0.8], 1e-6);
}

#[tokio::test]
async fn a_bad_text_fails_alone_and_items_stay_aligned() {
    let farm = toy_farm().await;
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
    let farm = toy_farm().await;
    assert_eq!(vectors(&farm, "toy", json!({"texts": ["a"], "kind": "query"})).await, [[2.25, 3.0]]);
    assert_eq!(vectors(&farm, "toy", json!({"texts": ["a"], "kind": "passage"})).await, [[3.0, 1.0]]);
    assert_eq!(
        farm.output("toy", &json!({"texts": ["a"], "encoding": "base64"})).await["items"][0]["vector"],
        "AABAQAAAgD8="
    );
}

#[tokio::test]
async fn chunks_stream_in_order_and_can_be_resumed() {
    let farm = toy_farm().await;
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
