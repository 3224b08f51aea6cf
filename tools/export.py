"""Exports a Hugging Face model to a folder that `ortyard model add` takes, and checks it against PyTorch.

A sequence or image classifier gets the output `logits`, and Whisper an encoder and a decoder; any other model is
exported as its bare text encoder, with `last_hidden_state`. Needs `torch`, `transformers`, `onnx`, `onnxruntime`,
`huggingface_hub` and, for images, `pillow` and `torchvision`.
"""

import argparse
import inspect
import json
import os
import shutil
import sys
import tempfile
from pathlib import Path
from typing import Any

import torch
from export_whisper import SETTINGS, export_whisper
from huggingface_hub import snapshot_download
from safetensors.torch import save_file
from transformers import (
    AutoImageProcessor,
    AutoModel,
    AutoModelForImageClassification,
    AutoModelForSequenceClassification,
    AutoTokenizer,
)

INPUTS = ["input_ids", "attention_mask", "token_type_ids", "pixel_values"]
RECIPE = ["modules.json", "sentence_bert_config.json", "config_sentence_transformers.json"]
PREPROCESSOR = "preprocessor_config.json"
TOLERANCE = 1e-3

Batch = dict[str, torch.Tensor]


class Graph(torch.nn.Module):  # type: ignore[misc, unused-ignore]
    """Names the inputs, because models differ in the order of their arguments."""

    def __init__(self, model: Any, inputs: list[str], output: str) -> None:
        super().__init__()
        self.model, self.inputs, self.output = model, inputs, output

    def forward(self, *tensors: torch.Tensor) -> Any:
        return self.model(**dict(zip(self.inputs, tensors, strict=True)), return_dict=True)[self.output]


def fetch(source: str, *patterns: str) -> Path:
    """A folder that has those of the source's files that match."""
    return Path(source if Path(source).is_dir() else snapshot_download(source, allow_patterns=list(patterns)))


def copy_recipe(source: str, folder: Path) -> None:
    files = fetch(source, *RECIPE)
    for name in RECIPE:
        if (files / name).exists():
            shutil.copyfile(files / name, folder / name)
    listed = folder / "modules.json"
    modules = json.loads(listed.read_bytes()) if listed.exists() else [{"path": "1_Pooling", "type": "Pooling"}]
    for module in modules:
        path, target = module["path"], (folder / module["path"]).resolve()
        if not target.is_relative_to(folder):
            sys.exit(f"the module {path} is outside {source}")
        if target == folder:
            continue
        origin = fetch(source, f"{path}/*") / path
        if origin.is_dir():
            shutil.copytree(origin, target, copy_function=shutil.copyfile)
        if module["type"].endswith("Dense"):
            weights, pickled = target / "model.safetensors", target / "pytorch_model.bin"
            if pickled.exists() and not weights.exists():
                tensors = torch.load(pickled, map_location="cpu", weights_only=True)
                save_file({name: tensor.contiguous() for name, tensor in tensors.items()}, weights)
            pickled.unlink(missing_ok=True)
            if not (weights.exists() and (target / "config.json").exists()):
                sys.exit(f"the dense layer {path} of {source} lacks its config.json or its weights")


def prepare_text(source: str, folder: Path) -> tuple[Batch, Batch]:
    """Writes what prepares the model's input, and returns a batch to trace and another to check."""
    copy_recipe(source, folder)
    tokenizer = AutoTokenizer.from_pretrained(source)
    tokenizer.save_pretrained(folder)
    if not (folder / "tokenizer.json").exists():
        sys.exit(f"the tokenizer of {source} cannot be written as a tokenizer.json")
    texts = ["Hi", "Why does the graph have to give the same answer for each length of text?", "Où ça ? 東京"]
    return (
        tokenizer(["A short one.", "And one that is a little longer."], padding=True, return_tensors="pt"),
        tokenizer(texts, ["Yes", "Because batches differ.", "Ici."], padding=True, return_tensors="pt"),
    )


def prepare_images(source: str, folder: Path) -> tuple[Batch, Batch]:
    """As `prepare_text`. The processor decides the height and width that the graph takes."""
    recipe = fetch(source, PREPROCESSOR) / PREPROCESSOR
    if not recipe.exists():
        sys.exit(f"{source} lacks its {PREPROCESSOR}")
    shutil.copyfile(recipe, folder / PREPROCESSOR)
    noise = torch.randint(256, (5, 3, 256, 256), dtype=torch.uint8, generator=torch.Generator().manual_seed(0))
    pixels = AutoImageProcessor.from_pretrained(source)(list(noise), return_tensors="pt")["pixel_values"]
    return {"pixel_values": pixels[:2]}, {"pixel_values": pixels[2:]}


def check(graph: Graph, batch: Batch, file: Path) -> float:
    """The largest difference. Tracing can freeze a shape or drop a mask, so the batch must vary both."""
    # Imported late: before torch, it can load a libstdc++ that is too old for torch.
    import onnxruntime

    with torch.no_grad():
        expected = graph(*(batch[name] for name in graph.inputs))
    session = onnxruntime.InferenceSession(str(file), providers=["CPUExecutionProvider"])
    actual = torch.from_numpy(session.run([graph.output], {name: batch[name].numpy() for name in graph.inputs})[0])
    if actual.shape != expected.shape:
        sys.exit(f"the graph gives the shape {list(actual.shape)}, and PyTorch {list(expected.shape)}")
    return float((actual - expected).abs().max())


def export(source: str, folder: Path) -> float:
    config = json.loads((fetch(source, "config.json") / "config.json").read_bytes())
    if config.get("model_type") == "whisper":
        return export_whisper(source, fetch(source, *SETTINGS), folder)
    architectures = config.get("architectures") or []
    images = any(name.endswith("ForImageClassification") for name in architectures)
    classifier = images or any(name.endswith("ForSequenceClassification") for name in architectures)
    batch, other = (prepare_images if images else prepare_text)(source, folder)
    loader: Any = AutoModelForImageClassification if images else AutoModelForSequenceClassification
    model, loading = (loader if classifier else AutoModel).from_pretrained(
        source, attn_implementation="eager", dtype=torch.float32, output_loading_info=True
    )
    # Missing weights are filled at random, which the check against PyTorch would not notice.
    if missing := sorted(key for key in loading["missing_keys"] if not key.startswith(("pooler.", "decoder."))):
        sys.exit(f"{source} lacks {len(missing)} weights, such as {missing[0]}")
    if classifier:
        config["id2label"] = model.config.id2label
    elif hasattr(model, "decoder"):
        model = model.get_encoder()
    model.config.use_cache = False
    (folder / "config.json").write_text(json.dumps(config, indent=2) + "\n")

    inputs = [name for name in INPUTS if name in batch and name in inspect.signature(model.forward).parameters]
    graph = Graph(model, inputs, "logits" if classifier else "last_hidden_state").eval()
    axes = {0: "batch"} if images else {0: "batch", 1: "tokens"}
    torch.onnx.export(
        graph,
        tuple(batch[name] for name in inputs),
        str(folder / "model.onnx"),
        input_names=inputs,
        output_names=[graph.output],
        dynamic_axes=dict.fromkeys(inputs, axes) | {graph.output: {0: "batch"} if classifier else axes},
        opset_version=17,
        dynamo=False,
    )
    return check(graph, other, folder / "model.onnx")


def main() -> None:
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("source", help="a Hugging Face name or a folder")
    parser.add_argument("folder", type=Path, help="a new or empty folder")
    arguments = parser.parse_args()
    folder = arguments.folder.resolve()
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        sys.exit(f"{folder} is not an empty folder")
    folder.mkdir(parents=True, exist_ok=True)
    # A failed export must not leave a model that could be added.
    with tempfile.TemporaryDirectory(dir=folder) as draft:
        difference = export(arguments.source, Path(draft))
        if not difference <= TOLERANCE:
            sys.exit(f"the graph differs from PyTorch by {difference:.1e}, which is more than {TOLERANCE}")
        for path in list(Path(draft).iterdir()):
            path.rename(folder / path.name)
    print(f"exported {arguments.source} to {folder}; it differs from PyTorch by at most {difference:.1e}")


if __name__ == "__main__":
    main()
