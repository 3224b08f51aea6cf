"""The Celery app. As a script it is the client, and takes: the input in hex, warm-up, seconds, jobs in flight."""

import json
import os
import sys
import time
from collections import Counter, deque
from functools import cache
from typing import Any

from celery import Celery
from inference import Model, Settings

app = Celery(broker=os.environ["PEER_REDIS"], backend=os.environ["PEER_REDIS"])
# With late acknowledgement a job outlives its worker, as it does in ortyard.
app.conf.update(task_acks_late=True, task_serializer="msgpack", result_serializer="msgpack", accept_content=["msgpack"])


@cache
def model() -> Model:
    """Loaded on first use, which is after the fork."""
    return Model(Settings.inherited())


def answer(given: bytes) -> Any:
    return model().answer([given]).tobytes()


task = app.task(answer, name="answer")


def load(given: bytes, warm_up: int, seconds: int, in_flight: int) -> None:
    bodies: Counter[str] = Counter()
    start, measured = time.monotonic() + warm_up, 0
    pending = deque(task.delay(given) for _ in range(in_flight))
    while pending:
        # A failed job raises here.
        bodies[pending.popleft().get(timeout=60).hex()] += 1
        if (now := time.monotonic()) < start + seconds:
            measured += now >= start
            pending.append(task.delay(given))
    print(json.dumps({"measured": measured, "bodies": bodies}))


if __name__ == "__main__":
    load(bytes.fromhex(sys.argv[1]), *map(int, sys.argv[2:]))
