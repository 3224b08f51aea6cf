"""The ways in which speech.py asks a farm to speak and to transcribe. None uses the cache."""

import asyncio
import base64
import http.client
import json
import re
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager, closing, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from farm import BINARY, Farm, farm
from speech_audio import CORES, VOICE, VOICES

IN_FLIGHT, TIMEOUT_S, HEADER_ROOM = 8 * CORES, 1800, 4096
NO_CACHE = {"Ortyard-Cache": "off"}
WAV = {"Content-Type": "audio/wav; language=en"}


def peak_mb(pid: int) -> float:
    """0 for a process that has ended."""
    with suppress(OSError, IndexError):
        return int(re.findall(r"VmHWM:\s+(\d+)", Path(f"/proc/{pid}/status").read_text())[0]) * 1024 / 1e6
    return 0


def succeeded(reply: bytes) -> Any:
    result = json.loads(reply)
    assert result.get("state") == "succeeded" and not result.get("cached"), result
    return result


async def in_flight(ask: Callable[[Any], Awaitable[Any]], inputs: Sequence[Any]) -> list[Any]:
    room = asyncio.Semaphore(IN_FLIGHT)

    async def one(each: Any) -> Any:
        async with room:
            return await ask(each)

    return await asyncio.gather(*map(one, inputs))


@dataclass
class Clients:
    live: Farm
    cli_peak_mb: float = 0

    async def cli(self, *arguments: str | Path) -> None:
        self.cli_peak_mb = 0
        command = [BINARY, "--server", self.live.url, *map(str, arguments)]
        process = await asyncio.create_subprocess_exec(*command, stdout=asyncio.subprocess.DEVNULL)
        while process.returncode is None:
            self.cli_peak_mb = max(self.cli_peak_mb, peak_mb(process.pid))
            await asyncio.sleep(0.01)
        assert process.returncode == 0, arguments

    async def run_cli(self, name: str, *arguments: str | Path) -> bytes:
        out = self.live.log.with_name(name)
        await self.cli("run", *arguments, "--no-cache", "--overwrite", "-o", out)
        return out.read_bytes()

    async def run_nats(self, model: str, body: bytes, headers: dict[str, str]) -> Any:
        reply = await self.live.client.request(f"ortyard.run.{model}", body, TIMEOUT_S, headers=NO_CACHE | headers)
        return succeeded(reply.data)

    async def run_http(self, model: str, bodies: Sequence[bytes], headers: dict[str, str]) -> list[bytes]:
        address = self.live.http_address()

        def post(body: bytes) -> bytes:
            with closing(http.client.HTTPConnection(address, timeout=TIMEOUT_S)) as connection:
                connection.request("POST", f"/v1/models/{model}/run", body, NO_CACHE | headers)
                response = connection.getresponse()
                assert response.status == 200, response.read()
                return response.read()

        with ThreadPoolExecutor(IN_FLIGHT) as threads:
            return await asyncio.gather(*(asyncio.wrap_future(threads.submit(post, body)) for body in bodies))

    async def speak_nats(self, texts: Sequence[str]) -> list[bytes]:
        async def speak(text: str) -> bytes:
            result = await self.run_nats("voice", json.dumps({"text": text}).encode(), {})
            return await self.live.take(result["output_ref"])

        return await in_flight(speak, texts)

    async def speak_one_job(self, texts: Sequence[str]) -> list[bytes]:
        return await self.speak_nats([" ".join(texts)])

    async def speak_cli(self, texts: Sequence[str]) -> list[bytes]:
        file = self.live.log.with_name("text.txt")
        file.write_text(" ".join(texts) + "\n")
        return [await self.run_cli("out.wav", "voice", file)]

    async def speak_http(self, texts: Sequence[str]) -> list[bytes]:
        bodies = [json.dumps({"text": text}).encode() for text in texts]
        return await self.run_http("voice", bodies, {"Content-Type": "application/json"})

    async def first_audio_s(self, sentences: Sequence[str]) -> float:
        """The wait for the first chunk. It returns when the job has ended, so that the next finds the farm idle."""
        client, body = self.live.client, json.dumps({"text": " ".join(sentences)}).encode()
        inbox, waits = await client.subscribe(client.new_inbox()), list[float]()
        began = time.perf_counter()
        await client.publish("ortyard.run.voice", body, inbox.subject, NO_CACHE | {"Ortyard-Stream": "true"})
        while "Ortyard-Seq" in ((reply := await inbox.next_msg(TIMEOUT_S)).headers or {}):
            assert base64.b64decode(json.loads(reply.data)["audio"])
            waits.append(time.perf_counter() - began)
        await inbox.unsubscribe()
        await self.live.ask("blob.delete", succeeded(reply.data)["output_ref"])
        assert len(waits) >= len(sentences), f"{len(waits)} chunks for {len(sentences)} sentences"
        return waits[0]

    async def transcribe_path(self, files: Sequence[Path]) -> list[Any]:
        bodies = [json.dumps({"path": str(file), "language": "en"}).encode() for file in files]
        return [result["output"] for result in await in_flight(lambda b: self.run_nats("whisper", b, {}), bodies)]

    async def transcribe_nats(self, files: Sequence[Path]) -> list[Any]:
        """By path if a file does not fit in a message."""
        if any(file.stat().st_size > self.live.client.max_payload - HEADER_ROOM for file in files):
            return await self.transcribe_path(files)
        results = await in_flight(lambda file: self.run_nats("whisper", file.read_bytes(), WAV), files)
        return [result["output"] for result in results]

    async def transcribe_cli(self, files: Sequence[Path]) -> list[Any]:
        rows = await self.run_cli("out.jsonl", "whisper", *files, "--language", "en")
        return [json.loads(row) for row in rows.splitlines()]

    async def transcribe_http(self, files: Sequence[Path]) -> list[Any]:
        replies = await self.run_http("whisper", [file.read_bytes() for file in files], WAV)
        return [succeeded(reply)["output"] for reply in replies]

    def runners(self) -> list[int]:
        tasks = Path(f"/proc/{self.live.pid}/task").iterdir()
        children = [int(child) for task in tasks for child in (task / "children").read_text().split()]
        return [pid for pid in children if b"runner" in Path(f"/proc/{pid}/cmdline").read_bytes().split(b"\0")]


@asynccontextmanager
async def speech_farm(work: Path, voice: bool = False, whisper: Path | None = None) -> AsyncIterator[Clients]:
    async with farm(["--http-port", "0", "--allow-path", str(work)]) as live:
        clients = Clients(live)
        if voice:
            await clients.cli("model", "add", VOICES, "--file", VOICE, "--name", "voice")
        if whisper:
            await clients.cli("model", "add", whisper, "--name", "whisper")
        yield clients
