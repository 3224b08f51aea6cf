"""Times a 4K range on two slots beside a two-process Python script, and shows the memory of both.

Needs numpy, onnx, onnxruntime, OpenImageIO and nats-py. Linux only.
"""

import argparse
import asyncio
import json
import multiprocessing
import os
import shutil
import subprocess
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import OpenImageIO as oiio
from farm import BINARY, role
from onnx import TensorProto, helper, numpy_helper

WIDTH, HEIGHT, DISTINCT = 4096, 2160, 4
FORMATS = {"exr": "half", "png": "uint8"}
# The script is as quick on tiles of this size as on any, and quicker than on whole frames.
TILE, OVERLAP = 256, 2
session: Any = None


def write_model(path: Path) -> None:
    """A residual denoiser of two 3x3 convolutions, 8 channels wide."""
    random = np.random.default_rng(1)
    shapes = {"w1": (8, 3, 3, 3), "b1": (8,), "w2": (3, 8, 3, 3), "b2": (3,)}
    weights = [numpy_helper.from_array(random.normal(0, 0.05, s).astype("f4"), name) for name, s in shapes.items()]
    nodes = [
        helper.make_node("Conv", ["x", "w1", "b1"], ["wide"], pads=[1] * 4),
        helper.make_node("Relu", ["wide"], ["active"]),
        helper.make_node("Conv", ["active", "w2", "b2"], ["noise"], pads=[1] * 4),
        helper.make_node("Sub", ["x", "noise"], ["y"]),
    ]
    x, y = (helper.make_tensor_value_info(name, TensorProto.FLOAT, [1, 3, "h", "w"]) for name in "xy")
    graph = helper.make_graph(nodes, "denoise", [x], [y], weights)
    onnx.save(helper.make_model(graph, ir_version=8, opset_imports=[helper.make_opsetid("", 17)]), path)


def write_frames(kind: str, count: int) -> None:
    """Gradients with a render's noise, and an opaque alpha."""
    y, x = np.mgrid[:HEIGHT, :WIDTH].astype("f4")
    for frame in range(count):
        path = Path(f"in.{frame:04}.{kind}")
        if frame >= DISTINCT:
            path.hardlink_to(f"in.{frame % DISTINCT:04}.{kind}")
            continue
        colour = np.stack([0.45 + 0.4 * np.sin(x / (300 + 90 * c) + frame) * np.cos(y / 200) for c in range(3)], -1)
        colour *= 1 + np.random.default_rng(frame).normal(0, 0.03, colour.shape).astype("f4")
        assert oiio.ImageBuf(np.dstack([colour, np.ones_like(x)])).write(str(path), FORMATS[kind])


def start_script() -> None:
    global session
    import onnxruntime

    oiio.attribute("threads", 1)
    oiio.attribute("exr_threads", -1)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    session = onnxruntime.InferenceSession("denoise.onnx", options, providers=["CPUExecutionProvider"])


def script(name: str, is_tuned: bool) -> None:
    """Tuned, it runs tiles and compresses as lightly as ortyard does."""
    source = oiio.ImageInput.open(name)
    spec, pixels = source.spec(), source.read_image("float")
    planes, tile = np.ascontiguousarray(pixels[..., :3].transpose(2, 0, 1))[None], TILE if is_tuned else WIDTH
    for top in range(0, HEIGHT, tile):
        for left in range(0, WIDTH, tile):
            y, x = max(top - OVERLAP, 0), max(left - OVERLAP, 0)
            window = np.ascontiguousarray(planes[..., y : top + tile + OVERLAP, x : left + tile + OVERLAP])
            kept = session.run(None, {"x": window})[0][0, :, top - y :, left - x :][:, :tile, :tile]
            pixels[top : top + tile, left : left + tile, :3] = kept.transpose(1, 2, 0)
    if is_tuned:
        spec.attribute("compression", "zip:1")
        spec.attribute("png:compressionLevel", 1)
    target = oiio.ImageOutput.create(name)
    assert target.open(f"python/{name}", spec) and target.write_image(pixels) and target.close()


def time_script(kind: str, count: int, is_tuned: bool) -> float:
    Path("python").mkdir(exist_ok=True)
    with ProcessPoolExecutor(2, multiprocessing.get_context("spawn"), initializer=start_script) as pool:
        list(pool.map(time.sleep, [2, 2]))
        began = time.perf_counter()
        list(pool.map(script, [f"in.{frame:04}.{kind}" for frame in range(count)], [is_tuned] * count))
        return time.perf_counter() - began


def peak_mb(pid: int) -> int:
    return int(Path(f"/proc/{pid}/status").read_text().split("VmHWM:")[1].split()[0]) // 1000


async def time_ortyard(kind: str, count: int) -> tuple[float, str]:
    shutil.rmtree("ortyard", ignore_errors=True)
    flags = ["--port", "0", "--data-dir", tempfile.mkdtemp(dir="."), "--slots", "2", "--allow-path", "."]
    async with role(Path("log"), "up", *flags) as (up, ready):

        def ortyard(*arguments: str) -> str:
            command = [BINARY, "--server", ready["server"], "--json", *arguments]
            return subprocess.run(command, check=True, capture_output=True, text=True).stdout

        ortyard("model", "add", "denoise.onnx", "--range", "0:1", "--transfer", "none")
        runner = json.loads(ortyard("model", "load", "denoise"))["runners"][0]["pid"]
        began = time.perf_counter()
        ortyard("run", "denoise", f"in.####.{kind}", "--frames", f"0-{count - 1}", "--out", "ortyard/")
        return time.perf_counter() - began, f"runner {peak_mb(runner)} MB, up {peak_mb(up.pid)} MB"


async def main() -> None:
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--frames", type=int, default=24)
    parser.add_argument("--long", type=int, default=240, help="frames of a further run, for its memory; 0 for none")
    parser.add_argument("--formats", nargs="+", choices=FORMATS, default=list(FORMATS))
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        write_model(Path("denoise.onnx"))
        for kind in arguments.formats:
            write_frames(kind, max(arguments.frames, arguments.long))
            seconds, memory = await time_ortyard(kind, arguments.frames)
            size = Path(f"ortyard/in.0000.{kind}").stat().st_size / 1e6
            print(f"{kind} ortyard: {arguments.frames / seconds:.2f} frames/s, files of {size:.1f} MB, {memory}")
            for is_tuned in (False, True):
                peer = time_script(kind, arguments.frames, is_tuned)
                ours, theirs = (oiio.ImageBuf(f"{maker}/in.0001.{kind}") for maker in ("ortyard", "python"))
                assert oiio.ImageBufAlgo.compare(ours, theirs, 1.5 / 255, 1).nfail == 0
                size = Path(f"python/in.0000.{kind}").stat().st_size / 1e6
                name = "tuned" if is_tuned else "plain"
                print(
                    f"{kind} {name} script: {arguments.frames / peer:.2f} frames/s, files of {size:.1f} MB, {peer / seconds:.2f}x"
                )
            if arguments.long and kind == arguments.formats[0]:
                seconds, memory = await time_ortyard(kind, arguments.long)
                print(f"{kind} ortyard, {arguments.long} frames: {arguments.long / seconds:.2f} frames/s, {memory}")


if __name__ == "__main__":
    asyncio.run(main())
