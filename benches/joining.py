"""Joins three empty nodes to a farm, kills one during a range, drains another, and gives the third a 2 GB model.

Needs `numpy`, `onnx`, `OpenImageIO`, `nats-py`, 8 GB of disk, ONNX Runtime in ORT_DYLIB_PATH and nats-server in
ORTYARD_NATS_SERVER. Run it as root, in namespaces of its own: `unshare -nm python benches/joining.py`.
"""

import json
import os
import re
import signal
import subprocess
import tempfile
import time
from collections.abc import Callable
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any

import numpy as np
import OpenImageIO as oiio  # type: ignore[import-not-found, unused-ignore]
from farm import BINARY
from onnx import TensorProto, helper, numpy_helper, save

FRAMES, SIDE, LAYERS, WIDTH, MOST_MB = 60, 768, 32, 4096, 200


def sh(line: str) -> str:
    return subprocess.check_output(line, shell=True, text=True, timeout=300).strip()


def start(stack: ExitStack, *command: str, **variables: str) -> int:
    """Returns the id of a process that has said it is ready."""
    process = stack.enter_context(subprocess.Popen(command, stdout=subprocess.PIPE, env=os.environ | variables))
    stack.callback(process.terminate)
    assert process.stdout and process.stdout.readline(), f"{command[:4]} did not start"
    return process.pid


def until(condition: Callable[[], object]) -> None:
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline, "waited for too long"
        time.sleep(0.001)


def children(pid: int) -> list[int]:
    return [int(child) for task in Path(f"/proc/{pid}/task").iterdir() for child in read(task / "children").split()]


def read(path: Path) -> str:
    with suppress(OSError):
        return path.read_text()
    return ""


def has_open(pid: int, folder: str) -> bool:
    """Whether a worker, or a runner of it, has a file open in `folder`."""
    with suppress(OSError):
        files = (file.readlink() for each in [pid, *children(pid)] for file in Path(f"/proc/{each}/fd").iterdir())
        return any(file.parent == Path(folder).resolve() for file in files)
    return False


def peak_mb(pid: int) -> float:
    return int(re.findall(r"VmHWM:\s+(\d+)", read(Path(f"/proc/{pid}/status")))[0]) * 1024 / 1e6


def write_chain(path: str, operator: str, shape: list[int | str], weights: list[Any], **attributes: Any) -> None:
    ends = [f"t{step}" for step in range(len(weights) + 1)]
    nodes = [helper.make_node(operator, [ends[i], w.name], [ends[i + 1]], **attributes) for i, w in enumerate(weights)]
    first, last = (helper.make_tensor_value_info(name, TensorProto.FLOAT, shape) for name in (ends[0], ends[-1]))
    graph = helper.make_graph(nodes, "chain", [first], [last], weights)
    save(helper.make_model(graph, ir_version=9, opset_imports=[helper.make_opsetid("", 17)]), path)


def picture(frame: int) -> Any:
    return np.random.default_rng(frame).random((SIDE, SIDE, 3), np.float32)


def range_with_a_kill(victim: int) -> None:
    kernel = np.zeros((3, 3, 3, 3), np.float32)
    kernel[:, :, 1, 1] = np.eye(3)[::-1] / 2
    write_chain("conv.onnx", "Conv", [1, 3, "h", "w"], [numpy_helper.from_array(kernel, "k")], pads=[1] * 4)
    sh("ortyard model add conv.onnx --capability image --range 0:1 --transfer none")
    for frame in range(1, FRAMES + 1):
        assert oiio.ImageBuf(picture(frame)).write(f"show/in.{frame:04}.exr")
    began, job = time.monotonic(), sh("ortyard submit conv 'show/in.####.exr' --out 'show/out/####.exr'")
    until(lambda: len(os.listdir("show/out")) >= FRAMES // 4 and has_open(victim, "show/out"))
    os.kill(victim, signal.SIGKILL)
    sh(f"ortyard job wait {job}")
    print(f"{FRAMES} frames, with a worker killed as it wrote one: {time.monotonic() - began:.1f} s")
    assert sorted(os.listdir("show/out")) == [f"{frame:04}.exr" for frame in range(1, FRAMES + 1)], sh("ls -A show/out")
    for frame in range(1, FRAMES + 1):
        pixels = oiio.ImageBuf(f"show/out/{frame:04}.exr").get_pixels(oiio.FLOAT)
        assert np.allclose(pixels, picture(frame)[..., ::-1] / 2, atol=1e-6), frame


def drain_while_busy(host: str, worker: int, join: str) -> None:
    job = sh("ortyard submit conv 'show/in.####.exr' --out 'show/again/####.exr' --no-cache")
    until(lambda: has_open(worker, "show/again"))
    runners, began = children(worker), time.monotonic()
    assert runners
    drain = ["ip", "netns", "exec", host, "ortyard", "drain", "--now", host]
    with subprocess.Popen(drain, env=os.environ | {"ORTYARD_JOIN": join}, stdout=subprocess.DEVNULL) as order:
        until(lambda: not any(Path(f"/proc/{runner}").exists() for runner in runners))
        seconds = time.monotonic() - began
    print(f"drain --now, until the busy runner is gone: {seconds:.3f} s")
    assert order.returncode == 0 and seconds < 2
    sh(f"ortyard job wait {job}")
    assert len(os.listdir("show/again")) == FRAMES, sh("ls -A show/again")


def large_model(head: int, worker: int) -> None:
    weights = []
    with open("big/weights", "wb") as file:
        for layer in range(LAYERS):
            tensor = TensorProto(name=f"w{layer}", data_type=TensorProto.FLOAT, dims=[WIDTH, WIDTH])
            tensor.data_location = TensorProto.EXTERNAL
            # No two are alike, or the runner would keep one for all.
            offset, length = file.tell(), file.write(np.roll(np.eye(WIDTH, dtype=np.float32), layer, axis=1).tobytes())
            for key, value in {"location": "weights", "offset": offset, "length": length}.items():
                tensor.external_data.add(key=key, value=str(value))
            weights.append(tensor)
    write_chain("big/model.onnx", "MatMul", [1, WIDTH], weights)
    began, peak = time.monotonic(), 0.0
    add = subprocess.Popen(["ortyard", "model", "add", "big"], stdout=subprocess.DEVNULL)
    while add.poll() is None:
        with suppress(IndexError):
            peak = peak_mb(add.pid)
        time.sleep(0.01)
    assert add.returncode == 0
    print(f"model add of {os.path.getsize('big/weights') / 1e9:.2f} GB: {time.monotonic() - began:.1f} s")
    row, began = np.arange(WIDTH), time.monotonic()
    inputs = [{"name": "t0", "shape": [1, WIDTH], "datatype": "FP32", "data": row.tolist()}]
    Path("row.json").write_text(json.dumps({"inputs": inputs}))
    answer = json.loads(sh("ortyard run big row.json"))
    print(f"fetch, load and first answer: {time.monotonic() - began:.1f} s")
    assert np.array_equal(answer["outputs"][0]["data"], np.roll(row, sum(range(LAYERS))))
    assert [path.parts[0] for path in Path().glob("node*/models/**/weights")] == ["node3"]
    ours = {"model add": peak, "up": peak_mb(head), "worker": peak_mb(worker)}
    others = {"nats-server": max(map(peak_mb, children(head))), "runner": max(map(peak_mb, children(worker)))}
    print("peak memory:", ", ".join(f"{name} {size:.0f} MB" for name, size in (ours | others).items()))
    assert max(ours.values()) < MOST_MB


def main() -> None:
    assert not sh("ip -brief address show up"), "run this under `unshare -nm`"
    # `up` lists its interfaces from /sys, which shows the namespace that mounted it.
    sh("mount -t tmpfs none /run && mount -t sysfs none /sys && ip link set lo up")
    sh("ip link add name hub up type bridge && ip address add 10.0.0.254/24 dev hub")
    binary = Path(BINARY).resolve()
    with tempfile.TemporaryDirectory() as folder, ExitStack() as stack:
        os.chdir(folder)
        sh("mkdir -p bin big show/out show/again")
        Path("bin/ortyard").symlink_to(binary)
        os.environ.update(PATH=f"{folder}/bin:{os.environ['PATH']}", ORTYARD_HOME=f"{folder}/head")
        os.environ.update(ORT_DISABLE_TELEMETRY="1", ORTYARD_GRACE="0s", ORTYARD_LOG="warn")
        head = start(stack, "ortyard", "up", "--listen", "0.0.0.0", "--no-worker")
        line, workers = sh("ortyard credentials worker"), []
        for number, host in enumerate(["node1", "node2", "node3"], 1):
            sh(f"ip netns add {host} && ip link add name {host} up master hub type veth peer name wire netns {host}")
            sh(f"ip -n {host} address add 10.0.0.{number}/24 dev wire && ip -n {host} link set wire up")
            node = ["ip", "netns", "exec", host, "unshare", "--uts", "sh", "-c", f"hostname {host} && exec env {line}"]
            workers.append(start(stack, *node, ORTYARD_HOME=f"{folder}/{host}", ORTYARD_ALLOW_PATH=f"{folder}/show"))
        range_with_a_kill(workers[0])
        drain_while_busy("node2", workers[1], line.split()[0].removeprefix("ORTYARD_JOIN="))
        large_model(head, workers[2])


if __name__ == "__main__":
    main()
