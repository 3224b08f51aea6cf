//! Inputs and outputs around the server's limit on a message.

use bytes::Bytes;
use ortyard_shared::capability::tensor::Datatype::{Fp32, Int64};
use ortyard_shared::capability::tensor::{Elements, SAFETENSORS, Tensor, to_safetensors};
use ortyard_shared::options::Options;

use crate::harness::graphs::{any_rank, model, node, value, weights};
use crate::harness::*;

const LIMIT: usize = 8 << 20;

/// A good input for `double`, padded to `size` bytes.
fn padded(size: usize) -> Vec<u8> {
    let mut body = row(&[21.0]).to_string().into_bytes();
    body.resize(size, b' ');
    body
}

#[tokio::test]
async fn bodies_under_at_and_over_the_limit_all_work() {
    let farm = Farm::start().await;
    assert_eq!(farm.nats().max_payload(), LIMIT);
    farm.add("double", &graphs::double()).await;
    let inline = farm.client.connection().inline_limit();
    let header_bytes = "NATS/1.0\r\nOrtyard-Id: 0\r\n\r\n".len();
    for (size, id) in [inline, inline + 1, LIMIT - header_bytes - 1, LIMIT - header_bytes].into_iter().zip(0..) {
        let headers = [("Ortyard-Id", &*id.to_string())];
        assert_eq!(
            parse(&farm.raw("run.double", &headers, padded(size)).await)["output"]["outputs"][0]["data"],
            json!([42.0])
        );
        for _ in 0..2 {
            assert_eq!(parse(&farm.raw("submit.double", &headers, padded(size)).await)["id"], id.to_string());
        }
        assert_eq!(farm.wait(&id.to_string()).await["output"]["outputs"][0]["data"], json!([42.0]));
    }
    // NATS itself refuses one byte more, so the client sends it in pieces.
    let refused = farm.nats().request("ortyard.run.double", padded(LIMIT + 1).into()).await.unwrap_err();
    assert_eq!(refused.kind(), async_nats::RequestErrorKind::MaxPayloadExceeded);
    farm.write("over.json", padded(LIMIT + 1));
    assert_eq!(farm.cli(&["run", "double", "over.json"]).await.json()["outputs"][0]["data"], json!([42.0]));
    let id = farm.cli(&["submit", "double", "over.json"]).await.succeeded();
    assert_eq!(farm.wait(id.trim()).await["output"]["outputs"][0]["data"], json!([42.0]));
}

#[tokio::test]
async fn a_small_job_may_have_a_20_mb_result() {
    let farm = Farm::start().await;
    let nodes = vec![node("Expand", &["seed", "size"], "y")];
    farm.add(
        "fill",
        &model(
            vec![value("size", Int64, &[1])],
            vec![weights("seed", &[], &[0.1234567])],
            nodes,
            vec![any_rank("y", Fp32)],
        ),
    )
    .await;
    let body = json!({"inputs": [tensor("size", "INT64", &[1], json!([2_000_000]))]});
    let (run, id) = (farm.ask("run.fill", &[], &body).await, farm.submit("fill", &body).await);
    for result in [&run, &farm.wait(&id).await] {
        assert!(
            result.get("output").is_none() && result["output_ref"]["size"].as_u64().unwrap() > 20_000_000,
            "{result}"
        );
        let mut object = farm
            .client
            .connection()
            .jetstream
            .get_object_store("ortyard-blobs")
            .await
            .unwrap()
            .get(result["output_ref"]["name"].as_str().unwrap())
            .await
            .unwrap();
        let mut bytes = Vec::new();
        tokio::io::AsyncReadExt::read_to_end(&mut object, &mut bytes).await.unwrap();
        assert_eq!(result["output_ref"]["sha256"], ortyard_shared::Digest::of(&bytes).hex());
    }
    let fetched =
        farm.client.run(&"fill".parse().unwrap(), body.to_string().into(), &Options::default()).await.unwrap().output;
    assert_eq!(
        serde_json::from_slice::<Value>(&fetched).unwrap()["outputs"][0]["data"],
        json!(vec![0.1234567; 2_000_000])
    );
}

#[tokio::test]
async fn a_large_run_goes_in_pieces_and_needs_objects_only_for_the_queue() {
    let farm = Farm::start().await;
    farm.add("double", &graphs::double()).await;
    let row = |factor: f32| {
        let data = Elements::Packed((0..3_000_001).flat_map(|value| (factor * value as f32).to_le_bytes()).collect());
        Tensor { name: if factor == 1.0 { "x" } else { "y" }.into(), datatype: Fp32, shape: vec![1, 3_000_001], data }
    };
    let [input, output] = [1.0, 2.0].map(|factor| Bytes::from(to_safetensors(&[row(factor)]).unwrap()));
    let binary = Some(SAFETENSORS.to_owned());
    let options = Options { content_type: binary.clone(), accept: binary, ..Options::default() };
    let blobs = async || farm.client.connection().stream_state("OBJ_ortyard-blobs").await.unwrap();
    let needs_objects = async || {
        let before = blobs().await.last_sequence;
        let finished = farm.client.run(&"double".parse().unwrap(), input.clone(), &options).await.unwrap();
        assert!(finished.output == output, "{:?}", finished.result);
        assert_eq!(blobs().await.messages, 0);
        blobs().await.last_sequence > before
    };
    assert!(needs_objects().await);
    farm.until(async || !needs_objects().await).await;
    let second = farm.worker(&[]).await;
    farm.advert(&second).await;
    assert!(needs_objects().await);
}

#[tokio::test]
async fn pieces_that_do_not_match_their_request_are_refused() {
    let farm = Farm::start().await;
    farm.add("double", &graphs::double()).await;
    let pieces = |size| [("Ortyard-Pieces", size)];
    assert_fails(&parse(&farm.raw("submit.double", &pieces("5"), "").await), "invalid_input", "is for run");
    assert_fails(&parse(&farm.raw("run.double", &pieces("5"), "{}").await), "invalid_input", "no room for a body");
    assert_fails(&parse(&farm.raw("run.double", &pieces("2000000000"), "").await), "too_large", "2000000000 bytes");
    assert_fails(&parse(&farm.raw("run.double", &pieces("-1"), "").await), "invalid_input", "Ortyard-Pieces");
    for (last, words) in [("}  ", "more than the size"), ("", "is empty"), ("}", "missing field `inputs`")] {
        let mut replies = farm.send_bytes("run.double", &pieces("2"), "").await;
        let subject = replies.next().await.1["subject"].as_str().unwrap().to_owned();
        for piece in ["{", last] {
            farm.nats().request(subject.clone(), piece.into()).await.unwrap();
        }
        assert_fails(&replies.result().await, "invalid_input", words);
        assert_fails(&parse(&farm.nats().request(subject, "}".into()).await.unwrap()), "unavailable", "is over");
    }
}
