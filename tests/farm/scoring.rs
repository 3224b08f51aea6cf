//! `rerank` and `classify`.

use crate::harness::process::json_lines;
use crate::harness::toys::{scoring_graph, toy_folder};
use crate::harness::*;

async fn add(farm: &Farm, name: &str, table: &[f32], is_pair: bool, mut config: Value) -> Value {
    toy_folder(farm, name, &scoring_graph(table, is_pair), &[], None);
    config["max_position_embeddings"] = 16.into();
    farm.write(&format!("{name}/config.json"), config.to_string());
    farm.cli(&["--json", "model", "add", name]).await.json()["capability"].take()
}

fn column(list: &Value, key: &str) -> Value {
    list.as_array().unwrap().iter().map(|entry| entry[key].clone()).collect()
}

#[tokio::test]
async fn a_saturated_sigmoid_ties_no_ranks_and_a_bad_text_fails_alone() {
    let farm = Farm::start().await;
    // Only the second text of a pair counts: 1 for each `a`, and 18 for each `b`.
    let table = [0.0, 0.0, 0.0, 0.0, 1.0, 18.0, 0.0];
    assert_eq!(add(&farm, "ranker", &table, true, json!({})).await, "rerank");
    for (texts, logits) in
        [(["b", "b a a", "b a"], [20.0, 19.0, 18.0]), (["b b b", "b b b a a", "b b b a"], [56.0, 55.0, 54.0])]
    {
        let ranks = farm.output("ranker", &json!({"query": "b b", "texts": texts})).await["ranks"].take();
        assert_eq!((column(&ranks, "index"), column(&ranks, "logit")), (json!([1, 2, 0]), json!(logits)));
        assert_close(&floats(&column(&ranks, "score")), &logits.map(|logit: f64| 1.0 / (1.0 + (-logit).exp())), 1e-12);
    }
    let texts = json!(["", "a ".repeat(12), "a"]);
    let output = farm.output("ranker", &json!({"query": "b b", "texts": texts})).await;
    assert_eq!((column(&output["ranks"], "index"), column(&output["errors"], "index")), (json!([2]), json!([0, 1])));
    assert_eq!([&output["errors"][1]["tokens_total"], &output["errors"][1]["tokens_limit"]], [12, 11]);
    let cut = farm.output("ranker", &json!({"query": "b b", "texts": texts, "long": "truncate"})).await;
    assert_eq!((&cut["ranks"][0]["logit"], &cut["ranks"][0]["truncated"]), (&json!(11.0), &json!(true)));
    assert_fails(
        &farm.ask("run.ranker", &[], &json!({"query": " ", "texts": ["a"]})).await,
        "invalid_input",
        "`query` is empty",
    );
    assert_fails(
        &farm.ask("run.ranker", &[], &json!({"query": "a ".repeat(13), "texts": ["a"]})).await,
        "too_large",
        "13 tokens",
    );

    add(
        &farm,
        "raw",
        &table,
        true,
        json!({"sbert_ce_default_activation_function": "torch.nn.modules.linear.Identity"}),
    )
    .await;
    assert_eq!(farm.output("raw", &json!({"query": "a", "texts": ["b"]})).await["ranks"][0]["score"], 18.0);
}

#[tokio::test]
async fn texts_get_the_models_labels_best_first() {
    let farm = Farm::start().await;
    let table = [[0.0, 0.0], [0.0, 0.0], [0.0, 0.0], [0.0, 0.0], [3f32.ln(), 0.0], [-200.0, 5.0], [f32::NAN, 0.0]];
    let labels = json!({"id2label": {"0": "sharp", "1": "blurred"}});
    assert_eq!(add(&farm, "focus", table.as_flattened(), false, labels.clone()).await, "classify");
    let items = farm.output("focus", &json!({"texts": ["a", "b", "nan", "a ".repeat(20)]})).await["items"].take();
    assert_eq!(
        [0, 1].map(|index| column(&items[index]["labels"], "label")),
        [json!(["sharp", "blurred"]), json!(["blurred", "sharp"])]
    );
    assert_close(&floats(&column(&items[0]["labels"], "score")), &[0.75, 0.25], 1e-6);
    assert_close(&floats(&column(&items[1]["labels"], "score")), &[1.0, 0.0], 1e-6);
    assert_fails(&items[2], "model_failed", "NaN");
    assert_fails(&items[3], "too_large", "20 tokens");

    add(&farm, "tags", table.as_flattened(), false, json!({"problem_type": "multi_label_classification"})).await;
    farm.write("shots.csv", "id,text\nfirst,a\n");
    let rows = json_lines(&farm.cli(&["run", "tags", "shots.csv"]).await.succeeded());
    assert_eq!((&rows[0]["id"], column(&rows[0]["labels"], "label")), (&json!("first"), json!(["LABEL_0", "LABEL_1"])));
    assert_close(&floats(&column(&rows[0]["labels"], "score")), &[0.75, 0.5], 1e-6);
    farm.cli(&["run", "focus", "shots.csv", "-o", "labels.parquet"]).await.succeeded();
    assert!(tables::read_parquet(&farm.path("labels.parquet"))[0].contains(r#"labels: [{label: "sharp", score: 0.7"#));
    farm.cli(&["run", "focus", "shots.csv", "-o", "labels.npy"]).await.fails_with("name the output .jsonl");
}
