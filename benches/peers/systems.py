"""What every measured system has: processes, a check of its answers, and a way to be loaded."""

import os
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from pathlib import Path
from types import TracebackType
from typing import Any, Self, TypeVar

import psutil
from workloads import Check

WARM_UP = 1  # seconds, as in `ortyard bench`
PATIENCE = 120
T = TypeVar("T")


@dataclass
class Speed:
    per_s: float
    p50_ms: float | None = None


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as server:
        return int(server.getsockname()[1])


def family(process: subprocess.Popen[bytes]) -> list[Any]:
    if process.poll() is not None:
        return []
    parent = psutil.Process(process.pid)
    return [parent, *parent.children(recursive=True)]


def stop(process: subprocess.Popen[bytes], grace_s: float) -> None:
    members = family(process)
    process.terminate()
    with suppress(subprocess.TimeoutExpired):
        process.wait(grace_s)
    for member in members:
        with suppress(psutil.NoSuchProcess):
            # Python's tracker ends by itself, after removing the others' semaphores.
            if "resource_tracker" not in " ".join(member.cmdline()):
                member.kill()
    process.wait()


class System:
    """`with` starts it without waiting, so that several can start at once."""

    grace_s = 10.0

    def __init__(self, check: Check) -> None:
        self.check, self.workload = check, check.workload

    def start(self) -> None:
        raise NotImplementedError

    def first_answer(self) -> None:
        """Waits until it has answered the first input."""

    def prepare(self) -> None:
        """What has to come between the start and the first load."""
        self.first_answer()

    def load(self, seconds: int, in_flight: int) -> Speed:
        raise NotImplementedError

    def __enter__(self) -> Self:
        self.processes: list[subprocess.Popen[bytes]] = []
        with ExitStack() as stack:
            self.folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
            stack.push(self.finish)
            self.start()
            self.stack = stack.pop_all()
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, trace: TracebackType | None
    ) -> None:
        self.stack.__exit__(kind, error, trace)

    def finish(self, _kind: object, error: BaseException | None, _trace: object) -> None:
        for process in reversed(self.processes):
            stop(process, self.grace_s)
        if isinstance(error, Exception) and self.processes:
            log = (self.folder / "log").read_text(errors="replace")
            print(f"the end of {type(self).__name__}'s log:\n{log[-20000:]}", file=sys.stderr)

    def spawn(self, *command: str | Path, piped: bool = False, cwd: Path | None = None, **variables: str) -> None:
        with (self.folder / "log").open("a") as log:
            stdout = subprocess.PIPE if piped else log
            self.started = time.monotonic()
            self.processes.append(
                subprocess.Popen(command, stdout=stdout, stderr=log, cwd=cwd, env=os.environ | variables)
            )

    def once_up(self, attempt: Callable[[], T]) -> T:
        while True:
            try:
                return attempt()
            except ConnectionError:
                if time.monotonic() > self.started + PATIENCE or any(p.poll() is not None for p in self.processes):
                    raise
                time.sleep(0.005)

    def pss_mib(self) -> float:
        return float(sum(member.memory_full_info().pss for p in self.processes for member in family(p)) / 2**20)
