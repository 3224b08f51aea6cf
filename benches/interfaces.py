"""Times NATS beside HTTP, and tracing beside none, in turns. TEXTS has one text a line.

Needs `wrk`, `onnx` and `nats-py`. Spans go to a receiver here that drops them, so a collector's own work is not counted.
"""

import argparse
import asyncio
import json
import os
import re
import statistics
import subprocess
import threading
from collections import defaultdict
from contextlib import AsyncExitStack
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from unittest.mock import patch

from farm import BINARY, MODEL, Farm, farm

FLAGS, IN_FLIGHT = ["--http-port", "0", "--cache", "off"], 256
TINY = "g (float[n,16] x) => (float[n,16] y) <float[16,16] w = {%s}> { p = MatMul(x, w)  y = Relu(p) }"
SCRIPT = """
local requests, turn = {}, 0
function init(args)
  for body in io.lines(args[1]) do requests[#requests + 1] = wrk.format("POST", nil, nil, body) end
end
function request()
  turn = turn % #requests + 1
  return requests[turn]
end
"""


class Dropper(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"

    def do_POST(self) -> None:
        self.rfile.read(int(self.headers["Content-Length"]))
        self.send_response_only(200)
        self.send_header("Content-Length", "0")
        self.end_headers()


def over_nats(live: Farm, seconds: int, *arguments: str | Path) -> float:
    command = [BINARY, "--json", "--server", live.url, "bench", f"--seconds={seconds}", *arguments]
    figures = json.loads(subprocess.check_output(command))
    assert figures["errors"] == 0, figures
    return float(figures["jobs_per_s"])


def over_http(live: Farm, seconds: int, path: str, bodies: list[object]) -> float:
    script, lines = live.log.with_name("load.lua"), live.log.with_name("bodies")
    script.write_text(SCRIPT)
    lines.write_text("".join(json.dumps(body) + "\n" for body in bodies))
    load = ["wrk", "-t1", f"-c{IN_FLIGHT}", f"-d{seconds}s", "--timeout=60s", "-s", str(script)]
    report = subprocess.check_output([*load, f"http://{live.http_address()}{path}", "--", lines], text=True)
    assert "Non-2xx" not in report and "Socket errors" not in report, report
    return float(re.findall(r"Requests/sec: +([\d.]+)", report)[0])


async def main(file: Path, seconds: int, rounds: int) -> None:
    texts, rates = file.read_text().splitlines(), defaultdict(list)
    receiver = ThreadingHTTPServer(("127.0.0.1", 0), Dropper)
    threading.Thread(target=receiver.serve_forever, daemon=True).start()
    async with AsyncExitStack() as farms:
        plain = await farms.enter_async_context(farm(FLAGS))
        with patch.dict(os.environ, OTEL_EXPORTER_OTLP_ENDPOINT=f"http://127.0.0.1:{receiver.server_port}"):
            traced = await farms.enter_async_context(farm(FLAGS))
        row = {"inputs": [{"name": "x", "shape": [1, 16], "datatype": "FP32", "data": [n / 7 for n in range(16)]}]}
        asked: list[object] = [{"model": MODEL, "input": text, "truncate": True} for text in texts]
        for live in plain, traced:
            live.add_graph("tiny", TINY % ",".join(str(n % 17 / 9 - 0.8) for n in range(256)))
            over_nats(live, 1, MODEL, "--texts", file)
        for _ in range(rounds):
            for name, live in ("", plain), (", traced", traced):
                rates[f"MiniLM, NATS{name}"].append(over_nats(live, seconds, MODEL, "--texts", file))
            rates["MiniLM, /v1/embeddings"].append(over_http(plain, seconds, "/v1/embeddings", asked))
            for name, live in ("", plain), (", traced", traced):
                rates[f"tiny, NATS{name}"].append(over_nats(live, 3, "tiny"))
            rates["tiny, KServe"].append(over_http(plain, 4, "/v2/models/tiny/infer", [row]))
    for name, found in rates.items():
        print(f"{name}: {statistics.median(found):,.0f} jobs/s ({min(found):,.0f} to {max(found):,.0f})")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("texts", type=Path)
    parser.add_argument("--seconds", type=int, default=10)
    parser.add_argument("--rounds", type=int, default=3)
    given = parser.parse_args()
    asyncio.run(main(given.texts, given.seconds, given.rounds))
