"""A run, a submitted job and a stream, on the stock NATS client: `pip install nats-py`, then `python embed.py`."""

import asyncio
import json
import os
import sys
import uuid
from typing import Any

import nats
from nats.aio.msg import Msg

MODEL = "all-minilm-l6-v2"
TIMEOUT = 60


def encode(texts: list[str]) -> bytes:
    return json.dumps({"texts": texts}).encode()


def decode(reply: Msg) -> Any:
    body = json.loads(reply.data)
    if "error" in body:
        sys.exit(f"{body['error']['code']}: {body['error']['message']}")
    return body


def show(label: str, result: Any) -> None:
    vector = result["output"]["items"][0]["vector"]
    print(f"{label}: {len(vector)} dimensions, first {vector[0]:.4f}")


async def main() -> None:
    url = os.environ.get("NATS_URL", "nats://127.0.0.1:4222")
    client = await nats.connect(url, token=os.environ.get("NATS_TOKEN"), max_reconnect_attempts=1)

    show("run", decode(await client.request(f"ortyard.run.{MODEL}", encode(["hello"]), TIMEOUT)))

    # With an id of your own, it is safe to submit again after a timeout.
    headers = {"Ortyard-Id": str(uuid.uuid4())}
    receipt = decode(await client.request(f"ortyard.submit.{MODEL}", encode(["goodbye"]), TIMEOUT, headers=headers))
    show("submit", decode(await client.request(f"ortyard.job.wait.{receipt['id']}", b"", TIMEOUT)))

    # Chunks are numbered replies. The reply without a number is the result.
    replies = await client.subscribe(client.new_inbox())
    texts = [f"text {number}" for number in range(80)]
    await client.publish(f"ortyard.run.{MODEL}", encode(texts), replies.subject, {"Ortyard-Stream": "true"})
    while "Ortyard-Seq" in ((reply := await replies.next_msg(TIMEOUT)).headers or {}):
        chunk = decode(reply)
        print(f"chunk: {len(chunk['items'])} vectors from {chunk['offset']}")
    print(f"stream: {len(decode(reply)['output']['items'])} vectors")

    await client.close()


if __name__ == "__main__":
    asyncio.run(main())
