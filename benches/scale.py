"""Shows that throughput grows with the number of workers, and that one slow worker holds up no more than its own job.

The workers are the real code, with runners that only wait. Build them with
`cargo build --release -p ortyard-worker --example waiting_worker`.
Exits with 1 below 95% of linear. Needs onnx and nats-py.
"""

import argparse
import asyncio
import json
import os
import sys
import time
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager
from pathlib import Path

from farm import Farm, farm

WORKER = Path(__file__).parent.parent / "target/release/examples/waiting_worker"
JOB = {"inputs": [{"name": "x", "shape": [1], "datatype": "FP32", "data": [1]}]}
LEAST_SHARE, SLOWER = 0.95, 10


@asynccontextmanager
async def worker(live: Farm, program: Path, wait_ms: int) -> AsyncIterator[None]:
    settings = {"NATS_URL": live.url, "WAIT_MS": str(wait_ms), "ORTYARD_HOME": str(live.log.parent)}
    process = await asyncio.create_subprocess_exec(program, env=os.environ | settings, stdout=asyncio.subprocess.PIPE)
    try:
        assert process.stdout and await process.stdout.readline(), "a worker did not start"
        yield
    finally:
        process.kill()
        await process.wait()


async def ends(live: Farm, way: str, jobs: int) -> list[float]:
    """Sends the jobs all at once, and returns the seconds until each had its result, in order of that."""
    began = time.perf_counter()

    async def one() -> float:
        result = await live.ask(f"{way}.wait", JOB, Cache="off")
        if way == "submit":
            result = await live.ask(f"job.wait.{result['id']}")
        assert result["state"] == "succeeded" and result["attempts"] == 1, json.dumps(result)
        return time.perf_counter() - began

    return sorted(await asyncio.gather(*(one() for _ in range(jobs))))


async def main() -> bool:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workers", type=int, nargs="+", default=[1, 10, 50, 200])
    parser.add_argument("--wait-ms", type=int, default=1000)
    parser.add_argument("--jobs-each", type=int, default=20)
    parser.add_argument("--program", type=Path, default=WORKER)
    given = parser.parse_args()
    wait_s, started, shares = given.wait_ms / 1000, 0, []
    async with farm(["--no-worker"], minilm=False) as live, AsyncExitStack() as stack:
        live.add_graph("wait", "wait (float[1] x) => (float[1] y) { y = Identity(x) }")
        for count in sorted(given.workers):
            for _ in range(count - started):
                await stack.enter_async_context(worker(live, given.program, given.wait_ms))
            started = count
            for way in "run", "submit":
                await ends(live, way, count)
                took = (await ends(live, way, count * given.jobs_each))[-1]
                shares.append(given.jobs_each * wait_s / took)
                print(f"{count} workers, {way}: {count * given.jobs_each / took:.1f}/s, {shares[-1]:.1%} of linear")
        await stack.enter_async_context(worker(live, given.program, SLOWER * given.wait_ms))
        for way in "run", "submit":
            found = await ends(live, way, started * given.jobs_each)
            late = sum(end > given.jobs_each * wait_s / LEAST_SHARE for end in found)
            print(f"with one {SLOWER} times slower, {way}: {late} of {len(found)} jobs are late, ", end="")
            print(f"the last but one ends after {found[-2]:.1f} s and the last after {found[-1]:.1f} s")
            shares.append(given.jobs_each * wait_s / found[-2])
    return bool(min(shares) >= LEAST_SHARE)


if __name__ == "__main__":
    sys.exit(0 if asyncio.run(main()) else 1)
