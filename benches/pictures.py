"""Compares `image` and `classify` with other programs' work, and exits with 1 if they differ.

Needs `OpenImageIO`, `OpenEXR`, `pillow`, `onnx`, `onnxruntime` and `nats-py`.
"""

import argparse
import asyncio
import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from contextlib import chdir
from functools import partial
from itertools import product
from pathlib import Path
from typing import Any

os.environ["ORT_DISABLE_TELEMETRY"] = "1"

import numpy as np
import onnx
import onnxruntime
import OpenEXR
import OpenImageIO as oiio
from farm import BINARY, role
from PIL import Image, ImageCms, ImageOps

RANDOM = np.random.default_rng(0)
ICC = np.frombuffer(ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes(), "u1")
PICTURE, PAD = "float[1,3,h,w]", "Conv<pads=[1,1,1,1]>"
UNET = f"""a = {PAD}(x, k) b = Relu(a) c = MaxPool<kernel_shape=[2,2], strides=[2,2]>(b) d = {PAD}(c, k)
    e = Conv<pads=[1,1,1,1], strides=[2,2]>(d, k) f = ConvTranspose<strides=[2,2], pads=[1,1,1,1]>(e, up)
    g = Add(f, d) i = Resize<mode="linear">(g, , twice) j = Concat<axis=1>(i, b) y = {PAD}(j, join)"""
PIPELINE = """import json, sys, transformers
classify = transformers.pipeline("image-classification", sys.argv[1], device="cpu")
print(json.dumps(classify(sys.argv[2:], top_k=1000)))"""


def ortyard(*arguments: str) -> str:
    done = subprocess.run([BINARY, "--json", *arguments], check=False, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def run(model: str, source: str, *flags: str) -> str:
    ortyard("run", model, source, "--out", f"out.{source}", "--overwrite", *flags)
    return f"out.{source}"


def add(name: str, nodes: str, *flags: str, inputs: str = f"{PICTURE} x", **weights: Any) -> None:
    header = f'<ir_version: 8, opset_import: ["": 17]> g ({inputs}) => (float[1,3,height,width] y)'
    model = onnx.parser.parse_model(f"{header} {{ {nodes} }}")
    model.graph.initializer.extend(onnx.numpy_helper.from_array(np.array(v, "f4"), k) for k, v in weights.items())
    onnx.save(model, f"{name}.onnx")
    ortyard("model", "add", f"{name}.onnx", "--name", name, *flags)


def noise(kind: str, *shape: int) -> Any:
    if np.dtype(kind).kind == "u":
        return RANDOM.integers(0, np.iinfo(kind).max, shape, kind, endpoint=True)
    values = RANDOM.random(shape).astype(kind)
    values.flat[:2] = -0.1, 4.0
    return values


def write(path: str, pixels: Any, **attributes: Any) -> str:
    buffer = oiio.ImageBuf(pixels)
    for name, value in {"oiio:UnassociatedAlpha": 1, **attributes}.items():
        buffer.specmod().attribute(name, *([f"uint8[{value.size}]"] if name == "ICCProfile" else []), value)
    assert buffer.write(path), buffer.geterror()
    return path


def read(path: str) -> tuple[Any, Any]:
    config = oiio.ImageSpec()
    config["oiio:UnassociatedAlpha"] = 1
    file = oiio.ImageInput.open(path, config)
    assert file, oiio.geterror()
    return file.read_image("unknown"), oiio.ImageSpec(file.spec())


def same(found: Any, expected: Any, what: str) -> None:
    assert (found.dtype, found.shape) == (expected.dtype, expected.shape), f"{what} is {found.dtype} {found.shape}"
    assert found.tobytes() == expected.tobytes(), f"{what} differs by {np.abs(found.astype(float) - expected).max()}"


def raster(path: str, kind: str, channels: int, **attributes: Any) -> None:
    pixels, before = read(write(path, noise(kind, 270, 301, channels), **attributes))
    found, after = read(run("identity", path))
    same(found, pixels, "the picture")
    for name in attributes.keys() - {"compression"}:
        assert before.getattribute(name) is not None, f"the input has no {name}"
        assert np.array_equal(after.getattribute(name), before.getattribute(name)), f"{name} is lost"


def jpeg(orientation: int) -> None:
    (exif := Image.Exif()).update({274: orientation, 271: "Maker"})
    ramp = Image.fromarray(np.fromfunction(lambda y, x, c: y * (c + 1) + x, (40, 64, 3)).astype("u1"))
    ramp.save("a.jpg", quality=95, subsampling=0, exif=exif, icc_profile=ICC.tobytes())
    before, after = (ImageOps.exif_transpose(Image.open(path)) for path in ("a.jpg", run("identity", "a.jpg")))
    assert after.size == before.size and np.abs(np.asarray(after, int) - np.asarray(before, int)).max() <= 6
    assert after.getexif()[271] == "Maker" and after.info["icc_profile"] == ICC.tobytes()


def same_exr(path: str, is_dct: bool = False) -> None:
    before, after = (OpenEXR.File(name, separate_channels=True).parts for name in (path, run("identity", path)))
    for old, new in zip(before, after, strict=True):
        assert new.channels.keys() == old.channels.keys()
        for name, channel in old.channels.items():
            # Two decoders round DWA's cosine transform apart in a few samples.
            pixels = new.channels[name].pixels
            if not (is_dct and np.mean(pixels != channel.pixels) < 0.002 and np.allclose(pixels, channel.pixels, 0.01)):
                same(pixels, channel.pixels, name)
        # What was lossy is written without loss, and smaller levels would be stale.
        for name in old.header.keys() - {"channels", "compression", "tiles", "chunkCount"}:
            assert repr(new.header.get(name)) == repr(old.header[name]), f"{name} is {new.header.get(name)}"


def exr(compression: str, kind: str, is_tiled: bool = False, parts: int = 1) -> None:
    header = {
        "compression": getattr(OpenEXR, f"{compression}_COMPRESSION"),
        "type": OpenEXR.tiledimage if is_tiled else OpenEXR.scanlineimage,
        "dataWindow": (np.array([-8, -5], "i4"), np.array([292, 64], "i4")),
        "displayWindow": (np.array([0, 0], "i4"), np.array([283, 59], "i4")),
        "chromaticities": (0.713, 0.293, 0.165, 0.83, 0.128, 0.044, 0.32168, 0.33767),
        "worldToCamera": noise("f4", 4, 4),
    } | {"owner": "Zoë", "show/take": 7, "focus": 2.5, "passes": ["a", "b"]}
    header |= {"tiles": OpenEXR.TileDescription()} if is_tiled else {}
    kinds = dict.fromkeys([*"RGBA", "spec.R", "spec.G", "spec.B"], kind) | {"Z": "f4", "id": "u4"}
    channels = [{name: noise(kind, 70, 301) for name, kind in kinds.items()} for _ in range(parts)]
    OpenEXR.File([OpenEXR.Part(dict(header), own, f"part{i}") for i, own in enumerate(channels)]).write("a.exr")
    same_exr("a.exr", compression.startswith("DWA"))


def mipmapped() -> None:
    assert oiio.ImageBufAlgo.make_texture(oiio.MakeTxTexture, oiio.ImageBuf(noise("f4", 70, 301, 3)), "mip.exr")
    same_exr("mip.exr")


def tiled(model: str, scale: int, multiple: int, width: int, height: int) -> str:
    pixels = noise("f4", height, width, 3)
    padded = np.pad(pixels, [(0, -height % multiple), (0, -width % multiple), (0, 0)], "edge")
    [[whole]] = onnxruntime.InferenceSession(f"{model}.onnx").run(None, {"x": padded.transpose(2, 0, 1)[None]})
    found = read(run(model, write("a.tif", pixels)))[0]
    assert found.shape == (height * scale, width * scale, 3), found.shape
    gap = np.abs(found - whole.transpose(1, 2, 0)[: height * scale, : width * scale]).max()
    assert gap < 1e-5, gap
    return f"within {gap:.1e}"


def inpaint(path: str, kind: str, x: int, y: int) -> None:
    pixels, mask = noise(kind, 300, 700, 4), np.zeros((300, 700), bool)
    mask[y : y + 8, x : x + 8] = True
    Image.fromarray(mask).save("mask.png")
    found = read(run("lama", write(path, pixels), "--mask", "mask.png"))[0]
    same(found[~mask], pixels[~mask], "what is outside the mask")
    same(found[..., 3], pixels[..., 3], "alpha")
    assert np.allclose(found[mask][:, :3], np.iinfo(kind).max if kind[0] == "u" else 1), "the mask is not filled"


def extras(model: str, is_in_files: bool) -> None:
    colour, albedo, normal = (noise("f4", 40, 301, 3) for _ in range(3))
    layers = {"": colour} if is_in_files else {"": colour, "albedo.": albedo, "N.": -normal}
    channels = {name + c: layer[..., i].copy() for name, layer in layers.items() for i, c in enumerate("RGB")}
    OpenEXR.File({}, channels).write("a.exr")
    files = [f"--extra=albedo={write('albedo.tif', albedo)}", f"--extra=normal={write('normal.exr', -normal)}"]
    found = read(run(model, "a.exr", *(files if is_in_files else ["--extra-layer=normal=N"])))[0]
    same(found[..., :3], colour * albedo + normal, "the picture")


def classify(flags: argparse.Namespace) -> str:
    files = sorted(str(path) for path in flags.classify[1].iterdir())
    expected = json.loads(subprocess.check_output([flags.python, "-c", PIPELINE, flags.original, *files]))
    ortyard("model", "add", str(flags.classify[0]), "--name", "classifier")
    gaps = {}
    for file, labels in zip(files, expected, strict=True):
        found = json.loads(ortyard("run", "classifier", file))["items"][0]["labels"]
        assert found[0]["label"] == labels[0]["label"], f"{file} is {found[0]}, and not {labels[0]}"
        scores = {label["label"]: label["score"] for label in reversed(labels)}
        gaps[Path(file).name] = max(abs(label["score"] - scores[label["label"]]) for label in found)
    assert max(gaps.values()) < 0.01, gaps
    return f"the largest score difference is {max(gaps.values()):.1e}, in {max(gaps, key=gaps.__getitem__)}"


def checks() -> Iterator[tuple[str, Callable[[], str | None]]]:
    plain, kernel = ["--range=0:1", "--transfer=none"], partial(RANDOM.normal, 0, 0.15)
    add("identity", "y = Identity(x)")
    add("double", f"a = {PAD}(x, k) y = DepthToSpace<blocksize=2>(a)", "--tile=128", k=kernel((12, 3, 3, 3)))
    weights = {"k": kernel((3, 3, 3, 3)), "up": kernel((3, 3, 4, 4)), "join": kernel((3, 6, 3, 3))}
    add("unet", UNET, *plain, "--tile=128", twice=[1, 1, 2, 2], **weights)
    # White under the mask, and another colour than the input's everywhere else.
    fill = "a = Mul(image, half) b = Max(a, mask) y = Mul(b, white)"
    add("lama", fill, inputs="float[b,3,512,512] image, float[b,1,512,512] mask", half=0.5, white=255)
    mix = "a = Mul(x, albedo) y = Sub(a, normal)"
    add("apart", mix, *plain, inputs=f"{PICTURE} x, {PICTURE} albedo, {PICTURE} normal")
    split = f"x, albedo, normal = Split<axis=1>(all) {mix}"
    add("joined", split, *plain, "--extra-inputs=albedo,normal", inputs="float[1,9,h,w] all")
    yield "F1 PNG", partial(raster, "a.png", "u2", 4, ICCProfile=ICC, Artist="Ada", Shot="sq10")
    yield "F1 WebP", partial(raster, "a.webp", "u1", 4, ICCProfile=ICC, compression="lossless:70")
    tags = {"ICCProfile": ICC, "Artist": "Ada", "Copyright": "Show", "XResolution": 300.0, "YResolution": 300.0}
    for kind, packing in product(["u1", "u2", "f4"], ["none", "lzw", "zip"]):
        yield f"F1 TIFF {kind} {packing}", partial(raster, "a.tif", kind, 4, compression=packing, **tags)
    yield from ((f"F1 JPEG orientation {orientation}", partial(jpeg, orientation)) for orientation in range(1, 9))
    for kind in "f2", "f4":
        for packing in "NO", "RLE", "ZIPS", "ZIP", "PIZ", "PXR24", "B44", "B44A", "DWAA", "DWAB":
            yield f"F1 EXR {kind} {packing}", partial(exr, packing, kind)
        yield f"F1 EXR {kind} tiled", partial(exr, "PIZ", kind, is_tiled=True)
        yield f"F1 EXR {kind} multi-part", partial(exr, "ZIP", kind, parts=3)
    yield "F1 EXR mipmapped", mipmapped
    for model, scale, multiple in ("double", 2, 1), ("unet", 1, 4):
        for size in (543, 337), (1, 1), (129, 129), (544, 336):
            yield f"F2 {model} {size}", partial(tiled, model, scale, multiple, *size)
    for path, kind in ("a.png", "u1"), ("a.png", "u2"), ("a.exr", "f2"), ("a.tif", "f4"):
        for corner in (0, 0), (340, 150), (692, 292):
            yield f"F3 {path} {kind} {corner}", partial(inpaint, path, kind, *corner)
    for model, source in product(["apart", "joined"], ["layers", "files"]):
        yield f"extra inputs {model}, from {source}", partial(extras, model, source == "files")


def passes(name: str, check: Callable[[], str | None]) -> bool:
    try:
        print(f"ok      {name}", check() or "", flush=True)
    except AssertionError as error:
        print(f"FAILED  {name}: {error}", flush=True)
        return False
    return True


async def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--classify", nargs=2, type=lambda path: Path(path).resolve(), metavar=("EXPORT", "PHOTOS"))
    parser.add_argument("--original", default="microsoft/resnet-50", help="the model that EXPORT was made from")
    parser.add_argument("--python", default=sys.executable, help="one that has transformers, by its full path")
    flags = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        up = "up", "--port", "0", "--data-dir", f"{folder}/data", "--allow-path", folder
        async with role(Path(folder) / "log", *up) as (_, ready):
            os.environ["NATS_URL"] = ready["server"]
            with chdir(folder):
                results = [passes(*check) for check in checks()]
                if flags.classify:
                    results.append(passes("classify", partial(classify, flags)))
    return int(not all(results))


if __name__ == "__main__":
    sys.exit(asyncio.run(main()))
