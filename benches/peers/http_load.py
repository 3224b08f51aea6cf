"""Closed loops over HTTP on loopback, which keep every answer so that it can be checked after the timing."""

import itertools
import json
import re
import select
import socket
import subprocess
import time
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import NamedTuple

from installing import HERE
from systems import PATIENCE, WARM_UP, Speed

HEAD = re.compile(rb"HTTP/1.1 (\d+).*?\r\ncontent-length: *(\d+).*?\r\n\r\n", re.IGNORECASE | re.DOTALL)


class Answer(NamedTuple):
    number: int  # of the input
    status: int
    body: bytes
    times: int = 1


def post(path: str, body: bytes, *headers: str) -> bytes:
    lines = [f"POST {path} HTTP/1.1", "Host: 127.0.0.1", f"Content-Length: {len(body)}", *headers]
    return "\r\n".join(lines).encode() + b"\r\n\r\n" + body


def paired(port: int, requests: Sequence[bytes], seconds: int, in_flight: int) -> tuple[Speed, list[Answer]]:
    """For many inputs, as wrk does not tell which request an answer is for. With 0 seconds, a connection asks once."""
    numbers, answers, measured = itertools.cycle(range(len(requests))), [], 0
    pending: dict[int, tuple[socket.socket, int, bytearray]] = {}

    def send(link: socket.socket) -> None:
        number = next(numbers)
        pending[link.fileno()] = link, number, bytearray()
        link.sendall(requests[number])

    with ExitStack() as stack, select.epoll() as poll:
        for _ in range(in_flight):
            link = stack.enter_context(socket.create_connection(("127.0.0.1", port)))
            link.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            poll.register(link, select.EPOLLIN)
            send(link)
        # Answers come a batch at a time, so the count runs from an answer to an answer, and cuts no batch's time.
        began = since = until = time.monotonic()
        start = since + (WARM_UP if seconds else 0)
        while pending:
            events = poll.poll(PATIENCE)
            assert events, "the peer has stopped answering"
            for descriptor, _ in events:
                link, number, received = pending[descriptor]
                if not (piece := link.recv(65536)):
                    raise ConnectionError("the peer closed a connection")
                received += piece
                head = HEAD.match(received)
                if not head or len(received) < head.end() + int(head[2]):
                    continue
                answers.append(Answer(number, int(head[1]), bytes(received[head.end() :])))
                if (now := time.monotonic()) < start + seconds:
                    measured += now >= start
                    since, until = now if now < start else since, now
                    send(link)
                else:
                    poll.unregister(link)
                    del pending[descriptor]
    if measured < in_flight:
        # A few batches, or none, say little about a slow peer. Its whole turn says more.
        return Speed(len(answers) / (now - began)), answers
    return Speed(measured / (until - since)), answers


def repeated(port: int, request: bytes, seconds: int, in_flight: int, folder: Path) -> tuple[Speed, list[Answer]]:
    """For one input, at rates where Python would take a core from the peer."""
    file = folder / "request"
    file.write_bytes(request)
    flags = ["-t1", f"-c{in_flight}", f"-d{WARM_UP + seconds}s", f"--timeout={PATIENCE}s", f"-s{HERE / 'tally.lua'}"]
    script = [str(value) for value in (file, WARM_UP, seconds, in_flight)]
    printed = subprocess.check_output(["wrk", *flags, f"http://127.0.0.1:{port}", "--", *script])
    report = json.loads(printed.splitlines()[-1])
    answers = [Answer(0, 200, bytes.fromhex(body), times) for body, times in report["bodies"].items()]
    return Speed(report["measured"] / seconds, report["p50_ms"]), [*answers, Answer(0, 0, b"", report["failed"])]
