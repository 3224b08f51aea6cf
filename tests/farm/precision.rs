//! `model add --precision int8`

use crate::harness::*;

#[tokio::test]
async fn int8_is_another_model_whose_vectors_are_near_and_do_not_depend_on_their_batch() {
    let farm = Farm::start().await;
    let original = farm.cli(&["--json", "model", "add", MINILM, "--name", "exact"]).await.json();
    let added = farm.cli(&["--json", "model", "add", MINILM, "--name", "small", "--precision", "INT8"]).await;
    assert!(added.stderr.contains("the cosine to the original on 16 probe texts is 0.99"), "{added:?}");
    assert_ne!(added.json()["digest"], original["digest"]);

    let texts = Vec::from_iter(
        (1..=40).map(|number| format!("Frame {number} {}is late.", "of the long shot ".repeat(number % 7))),
    );
    let [exact, together] =
        [farm.output("exact", &json!({"texts": texts})).await, farm.output("small", &json!({"texts": texts})).await];
    for (index, text) in texts.iter().enumerate() {
        let [exact, together] = [&exact, &together].map(|output| floats(&output["items"][index]["vector"]));
        let alone = floats(&farm.output("small", &json!({"texts": [text]})).await["items"][0]["vector"]);
        assert_close(&alone, &together, 1e-6);
        let cosine: f64 = exact.iter().zip(&together).map(|(one, other)| one * other).sum();
        assert!((0.98..0.99999).contains(&cosine), "{cosine}");
    }

    farm.write("double.onnx", graphs::encode(&graphs::double()));
    farm.cli(&["model", "add", "double.onnx", "--precision", "int8"]).await.fails_with("is for `embed` models");
    let quantised = ["model", "add", MINILM, "--file", "model_quantized.onnx", "--precision", "int8"];
    farm.cli(&quantised).await.fails_with("int8 gains nothing");
}

#[tokio::test]
async fn int8_leaves_out_external_floats_and_refuses_a_model_that_it_spoils() {
    use ortyard_runner::onnx::proto::Entry;

    let farm = Farm::start().await;
    // The second matrix brings out only what rounding the first leaves over.
    for (name, first, second) in [
        ("good", [1.0, 0.5, -0.5, 1.0], [1.0, 0.0, 0.0, 1.0]),
        ("bad", [1.0, 1.0, 1.0, 1.001], [1.0, 0.002, -1.0, 0.0]),
    ] {
        let mut model = toys::toy_graph(false);
        let graph = model.graph.as_mut().unwrap();
        graph.node[0].output[0] = "rows".into();
        graph.node.extend([
            graphs::node("MatMul", &["rows", "first"], "mixed"),
            graphs::node("MatMul", &["mixed", "second"], "last_hidden_state"),
        ]);
        graph
            .initializer
            .extend([graphs::weights("first", &[2, 2], &first), graphs::weights("second", &[2, 2], &second)]);
        for weight in &mut graph.initializer {
            farm.write(&format!("{name}/onnx/{}", weight.name), std::mem::take(&mut weight.raw_data));
            (weight.data_location, weight.external_data) =
                (1, vec![Entry { key: "location".into(), value: weight.name.clone() }]);
        }
        toys::toy_folder(&farm, name, &model, &[], Some("mean_tokens"));
    }
    farm.cli(&["model", "add", "bad", "--precision", "int8"]).await.fails_with("has to be 0.985 and 0.95");
    let added = farm.cli(&["--json", "model", "add", "good", "--precision", "int8"]).await.json();
    let store = ortyard_shared::model_store::ModelStore::new(farm.client.connection());
    let manifest = store.manifest(&added["digest"].as_str().unwrap().parse().unwrap()).await.unwrap();
    assert_eq!(Vec::from_iter(manifest.files.keys()), ["graph/model.onnx", "tokenizer.json"]);
    // The mean of [CLS], a and [SEP] is (3, 1).
    assert_close(
        &floats(&farm.output("good", &json!({"texts": ["a"]})).await["items"][0]["vector"]),
        &[2.5, 2.5],
        0.03,
    );
}
