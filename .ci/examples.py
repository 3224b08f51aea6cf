"""Runs the five clients in examples/ on a real farm. Needs Go, npm, nats-py, and what `cargo test` builds.

ORTYARD and ORTYARD_EXAMPLE name other builds of ortyard and of examples/embed.rs.
"""

import json
import os
import re
import shutil
import sys
from pathlib import Path

from processes import MODEL, MODEL_SOURCE, ORTYARD, ROOT, TARGET, Command, attempt, farm, run

EXAMPLES = ROOT / "examples"
BUILT = TARGET / "examples"
RUST = Path(os.environ.get("ORTYARD_EXAMPLE", TARGET / "debug/examples/embed")).absolute()
CLIENTS: dict[str, Command] = {
    "Python": [sys.executable, EXAMPLES / "embed.py"],
    "JavaScript": ["node", BUILT / "embed.mjs"],
    "Go": [BUILT / "embed"],
    "Rust": [RUST],
    "nats CLI": [EXAMPLES / "embed.sh"],
}
OUTPUT = re.compile(
    r"run: 384 dimensions, first (\S+)\n"
    r"submit: 384 dimensions, first (\S+)\n"
    r"chunk: 32 vectors from 0\nchunk: 32 vectors from 32\nchunk: 16 vectors from 64\n"
    r"stream: 80 vectors\n"
)


def go_install(package: str) -> None:
    run(["go", "install", "-ldflags=-s -w", package], {"GOBIN": str(BUILT)})


def install() -> None:
    assert RUST.exists(), f"{RUST} is missing: run `cargo build --example embed`"
    BUILT.mkdir(parents=True, exist_ok=True)
    for name in ("embed.mjs", "package.json"):
        shutil.copy(EXAMPLES / name, BUILT)
    run(["npm", "install", "--ignore-scripts", "--no-audit", "--no-fund"], cwd=BUILT)
    assert not run(["gofmt", "-l", "embed.go"], cwd=EXAMPLES), "examples/embed.go needs gofmt"
    run(["go", "build", "-o", BUILT / "embed", "embed.go"], cwd=EXAMPLES)
    go_install("github.com/nats-io/natscli/nats@v0.5.1")
    if not shutil.which("jq"):
        go_install("github.com/itchyny/gojq/cmd/gojq@v0.12.22")
        (BUILT / "gojq").replace(BUILT / "jq")


def check_all_fail(settings: dict[str, str], words: str) -> None:
    for name, command in CLIENTS.items():
        ended = attempt(command, settings)
        assert ended.returncode != 0 and not ended.stdout and words in ended.stderr, f"{name} did not fail: {ended}"


def main() -> None:
    install()
    with farm() as url:
        # The CLI would take a server and a login from the user's own context.
        settings = {"NATS_URL": url, "PATH": f"{BUILT}{os.pathsep}{os.environ['PATH']}", "XDG_CONFIG_HOME": str(BUILT)}
        check_all_fail(settings, "unknown_model")

        run([ORTYARD, "model", "add", MODEL_SOURCE], settings)
        (BUILT / "texts.txt").write_text("hello\ngoodbye\n")
        rows = run([ORTYARD, "run", "--no-cache", MODEL, BUILT / "texts.txt"], settings).splitlines()
        expected = [json.loads(row)["vector"][0] for row in rows]

        for name, command in CLIENTS.items():
            printed = run(command, settings)
            found = OUTPUT.fullmatch(printed)
            assert found, f"{name} printed:\n{printed}"
            for first, wanted in zip(found.groups(), expected, strict=True):
                assert abs(float(first) - wanted) < 1e-4, f"{name} printed {first}, and not {wanted}"
            print(f"examples: {name} passed")


if __name__ == "__main__":
    main()
