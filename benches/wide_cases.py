"""The jobs of wide.py, each with its baseline: the same work in this process, from input bytes to output bytes."""

import io
import json
import os
import random
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import chdir
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

os.environ["ORT_DISABLE_TELEMETRY"] = "1"

import frames
import numpy as np
import onnxruntime
import safetensors.numpy
from farm import SOURCE, Farm
from huggingface_hub import hf_hub_download
from PIL import Image
from tokenizers import Tokenizer

SLOTS = len(os.sched_getaffinity(0))
THREADS = ThreadPoolExecutor(SLOTS)
SENTENCES = Path(__file__).with_name("speech_sentences.txt").read_text().splitlines()
QUERY, MAX_TOKENS, BATCH_TOKENS, COLUMNS = "What is the weather like?", 512, 256, 16


@dataclass
class Case:
    name: str
    body: bytes
    baseline: Callable[[bytes], bytes]
    # The numbers in an answer, whichever way it came.
    numbers: Callable[[bytes], Any]
    tolerance: float
    suffix: str = ".json"
    # The command line takes texts a line each, and not a job's body.
    texts: Sequence[str] = ()


def load(file: Path | str) -> Any:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    return onnxruntime.InferenceSession(file, options, providers=["CPUExecutionProvider"])


def spread(run: Callable[[Any], None], pieces: Sequence[Any]) -> None:
    """A job's pieces may use every slot, so the baseline's get as many threads."""
    list(map(run, pieces) if len(pieces) == 1 else THREADS.map(run, pieces))


def dump(value: object) -> bytes:
    return json.dumps(value, separators=(",", ":")).encode()


def items(answer: bytes) -> list[Any]:
    """Those of a result, of a bare output, or of the command line's rows."""
    outputs = [row.get("output", row) for row in map(json.loads, answer.splitlines())]
    return [item for output in outputs for item in output.get("items", [output])]


def tensor(live: Farm) -> Iterator[Case]:
    signature = f"(float[n, {COLUMNS}] x) => (float[n, {COLUMNS}] y)"
    live.add_graph("tensor", f"square {signature} {{ y = Mul(x, x) }}")
    session = load(live.log.with_name("tensor.onnx"))

    def kserve(field: str, name: str, array: Any) -> bytes:
        return dump({field: [{"name": name, "shape": array.shape, "datatype": "FP32", "data": array.ravel().tolist()}]})

    def from_json(body: bytes) -> bytes:
        x = json.loads(body)["inputs"][0]
        return kserve("outputs", "y", session.run(None, {"x": np.array(x["data"], "f4").reshape(x["shape"])})[0])

    def from_safetensors(body: bytes) -> bytes:
        return bytes(safetensors.numpy.save({"y": session.run(None, safetensors.numpy.load(body))[0]}))

    for name, size in {"1 row": 4 * COLUMNS, "1 MB": 10**6, "100 MB": 10**8}.items():
        x = np.random.default_rng(1).random((size // (4 * COLUMNS), COLUMNS), "f4")
        if name != "100 MB":
            body = kserve("inputs", "x", x)
            yield Case(f"{name} JSON", body, from_json, lambda a: items(a)[0]["outputs"][0]["data"], 1e-6)
        if name != "1 row":
            body, suffix = safetensors.numpy.save({"x": x}), ".safetensors"
            yield Case(
                f"{name} safetensors", body, from_safetensors, lambda a: safetensors.numpy.load(a)["y"], 0, suffix
            )


class TextModel:
    def __init__(self, graph: Path | str, tokenizer: Path | str) -> None:
        self.session, self.tokenizer = load(graph), Tokenizer.from_file(str(tokenizer)).compile()
        self.inputs = [each.name for each in self.session.get_inputs()]

    def encode(self, text: str, query: str | None) -> Any:
        return self.tokenizer.encode((query, text) if query else text, padding=None, truncation=None)

    def samples(self, query: str | None = None) -> dict[str, list[str]]:
        words = " ".join(SENTENCES).split()
        while (excess := len(self.encode(" ".join(words), query)) - MAX_TOKENS) > 0:
            words.pop()
        return {"short": SENTENCES[:1], f"{MAX_TOKENS} tokens": [" ".join(words + ["a"] * -excess)]}

    def run(self, texts: Sequence[str], query: str | None = None) -> list[Any]:
        """Each text's first output, without padding. Texts of like length share a batch, as in a runner."""
        encoded = [self.encode(text, query) for text in texts]
        batches: list[list[int]] = []
        for index in sorted(range(len(texts)), key=lambda index: len(encoded[index])):
            if not batches or (len(batches[-1]) + 1) * len(encoded[index]) > BATCH_TOKENS:
                batches.append([])
            batches[-1].append(index)
        outputs: list[Any] = [None] * len(texts)

        def run_batch(batch: list[int]) -> None:
            rows = [encoded[index] for index in batch]
            arrays = np.zeros((3, len(rows), len(rows[-1])), "i8")
            for place, row in enumerate(rows):
                arrays[:, place, : len(row)] = row.ids, row.attention_mask, row.type_ids
            feed = dict(zip(["input_ids", "attention_mask", "token_type_ids"], arrays, strict=True))
            results = self.session.run(None, {name: feed[name] for name in self.inputs})[0]
            for index, result in zip(batch, results, strict=True):
                outputs[index] = result[: len(encoded[index])] if result.ndim == 2 else result

        spread(run_batch, batches)
        return outputs


def embed(live: Farm) -> Iterator[Case]:
    live.cli("model", "add", SOURCE, "--name", "embed", "--max-tokens", str(MAX_TOKENS))
    model = TextModel(*map(partial(hf_hub_download, SOURCE), ["onnx/model.onnx", "tokenizer.json"]))

    def baseline(body: bytes) -> bytes:
        means = [states.mean(0) for states in model.run(json.loads(body)["texts"])]
        return dump({"items": [{"vector": (mean / np.linalg.norm(mean)).tolist()} for mean in means]})

    # Numbered, so that no two texts are the same.
    rng = random.Random(1)
    mixed = [f"{n}. " + " ".join(rng.sample(SENTENCES, rng.choice([1] * 12 + [2, 2, 3, 8]))) for n in range(256)]
    for name, texts in (model.samples() | {"256 mixed": mixed}).items():
        yield Case(name, dump({"texts": texts}), baseline, lambda a: [i["vector"] for i in items(a)], 1e-4, texts=texts)


def rerank(live: Farm, folder: Path) -> Iterator[Case]:
    live.cli("model", "add", folder, "--name", "rerank", "--max-tokens", str(MAX_TOKENS))
    model = TextModel(folder / "model.onnx", folder / "tokenizer.json")

    def baseline(body: bytes) -> bytes:
        job = json.loads(body)
        return dump({"ranks": [{"index": 0, "logit": model.run(job["texts"], job["query"])[0].item()}]})

    for name, texts in model.samples(QUERY).items():
        yield Case(
            name, dump({"query": QUERY, "texts": texts}), baseline, lambda a: items(a)[0]["ranks"][0]["logit"], 1e-3
        )


def classify(live: Farm, folder: Path) -> Iterator[Case]:
    live.cli("model", "add", folder, "--name", "classify", "--max-tokens", str(MAX_TOKENS))
    model = TextModel(folder / "model.onnx", folder / "tokenizer.json")
    names = json.loads((folder / "config.json").read_bytes())["id2label"]

    def baseline(body: bytes) -> bytes:
        odds = np.exp(model.run(json.loads(body)["texts"])[0])
        labels = [{"label": names[str(n)], "score": score} for n, score in enumerate((odds / odds.sum()).tolist())]
        return dump({"items": [{"labels": labels}]})

    def scores(answer: bytes) -> list[float]:
        return [label["score"] for label in sorted(items(answer)[0]["labels"], key=lambda label: label["label"])]

    for name, texts in model.samples().items():
        yield Case(name, dump({"texts": texts}), baseline, scores, 1e-4, texts=texts)


def image(live: Farm) -> Iterator[Case]:
    graph, tile, overlap = live.log.with_name("image.onnx"), frames.TILE, frames.OVERLAP
    frames.write_model(graph)
    live.cli("model", "add", graph, "--range", "0:1", "--transfer", "none")
    session = load(graph)

    def decode(png: bytes) -> Any:
        return np.asarray(Image.open(io.BytesIO(png)))

    def encode(pixels: Any) -> bytes:
        file = io.BytesIO()
        Image.fromarray(pixels).save(file, "png", compress_level=1)
        return file.getvalue()

    def baseline(body: bytes) -> bytes:
        source = decode(body)
        target = source.copy()

        def run_tile(corner: tuple[int, int]) -> None:
            top, left = corner
            y, x = max(top - overlap, 0), max(left - overlap, 0)
            window = source[y : top + tile + overlap, x : left + tile + overlap, :3].transpose(2, 0, 1)
            planes = session.run(None, {"x": np.ascontiguousarray(window, "f4")[None] / 255})[0]
            kept = planes[0, :, top - y :, left - x :][:, :tile, :tile]
            target[top : top + tile, left : left + tile, :3] = (kept.clip(0, 1) * 255 + 0.5).transpose(1, 2, 0)

        height, width, _ = source.shape
        spread(run_tile, [(top, left) for top in range(0, height, tile) for left in range(0, width, tile)])
        return encode(target)

    with chdir(graph.parent):
        frames.write_frames("png", 1)
        frame = Path("in.0000.png").read_bytes()
    for name, png in {"256x256 PNG": encode(decode(frame)[:256, :256]), "4K PNG": frame}.items():
        yield Case(name, png, baseline, decode, 1, ".png")
