"""A throwaway farm for the scripts beside this one."""

import asyncio
import json
import os
import re
import subprocess
import tempfile
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import nats
from nats.aio.client import Client

BINARY = os.environ.get("ORTYARD", str(Path(__file__).parent.parent / "target/release/ortyard"))
SOURCE, MODEL = "Xenova/all-MiniLM-L6-v2", "all-minilm-l6-v2"
# Within the default max_payload of a NATS server.
PIECE = 1_000_000


@dataclass
class Farm:
    client: Client
    url: str
    pid: int
    log: Path

    async def ask(self, subject: str, body: object = None, **options: str) -> Any:
        """Each of `options` is sent as the header Ortyard-<name>."""
        headers = {f"Ortyard-{name}": value for name, value in options.items()}
        payload = b"" if body is None else json.dumps(body).encode()
        reply = await self.client.request(f"ortyard.{subject}", payload, timeout=120, headers=headers or None)
        return json.loads(reply.data)

    async def send(self, transfer: Any, data: bytes) -> None:
        for start in range(0, len(data), PIECE):
            await self.client.request(transfer["subject"], data[start : start + PIECE], timeout=120)

    async def fetch(self, transfer: Any) -> bytes:
        data = bytearray()
        while len(data) < transfer["size"]:
            data += (await self.client.request(transfer["subject"], timeout=120)).data
        return bytes(data)

    async def take(self, reference: Any) -> bytes:
        """Reads an object, and deletes it."""
        data = await self.fetch(await self.ask("blob.get", reference))
        await self.ask("blob.delete", reference)
        return data

    def cli(self, *arguments: str | Path) -> bytes:
        done = subprocess.run([BINARY, "--server", self.url, *arguments], capture_output=True, check=False)
        assert done.returncode == 0, done.stderr.decode()
        return done.stdout

    def nats_pid(self) -> int:
        return int(re.findall(r"nats-server started pid=(\d+)", self.log.read_text())[-1])

    def http_address(self) -> str:
        return str(re.findall(r"serving HTTP address=(\S+)", self.log.read_text())[0])

    def add_graph(self, name: str, graph: str, *flags: str) -> None:
        """`graph` is in the text syntax of `onnx`, which only the scripts that call this need."""
        import onnx

        file = self.log.with_name(f"{name}.onnx")
        onnx.save(onnx.parser.parse_model(f'<ir_version: 8, opset_import: ["": 17]> {graph}'), file)
        self.cli("model", "add", file, *flags)


@asynccontextmanager
async def role(log: Path, *arguments: str) -> AsyncIterator[tuple[asyncio.subprocess.Process, Any]]:
    """A process that has said it is ready, and what it said."""
    with log.open("a") as stderr:
        process = await asyncio.create_subprocess_exec(
            BINARY, "--json", *arguments, "--grace", "0s", stdout=asyncio.subprocess.PIPE, stderr=stderr
        )
    try:
        assert process.stdout
        ready = await process.stdout.readline()
        assert ready, log.read_text()
        yield process, json.loads(ready)
    finally:
        if process.returncode is None:
            process.terminate()
        await process.wait()


@asynccontextmanager
async def farm(flags: Sequence[str] = (), data: Path | None = None, minilm: bool = True) -> AsyncIterator[Farm]:
    model = ["--model", SOURCE] if minilm else []
    with tempfile.TemporaryDirectory() as folder:
        log, data = Path(folder) / "log", data or Path(folder) / "data"
        async with role(log, "up", "--port", "0", "--data-dir", str(data), *model, *flags) as (up, ready):
            client = await nats.connect(ready["server"], max_reconnect_attempts=-1, reconnect_time_wait=1)
            try:
                yield Farm(client, ready["server"], up.pid, log)
            finally:
                await client.close()
