//! Adding, replacing, removing and caching models.

use ortyard_runner::onnx::proto::{Entry, Model};

use crate::harness::*;

pub fn with_weights_in(location: &str) -> Vec<u8> {
    let mut model: Model = graphs::double();
    let factor = &mut model.graph.as_mut().unwrap().initializer[0];
    (factor.raw_data, factor.data_location) = (Default::default(), 1);
    factor.external_data.push(Entry { key: "location".into(), value: location.into() });
    factor.external_data.push(Entry { key: "length".into(), value: "4".into() });
    graphs::encode(&model)
}

async fn factor_of(farm: &Farm, model: &str) -> Value {
    farm.output(model, &row(&[1.0])).await["outputs"][0]["data"][0].take()
}

#[tokio::test]
async fn external_weights_are_found_by_their_names_in_the_graph() {
    let farm = Farm::start().await;
    for folder in ["plain", "linked", "missing", "changed"] {
        farm.write(&format!("{folder}/model.onnx"), with_weights_in("w123.data"));
    }
    farm.write("plain/w123.data", 5f32.to_le_bytes());
    farm.write("changed/w123.data", 5.5f32.to_le_bytes());
    std::os::unix::fs::symlink(farm.write("elsewhere/blob", 5f32.to_le_bytes()), farm.path("linked/w123.data"))
        .unwrap();
    let mut digests = Vec::new();
    for (name, factor) in [("plain", 5.0), ("linked", 5.0), ("changed", 5.5)] {
        digests.push(farm.cli(&["--json", "model", "add", name]).await.json()["digest"].take());
        std::fs::remove_dir_all(farm.path(name)).unwrap();
        assert_eq!(factor_of(&farm, name).await, factor);
    }
    assert!(digests[0] == digests[1] && digests[0] != digests[2], "{digests:?}");
    farm.cli(&["model", "add", "missing"]).await.fails_with("`w123.data`, which is missing");
    for location in ["../elsewhere/blob", farm.path("elsewhere/blob").to_str().unwrap()] {
        farm.write("outside/model.onnx", with_weights_in(location));
        farm.cli(&["model", "add", "outside"]).await.fails_with("outside its folder");
    }
}

#[tokio::test]
async fn what_is_not_a_model_is_refused_by_name() {
    let farm = Farm::start().await;
    farm.write("text.onnx", "not a model");
    farm.write("pointer.onnx", "version https://git-lfs.github.com/spec/v1\n");
    farm.write("empty/README", "");
    ["two/a.onnx", "two/b.onnx"].iter().for_each(|name| drop(farm.write(name, graphs::encode(&graphs::double()))));
    for (source, words) in [
        ("text.onnx", "not an ONNX model"),
        ("pointer.onnx", "git lfs pull"),
        ("empty", "has no .onnx file"),
        ("two", "--file: a.onnx, b.onnx"),
        ("two/c.onnx", "no file or folder `two/c.onnx`"),
    ] {
        farm.cli(&["model", "add", source]).await.fails_with(words);
    }
    farm.cli(&["model", "add", "two/a.onnx", "--capability", "embed"]).await.fails_with("cannot fill the input `x`");
    assert!(farm.client.models().await.unwrap().is_empty());

    let mut unknown = graphs::double();
    unknown.graph.as_mut().unwrap().node[0].op_type = "Conjure".into();
    farm.add("unknown", &unknown).await;
    assert_fails(&farm.wait(&farm.submit("unknown", &row(&[1.0])).await).await, "model_failed", "Conjure");
}

#[tokio::test]
async fn a_job_runs_on_the_version_that_admitted_it() {
    let farm = Farm::with(&["--no-worker"]).await;
    farm.add("m", &graphs::times(2.0)).await;
    farm.add("m", &graphs::times(2.0)).await;
    let before = farm.submit("m", &row(&[1.0])).await;
    farm.write("m.onnx", graphs::encode(&graphs::times(3.0)));
    farm.cli(&["model", "add", "m.onnx"]).await.fails_with("--replace");
    farm.cli(&["model", "add", "m.onnx", "--replace"]).await.succeeded();
    let after = farm.submit("m", &row(&[1.0])).await;
    farm.cli(&["model", "remove", "m"]).await.succeeded();
    assert_fails(&farm.ask("submit.m", &[], &row(&[1.0])).await, "unknown_model", "`m`");
    assert_eq!(farm.cli(&["--json", "model", "list"]).await.json(), json!({"models": []}));
    let _worker = farm.worker(&[]).await;
    for (id, factor) in [(before, 2.0), (after, 3.0)] {
        assert_eq!(farm.wait(&id).await["output"]["outputs"][0]["data"], json!([factor]));
    }
}

#[tokio::test]
async fn a_damaged_copy_on_a_worker_is_fetched_again() {
    let farm = Farm::with(&["--no-worker"]).await;
    let digest = farm.add("m", &graphs::times(71.0)).await["digest"].as_str().unwrap()[7..].to_owned();
    for _ in 0..2 {
        let mut worker = farm.worker(&[]).await;
        assert_eq!(factor_of(&farm, "m").await, 71.0);
        assert_eq!(worker.stop(Signal::TERM).await, Some(0));
        let copy = process::home().join(format!("models/{digest}/graph/model.onnx"));
        assert!(copy.is_file());
        std::fs::write(copy, graphs::encode(&graphs::times(72.0))).unwrap();
    }
}
