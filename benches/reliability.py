"""The checks of docs/reliability.md that are timed, or need strace or a small disk. Linux only."""

import argparse
import asyncio
import itertools
import json
import os
import re
import shutil
import time
from collections import Counter
from pathlib import Path

from farm import MODEL, farm, role
from nats.aio.msg import Msg

SHORT = {"texts": ["A man is playing a guitar."]}


def texts(count: int, words: int) -> dict[str, list[str]]:
    return {"texts": ["word " * words] * count}


def spread(seconds: list[float]) -> str:
    ordered = sorted(seconds)
    median, p99 = (ordered[int(len(ordered) * share)] * 1000 for share in (0.5, 0.99))
    return f"median {median:.1f} ms, p99 {p99:.1f} ms, of {len(ordered)}"


def resident_mib(pid: int) -> int:
    return int(Path(f"/proc/{pid}/status").read_text().split("VmRSS:")[1].split()[0]) // 1024


async def priority() -> None:
    """A `run` of one short text, while a `low` backlog fills every slot."""
    for jobs, count, words in [(60_000, 1, 12), (400, 128, 50), (6, 10_000, 50), (200, 32, 250)]:
        async with farm(["--preload", MODEL]) as up:
            for first in range(0, jobs, 200):
                wave = range(min(200, jobs - first))
                await asyncio.gather(*(up.ask(f"submit.{MODEL}", texts(count, words), Priority="low") for _ in wave))
            waits = []
            for _ in range(400):
                began = time.perf_counter()
                assert (await up.ask(f"run.{MODEL}", SHORT))["state"] == "succeeded"
                waits.append(time.perf_counter() - began)
                await asyncio.sleep(0.02)
            assert (await up.ask("status"))["queues"], "the backlog ran out"
            print(f"behind jobs of {count} texts of {words} words: {spread(waits)}")


async def failover() -> None:
    """From `kill -9` of a worker to its job's start on another."""
    async with farm(["--no-worker"]) as up:
        worker = ("worker", "--server", up.url, "--preload", MODEL)
        for round_number in range(5):
            async with role(up.log, *worker) as (first, _):
                job = (await up.ask(f"submit.{MODEL}", texts(10_000, 100)))["id"]
                while (await up.ask(f"job.wait.{job}", Wait="100ms"))["state"] == "queued":
                    pass
                async with role(up.log, *worker):
                    starts = await up.client.subscribe(f"ortyard.stored.{job}.attempt.*")
                    await asyncio.sleep(1 + round_number * 0.3)
                    first.kill()
                    began = time.perf_counter()
                    await starts.next_msg(60)
                    print(f"running again after {time.perf_counter() - began:.1f} s")
                    await up.ask(f"job.cancel.{job}")


async def overload() -> None:
    """Ten times the load that the farm can do, for a minute, by each way in."""
    body = json.dumps(texts(1, 30)).encode()
    for way in ["run", "submit"]:
        async with farm(["--preload", MODEL, "--max-queued", "50000"]) as up:
            await up.ask(f"run.{MODEL}", SHORT)
            began = time.perf_counter()
            await asyncio.gather(*(up.ask(f"run.{MODEL}", json.loads(body)) for _ in range(2000)))
            rate = 10 * 2000 / (time.perf_counter() - began)
            sent: list[float] = []
            refusals: list[float] = []
            answers: Counter[str] = Counter()

            async def note(
                reply: Msg, sent: list[float] = sent, refusals: list[float] = refusals, answers: Counter[str] = answers
            ) -> None:
                answers[json.loads(reply.data)["error"]["code"] if reply.headers else "accepted"] += 1
                if reply.headers:
                    refusals.append(time.perf_counter() - sent[int(reply.subject.split(".")[1])])

            await up.client.subscribe("replies.*", cb=note)
            memory: list[tuple[int, int]] = []
            began = time.perf_counter()
            while (elapsed := time.perf_counter() - began) < 60.5:
                while len(sent) < elapsed * rate:
                    sent.append(time.perf_counter())
                    await up.client.publish(f"ortyard.{way}.{MODEL}", body, reply=f"replies.{len(sent) - 1}")
                if elapsed > 10 * (len(memory) + 1):
                    memory.append((resident_mib(up.pid), resident_mib(up.nats_pid())))
                await asyncio.sleep(0.005)
            print(f"{way} at {rate:.0f}/s: {dict(answers)}; refusals: {spread(refusals)}")
            print(f"  MiB of ortyard and nats-server, each 10 s: {memory}")


async def fsync() -> None:
    """In nats-server's system calls, each job is written and synced before its receipt is sent."""
    async with farm(["--no-worker"]) as up:
        trace, ids = up.log.with_name("trace"), [f"traced-{number:03}" for number in range(220)]
        calls = "trace=write,writev,pwrite64,fsync,fdatasync"
        strace = await asyncio.create_subprocess_exec(
            *f"strace -f -y -s 1000000 -e {calls} -o {trace} -p {up.nats_pid()}".split(), stderr=asyncio.subprocess.PIPE
        )
        assert strace.stderr and b"attached" in await strace.stderr.readline()
        for job in ids[:20]:
            await up.ask(f"submit.{MODEL}", SHORT, Id=job)
        await asyncio.gather(*(up.ask(f"submit.{MODEL}", SHORT, Id=job) for job in ids[20:]))
        strace.terminate()
        await strace.wait()
        unsynced: dict[str, set[str]] = {}
        syncing: dict[str, set[str]] = {}
        synced: set[str] = set()
        receipts: set[str] = set()
        for line in re.sub(r'", iov_len=\d+\}, \{iov_base="', "", trace.read_text()).splitlines():
            thread, jobs = line.split()[0], set(re.findall(r"traced-\d{3}", line))
            block = re.search(r"(\w+)\(\d+<([^>]*/ortyard-jobs/msgs/\d+\.blk)>", line)
            if block and block[1].endswith("sync"):
                syncing[thread] = unsynced.pop(block[2], set())
            elif block:
                unsynced.setdefault(block[2], set()).update(jobs)
            if "sync" in line[:40] and line.endswith("= 0"):
                synced |= syncing.pop(thread, set())
            receipts |= set(re.findall(r'\{\\"id\\":\\"(traced-\d{3})\\",\\"state\\":\\"queued', line))
            assert receipts <= synced, f"a receipt came before its sync: {receipts - synced}"
        assert receipts == set(ids)
        print(f"each of {len(ids)} receipts followed the write and the fsync of its job")


async def disk(folder: Path) -> None:
    """`folder` is on a small disk, which jobs fill, and then something else."""
    async with farm(data=folder / "data") as up:
        body, accepted = texts(16, 2), []

        async def submit() -> str:
            reply = await up.ask(f"submit.{MODEL}", body)
            accepted.extend([reply["id"]] if "id" in reply else [])
            return str(reply["error"]["code"] if "error" in reply else "accepted")

        async def recover() -> None:
            began = time.perf_counter()
            while await submit() != "accepted":
                await asyncio.sleep(0.1)
            print(f"  accepted again after {time.perf_counter() - began:.1f} s")
            states = Counter([(await up.ask(f"job.wait.{job}"))["state"] for job in accepted])
            assert set(states) == {"succeeded"}, states
            print(f"  all {len(accepted)} accepted jobs succeeded")

        while await submit() == "accepted":
            assert (await up.ask(f"job.wait.{accepted[-1]}"))["state"] == "succeeded"
        print(f"filled by jobs: {await submit()} with {shutil.disk_usage(folder).free >> 20} MiB free")
        while len(accepted) > 100:
            assert "error" not in await up.ask(f"job.delete.{accepted.pop(0)}")
        await recover()

        await asyncio.gather(*(submit() for _ in range(300)))
        with (folder / "filler").open("wb", buffering=0) as filler:
            for _ in range(50):
                try:
                    for _ in itertools.count():
                        filler.write(bytes(1 << 16))
                except OSError:
                    await asyncio.sleep(0.1)
            print(f"filled by another program: {Counter([await submit() for _ in range(5)])}")
        (folder / "filler").unlink()
        await recover()


if __name__ == "__main__":
    # The checks send one input many times, and mean each job to run.
    os.environ["ORTYARD_CACHE"] = "off"
    checks = {"priority": priority, "failover": failover, "overload": overload, "fsync": fsync}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("check", choices=[*checks, "disk"])
    parser.add_argument(
        "folder", type=Path, nargs="?", help="for disk: on a file system of about 300 MB, which is filled"
    )
    given = parser.parse_args()
    if given.check == "disk" and (not given.folder or shutil.disk_usage(given.folder).total > 1 << 30):
        parser.error("give a folder on a file system of its own, of at most 1 GiB")
    asyncio.run(disk(given.folder) if given.check == "disk" else checks[given.check]())
