"""The peers. Each gets its inputs in the cheapest form that it takes."""

import base64
import itertools
import json
import os
import random
import socket
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np
from http_load import Answer, paired, post, repeated
from inference import MAX_TOKENS, Model, Settings, runs
from installing import HERE, python, redis_server
from systems import PATIENCE, WARM_UP, Speed, System, free_port
from workloads import CORES, Check, download


def floats(data: bytes) -> Any:
    return np.frombuffer(data, np.float32) if len(data) % 4 == 0 else None


class Peer(System):
    def __init__(self, check: Check, home: Path, settings: Settings) -> None:
        super().__init__(check)
        self.home, self.settings, self.python = home, settings, python(home, type(self).__name__.lower())
        self.variables = {"PEER_SETTINGS": json.dumps(asdict(settings)), "PYTHONPATH": str(HERE)}
        self.port = free_port()

    def launch(self, *command: str | Path, cwd: Path | None = None, **variables: str) -> None:
        self.spawn(*command, piped=False, cwd=cwd, **self.variables | variables)


class HttpPeer(Peer):
    def request(self, given: bytes) -> bytes:
        raise NotImplementedError

    def vector(self, body: bytes) -> Any:
        return floats(body)

    def judge(self, answers: list[Answer]) -> None:
        for number, status, body, times in answers:
            self.check.answer(number, self.vector(body) if status == 200 else None, times)

    def first_answer(self) -> None:
        def attempt() -> list[Answer]:
            _, answers = paired(self.port, [self.request(self.workload.inputs[0])], 0, 1)
            if answers[0].status != 200:
                raise ConnectionError(answers[0].body)
            return answers

        self.judge(self.once_up(attempt))

    def load(self, seconds: int, in_flight: int) -> Speed:
        requests = [self.request(given) for given in self.workload.inputs]
        if self.workload.file:
            speed, answers = paired(self.port, requests, seconds, in_flight)
        else:
            speed, answers = repeated(self.port, requests[0], seconds, in_flight, self.folder)
        self.judge(answers)
        return speed


class Mosec(HttpPeer):
    grace_s = 0.5  # it would wait for the requests that wrk has abandoned

    def start(self) -> None:
        flags = ["--address=127.0.0.1", f"--port={self.port}", f"--timeout={PATIENCE * 1000}", "--log-level=error"]
        self.launch(self.python, HERE / "in_mosec.py", *flags, f"--path={self.folder / 'sockets'}")

    def request(self, given: bytes) -> bytes:
        return post("/inference", given)


class Triton(HttpPeer):
    """The server in NVIDIA's PyTriton wheel, whose only backend is Python."""

    def start(self) -> None:
        prefix = self.python.parent.parent
        packages = prefix / "lib/python3.11/site-packages"
        triton = packages / "pytriton/tritonserver"
        backend, model = self.folder / "backends/python", self.folder / "models/bench"
        backend.mkdir(parents=True)
        for file in *triton.glob("backends/python/*"), *triton.glob("python_backend_stubs/3.11/*"):
            (backend / file.name).symlink_to(file)
        (model / "1").mkdir(parents=True)
        # The backend's Python does not read PYTHONPATH.
        imports = f"import sys\nsys.path[:0] = {[str(HERE), str(packages)]}\nfrom in_triton import TritonPythonModel\n"
        (model / "1/model.py").write_text(imports)
        takes = "TYPE_STRING dims: 1" if self.workload.file else "TYPE_FP32 dims: 16"
        (model / "config.pbtxt").write_text(
            f'backend: "python" max_batch_size: {self.settings.batch} dynamic_batching {{}}\n'
            f"instance_group {{ kind: KIND_CPU count: {self.settings.workers} }}\n"
            f'input {{ name: "x" data_type: {takes} }}\n'
            f'output {{ name: "y" data_type: TYPE_FP32 dims: {self.workload.expected.shape[1]} }}\n'
        )
        flags = [f"--model-repository={model.parent}", f"--backend-directory={backend.parent}", "--exit-timeout-secs=8"]
        flags += ["--http-address=127.0.0.1", f"--http-port={self.port}", "--allow-grpc=0", "--allow-metrics=0"]
        # Tuned: more threads for HTTP only take the cores from the model, and auto-complete starts one more Python.
        flags += ["--http-thread-count=1", "--disable-auto-complete-config"] if self.settings.run_tokens else []
        self.launch(
            triton / "bin/tritonserver",
            *flags,
            PYTHONHOME=str(prefix),
            LD_LIBRARY_PATH=f"{prefix / 'lib'}:{packages / 'nvidia_pytriton.libs'}",
        )

    def request(self, given: bytes) -> bytes:
        datatype, width = ("BYTES", 1) if self.workload.file else ("FP32", 16)
        data = len(given).to_bytes(4, "little") + given if self.workload.file else given
        tensor = {"name": "x", "datatype": datatype, "shape": [1, width], "parameters": {"binary_data_size": len(data)}}
        head = json.dumps({"parameters": {"binary_data_output": True}, "inputs": [tensor]}).encode()
        return post("/v2/models/bench/infer", head + data, f"Inference-Header-Content-Length: {len(head)}")

    def vector(self, body: bytes) -> Any:
        _, end = json.JSONDecoder().raw_decode(body.decode("latin-1"))
        return floats(body[end:])


class Infinity(HttpPeer):
    def start(self) -> None:
        model = self.home / "inputs/infinity"
        model.mkdir(exist_ok=True)
        if not (graph := model / "model.onnx").exists():
            graph.hardlink_to(self.workload.graph)
        # It has no setting for where texts are cut, and reads that from these.
        for name, changes in {
            "config.json": {"max_position_embeddings": MAX_TOKENS},
            "tokenizer_config.json": {"model_max_length": MAX_TOKENS},
            "tokenizer.json": {"padding": None, "truncation": None},
        }.items():
            (model / name).write_text(json.dumps(json.loads(download(self.home, name).read_bytes()) | changes))
        flags = ["--model-id=.", "--served-model-name=bench", "--engine=optimum", "--device=cpu"]
        flags += ["--pooling-method=mean", f"--batch-size={self.settings.batch}", "--no-model-warmup"]
        flags += ["--host=127.0.0.1", f"--port={self.port}", "--log-level=error"]
        self.launch(
            self.python.with_name("infinity_emb"),
            "v2",
            *flags,
            cwd=model,
            HF_HUB_OFFLINE="1",
            INFINITY_HOME=str(self.folder),
            # Its optimised graph is kept here.
            HUGGINGFACE_HUB_CACHE=str(model.with_name("infinity-cache")),
        )

    def request(self, given: bytes) -> bytes:
        body = json.dumps({"input": [given.decode()], "model": "bench", "encoding_format": "base64"})
        return post("/embeddings", body.encode(), "Content-Type: application/json")

    def vector(self, body: bytes) -> Any:
        return floats(base64.b64decode(json.loads(body)["data"][0]["embedding"]))


class Celery(Peer):
    def start(self) -> None:
        self.variables["PEER_REDIS"] = f"redis://127.0.0.1:{self.port}"
        self.launch(redis_server(self.home), "--bind", "127.0.0.1", "--port", str(self.port), cwd=self.folder)
        self.once_up(lambda: socket.create_connection(("127.0.0.1", self.port)).close())
        self.launch(self.python, "-m", "celery", "--app=in_celery", "worker", f"--concurrency={self.settings.workers}")

    def first_answer(self) -> None:
        self.call(0, 0, 1)

    def load(self, seconds: int, in_flight: int) -> Speed:
        return Speed(self.call(WARM_UP, seconds, in_flight) / seconds)

    def call(self, *numbers: int) -> int:
        command = [str(self.python), str(HERE / "in_celery.py"), self.workload.inputs[0].hex(), *map(str, numbers)]
        report = json.loads(subprocess.check_output(command, env=os.environ | self.variables))
        for body, times in report["bodies"].items():
            self.check.answer(0, floats(bytes.fromhex(body)), times)
        return int(report["measured"])


class Limit(System):
    """ONNX Runtime alone: a thread for each core, on texts that are tokenised and batched beforehand."""

    def start(self) -> None:
        self.model = Model(Settings(str(self.workload.graph)))
        self.texts = self.model.tokenise(self.workload.inputs)

    def load(self, seconds: int, in_flight: int) -> Speed:
        batches = []
        # A server can sort only the texts that are in flight.
        for first in range(0, len(self.texts), in_flight):
            lengths = [len(text) for text in self.texts[first : first + in_flight]]
            batches += [[first + place for place in run] for run in runs(lengths, MAX_TOKENS)]
        random.Random(0).shuffle(batches)
        waiting, start = itertools.cycle(batches), time.monotonic() + WARM_UP
        done: list[tuple[list[int], Any, float]] = []

        def slot(_: int) -> None:
            while time.monotonic() < start + seconds:
                batch = next(waiting)
                done.append((batch, self.model.embed([self.texts[number] for number in batch]), time.monotonic()))

        with ThreadPoolExecutor(CORES) as pool:
            list(pool.map(slot, range(CORES)))
        for batch, vectors, _ in done:
            for number, vector in zip(batch, vectors, strict=True):
                self.check.answer(number, vector)
        return Speed(sum(len(batch) for batch, _, at in done if start <= at < start + seconds) / seconds)
