//! What a worker makes of its host. The pretend driver needs Linux, and CUDA needs x64.
#![cfg(all(target_os = "linux", target_arch = "x86_64"))]

use futures_util::StreamExt;

use crate::harness::*;

#[tokio::test]
async fn an_advert_has_the_flavour_its_reason_the_runtime_and_free_memory() {
    let farm = Farm::with(&["--no-worker"]).await;
    let worker = Daemon::start(ortyard().args(["worker", "--server", &farm.url]).env("ORTYARD_FLAVOUR", " Cpu ")).await;
    assert!(worker.logged("flavour chosen", 0).await.contains("it was asked for"));
    let advert = &farm.ask("workers", &[], &json!({})).await["workers"][0];
    assert_eq!(
        [&advert["flavour"], &advert["cards"], &advert["gpu_problem"]],
        [&json!("cpu"), &json!([]), &Value::Null]
    );
    assert!(
        advert["runtime_version"].as_str().unwrap().starts_with("1.") && advert["memory_free"].as_u64().unwrap() > 0,
        "{advert}"
    );
    let unknown = Ran::of(ortyard().args(["worker", "--flavour", "rocm"])).await;
    assert!(unknown.code == 2 && unknown.stderr.contains("cpu, cuda12, cuda13"), "{unknown:?}");
}

#[tokio::test]
async fn a_pinned_flavour_that_lacks_a_library_names_it_and_never_advertises() {
    let farm = Farm::with(&["--no-worker"]).await;
    let mut adverts = farm.nats().subscribe("ortyard.farm.adverts").await.unwrap();
    let driver = nvidia::driver(farm.folder.path(), &nvidia::CUDA_13[..6]);
    let command = |name: &str| {
        let mut command = ortyard();
        command
            .args([name, "--json", "--flavour", "cuda13", "--server", &farm.url])
            .env("LD_LIBRARY_PATH", &driver)
            .env_remove("ORT_DYLIB_PATH");
        command.env("ORTYARD_HOME", farm.path("home")).env("PATH", "");
        command
    };
    let report: Value = serde_json::from_str(&Ran::of(&mut command("doctor")).await.stdout).unwrap();
    // Only a host that has cuDNN of its own gets as far as the install, which has no source here.
    let lacks_cudnn = crate::doctor::check(&report, "cuda.cudnn")["status"] == "fail";
    Ran::of(&mut command("worker")).await.fails_with(if lacks_cudnn {
        "cuda13: libcudnn.so.9 not found"
    } else {
        "cuda13: "
    });
    assert!(farm.client.workers().await.unwrap().is_empty());
    assert!(futures_util::FutureExt::now_or_never(adverts.next()).is_none());
}

#[tokio::test]
async fn a_gpu_that_fails_its_trial_is_never_advertised_and_is_said_loudly() {
    let farm = Farm::with(&["--no-worker"]).await;
    let (driver, home) = (nvidia::driver(farm.folder.path(), &nvidia::CUDA_13), farm.path("home"));
    // Every file that the flavour needs is there, but its main library is the CPU build.
    let library = tokio::task::spawn_blocking(process::onnxruntime).await.unwrap();
    for (flavour, part) in [("cpu", ""), ("cuda13", ""), ("cuda13", "_providers_shared"), ("cuda13", "_providers_cuda")]
    {
        let folder = home.join(format!("programs/onnxruntime-1.32.0-{flavour}"));
        std::fs::create_dir_all(&folder)
            .and_then(|()| std::os::unix::fs::symlink(&library, folder.join(format!("libonnxruntime{part}.so"))))
            .unwrap();
    }
    let worker = |flavour: &str| {
        let mut command = ortyard();
        command
            .args(["worker", "--server", &farm.url])
            .env("ORTYARD_FLAVOUR", flavour)
            .env("ORTYARD_HOME", &home)
            .env("PATH", "");
        command.env("LD_LIBRARY_PATH", &driver).env_remove("CUDA_VISIBLE_DEVICES").env_remove("ORT_DYLIB_PATH");
        command
    };
    Ran::of(&mut worker("cuda13")).await.fails_with("a trial run on GPU");
    let unpinned = Daemon::start(&mut worker("")).await;
    assert!(unpinned.logged("IS NOT BEING USED", 0).await.contains("a trial run on GPU"));
    let advert = farm.inspected().await.remove(0);
    assert!(
        advert.flavour.to_string() == "cpu"
            && advert.cards.is_empty()
            && advert.gpu_problem.unwrap().contains("cuda13")
    );
    assert!(farm.cli(&["status"]).await.succeeded().contains("leaves a GPU unused"));
    assert_eq!(crate::doctor::check(&farm.cli(&["doctor", "--json"]).await.json(), "farm.workers")["status"], "warn");
    farm.add("double", &graphs::double()).await;
    assert_fails(&farm.ask("run.double", &[("Ortyard-Flavour", "gpu")], &row(&[1.0])).await, "no_worker", "`gpu`");
    assert_eq!(farm.ask("run.double", &[("Ortyard-Flavour", "cpu")], &row(&[1.0])).await["flavour"], "cpu");
}

#[tokio::test]
async fn doctor_plans_for_the_requested_card() {
    let folder = tempfile::tempdir().unwrap();
    let (driver, model) = (
        nvidia::driver(folder.path(), &nvidia::CUDA_13),
        write(folder.path(), "m.onnx", graphs::encode(&graphs::double())),
    );
    for (visible, gpu, free_vram, slots_fit) in
        [("0,1", "1", 6u64 << 30, 2), ("0,1", "0", 1 << 20, 0), ("1", "0", 6 << 30, 2)]
    {
        let mut doctor = ortyard();
        doctor
            .args(["doctor", "--json", "--gpu", gpu])
            .arg(&model)
            .env("ORTYARD_FLAVOUR", "auto")
            .env("LD_LIBRARY_PATH", &driver);
        let report: Value = serde_json::from_str(
            &Ran::of(doctor.env("CUDA_VISIBLE_DEVICES", visible).env_remove("ORT_DYLIB_PATH")).await.stdout,
        )
        .unwrap();
        assert!(
            crate::doctor::check(&report, "runtime.flavour")["summary"].as_str().unwrap().starts_with("cuda13"),
            "{report}"
        );
        assert_eq!([&report["plan"]["vram"]["free_bytes"], &report["plan"]["slots_fit"]], [free_vram, slots_fit]);
    }
}

#[tokio::test]
async fn threads_fit_the_cores_that_are_allowed_and_sleep_when_idle() {
    let farm = Farm::with(&["--no-worker"]).await;
    let (mut one_core, mut command) = (rustix::thread::CpuSet::new(), ortyard());
    one_core.set(rustix::thread::sched_getcpu());
    // SAFETY: it makes one system call.
    unsafe { command.pre_exec(move || Ok(rustix::thread::sched_setaffinity(None, &one_core)?)) };
    let _worker = Daemon::start(command.args(["worker", "--server", &farm.url])).await;
    farm.add("double", &graphs::double()).await;
    farm.output("double", &row(&[1.0])).await;
    let advert = farm
        .until_workers(|workers| {
            workers.first().filter(|worker| worker.slots.free == 1 && !worker.runners.is_empty()).cloned()
        })
        .await;
    let threads = || -> Vec<String> {
        let tasks = std::fs::read_dir(format!("/proc/{}/task", advert.runners[0].pid)).unwrap();
        tasks.map(|task| std::fs::read_to_string(task.unwrap().path().join("schedstat")).unwrap()).collect()
    };
    assert_eq!((advert.slots.total, threads().len()), (1, 2), "one slot, and the thread that reads its orders");
    // It wakes once more, to give its memory back.
    let sleeps = async || {
        let (heartbeats, before) = (farm.nats().subscribe("ortyard.farm.adverts").await.unwrap(), threads());
        heartbeats.take(4).count().await;
        threads() == before
    };
    assert!(sleeps().await || sleeps().await || sleeps().await, "an idle runner was given CPU time");
}

#[tokio::test]
async fn the_plans_ram_is_within_a_quarter_of_the_runners_peak() {
    let farm = Farm::with(&["--slots", "2", "--model", MINILM]).await;
    // The plan is for texts that use the whole table of embeddings, of which only the used rows take memory.
    let tokenizer = || {
        let source = ortyard_provision::source::open(&ortyard_provision::Home::at(process::home()), MINILM).unwrap();
        std::fs::read(source.files.file("tokenizer.json").unwrap().unwrap()).unwrap()
    };
    let tokenizer: Value = serde_json::from_slice(&tokio::task::spawn_blocking(tokenizer).await.unwrap()).unwrap();
    let vocabulary = tokenizer["model"]["vocab"].as_object().unwrap().keys().map(String::as_str);
    let mut words = vocabulary.filter(|word| word.chars().all(char::is_alphabetic)).step_by(4);
    let texts: Vec<String> = (0..40).map(|n| Vec::from_iter(words.by_ref().take(6 * n + 1)).join(" ")).collect();
    farm.output("all-minilm-l6-v2", &json!({"texts": texts})).await;
    let peak = process::memory(farm.inspected().await[0].runners[0].pid, "VmHWM") as f64;
    for model in ["all-minilm-l6-v2", MINILM] {
        let planned =
            farm.cli(&["doctor", model, "--slots", "2", "--json"]).await.json()["plan"]["ram"]["needed_bytes"]
                .as_f64()
                .unwrap();
        assert!((planned / peak - 1.0).abs() < 0.25, "{planned} bytes planned, {peak} used");
    }
}
