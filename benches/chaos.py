"""Kills workers, runners and NATS at random under load, and checks that every job gets its one right result.

Starts a farm of its own on loopback. MODEL is any embedding model. Needs `nats-py`.
"""

import argparse
import asyncio
import collections
import contextlib
import json
import math
import os
import random
import re
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import nats
import nats.errors
from nats.aio.client import Client

CALLERS = 32
TEXTS = [f"text {number} " + "and more " * number for number in range(40)]


def start(command: list[str], log: Path) -> tuple[subprocess.Popen[str], str]:
    with log.open("a") as stderr:
        process = subprocess.Popen([*command, "--json"], stdout=subprocess.PIPE, stderr=stderr, text=True)
    assert process.stdout
    return process, json.loads(process.stdout.readline()).get("server", "")


async def ask(client: Client, subject: str, body: Any = None, headers: dict[str, str] | None = None) -> Any:
    """Asks again after a timeout or a retryable failure, as any careful caller would."""
    while True:
        with contextlib.suppress(nats.errors.Error):
            reply = await client.request(f"ortyard.{subject}", json.dumps(body).encode(), timeout=15, headers=headers)
            answer = json.loads(reply.data)
            if not answer.get("error", {}).get("retryable"):
                return answer
        await asyncio.sleep(0.2)


def vectors(result: Any) -> list[list[float]]:
    return [item["vector"] for item in result.get("output", {}).get("items", [])]


async def check(binary: str, url: str, log: Path, seconds: float, seed: int) -> collections.Counter[str]:
    chance, counts, end = random.Random(seed), collections.Counter[str](), time.monotonic() + seconds
    worker_command = [binary, "worker", "--server", url, "--slots", "1"]
    workers = [start(worker_command, log)[0] for _ in range(2)]
    client = await nats.connect(url, reconnect_time_wait=0.1, max_reconnect_attempts=-1, error_cb=ignore)
    model = (await ask(client, "models"))["models"][0]["name"]
    expected = vectors(await ask(client, f"run.{model}", {"texts": TEXTS}))
    stored: dict[str, Any] = {}

    async def call(caller: int) -> None:
        while time.monotonic() < end:
            picks = chance.choices(range(len(TEXTS)), k=chance.choice([1, 1, 1, 4, 40]))
            body, way = {"texts": [TEXTS[pick] for pick in picks]}, "submit" if caller % 2 else "run"
            result = await ask(client, f"{way}.{model}", body, {"Ortyard-Id": f"{caller}-{time.monotonic_ns()}"})
            if way == "submit":
                result = stored[result["id"]] = await ask(client, f"job.wait.{result['id']}")
            found = vectors(result)
            right = found and all(math.dist(expected[pick], one) < 1e-4 for pick, one in zip(picks, found, strict=True))
            counts[way if right else "wrong"] += 1

    async def kill() -> None:
        while time.monotonic() + 3 < end:
            await asyncio.sleep(chance.uniform(1, 3))
            victim, index = chance.choice(["worker", "drained worker", "runner", "nats"]), chance.randrange(2)
            counts[f"killed {victim}"] += 1
            if victim == "nats":
                os.kill(int(re.findall(r"nats-server started pid=(\d+)", log.read_text())[-1]), signal.SIGKILL)
            elif victim == "runner":
                adverts = (await ask(client, "workers"))["workers"]
                for runner in next((one["runners"] for one in adverts if one["pid"] == workers[index].pid), []):
                    os.kill(runner["pid"], signal.SIGKILL)
            else:
                workers[index].send_signal(signal.SIGKILL if victim == "worker" else signal.SIGTERM)
                await asyncio.to_thread(workers[index].wait)
                workers[index] = (await asyncio.to_thread(start, worker_command, log))[0]

    try:
        await asyncio.wait_for(asyncio.gather(kill(), *map(call, range(CALLERS))), seconds + 120)
        for job, result in stored.items():
            counts["wrong"] += await ask(client, f"job.get.{job}") != result
    finally:
        await client.close()
        for worker in workers:
            worker.kill()
    return counts


async def ignore(_: Exception) -> None:
    """Lost connections are the point here."""


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--binary", default="target/release/ortyard")
    parser.add_argument("--model", default="Xenova/all-MiniLM-L6-v2")
    parser.add_argument("--seconds", type=float, default=120)
    parser.add_argument("--seed", type=int, default=1)
    given = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        log = Path(folder, "log")
        flags = ["--no-worker", "--port", "0", "--data-dir", f"{folder}/data", "--model", given.model]
        farm, url = start([given.binary, "up", *flags], log)
        try:
            counts = asyncio.run(check(given.binary, url, log, given.seconds, given.seed))
        except BaseException:
            sys.stderr.write(log.read_text())
            raise
        finally:
            farm.terminate()
            farm.wait()
    print(json.dumps(counts))
    sys.exit(counts["wrong"] > 0)


if __name__ == "__main__":
    main()
