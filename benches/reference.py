"""Compares `embed`, `rerank` and `classify` with the Python originals, and exits with 1 if they differ.

Slow: it exports six models into FOLDER, unless they are there. Needs `sentence-transformers`,
`nats-py` and what tools/export.py needs.
"""

import argparse
import asyncio
import math
import random
import subprocess
import sys
import tempfile
from collections.abc import AsyncIterator, Awaitable, Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch
from farm import BINARY, Farm, farm
from sentence_transformers import CrossEncoder, SentenceTransformer
from sentence_transformers.sentence_transformer.modules import Dense, Normalize, Pooling
from transformers import pipeline

Run = Callable[[dict[str, Any]], Awaitable[Any]]

EXPORT = Path(__file__).parent.parent / "tools/export.py"
MINILM = "sentence-transformers/all-MiniLM-L6-v2"
DOWNLOADED = {
    "minilm": MINILM,
    "e5": "intfloat/e5-small-v2",
    "ms-marco": "cross-encoder/ms-marco-MiniLM-L6-v2",
    "sst2": "distilbert/distilbert-base-uncased-finetuned-sst-2-english",
}
BUILT = ["cls-dense", "prompt-excluded"]
FLAGS = {"e5": ["--query-prefix", "query: ", "--passage-prefix", "passage: "]}
LEAST_COSINE, MOST_DIFFERENCE = 0.9999, 1e-3

QUERIES = ["How many people live in Berlin?", "was the film any good", "東京の天気 ☔"]
SHORT = [
    "a",
    "42",
    "?!",
    "Berlin has about 3.7 million inhabitants.",
    "Berlin is known for its museums and its lakes.",
    "A warm, funny and beautifully acted film.",
    "Two hours of my life that I will never get back.",
    "It was not bad, I suppose, but not good either.",
    "The film starts at eight.",
    "WHY IS THE PRINTER ON FIRE AGAIN",
    "  spaces around,\ttabs\nand\r\nlines  ",
    "don't re-enter the state-of-the-art “clean” room…",
    'fn main() { println!("{}", 1 << 4); }',
    "Invoice #2031-07: $1,299.50 + 19% VAT",
    "A literal [SEP] and a [MASK] in the text",
    "query: a text that starts like a prompt",
    "pneumonoultramicroscopicsilicovolcanoconiosis " + "x" * 120,
    "Le café était déjà fermé à Noël.",
    "Cafe\u0301 with a combining accent, a zero\u200bwidth space and a no\u00a0break one",
    "Die Straße führt über die größte Brücke Berlins.",
    "İstanbul'da ılık bir gün.",
    "Hôm nay trời đẹp quá.",
    "Сегодня в городе идёт снег.",
    "Η θάλασσα είναι ήρεμη σήμερα.",
    "東京は明日、雨が降るでしょう。",
    "这部电影非常好看。",
    "오늘 날씨가 정말 좋네요.",
    "القطار يصل في الساعة الثامنة.",
    "הספר מונח על השולחן.",
    "आज मौसम बहुत अच्छा है।",
    "วันนี้อากาศร้อนมาก",
    "Ｆｕｌｌ ｗｉｄｔｈ, ﬁne ligatures and x² ≤ ½",
    "🎉🎉🎉",
    "Loved it 😍 with the whole 👨‍👩‍👧‍👦 in 🇯🇵",
]


def filled(tokenizer: Any, tokens: int) -> str:
    """Shuffled words of many scripts that come to exactly this many tokens, without the special ones."""
    words, rng, text = " ".join(SHORT).split(), random.Random(tokens), "Notes"
    while len(tokenizer.tokenize(text)) < tokens:
        longer = f"{text} {rng.choice(words)}"
        if len(tokenizer.tokenize(longer)) <= tokens:
            text = longer
    return text


def samples(tokenizer: Any, room: int) -> list[str]:
    return SHORT + [filled(tokenizer, tokens) for tokens in (room // 4, room // 2, room - 9, room - 2, room - 1, room)]


def build(name: str) -> Any:
    encoder = SentenceTransformer(MINILM, device="cpu")[0]
    if name == "cls-dense":
        torch.manual_seed(0)
        dense = Dense(384, 128, activation_function=torch.nn.Tanh())
        return SentenceTransformer(modules=[encoder, Pooling(384, "cls"), dense, Normalize()], device="cpu")
    pooling = Pooling(384, "mean", include_prompt=False)
    return SentenceTransformer(modules=[encoder, pooling], prompts={"query": "query: "}, device="cpu")


def export(name: str, folder: Path) -> None:
    if (folder / "model.onnx").exists():
        return
    with tempfile.TemporaryDirectory() as built:
        if name in BUILT:
            build(name).save(built, create_model_card=False)
        subprocess.run([sys.executable, EXPORT, DOWNLOADED.get(name, built), folder], check=True)


def cosine(a: list[float], b: list[float]) -> float:
    return sum(x * y for x, y in zip(a, b, strict=True)) / (math.hypot(*a) * math.hypot(*b))


async def embed(run: Run, model: Any, kind: str | None = None, prompt: str = "") -> list[float]:
    room = model.max_seq_length - len(model.tokenizer(prompt)["input_ids"])
    texts = samples(model.tokenizer, room)
    long = [filled(model.tokenizer, tokens) for tokens in (room + 1, 3 * room)]
    items = (await run({"texts": texts + long} | ({"kind": kind} if kind else {})))["items"]
    pairs = []
    for text, item in zip(texts + long, items, strict=True):
        assert ("windows" if text in long else "vector") in item, f"{text[:40]!r} gave {str(item)[:300]}"
        data, covered = text.encode(), 0
        for window in item.get("windows") or [{"start": 0, "end": len(data), "vector": item["vector"]}]:
            assert not model.tokenizer.tokenize(data[covered : window["start"]].decode()), "windows skip some text"
            covered = window["end"]
            pairs.append((data[window["start"] : covered].decode(), window["vector"]))
        assert not model.tokenizer.tokenize(data[covered:].decode()), "windows skip the end of the text"
    expected = model.encode([text for text, _ in pairs], prompt=prompt or None, batch_size=8).tolist()
    return [cosine(vector, original) for (_, vector), original in zip(pairs, expected, strict=True)]


async def rerank(run: Run, model: Any) -> list[float]:
    differences = []
    for query in QUERIES:
        room = 512 - len(model.tokenizer.tokenize(query)) - model.tokenizer.num_special_tokens_to_add(pair=True)
        texts = samples(model.tokenizer, room)
        ranks = (await run({"query": query, "texts": texts}))["ranks"]
        assert sorted(rank["index"] for rank in ranks) == list(range(len(texts))), f"not one rank a text: {ranks}"
        assert ranks == sorted(ranks, key=lambda rank: -rank["score"]), f"not best first: {ranks}"
        expected = model.predict([(query, text) for text in texts], batch_size=8).tolist()
        differences += [abs(rank["score"] - expected[rank["index"]]) for rank in ranks]
    return differences


async def classify(run: Run, model: Any) -> list[float]:
    texts = samples(model.tokenizer, 512 - model.tokenizer.num_special_tokens_to_add())
    differences = []
    for item, expected in zip((await run({"texts": texts}))["items"], model(texts, top_k=None), strict=True):
        scores = {label["label"]: label["score"] for label in item.get("labels", [])}
        assert scores.keys() == {label["label"] for label in expected}, f"{item} is not {expected}"
        differences += [abs(scores[label["label"]] - label["score"]) for label in expected]
    return differences


def report(title: str, figures: list[float], cosines: bool) -> bool:
    # min and max would pass over a NaN.
    worst = math.nan if any(map(math.isnan, figures)) else min(figures) if cosines else max(figures)
    good = worst >= LEAST_COSINE if cosines else worst <= MOST_DIFFERENCE
    figure = f"cosine {worst:.8f}" if cosines else f"difference {worst:.1e}"
    print(f"{title:32} worst {figure} of {len(figures)}: {'ok' if good else 'OUT OF BOUNDS'}", flush=True)
    return good


async def output(running: Farm, name: str, body: dict[str, Any]) -> Any:
    reply = await running.ask(f"run.{name}", body)
    assert reply["state"] == "succeeded", f"{name}: {reply}"
    return reply["output"]


async def compare(running: Farm) -> AsyncIterator[bool]:
    embedders: dict[str, dict[str | None, str]] = {
        "minilm": {None: ""},
        "e5": {"query": "query: ", "passage": "passage: "},
        "cls-dense": {None: ""},
        "prompt-excluded": {None: "", "query": "query: "},
    }
    for name, prompts in embedders.items():
        model = build(name) if name in BUILT else SentenceTransformer(DOWNLOADED[name], device="cpu")
        for kind, prompt in prompts.items():
            figures = await embed(partial(output, running, name), model, kind, prompt)
            yield report(f"embed {name} {kind or ''}", figures, cosines=True)
    figures = await rerank(partial(output, running, "ms-marco"), CrossEncoder(DOWNLOADED["ms-marco"], device="cpu"))
    yield report("rerank ms-marco", figures, cosines=False)
    classifier = pipeline("text-classification", DOWNLOADED["sst2"], device="cpu")
    yield report("classify sst2", await classify(partial(output, running, "sst2"), classifier), cosines=False)


async def check(folders: dict[str, Path]) -> bool:
    async with farm() as running:
        for name, folder in folders.items():
            add = [BINARY, "--server", running.url, "model", "add", str(folder), "--name", name, *FLAGS.get(name, [])]
            await asyncio.to_thread(subprocess.run, add, check=True)
        return all([good async for good in compare(running)])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    root = parser.parse_args().folder.resolve()
    folders = {name: root / name for name in [*DOWNLOADED, *BUILT]}
    for name, folder in folders.items():
        export(name, folder)
    sys.exit(0 if asyncio.run(check(folders)) else 1)


if __name__ == "__main__":
    main()
