"""Shows the CPU that an idle farm uses, with many workers and models, and exits with 1 unless it is under 5% of a core.

Needs onnx and nats-py. Linux only.
"""

import argparse
import asyncio
import os
import sys
import time
from contextlib import AsyncExitStack
from pathlib import Path

from farm import farm, role

TARGET, SETTLE_S = 0.05, 5
JOB = {"inputs": [{"name": "x", "shape": [1], "datatype": "FP32", "data": [1]}]}


def children(pid: int) -> list[int]:
    return [int(child) for file in Path(f"/proc/{pid}/task").glob("*/children") for child in file.read_text().split()]


def cpu_s(pid: int) -> float:
    """User and system time, with that of children that have ended."""
    fields = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()
    return sum(map(int, fields[11:15])) / os.sysconf("SC_CLK_TCK")


async def main() -> bool:
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", type=int, default=100)
    parser.add_argument("--workers", type=int, default=50)
    parser.add_argument("--seconds", type=float, default=20)
    arguments = parser.parse_args()
    async with farm(["--no-worker"], minilm=False) as live, AsyncExitStack() as stack:
        # The runners have to outlast the measurement, however long it is.
        worker = ["worker", "--server", live.url, "--slots", "1", "--unload-after", "1d"]
        workers = [(await stack.enter_async_context(role(live.log, *worker)))[0].pid for _ in range(arguments.workers)]
        for n in range(arguments.models):
            # Equal graphs would be one version, with one runner and one queue.
            live.add_graph(f"tiny{n}", f"tiny (float[1] x) => (float[1] y) <float k = {{{n}}}> {{ y = Add(x, k) }}")
            result = await live.ask(f"run.tiny{n}", JOB)
            assert result["state"] == "succeeded" and result["output"]["outputs"][0]["data"] == [n + 1], result
        await asyncio.sleep(SETTLE_S)

        def processes() -> dict[str, set[int]]:
            return {
                "nats-server": {live.nats_pid()},
                "coordinator": {live.pid, *children(live.pid)} - {live.nats_pid()},
                "workers": set(workers),
                "runners": {pid for parent in workers for pid in children(parent)},
            }

        kinds = processes()
        before, began = {kind: sum(map(cpu_s, pids)) for kind, pids in kinds.items()}, time.perf_counter()
        await asyncio.sleep(arguments.seconds)
        seconds = time.perf_counter() - began
        assert processes() == kinds, "processes started or ended while the farm was idle"
        shares = {kind: (sum(map(cpu_s, pids)) - before[kind]) / seconds for kind, pids in kinds.items()}
        assert len((await live.ask("workers"))["workers"]) == arguments.workers, "workers were lost"
    for kind, share in shares.items():
        print(f"{kind:12} {len(kinds[kind]):4} {share:7.2%}")
    total = sum(shares.values())
    print(f"{'all':12} {sum(map(len, kinds.values())):4} {total:7.2%} of a core; the target is under {TARGET:.0%}")
    return total < TARGET


if __name__ == "__main__":
    sys.exit(0 if asyncio.run(main()) else 1)
