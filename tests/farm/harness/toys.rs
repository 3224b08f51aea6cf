//! Text models that are small enough to work out by hand.

use ortyard_runner::onnx::proto::Model;
use ortyard_shared::capability::tensor::Datatype::{Fp32, Int64};

use super::graphs::{model, node, value, weights, with_number, with_numbers};
use super::*;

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
pub fn toy_folder(farm: &Farm, name: &str, graph: &Model, modules: &[&str], pooling: Option<&str>) {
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

/// With the model `toy`, whose vector is the mean of its tokens' rows.
pub async fn toy_farm(flags: &[&str]) -> Farm {
    let farm = Farm::with(&[&["--slots", "2"], flags].concat()).await;
    toy_folder(&farm, "toy", &toy_graph(false), &[], Some("mean_tokens"));
    farm.write("toy/config_sentence_transformers.json", json!({"prompts": {"query": "b "}}).to_string());
    farm.cli(&["model", "add", "toy"]).await.succeeded();
    farm
}

/// Gives a logit for each column: the sum of the text's rows of `table`, with `token_type_ids` as weights if `second_only`.
pub fn scoring_graph(table: &[f32], second_only: bool) -> Model {
    let (labels, mask) =
        ((table.len() / WORDS.len()) as i64, if second_only { "token_type_ids" } else { "attention_mask" });
    let inputs = ["input_ids", "attention_mask", "token_type_ids"].map(|name| value(name, Int64, &[-1, -1])).into();
    let sum = with_numbers(node("ReduceSum", &["weighted"], "by_label"), "axes", &[2]);
    let nodes = vec![
        node("Gather", &["table", "input_ids"], "rows"),
        with_numbers(node("Transpose", &["rows"], "columns"), "perm", &[2, 0, 1]),
        with_number(node("Cast", &[mask], "weight"), "to", 1),
        node("Mul", &["columns", "weight"], "weighted"),
        with_number(sum, "keepdims", 0),
        node("Transpose", &["by_label"], "logits"),
    ];
    let mut graph =
        model(inputs, vec![weights("table", &[7, labels], table)], nodes, vec![value("logits", Fp32, &[-1, labels])]);
    // The last version in which the axes of a sum are an attribute.
    graph.opset_import[0].version = 12;
    graph
}
