//! Installing ONNX Runtime. The archives here are laid out for Linux on x64.
#![cfg(all(target_os = "linux", target_arch = "x86_64"))]

use std::path::{Path, PathBuf};

use futures_util::future::join_all;
use ortyard_shared::Digest;
use tokio::process::Command;

use crate::harness::downloads::Manner::*;
use crate::harness::downloads::{serve, tgz, zip};
use crate::harness::*;

/// With a home of its own, and no pip or Go to fall back on.
fn isolated(home: &Path) -> Command {
    let mut command = ortyard();
    command
        .env("ORTYARD_HOME", home)
        .env("PATH", "")
        .env("NO_PROXY", "*")
        .env_remove("ORT_DYLIB_PATH")
        .env_remove("ORTYARD_NATS_SERVER");
    command
}

fn install(home: &Path, flavour: &str, from: &str, pinned: &[u8]) -> Command {
    let mut command = isolated(home);
    command.args(["runtime", "install", "--flavour", flavour, "--from", from, "--sha256", Digest::of(pinned).hex()]);
    command
}

/// The name and content of each file of an installed flavour.
async fn installed(home: &Path, flavour: &str) -> Vec<(String, String)> {
    let listed = Ran::of(isolated(home).args(["runtime", "list", "--json"])).await.json();
    let path =
        listed["runtimes"].as_array().unwrap().iter().find(|runtime| runtime["flavour"] == flavour).unwrap()["path"]
            .as_str();
    let files =
        path.into_iter().flat_map(|path| Path::new(path).parent().unwrap().read_dir().unwrap().map(Result::unwrap));
    let mut files: Vec<_> = files
        .map(|file| (file.file_name().into_string().unwrap(), std::fs::read_to_string(file.path()).unwrap()))
        .collect();
    files.sort();
    files
}

const RELEASE: &[(&str, &[u8])] = &[
    ("ort/lib/libonnxruntime.so", b"->libonnxruntime.so.1"),
    ("ort/lib/libonnxruntime.so.1", b"->/etc/hostname"),
    ("ort/lib/libonnxruntime.so.1.32.0", b"main"),
    ("ort/lib/libonnxruntime_providers_shared.so", b"shared"),
    ("ort/lib/libonnxruntime_providers_cuda.so", b"cuda"),
    ("ort/lib/libonnxruntime_providers_tensorrt.so", b"tensorrt"),
    ("ort/testdata/libonnxruntime.so", b"test"),
    ("ort/include/onnxruntime_c_api.h", b"header"),
];

fn only_main() -> Vec<(String, String)> {
    vec![("libonnxruntime.so".into(), "main".into())]
}

#[tokio::test]
async fn only_the_libraries_are_taken_and_flavours_are_kept_apart() {
    for (archive, name) in [(tgz(RELEASE), "ort.tgz"), (zip(RELEASE), "ort.whl")] {
        let (home, web) = (tempfile::tempdir().unwrap(), serve(archive.clone(), &[Whole]).await);
        for flavour in ["cuda13", "cpu"] {
            Ran::of(&mut install(home.path(), flavour, &format!("{}/{name}", web.url), &archive)).await.succeeded();
        }
        assert_eq!(installed(home.path(), "cpu").await, only_main());
        let cuda: Vec<String> = installed(home.path(), "cuda13")
            .await
            .into_iter()
            .map(|(name, content)| format!("{name} {content}"))
            .collect();
        assert_eq!(
            cuda,
            [
                "libonnxruntime.so main",
                "libonnxruntime_providers_cuda.so cuda",
                "libonnxruntime_providers_shared.so shared"
            ]
        );
        assert_eq!(installed(home.path(), "cuda12").await, []);
    }
    let home = tempfile::tempdir().unwrap();
    let package = zip(&[
        ("runtimes/linux-arm64/native/libonnxruntime.so", b"arm"),
        ("runtimes/linux-x64/native/libonnxruntime.so", b"main"),
    ]);
    let file = write(home.path(), "ort.nupkg", &package);
    Ran::of(&mut install(home.path(), "cpu", file.to_str().unwrap(), &package)).await.succeeded();
    assert_eq!(installed(home.path(), "cpu").await, only_main());
}

#[tokio::test]
async fn a_bad_archive_is_refused_and_leaves_what_was_installed() {
    let folder = tempfile::tempdir().unwrap();
    let (home, good) = (folder.path().join("home"), tgz(RELEASE));
    let library = ("lib/libonnxruntime.so", &b"other"[..]);
    Ran::of(&mut install(&home, "cpu", &serve(good.clone(), &[Whole]).await.url, &good)).await.succeeded();
    for pack in [tgz, zip] {
        let whole = pack(&[library, ("padding", &[7; 4000])]);
        let (truncated, absolute) = (whole[..whole.len() / 2].to_vec(), folder.path().join("escaped"));
        for (archive, pinned, words) in [
            (truncated.clone(), Some(&whole), "SHA-256"),
            (truncated, None, "not a whole .tgz or zip archive"),
            (whole.clone(), Some(&good), "SHA-256"),
            (pack(&[("README", b"hello")]), None, "the archive has no libonnxruntime.so"),
            (pack(&[library, ("../../../../escaped", b"x")]), None, "climbs out"),
            (pack(&[library, (absolute.to_str().unwrap(), b"x")]), None, "climbs out"),
            (b"<html>Sign in</html>".to_vec(), None, "not a whole .tgz or zip archive"),
        ] {
            let url = serve(archive.clone(), &[Whole]).await.url.replace("//", "//user:secret@");
            let refused = Ran::of(&mut install(&home, "cpu", &url, pinned.unwrap_or(&archive))).await;
            refused.fails_with(words);
            assert!(!refused.stderr.contains("secret") && !absolute.exists());
            assert_eq!(installed(&home, "cpu").await, only_main());
        }
    }
    let file = write(folder.path(), "ort.tgz", &good);
    Ran::of(isolated(&home).args(["runtime", "install", "--from"]).arg(file)).await.fails_with("not pinned");
    let cpu_only = tgz(&[library]);
    Ran::of(&mut install(&home, "cuda12", &serve(cpu_only.clone(), &[Whole]).await.url, &cpu_only))
        .await
        .fails_with("providers_cuda.so");
}

#[tokio::test]
async fn a_download_goes_on_from_where_it_stopped() {
    let archive = tgz(RELEASE);
    let half = archive.len() / 2;
    for (manners, starts) in [
        (&[Cut, Whole][..], &[0, half][..]),
        (&[Stall, Whole], &[0, half]),
        (&[Cut, IgnoreRange], &[0, half]),
        (&[Busy, Whole], &[0, 0]),
    ] {
        let (home, web) = (tempfile::tempdir().unwrap(), serve(archive.clone(), manners).await);
        Ran::of(install(home.path(), "cpu", &web.url, &archive).env("ORTYARD_STALL_TIMEOUT", "2s")).await.succeeded();
        assert_eq!(web.requests.borrow().iter().map(|request| request.1).collect::<Vec<_>>(), starts);
        assert_eq!(installed(home.path(), "cpu").await, only_main());
    }
    for manners in [&[Stall][..], &[Cut]] {
        let (home, web) = (tempfile::tempdir().unwrap(), serve(archive.clone(), manners).await);
        Ran::of(install(home.path(), "cpu", &web.url, &archive).env("ORTYARD_STALL_TIMEOUT", "300ms"))
            .await
            .fails_with("the download stopped");
        assert_eq!(installed(home.path(), "cpu").await, []);
    }
}

#[tokio::test]
async fn a_killed_install_leaves_nothing_that_is_trusted() {
    let (home, archive) = (tempfile::tempdir().unwrap(), tgz(RELEASE));
    let mut web = serve(archive.clone(), &[Cut, Stall, Whole]).await;
    let mut killed = install(home.path(), "cpu", &web.url, &archive).spawn().unwrap();
    soon(web.requests.wait_for(|requests| requests.len() == 2)).await.unwrap();
    killed.kill().await.unwrap();
    assert_eq!(installed(home.path(), "cpu").await, []);
    Ran::of(&mut install(home.path(), "cpu", &web.url, &archive)).await.succeeded();
    assert_eq!(web.requests.borrow()[2].1, archive.len() / 2);
    assert_eq!(installed(home.path(), "cpu").await, only_main());
}

/// The folder, and the real wheel in it.
async fn bundle() -> (PathBuf, PathBuf) {
    let folder = process::home().with_file_name("bundle");
    let written =
        Ran::of(ortyard().args(["runtime", "bundle", "--for", "linux-x64-cpu", "--json"]).arg(&folder)).await.json();
    (folder, written["paths"][0].as_str().unwrap().into())
}

#[tokio::test]
async fn ten_workers_that_start_at_once_download_once() {
    let (home, farm, wheel) = (tempfile::tempdir().unwrap(), Farm::with(&["--no-worker"]).await, bundle().await.1);
    let web = serve(std::fs::read(&wheel).unwrap(), &[Whole]).await;
    let start = async |_| {
        Daemon::start(isolated(home.path()).args([
            "worker",
            "--server",
            &farm.url,
            "--mirror",
            &format!("{}/ort/", web.url),
        ]))
        .await
    };
    let _workers = join_all((0..10).map(start)).await;
    assert_eq!(*web.requests.borrow(), [(format!("/ort/{}", wheel.file_name().unwrap().display()), 0)]);
    assert!(farm.client.workers().await.unwrap().iter().map(|worker| &worker.runtime_version).eq(["1.32.0"; 10]));
}

#[tokio::test]
async fn a_bundle_is_all_that_a_node_without_internet_needs() {
    let (home, bundle) = (tempfile::tempdir().unwrap(), bundle().await.0);
    Ran::of(isolated(home.path()).args(["runtime", "install", "--from"]).arg(&bundle)).await.succeeded();
    let files = [
        write(home.path(), "m.onnx", graphs::encode(&graphs::double())),
        write(home.path(), "row.json", row(&[2.0]).to_string()),
    ];
    assert_eq!(
        Ran::of(isolated(home.path()).args(["run", "--local"]).args(files)).await.json()["outputs"][0]["data"],
        json!([4.0])
    );
    Ran::of(isolated(home.path()).args(["runtime", "install", "--flavour", "cuda13", "--from"]).arg(&bundle))
        .await
        .fails_with("no such file");
    let elsewhere =
        |target: &str| isolated(home.path()).args(["runtime", "bundle", "--for", target]).arg(home.path()).output();
    for (target, words) in [
        ("macos-arm64-cuda13", "no cuda13 build of ONNX Runtime for macos-arm64"),
        ("macos-x64-cpu", "only for linux-x64"),
    ] {
        assert!(String::from_utf8(elsewhere(target).await.unwrap().stderr).unwrap().contains(words));
    }
}
