"""Checks a farm with the tools that people reach it by, each as it comes.

Needs `jaeger`, `promtool` and `nats` on PATH, the ports 4318 and 16686 free, and `openai`,
`tritonclient[http]`, `onnx` and `nats-py`.
"""

import asyncio
import json
import os
import re
import subprocess
import urllib.request
from pathlib import Path
from typing import Any

import numpy as np
import openai
import tritonclient.http as triton
from farm import BINARY, MODEL, Farm, farm, role

JAEGER = "http://127.0.0.1:16686"
ALERTS = Path(__file__).parent.parent / "examples/alerts.yaml"
SERVICES = {"ortyard-client", "ortyard-coordinator", "ortyard-worker", "ortyard-runner"}


def fetch(url: str) -> bytes:
    with urllib.request.urlopen(url) as reply:
        return bytes(reply.read())


async def spans_of(trace: str, last: set[str]) -> list[Any]:
    """Processes send their spans each second, so this asks until those named in `last` have come."""
    async with asyncio.timeout(60):
        while True:
            await asyncio.sleep(1)
            for found in json.loads(fetch(f"{JAEGER}/api/traces?traceID={trace}"))["data"]:
                if last <= {span["operationName"] for span in found["spans"]}:
                    return [span | found["processes"][span["processID"]] | tags(span) for span in found["spans"]]


def tags(span: Any) -> dict[str, Any]:
    return {tag["key"]: tag["value"] for tag in span["tags"]}


async def submit(live: Farm, text: str) -> tuple[str, str]:
    """The job's id, and that of the trace which the command links to."""
    command = BINARY, "--server", live.url, "submit", MODEL, "-"
    done = await asyncio.to_thread(subprocess.run, command, input=text, capture_output=True, text=True, check=True)
    return done.stdout.strip(), re.findall(f"trace: {JAEGER}/trace/(\\w+)", done.stderr)[0]


async def connected_tries(live: Farm, job: str, trace: str) -> list[str | None]:
    assert (await live.ask(f"job.wait.{job}"))["trace_id"] == trace
    spans = await spans_of(trace, {"ortyard submit", "admit", "inference", "store result"})
    parents = [{parent["spanID"] for parent in span["references"]} for span in spans]
    assert parents.count(set()) == 1 and set().union(*parents) <= {span["spanID"] for span in spans}, spans
    assert {span["serviceName"] for span in spans} == SERVICES
    tries = sorted((span for span in spans if "ortyard.attempt" in span), key=lambda span: span["ortyard.attempt"])
    for key in "ortyard.job.id", "ortyard.model", "ortyard.worker":
        found = json.loads(fetch(f"{JAEGER}/api/traces?service=ortyard-worker&tag={key}:{tries[-1][key]}"))["data"]
        assert trace in [one["traceID"] for one in found], key
    print(f"Jaeger has one trace of {len(spans)} spans, with {len(tries)} of tries")
    return [span.get("error.type") for span in tries]


async def check_traces(live: Farm) -> None:
    async with role(live.log, "worker", "--server", live.url) as (first, _):
        assert await connected_tries(live, *await submit(live, "a normal job")) == [None]
        job, trace = await submit(live, "a long job " * 20_000)
        while (await live.ask(f"job.wait.{job}", Wait="50ms"))["state"] == "queued":
            pass
        first.kill()
    async with role(live.log, "worker", "--server", live.url):
        assert await connected_tries(live, job, trace) == ["worker_lost", None]


async def check_openai(live: Farm) -> None:
    client, texts = openai.OpenAI(base_url=f"http://{live.http_address()}/v1", api_key="none"), ["a cat", "東京 ☔"]
    expected = np.float32(
        [item["vector"] for item in (await live.ask(f"run.{MODEL}", {"texts": texts}))["output"]["items"]]
    )
    assert [model.id for model in client.models.list()] == [MODEL]
    for encoding in {}, {"encoding_format": "float"}:
        reply = client.embeddings.create(model=MODEL, input=texts, **encoding)
        assert np.array_equal(np.float32([item.embedding for item in reply.data]), expected)
    with np.testing.assert_raises_regex(openai.BadRequestError, "send text"):
        client.embeddings.create(model=MODEL, input=[15339, 1917])
    print("openai gets the same floats as NATS does")


def check_triton(live: Farm) -> None:
    live.add_graph(
        "echo",
        "g (float[n,m] x, string[k] s, int64[k] i) => (float[n,m] y, string[k] t, int64[k] j)"
        "{ y = Neg(x)  t = Identity(s)  j = Neg(i) }",
    )
    client = triton.InferenceServerClient(live.http_address())
    assert client.is_server_live() and client.is_server_ready() and client.is_model_ready("echo")
    assert "binary_tensor_data" in client.get_server_metadata()["extensions"] and not client.is_model_ready("absent")
    assert [spec["datatype"] for spec in client.get_model_metadata("echo")["inputs"]] == ["FP32", "BYTES", "INT64"]
    strings, numbers = np.array([b"", "é".encode()], object), np.array([2**62 + 1, -7])
    for rows, is_binary in (2, True), (2, False), (3000, True):
        x = np.random.default_rng(rows).standard_normal((rows, 1000), np.float32)
        given = zip("xsi", ("FP32", "BYTES", "INT64"), (x, strings, numbers), strict=True)
        inputs = [triton.InferInput(name, a.shape, kind).set_data_from_numpy(a, is_binary) for name, kind, a in given]
        outputs = None if is_binary else [triton.InferRequestedOutput(name, binary_data=False) for name in "ytj"]
        result = client.infer("echo", inputs, outputs=outputs)
        assert np.array_equal(result.as_numpy("y"), -x) and np.array_equal(result.as_numpy("j"), -numbers)
        assert list(result.as_numpy("t")) == ([b"", "é".encode()] if is_binary else ["", "é"])
    with np.testing.assert_raises_regex(triton.InferenceServerException, "`s`"):
        client.infer("echo", inputs[:1])
    print("tritonclient gets its tensors back, as JSON and as bytes")


def check_tools(live: Farm) -> None:
    page = fetch(f"http://{live.http_address()}/metrics")
    subprocess.run(["promtool", "check", "metrics"], input=page, check=True)
    subprocess.run(["promtool", "check", "rules", ALERTS], check=True)
    assert all(
        f"# TYPE {name} ".encode() in page for name in re.findall(r"ortyard_\w+?(?=_bucket|\b)", ALERTS.read_text())
    )
    assert b"ortyard" in subprocess.check_output(["nats", "--server", live.url, "micro", "ls"])
    print("promtool passes the metrics and the rules, and `nats micro ls` shows the service")


async def main() -> None:
    os.environ["OTEL_EXPORTER_OTLP_ENDPOINT"] = "http://127.0.0.1:4318"
    query = "--set=extensions.jaeger_query.{}.endpoint=127.0.0.1:{}".format
    command = "jaeger", query("http", 16686), query("grpc", 16685)
    jaeger = await asyncio.create_subprocess_exec(*command, stderr=subprocess.DEVNULL, env={"PATH": os.environ["PATH"]})
    try:
        async with farm(["--no-worker", "--http-port", "0"]) as live:
            await check_traces(live)
            async with role(live.log, "worker", "--server", live.url):
                await check_openai(live)
                check_triton(live)
                check_tools(live)
    finally:
        jaeger.terminate()
        await jaeger.wait()


if __name__ == "__main__":
    asyncio.run(main())
