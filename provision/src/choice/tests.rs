use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use super::*;
use crate::host::{CudaLibrary, libraries};

const ALL: &str = "";
const HOPPER: (u32, u32) = (9, 0);
const VOLTA: (u32, u32) = (7, 0);
const KEPLER: (u32, u32) = (3, 5);

/// A Linux host that lacks the CUDA libraries whose names contain any of the words in `lacking`.
fn host(driver: &str, capabilities: &[(u32, u32)], lacking: &str) -> Host {
    let card = |(&compute_capability, index)| Card {
        index,
        name: "Card".into(),
        uuid: format!("GPU-{index}{index}{index}"),
        compute_capability,
        memory_total: 0,
        memory_free: 0,
    };
    let cards: Vec<Card> = capabilities.iter().zip(0..).map(card).collect();
    let library = |(id, file): (&'static str, &'static str)| CudaLibrary {
        id,
        file,
        found: (!lacking.split_whitespace().any(|word| file.contains(word))).then(|| file.into()),
    };
    Host {
        platform: "linux-x64".into(),
        gpus: if cards.is_empty() { Gpus::None } else { Gpus::Found { driver: driver.into(), cards } },
        visible_devices: None,
        given_library: None,
        cuda_libraries: [Flavour::Cuda12, Flavour::Cuda13]
            .map(|flavour| (flavour, libraries::needed_by(flavour, false).map(library).into()))
            .into(),
    }
}

fn wish(flavour: Option<Flavour>, gpus: &[u32]) -> Wish {
    Wish { flavour, gpus: gpus.to_vec(), ..Wish::default() }
}

fn verdict(host: &Host, wish: &Wish) -> String {
    match choose(host, wish) {
        Ok(Choice { flavour, cards, gpu_problem, .. }) => {
            let cards: Vec<u32> = cards.iter().map(|card| card.index).collect();
            format!(
                "{flavour} {cards:?} {}",
                gpu_problem.map_or("quietly".to_owned(), |problem| format!("loudly: {problem}"))
            )
        }
        Err(why) => format!("error: {why}"),
    }
}

#[test]
fn a_table_of_hosts() {
    use Flavour::*;
    let (auto, good) = (wish(None, &[]), || host("580.65.06", &[HOPPER], ALL));
    let three = |visible: &str| Host { visible_devices: Some(visible.into()), ..host("580.1", &[HOPPER; 3], ALL) };
    let on = |platform: &str, host: Host| Host { platform: platform.into(), ..host };
    let own = |host: Host| Host { given_library: Some("own.so".into()), ..host };
    let failed =
        |flavour| Wish { flavour, ruled_out: [(Cuda13, "the trial run failed".into())].into(), ..Wish::default() };
    for (host, wish, starts, says) in [
        (host("", &[], "lib"), auto.clone(), "cpu [] quietly", ""),
        (good(), auto.clone(), "cuda13 [0] quietly", ""),
        (host("570.86", &[HOPPER], ALL), auto.clone(), "cuda12 [0] quietly", ""),
        (host("580.1", &[VOLTA], ALL), auto.clone(), "cuda12 [0] quietly", ""),
        (host("580.1", &[HOPPER], "cublasLt.so.13"), auto.clone(), "cuda12 [0] quietly", ""),
        (host("580.1", &[HOPPER, VOLTA], ALL), auto.clone(), "cuda12 [0, 1] quietly", ""),
        (host("580.1", &[HOPPER, KEPLER], ALL), auto.clone(), "cuda13 [0] loudly", "GPU 1"),
        (host("580.1", &[KEPLER], ALL), auto.clone(), "cpu [] loudly", "compute capability of GPU 0 (Card, 3.5)"),
        (host("580.1", &[(10, 0)], ALL), auto.clone(), "cuda12 [0] quietly", ""),
        (host("580.1", &[(12, 0)], ALL), auto.clone(), "cuda13 [0] quietly", ""),
        (host("470.57", &[HOPPER], ALL), auto.clone(), "cpu [] loudly", "driver 525 or later"),
        (host("580.1", &[HOPPER], "cudnn"), auto.clone(), "cpu [] loudly", "libcudnn.so.9 not found"),
        (host("580.1", &[HOPPER], "cudart.so.13 cublas.so.12"), auto.clone(), "cpu [] loudly", "--with-cuda"),
        (
            Host { gpus: Gpus::Unreachable("version mismatch".into()), ..good() },
            auto.clone(),
            "cpu [] loudly",
            "mismatch",
        ),
        (on("linux-arm64", good()), auto.clone(), "cpu [] loudly", "no cuda13 build"),
        (on("macos-x64", host("", &[], ALL)), auto.clone(), "error", "no build of ONNX Runtime for `macos-x64`"),
        (own(on("macos-x64", host("", &[], ALL))), auto.clone(), "cpu [] quietly", ""),
        (own(good()), auto.clone(), "cpu [] loudly", "ORT_DYLIB_PATH"),
        (own(on("linux-arm64", host("540.1", &[HOPPER], "cufft"))), wish(Some(Cuda12), &[]), "cuda12 [0] quietly", ""),
        (good(), wish(Some(Cpu), &[]), "cpu [] quietly", ""),
        (good(), wish(Some(Cpu), &[0]), "error", "--gpu"),
        (good(), wish(Some(Cuda12), &[]), "cuda12 [0] quietly", ""),
        (host("580.1", &[HOPPER], "cublas.so.13"), wish(Some(Cuda13), &[]), "error", "libcublas.so.13 not found"),
        (host("", &[], "lib"), wish(Some(Cuda13), &[]), "error", "libcudart.so.13"),
        (host("570.1", &[HOPPER], ALL), wish(Some(Cuda13), &[]), "error", "driver 580"),
        (host("", &[], ALL), wish(None, &[0]), "error", "no NVIDIA GPU"),
        (good(), wish(None, &[1]), "error", "no GPU 1"),
        (host("580.1", &[HOPPER, KEPLER], ALL), wish(None, &[0, 1]), "error", "GPU 1"),
        (three("2, 0"), auto.clone(), "cuda13 [0, 2] quietly", ""),
        (three("2,0"), wish(None, &[0]), "cuda13 [2] quietly", ""),
        (three("GPU-11,7,0"), auto.clone(), "cuda13 [1] quietly", ""),
        (three(""), auto.clone(), "cpu [] quietly", ""),
        (three("MIG-1234"), auto.clone(), "cpu [] loudly", "MIG-1234"),
        (three("-1"), wish(Some(Cuda13), &[]), "error", "CUDA_VISIBLE_DEVICES"),
        (good(), failed(None), "cuda12 [0] quietly", ""),
        (good(), failed(Some(Cuda13)), "error", "the trial run failed"),
    ] {
        let verdict = verdict(&host, &wish);
        assert!(verdict.starts_with(starts) && verdict.contains(says), "{verdict}\nfor {wish:?} on {:?}", host.gpus);
    }
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(8), ..ProptestConfig::default() })]

    #[test]
    fn a_pin_is_kept_and_an_unused_gpu_is_never_silent(
        driver in 450..620u32,
        capabilities in prop::collection::vec((3..12u32, 0..9u32), 0..3),
        lacking in "|cudnn|\\.13|\\.12",
        pinned in proptest::option::of(prop::sample::select(vec![Flavour::Cuda12, Flavour::Cuda13])),
    ) {
        let host = host(&driver.to_string(), &capabilities, &lacking);
        match choose(&host, &wish(pinned, &[])) {
            Err(_) => prop_assert!(pinned.is_some()),
            Ok(choice) => {
                prop_assert_eq!(choice.flavour, pinned.unwrap_or(choice.flavour));
                prop_assert_eq!(choice.flavour == Flavour::Cpu, choice.cards.is_empty());
                prop_assert_eq!(choice.gpu_problem.is_some(), choice.cards.len() < capabilities.len());
                prop_assert!(host.cuda_libraries.get(&choice.flavour).into_iter().flatten().all(|library| library.found.is_some()));
            }
        }
    }
}
