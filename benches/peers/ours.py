"""ortyard with its default settings, under `ortyard bench`."""

import asyncio
import json
import subprocess
from collections.abc import Sequence
from pathlib import Path

import nats
import numpy as np
from farm import BINARY, MODEL, SOURCE
from systems import PATIENCE, Speed, System
from workloads import Check


class Ortyard(System):
    def __init__(
        self, check: Check, *flags: str, submit: bool = False, int8: bool = False, data: Path | None = None
    ) -> None:
        super().__init__(check)
        self.flags, self.submit, self.int8, self.data = flags, submit, int8, data
        self.model = "minilm-int8" if int8 else MODEL if self.workload.file else "tiny"

    def start(self) -> None:
        data = self.data or self.folder / "data"
        model = [] if self.int8 or data.exists() else ["--model", SOURCE if self.workload.file else self.workload.graph]
        self.spawn(BINARY, "--json", "up", "--port=0", f"--data-dir={data}", *map(str, model), *self.flags, piped=True)

    def first_answer(self) -> None:
        assert self.processes[0].stdout
        ready = self.processes[0].stdout.readline()
        assert ready, "ortyard did not start"
        self.url = json.loads(ready)["server"]
        self.command = [BINARY, "--json", "--server", self.url]
        if self.int8:
            add = ["model", "add", SOURCE, "--precision", "int8", "--name", self.model]
            subprocess.run([*self.command, *add], stdout=subprocess.DEVNULL, check=True)
        if "--no-worker" in self.flags:
            self.spawn(*self.command, "worker", piped=True)
            assert self.processes[1].stdout and self.processes[1].stdout.readline(), "the worker did not start"
        asyncio.run(self.ask([0]))

    def prepare(self) -> None:
        # `bench` can only tell that an input's answers agree, so here each input's answer meets the expected one.
        self.first_answer()
        asyncio.run(self.ask(range(1, len(self.workload.inputs))))

    def body(self, number: int) -> object:
        given = self.workload.inputs[number]
        if self.workload.file:
            return {"texts": [given.decode()], "long": "truncate"}
        data = np.frombuffer(given, np.float32).tolist()
        return {"inputs": [{"name": "x", "shape": [1, 16], "datatype": "FP32", "data": data}]}

    async def ask(self, numbers: Sequence[int]) -> None:
        client, waiting = await nats.connect(self.url), iter(numbers)
        subject = f"ortyard.{'submit' if self.submit else 'run'}.{self.model}"

        async def caller() -> None:
            for number in waiting:
                body = json.dumps(self.body(number)).encode()
                reply = await client.request(subject, body, PATIENCE, headers={"Ortyard-Cache": "off"})
                if self.submit:
                    reply = await client.request(f"ortyard.job.wait.{json.loads(reply.data)['id']}", b"", PATIENCE)
                match json.loads(reply.data).get("output"):
                    case {"items": [{"vector": vector}]} | {"outputs": [{"data": vector}]}:
                        self.check.answer(number, vector)
                    case _:
                        self.check.answer(number, None)

        await asyncio.gather(*(caller() for _ in numbers[:256]))
        await client.close()

    def load(self, seconds: int, in_flight: int) -> Speed:
        flags = [f"--seconds={seconds}", f"--in-flight={in_flight}"]
        flags += ["--submit"] if self.submit else []
        flags += [f"--texts={self.workload.file}"] if self.workload.file else []
        # It fails after printing its figures if it has counted errors.
        done = subprocess.run(
            [*self.command, "bench", self.model, "--check", *flags], stdout=subprocess.PIPE, check=False
        )
        assert done.stdout, "ortyard bench failed"
        figures = json.loads(done.stdout.splitlines()[0])
        self.check.count(figures["jobs"] + figures["errors"], figures["errors"])
        return Speed(figures["jobs_per_s"], figures["p50_ms"])
