"""The models and inputs that every system gets, and the check of its answers."""

import hashlib
import json
import os
import random
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from farm import SOURCE
from huggingface_hub import hf_hub_download
from inference import Model, Settings

CORES = len(os.sched_getaffinity(0))
# The number of texts, and the mean and deviation of the logarithm of their lengths in words.
GENERATED = {"short": (2500, 2.2, 0.5), "mixed": (1600, 3.5, 0.85)}


@dataclass
class Workload:
    name: str
    graph: Path
    inputs: list[bytes]
    expected: Any
    file: Path | None = None


@dataclass
class Check:
    """Counts one system's answers. A right one has the expected length within 0.1%, and the expected direction."""

    workload: Workload
    least_cosine: float = 0.999999
    answers: int = 0
    wrong: int = 0
    worst_cosine: float = 1.0

    def answer(self, number: int, vector: Any, times: int = 1) -> None:
        """`vector` is None for a failure."""
        expected, right = self.workload.expected[number].astype(np.float64), False
        if vector is not None and np.shape(vector) == expected.shape:
            found = np.asarray(vector, np.float64)
            length, expected_length = np.linalg.norm(found), np.linalg.norm(expected)
            cosine = found @ expected / length / expected_length
            right = cosine >= self.least_cosine and abs(length / expected_length - 1) < 1e-3
            self.worst_cosine = min(self.worst_cosine, cosine)
        self.count(times, 0 if right else times)

    def count(self, answers: int, wrong: int) -> None:
        self.answers += answers
        self.wrong += wrong


def download(home: Path, name: str) -> Path:
    folder = home / "inputs/minilm"
    if not (folder / name).exists():
        hf_hub_download(SOURCE, name, local_dir=folder)
    return folder / name


@cache
def tiny(home: Path) -> Workload:
    graph = home / "inputs/tiny.onnx"
    graph.parent.mkdir(exist_ok=True)
    weights = ",".join(f"{weight:.4f}" for weight in np.random.default_rng(0).normal(size=256))
    text = f"g (float[n,16] x) => (float[n,16] y) <float[16,16] w = {{{weights}}}> {{ p = MatMul(x, w)  y = Relu(p) }}"
    onnx.save(onnx.parser.parse_model(f'<ir_version: 8, opset_import: ["": 17]> {text}'), graph)
    # The one input that `ortyard bench` sends to this model.
    inputs = [np.sin(np.arange(1, 17)).astype(np.float32).tobytes()]
    return Workload("tiny", graph, inputs, Model(Settings(str(graph))).answer(inputs))


def generate(name: str, tokenizer: Path) -> list[bytes]:
    """Each word is one token."""
    words = [word for word in json.loads(tokenizer.read_bytes())["model"]["vocab"] if word.isascii() and word.isalpha()]
    chance, (count, mean, deviation) = random.Random(0), GENERATED[name]
    lengths = [1 + int(chance.lognormvariate(mean, deviation)) for _ in range(count)]
    return [" ".join(chance.choices(words[:5000], k=length)).encode() + b"." for length in lengths]


@cache
def texts(home: Path, name: str, source: Path | None) -> Workload:
    graph, tokenizer = download(home, "onnx/model.onnx"), download(home, "tokenizer.json")
    lines = source.read_bytes().splitlines() if source else generate(name, tokenizer)
    inputs = [line for line in lines if line.decode().strip()]
    assert inputs, f"{source} has no text"
    # A slow system gets through only the first texts, which therefore have to be like the rest.
    random.Random(0).shuffle(inputs)
    content = b"\n".join(inputs)
    file = home / "inputs" / f"{hashlib.sha256(content).hexdigest()[:16]}.txt"
    file.write_bytes(content)
    if not (expected := file.with_suffix(".npy")).exists():
        model = Model(Settings(str(graph)))
        with ThreadPoolExecutor(CORES) as pool:
            np.save(expected, list(pool.map(lambda text: model.answer([text])[0], inputs)))
    return Workload(name, graph, inputs, np.load(expected), file)
