//! The APIs of OpenAI, of rerankers and of KServe.

use base64::prelude::*;
use reqwest::Method;

use crate::harness::toys::{scoring_graph, toy_farm, toy_folder};
use crate::harness::web::{WITH_HTTP, Web, answer};
use crate::harness::*;

const JSON_LENGTH: &str = "Inference-Header-Content-Length";

fn unpacked(bytes: &[u8]) -> Vec<f64> {
    bytes.as_chunks().0.iter().map(|four| f32::from_le_bytes(*four).into()).collect()
}

#[tokio::test]
async fn embeddings_are_the_same_floats_in_base64_and_token_ids_are_refused() {
    let farm = toy_farm(&WITH_HTTP).await;
    let web = Web::of(&farm).await;
    assert_eq!(web.get("/v1/models").await.1["data"][0]["id"], "toy");
    assert_eq!(web.get("/v1/models/someone/Toy").await.1["id"], "toy");
    let (_, listed) = web.post("/v1/embeddings", &json!({"model": "toy", "input": ["a", "b \"b\""]})).await;
    let over_nats = farm.output("toy", &json!({"texts": ["a", "b \"b\""]})).await;
    assert_eq!(
        listed["data"][1],
        json!({"object": "embedding", "index": 1, "embedding": over_nats["items"][1]["vector"]})
    );
    assert_eq!(listed["usage"]["prompt_tokens"], 3 + 6);
    let (_, packed) = web
        .post(
            "/v1/embeddings",
            &json!({"model": "someone/Toy", "input": "a", "encoding_format": "base64", "truncate": null}),
        )
        .await;
    assert_eq!(
        unpacked(&BASE64_STANDARD.decode(packed["data"][0]["embedding"].as_str().unwrap()).unwrap()),
        [3.0, 1.0]
    );

    for (body, code, words) in [
        (json!({"model": "toy", "input": [15339, 1917]}), "invalid_input", "send text"),
        (json!({"model": "toy", "input": [[15339], [1917]]}), "invalid_input", "send text"),
        (json!({"model": "toy", "input": ["a", "a ".repeat(20)]}), "too_large", "input 1"),
        (json!({"model": "toy", "input": []}), "invalid_input", "`input` is empty"),
        (json!({"model": "toy", "input": "a", "dimensions": 1}), "invalid_input", "gives 2 dimensions"),
        (json!({"model": "text-embedding-3-small", "input": "a"}), "unknown_model", "text-embedding-3-small"),
    ] {
        assert_fails(&web.post("/v1/embeddings", &body).await.1, code, words);
    }
}

#[tokio::test]
async fn rerank_gives_the_best_documents_first() {
    let farm = toy_farm(&WITH_HTTP).await;
    let web = Web::of(&farm).await;
    toy_folder(&farm, "ranker", &scoring_graph(&[0.0, 0.0, 0.0, 0.0, 0.0, 3f32.ln(), 0.0], true), &[], None);
    farm.cli(&["model", "add", "ranker"]).await.succeeded();
    let mut body = json!({"model": "ranker", "query": "a", "documents": ["a", {"text": "b"}], "top_n": 1, "return_documents": true});
    let mut results = web.post("/v1/rerank", &body).await.1["results"].take();
    assert_close(&[results[0]["relevance_score"].take().as_f64().unwrap()], &[0.75], 1e-6);
    assert_eq!(results, json!([{"index": 1, "document": {"text": "b"}, "relevance_score": null}]));
    body["model"] = "toy".into();
    assert_fails(&web.post("/v1/rerank", &body).await.1, "invalid_input", "is a model for `embed`");
}

#[tokio::test]
async fn kserve_takes_and_gives_tensors_as_json_or_bytes() {
    let farm = Farm::with(&WITH_HTTP).await;
    let web = Web::of(&farm).await;
    farm.add("double", &graphs::double()).await;
    assert_eq!(
        web.get("/v2/models/double").await.1["inputs"],
        json!([{"name": "x", "datatype": "FP32", "shape": [-1, -1]}])
    );
    let mut body = row(&[21.0]);
    (body["id"], body["outputs"], body["parameters"]) = ("asked".into(), Value::Null, Value::Null);
    let (_, reply) = web.post("/v2/models/double/versions/1/infer", &body).await;
    assert_eq!(json!([reply["id"], reply["outputs"]]), json!(["asked", [tensor("y", "FP32", &[1, 1], json!([42.0]))]]));

    let infer = |count: usize, bytes: &[u8]| {
        let input = json!({"name": "x", "datatype": "FP32", "shape": [1, count], "parameters": {"binary_data_size": count * 4}});
        let head = json!({"inputs": [input], "parameters": {"binary_data_output": true}}).to_string();
        web.request(Method::POST, "/v2/models/double/infer")
            .header(JSON_LENGTH, head.len())
            .body([head.as_bytes(), bytes].concat())
    };
    // Small outputs and large ones come from the worker in different forms.
    for count in [4, 100_000] {
        let values = Vec::from_iter([0.1, f32::NEG_INFINITY, f32::MIN_POSITIVE, -0.0].into_iter().cycle().take(count));
        let packed = |factor: f32| Vec::from_iter(values.iter().flat_map(|value| (value * factor).to_le_bytes()));
        let reply = infer(count, &packed(1.0)).send().await.unwrap();
        let length: usize = reply.headers()[JSON_LENGTH].to_str().unwrap().parse().unwrap();
        assert!(reply.bytes().await.unwrap()[length..] == packed(2.0));
    }
    for (bytes, words) in [(&[0; 7][..], "ends before"), (&[0; 9], "1 bytes more")] {
        let (status, reply) = answer(infer(2, bytes)).await;
        assert!(status == 400 && reply["error"].as_str().unwrap().contains(words), "{reply}");
    }
    assert_eq!(web.get("/v2/models/double/versions/2/ready").await.0, 404);
}
