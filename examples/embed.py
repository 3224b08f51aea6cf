"""Embeds texts with a stock NATS client: `pip install nats-py`, then `python embed.py "a text" "another"`."""

import asyncio
import json
import os
import sys

import nats

MODEL = "all-minilm-l6-v2"


async def main(texts: list[str]) -> None:
    client = await nats.connect(os.environ.get("NATS_URL", "nats://127.0.0.1:4222"))
    reply = await client.request(f"ortyard.run.{MODEL}", json.dumps({"texts": texts}).encode(), timeout=60)
    await client.close()
    result = json.loads(reply.data)
    if result["state"] != "succeeded":
        sys.exit(result["error"]["message"])
    for text, item in zip(texts, result["output"]["items"], strict=True):
        print(text, item["vector"][:4] if "vector" in item else item["error"]["message"])


if __name__ == "__main__":
    asyncio.run(main(sys.argv[1:]))
