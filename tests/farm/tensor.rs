use futures_util::future::join_all;
use ortyard_runner::onnx::proto::{MapType, SequenceType, Type, ValueInfo};
use ortyard_shared::capability::tensor::Datatype::{self, Fp32, Int64};
use ortyard_shared::options::Options;
use safetensors::{Dtype, SafeTensors, tensor::TensorView};

use crate::harness::graphs::{any_rank, model, node, value, weights, with_number, with_numbers};
use crate::harness::*;

#[tokio::test]
async fn every_datatype_comes_back_unchanged_as_a_list_a_scalar_and_empty() {
    let samples = [
        ("BOOL", json!([true, false])),
        ("UINT8", json!([0, u8::MAX])),
        ("UINT16", json!([0, u16::MAX])),
        ("UINT32", json!([0, u32::MAX])),
        ("UINT64", json!([(1u64 << 53) + 1, u64::MAX])),
        ("INT8", json!([i8::MIN, i8::MAX])),
        ("INT16", json!([i16::MIN, i16::MAX])),
        ("INT32", json!([i32::MIN, i32::MAX])),
        ("INT64", json!([i64::MIN, i64::MAX])),
        ("FP16", json!([-0.5, 65504.0])),
        ("BF16", json!([1.5, "-Infinity"])),
        ("FP32", json!([0.1, "NaN"])),
        ("FP64", json!([0.1, f64::MAX])),
        ("BYTES", json!(["héllo \"模\"\n", ""])),
    ];
    let values = |prefix: &str| {
        let of = |(name, _): &(&str, Value)| {
            any_rank(&format!("{prefix}{name}"), serde_json::from_value::<Datatype>(json!(name)).unwrap())
        };
        samples.iter().map(of).collect()
    };
    let nodes =
        samples.iter().map(|(name, _)| node("Identity", &[&format!("in_{name}")], &format!("out_{name}"))).collect();
    let farm = Farm::start().await;
    farm.add("echo", &model(values("in_"), vec![], nodes, values("out_"))).await;
    for (shape, count) in [(&[2, 1][..], 2), (&[], 1), (&[3, 0], 0)] {
        let tensors = |prefix: &str| -> Vec<Value> {
            let of = |(name, data): &(&str, Value)| {
                tensor(&format!("{prefix}{name}"), name, shape, json!(data.as_array().unwrap()[..count]))
            };
            samples.iter().map(of).collect()
        };
        assert_eq!(farm.output("echo", &json!({"inputs": tensors("in_")})).await, json!({"outputs": tensors("out_")}));
    }
}

fn sum_and_product() -> ortyard_runner::onnx::proto::Model {
    let pair = |names: [&str; 2]| names.map(|name| value(name, Fp32, &[-1, 2])).into();
    model(
        pair(["a", "b"]),
        vec![],
        vec![node("Add", &["a", "b"], "sum"), node("Mul", &["a", "b"], "product")],
        pair(["sum", "product"]),
    )
}

#[tokio::test]
async fn a_wrong_input_is_refused_with_what_the_model_expects() {
    let farm = Farm::start().await;
    farm.add("both", &sum_and_product()).await;
    let a = tensor("a", "FP32", &[1, 2], json!([1, 2]));
    for (b, problem) in [
        (Some(tensor("c", "FP32", &[1, 2], json!([1, 2]))), "there is no input `c`"),
        (Some(tensor("b", "INT64", &[1, 2], json!([1, 2]))), "the input `b` has the datatype INT64"),
        (Some(tensor("b", "FP32", &[2, 1], json!([1, 2]))), "the input `b` has the shape [2, 1]"),
        (Some(a.clone()), "the input `a` is given twice"),
        (None, "the input `b` is missing"),
    ] {
        let inputs: Vec<Value> = [a.clone()].into_iter().chain(b).collect();
        let refusal = farm.ask("submit.both", &[], &json!({"inputs": inputs})).await;
        assert_fails(
            &refusal,
            "invalid_input",
            &format!("{problem}; the model expects `a` FP32 [-1, 2], `b` FP32 [-1, 2]"),
        );
    }
    let body = json!({"inputs": [tensor("b", "FP32", &[1, 2], json!([[3, 4]])), a], "outputs": [{"name": "product"}]});
    assert_eq!(
        farm.output("both", &body).await,
        json!({"outputs": [tensor("product", "FP32", &[1, 2], json!([3.0, 8.0]))]})
    );
}

#[tokio::test]
async fn safetensors_go_in_and_come_out() {
    let farm = Farm::start().await;
    farm.add("both", &sum_and_product()).await;
    let bytes = |values: [f32; 2]| values.map(f32::to_le_bytes).concat();
    let (a, b) = (bytes([1.0, 2.0]), bytes([3.0, 4.0]));
    let views =
        [("a", &a), ("b", &b)].map(|(name, data)| (name, TensorView::new(Dtype::F32, vec![1, 2], data).unwrap()));
    let (body, media_type) = (safetensors::serialize(views, None).unwrap(), "application/x-safetensors");
    let result = parse(&farm.raw("run.both", &[("Content-Type", media_type)], body.clone()).await);
    assert_eq!(result["output"]["outputs"][0], tensor("sum", "FP32", &[1, 2], json!([4.0, 6.0])));
    assert_fails(&parse(&farm.raw("run.both", &[], body.clone()).await), "invalid_input", "set Content-Type");
    let options =
        Options { content_type: Some(media_type.into()), accept: Some(media_type.into()), ..Options::default() };
    let output = farm.client.run(&"both".parse().unwrap(), body.into(), &options).await.unwrap().output;
    assert_eq!(SafeTensors::deserialize(&output).unwrap().tensor("product").unwrap().data(), bytes([3.0, 8.0]));
}

#[tokio::test]
async fn one_bad_job_does_not_fail_its_batch_mates() {
    let farm = Farm::with(&["--slots", "1"]).await;
    let table = weights("table", &[8, 1], &[0.0, 10.0, 20.0, 30.0, 40.0, 50.0, 60.0, 70.0]);
    let lookup = model(
        vec![value("i", Int64, &[-1])],
        vec![table],
        vec![node("Gather", &["table", "i"], "y")],
        vec![value("y", Fp32, &[-1, 1])],
    );
    assert_eq!(farm.add("lookup", &lookup).await["options"]["batch_rows"], true);
    let run = async |index: i64| {
        farm.ask("run.lookup", &[], &json!({"inputs": [tensor("i", "INT64", &[1], json!([index]))]})).await
    };
    // Later rounds meet a worker that prefetches, and so run as real batches.
    for _ in 0..20 {
        let indices = [0, 1, 2, 99, 4, 5, 6, 7];
        for (index, result) in indices.into_iter().zip(join_all(indices.map(run)).await) {
            match index {
                99 => assert_fails(&result, "invalid_input", "99"),
                _ => assert_eq!(result["output"]["outputs"][0]["data"], json!([index as f64 * 10.0]), "{result}"),
            }
        }
    }
}

#[tokio::test]
async fn jobs_of_any_shape_equal_their_solo_runs() {
    let farm = Farm::with(&["--slots", "1"]).await;
    let mix: Vec<f32> = (0..160).map(|n| (n as f32).sin()).collect();
    for (name, axis, batch_rows) in [("within-rows", 1, true), ("across-rows", 0, false)] {
        let nodes =
            vec![node("MatMul", &["x", "mix"], "mixed"), with_number(node("Softmax", &["mixed"], "y"), "axis", axis)];
        let graph = model(
            vec![value("x", Fp32, &[-1, -1, 80])],
            vec![weights("mix", &[80, 2], &mix)],
            nodes,
            vec![value("y", Fp32, &[-1, -1, 2])],
        );
        assert_eq!(farm.add(name, &graph).await["options"]["batch_rows"], batch_rows);
        let shapes = [
            [1, 100, 80],
            [1, 101, 80],
            [1, 100, 80],
            [1000, 1, 80],
            [2, 1, 80],
            [2, 1, 80],
            [2, 1, 80],
            [0, 1, 80],
            [0, 1, 80],
        ];
        let body = |(shape, seed): (&[usize; 3], usize)| {
            let data: Vec<f64> =
                (0..shape.iter().product()).map(|n: usize| ((n * 31 + seed * 17) % 13) as f64 / 8.0).collect();
            json!({"inputs": [tensor("x", "FP32", shape, json!(data))]})
        };
        let (bodies, mut solos) = (shapes.iter().zip(0..).map(body).collect::<Vec<_>>(), Vec::new());
        for body in &bodies {
            solos.push(farm.output(name, body).await);
        }
        let together = join_all(bodies.iter().cycle().take(4 * bodies.len()).map(|body| farm.output(name, body))).await;
        for (together, solo) in together.iter().zip(solos.iter().cycle()) {
            assert_eq!(together["outputs"][0]["shape"], solo["outputs"][0]["shape"]);
            assert_close(&floats(&together["outputs"][0]["data"]), &floats(&solo["outputs"][0]["data"]), 1e-5);
        }
    }
}

#[tokio::test]
async fn sequences_and_class_scores_become_tensors() {
    let sequence = |name: &str, element: Type| {
        let sequence_type = Some(Box::new(SequenceType { elem_type: Some(element) }));
        ValueInfo { name: name.into(), r#type: Some(Type { sequence_type, ..Default::default() }) }
    };
    let float = any_rank("", Fp32).r#type;
    let scores =
        Type { map_type: Some(Box::new(MapType { key_type: 7, value_type: float.clone() })), ..Default::default() };
    let mut zip = with_numbers(node("ZipMap", &["x"], "scores"), "classlabels_int64s", &[3, 9]);
    zip.domain = "ai.onnx.ml".into();
    let outputs = vec![sequence("scores", scores), sequence("rows", float.unwrap())];
    let farm = Farm::start().await;
    farm.add(
        "classes",
        &model(vec![value("x", Fp32, &[-1, 2])], vec![], vec![zip, node("SplitToSequence", &["x"], "rows")], outputs),
    )
    .await;
    let expected = [
        tensor("scores", "FP32", &[2, 2], json!([0.25, 0.75, 1.0, 0.0])),
        tensor("scores.keys", "INT64", &[2], json!([3, 9])),
        tensor("rows.0", "FP32", &[1, 2], json!([0.25, 0.75])),
        tensor("rows.1", "FP32", &[1, 2], json!([1.0, 0.0])),
    ];
    let body = json!({"inputs": [tensor("x", "FP32", &[2, 2], json!([0.25, 0.75, 1, 0]))]});
    assert_eq!(farm.output("classes", &body).await["outputs"], json!(expected));
}

#[tokio::test]
async fn a_binary_output_follows_its_result_for_a_caller_who_asks() {
    let farm = Farm::start().await;
    farm.add("double", &graphs::double()).await;
    let headers = [("Accept", "application/x-safetensors"), ("Ortyard-Attach", "true")];
    let reply = farm.raw("run.double", &headers, row(&[1.5, 2.0]).to_string()).await.payload;
    let result: Value = serde_json::Deserializer::from_slice(&reply).into_iter().next().unwrap().unwrap();
    let output = &reply[reply.len() - result["attached_bytes"].as_u64().unwrap() as usize..];
    let tensors = safetensors::SafeTensors::deserialize(output).unwrap().tensors();
    assert_eq!(tensors[0].1.data(), [3f32, 4.0].map(f32::to_le_bytes).concat());
    assert!(result.get("output_ref").is_none() && farm.stored("OBJ_ortyard-blobs").await == 0);
}
