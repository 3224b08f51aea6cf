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
