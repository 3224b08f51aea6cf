"""Checks a GPU worker's answers against a CPU worker's, and times both. Run it on any GPU host.

Starts a farm of its own on loopback, prints one JSON object, and fails if the answers differ by
more than float rounding or the GPU worker does not run on a GPU. Needs only Python.
"""

import argparse
import contextlib
import json
import math
import random
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

# Relative to a vector's length: above the rounding of fp32 (2^-24 a step), below that of TF32 (2^-11).
TOLERANCE = 1e-4
WORDS = [
    "frame",
    "light",
    "shadow",
    "camera",
    "worker",
    "queue",
    "night",
    "river",
    "stone",
    "quickly",
    "under",
    "between",
    "orange",
    "seven",
]


@contextlib.contextmanager
def daemon(command: list[str]) -> Iterator[Any]:
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        try:
            assert process.stdout
            yield json.loads(process.stdout.readline() or sys.exit(f"`{command[2]}` did not start"))
        finally:
            process.terminate()


def lines_of(command: list[str]) -> list[Any]:
    done = subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True)
    return [json.loads(line) for line in done.stdout.splitlines()]


def measure(ortyard: list[str], flavour: str, texts: Path, seconds: str) -> tuple[dict[str, Any], list[list[float]]]:
    """Runs one worker, alone in the farm."""
    choice = ["--flavour", "auto", "--gpu", "0"] if flavour == "gpu" else ["--flavour", flavour]
    with daemon([*ortyard[:2], "worker", *ortyard[2:], *choice]):
        model = lines_of([*ortyard, "model", "list"])[0]["models"][0]["name"]
        job = [model, "--flavour", flavour]
        vectors = [row["vector"] for row in lines_of([*ortyard, "run", *job, str(texts), "--long", "truncate"])]
        bench = [*ortyard, "bench", *job, "--texts", str(texts), "--seconds", seconds, "--in-flight"]
        figures = {f"{count}_in_flight": lines_of([*bench, count])[0] for count in ["1", "256", "4096"]}
        worker = lines_of([*ortyard, "status"])[0]["workers"][0]
    return {key: worker[key] for key in ["flavour", "runtime_version", "cards"]} | figures, vectors


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--binary", default="target/release/ortyard")
    parser.add_argument("--model", default="Xenova/all-MiniLM-L6-v2", help="an embedding model")
    parser.add_argument("--flavour", default="gpu", help="gpu, cuda12 or cuda13; cpu tries this script without a GPU")
    parser.add_argument("--seconds", default="10")
    given, chance = parser.parse_args(), random.Random(1)
    with tempfile.TemporaryDirectory() as folder:
        texts = Path(folder, "texts.txt")
        lengths = [min(200, 1 + int(chance.expovariate(1 / 20))) for _ in range(2000)]
        texts.write_text("".join(" ".join(chance.choices(WORDS, k=length)) + "\n" for length in lengths))
        flags = ["--no-worker", "--port", "0", "--data-dir", f"{folder}/data", "--model", given.model]
        with daemon([given.binary, "--json", "up", *flags]) as farm:
            ortyard = [given.binary, "--json", "--server", farm["server"]]
            tested, found = measure(ortyard, given.flavour, texts, given.seconds)
            reference, expected = measure(ortyard, "cpu", texts, given.seconds)
    difference = max(math.dist(a, b) / math.hypot(*b) for a, b in zip(found, expected, strict=True))
    print(json.dumps({"tested": tested, "reference": reference, "largest_difference": difference}, indent=1))
    sys.exit(difference > TOLERANCE)


if __name__ == "__main__":
    main()
