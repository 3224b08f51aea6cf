"""Scores an embedding model in a running farm on the STS benchmark, one sentence a job.

Takes a CSV file whose rows are two sentences and a score, and prints Spearman's correlation
between those scores and the cosines of the vectors. Needs `nats-py`.
"""

import argparse
import asyncio
import bisect
import csv
import json
import math
import os
import statistics
from pathlib import Path

import nats

IN_FLIGHT = 256


def ranks(values: list[float]) -> list[float]:
    """Ties share the mean of their ranks."""
    ordered = sorted(values)
    return [(bisect.bisect_left(ordered, value) + bisect.bisect_right(ordered, value)) / 2 for value in values]


def cosine(a: list[float], b: list[float]) -> float:
    return sum(x * y for x, y in zip(a, b, strict=True)) / (math.hypot(*a) * math.hypot(*b))


async def embed_all(model: str, texts: list[str]) -> list[list[float]]:
    client = await nats.connect(os.environ.get("NATS_URL", "nats://127.0.0.1:4222"))
    room = asyncio.Semaphore(IN_FLIGHT)

    async def embed(text: str) -> list[float]:
        async with room:
            reply = await client.request(f"ortyard.run.{model}", json.dumps({"texts": [text]}).encode(), timeout=120)
        result = json.loads(reply.data)
        item = result["output"]["items"][0] if result["state"] == "succeeded" else result
        if "error" in item:
            raise RuntimeError(item["error"]["message"])
        return list(item["vector"])

    try:
        return await asyncio.gather(*map(embed, texts))
    finally:
        await client.close()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("pairs", type=Path)
    parser.add_argument("--model", default="all-minilm-l6-v2")
    arguments = parser.parse_args()
    with arguments.pairs.open(encoding="utf-8-sig", newline="") as file:
        rows = [row for row in csv.reader(file) if row]
    vectors = asyncio.run(embed_all(arguments.model, [text for row in rows for text in row[:2]]))
    cosines = [cosine(a, b) for a, b in zip(vectors[::2], vectors[1::2], strict=True)]
    spearman = statistics.correlation(ranks(cosines), ranks([float(row[2]) for row in rows]))
    print(json.dumps({"pairs": len(rows), "spearman": round(spearman, 5)}))


if __name__ == "__main__":
    main()
