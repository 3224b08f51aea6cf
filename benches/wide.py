"""Times one warm job at a time, without the cache, through NATS, the command line and HTTP, and checks each answer.

The baseline is the same work in this process, from input bytes to output bytes: Python's json, safetensors, tokenizers
or Pillow, around an onnxruntime session with one intra-op thread. The batches or tiles of a job run on as many threads as
the farm has slots. NATS includes moving large objects and deleting the output, the command line includes its start and
its files, and HTTP keeps its connection. A tensor's size is that of its floats, so its JSON is five times as large.

Needs huggingface_hub, nats-py, numpy, onnx, onnxruntime, OpenImageIO, Pillow, safetensors and tokenizers 1. Linux only.
"""

import argparse
import asyncio
import http.client
import json
import sys
import time
from contextlib import closing
from pathlib import Path
from statistics import median

import numpy as np
from farm import Farm, farm
from wide_cases import SLOTS, Case, classify, embed, image, rerank, tensor

TYPES = {".json": "application/json", ".safetensors": "application/x-safetensors", ".png": "image/png"}
HEADER_ROOM, TIMEOUT_S = 4096, 120
# Quick cases get more rounds, because they are noisier.
LEAST_ROUNDS, MOST_ROUNDS, CASE_S = 3, 31, 0.5


async def measure(live: Farm, model: str, case: Case) -> dict[str, float]:
    """The median of each way, in ms."""
    headers = {"Ortyard-Cache": "off", "Content-Type": TYPES[case.suffix], "Accept": TYPES[case.suffix]}
    source = live.log.with_name("in.txt" if case.texts else f"in{case.suffix}")
    source.write_bytes("\n".join(case.texts).encode() or case.body)
    target = live.log.with_name(f"out{case.suffix}")
    connection = http.client.HTTPConnection(live.http_address(), timeout=TIMEOUT_S)
    replies = await live.client.subscribe(live.client.new_inbox())

    async def in_process() -> bytes:
        return case.baseline(case.body)

    async def by_nats() -> bytes:
        is_large = len(case.body) > live.client.max_payload - HEADER_ROOM
        sent = headers | {"Ortyard-Attach": "true", "Ortyard-Pieces": str(len(case.body) if is_large else 0)}
        await live.client.publish(f"ortyard.run.{model}", b"" if is_large else case.body, replies.subject, sent)
        if is_large:
            await live.send(json.loads((await replies.next_msg(TIMEOUT_S)).data), case.body)
        reply = await replies.next_msg(TIMEOUT_S)
        data = await live.fetch(json.loads(reply.data)) if "Ortyard-Pieces" in (reply.headers or {}) else reply.data
        # An inline output is parsed later, off the clock, as those of the other ways are.
        if b'"output":' in data[:HEADER_ROOM]:
            return data
        result = json.JSONDecoder().raw_decode(data[:HEADER_ROOM].decode("latin-1"))[0]
        assert result["state"] == "succeeded" and not result["cached"], result
        return await live.take(result["output_ref"]) if "output_ref" in result else data[-result["attached_bytes"] :]

    async def by_cli() -> bytes:
        if case.suffix == ".json":
            return live.cli("run", model, source, "--no-cache")
        live.cli("run", model, source, "--no-cache", "-o", target)
        return target.read_bytes()

    async def by_http() -> bytes:
        connection.request("POST", f"/v1/models/{model}/run", case.body, headers)
        response = connection.getresponse()
        assert response.status == 200, response.read()
        return response.read()

    ways = {"baseline": in_process, "NATS": by_nats, "CLI": by_cli, "HTTP": by_http}
    times: dict[str, list[float]] = {way: [] for way in ways}
    expected = None
    # This loads the model, and grows its buffers.
    await by_nats()
    with closing(connection):
        # The ways take turns, the baseline first, so that other load on the machine slows them alike.
        for rounds in range(1, MOST_ROUNDS + 1):
            for way, ask in ways.items():
                began = time.perf_counter()
                answer = await ask()
                times[way].append(time.perf_counter() - began)
                target.unlink(missing_ok=True)
                found = np.asarray(case.numbers(answer), "f4")
                if expected is None:
                    expected = found
                assert found.shape == expected.shape, f"{model} {case.name} by {way} has the shape {found.shape}"
                error = 0 if np.array_equal(found, expected) else np.abs(found - expected).max()
                assert error <= case.tolerance, f"{model} {case.name} by {way} is off by {error}"
            if rounds >= LEAST_ROUNDS and sum(map(sum, times.values())) > CASE_S:
                break
    return {way: median(seconds) * 1000 for way, seconds in times.items()}


async def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--only", nargs="+", default=[""], metavar="TEXT", help="the cases with this in their names")
    parser.add_argument("--rerank", type=Path, metavar="FOLDER", help="a cross-encoder from tools/export.py")
    parser.add_argument("--classify", type=Path, metavar="FOLDER", help="a softmax classifier of texts, likewise")
    arguments = parser.parse_args()
    rows = []
    async with farm(["--http-port", "0", "--slots", str(SLOTS)], minilm=False) as live:
        models = {
            "tensor": tensor(live),
            "embed": embed(live),
            "rerank": rerank(live, arguments.rerank) if arguments.rerank else (),
            "classify": classify(live, arguments.classify) if arguments.classify else (),
            "image": image(live),
        }
        for model, cases in models.items():
            # Setting a model up takes seconds, so leave it out if every choice begins with another's name.
            if all(text.split(" ")[0] in models.keys() - {model} for text in arguments.only):
                continue
            for case in cases:
                name = f"{model} {case.name}"
                if any(text in name for text in arguments.only):
                    print(name, file=sys.stderr)
                    times = await measure(live, model, case)
                    baseline = times.pop("baseline")
                    rows += [(ms / baseline, name, way, ms, baseline) for way, ms in times.items()]
    if not rows:
        parser.error("no case has that in its name")
    print(f"{'case':26} {'way':4} {'ms':>9} {'baseline':>9} {'ratio':>7}")
    for ratio, name, way, ms, baseline in sorted(rows, reverse=True):
        print(f"{name:26} {way:4} {ms:9.2f} {baseline:9.2f} {ratio:7.2f}")


if __name__ == "__main__":
    asyncio.run(main())
