"""Times `submit`, `job.get` and `status` on an empty store and a large one, and exits with 1 if any is over twice as slow.

Needs onnx and nats-py. Linux only. The store is in TMPDIR.
"""

import argparse
import asyncio
import json
import os
import random
import sys
import time
from collections.abc import Sequence
from pathlib import Path
from statistics import median
from typing import Any

from farm import Farm, farm

TARGET, ROUNDS, STALL_S = 2, 300, 60
JOB = {"inputs": [{"name": "x", "shape": [1], "datatype": "FP32", "data": [1]}]}


async def measure(live: Farm, stored: Sequence[str] = ()) -> dict[str, float]:
    """Medians in ms. `job.get` reads jobs from all over `stored`, or else the one just submitted."""
    times: dict[str, list[float]] = {}

    async def timed(name: str, subject: str, body: object = None, **options: str) -> Any:
        began = time.perf_counter()
        reply = await live.ask(subject, body, **options)
        times.setdefault(name, []).append(time.perf_counter() - began)
        assert "error" not in reply, reply
        return reply

    for _ in range(ROUNDS):
        job = (await timed("submit", "submit.tiny", JOB, Cache="off"))["id"]
        # So that the job's own work is not in the next timing.
        await live.ask(f"job.wait.{job}")
        result = await timed("job.get", f"job.get.{random.choice(stored or [job])}")
        assert result["state"] == "succeeded", result
        await timed("status", "status")
    return {name: median(seconds) * 1000 for name, seconds in times.items()}


async def fill(live: Farm, jobs: int) -> list[str]:
    """Returns the ids when every job has finished."""
    file = live.log.with_name("jobs.jsonl")
    file.write_text(f"{json.dumps(JOB)}\n" * jobs)
    # In a thread, because NATS drops a client that does not answer its pings for minutes.
    ids = (await asyncio.to_thread(live.cli, "submit", "tiny", file, "--no-cache")).decode().split()
    assert len(ids) == jobs, f"{len(ids)} receipts"
    least, moved = jobs, time.monotonic()
    while left := sum(queue["queued"] + queue["leased"] for queue in (await live.ask("status"))["queues"]):
        if left < least:
            least, moved = left, time.monotonic()
        assert time.monotonic() - moved < STALL_S, f"{left} jobs do not finish"
        await asyncio.sleep(0.5)
    return ids


def footprint(live: Farm) -> str:
    status = dict(line.split(":", 1) for line in Path(f"/proc/{live.nats_pid()}/status").read_text().splitlines())
    now, peak = (int(status[field].split()[0]) / 1024 for field in ("VmRSS", "VmHWM"))
    disk = sum(file.stat().st_blocks * 512 for file in live.log.with_name("data").rglob("*")) / 2**20
    return f"nats-server has {now:.0f} MiB of memory, {peak:.0f} at its peak, and {disk:.0f} MiB on disk"


async def main() -> bool:
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--jobs", type=int, default=1_000_000)
    jobs = parser.parse_args().jobs
    # With room for the timed jobs, so that retention removes nothing.
    async with farm(["--keep-jobs", str(jobs + 2 * ROUNDS)], minilm=False) as live:
        live.add_graph("tiny", "tiny (float[1] x) => (float[1] y) { y = Relu(x) }")
        empty = await measure(live)
        print(f"empty: {footprint(live)}", flush=True)
        began = time.perf_counter()
        ids = await fill(live, jobs)
        print(f"filled in {time.perf_counter() - began:.1f} s", flush=True)
        large = await measure(live, ids)
        stored = (await live.ask("status"))["stored_jobs"]
        assert stored >= jobs, f"only {stored} jobs are stored"
        print(f"{stored:,} jobs: {footprint(live)}")
    print(f"{'ms':8} {'empty':>7} {'large':>7} {'ratio':>6}; the target is at most {TARGET}")
    for name in empty:
        print(f"{name:8} {empty[name]:7.3f} {large[name]:7.3f} {large[name] / empty[name]:6.2f}")
    return all(large[name] <= TARGET * empty[name] for name in empty)


if __name__ == "__main__":
    sys.exit(0 if asyncio.run(main()) else 1)
