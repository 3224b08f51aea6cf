"""The part of export.py that writes a Whisper model in the Hub's ONNX layout, and checks it against PyTorch."""

import shutil
import sys
from pathlib import Path
from typing import Any

import torch
from transformers import AutoTokenizer, WhisperFeatureExtractor, WhisperForConditionalGeneration
from whisper_graphs import Decoder, Encoder

SETTINGS = ["config.json", "generation_config.json", "preprocessor_config.json"]
ENCODER, DECODER = "onnx/encoder_model.onnx", "onnx/decoder_model_merged.onnx"
CACHED_STEPS = 4


def session(file: Path) -> Any:
    # Imported late: before torch, it can load a libstdc++ that is too old for torch.
    import onnxruntime

    return onnxruntime.InferenceSession(str(file), providers=["CPUExecutionProvider"])


def difference(actual: Any, expected: torch.Tensor) -> torch.Tensor:
    if actual.shape != expected.shape:
        sys.exit(f"the graph gives the shape {list(actual.shape)}, and PyTorch {list(expected.shape)}")
    return (torch.from_numpy(actual) - expected).abs().max()


def decode(decoder: Any, states: Any, tokens: Any, prompt: int) -> list[Any]:
    """The logits of a first step with `prompt` tokens, and of a cached step for each token after them."""
    past = [value for value in decoder.get_inputs() if value.name.startswith("past_key_values.")]
    feed = {value.name: torch.empty(len(tokens), value.shape[1], 0, value.shape[3]).numpy() for value in past}
    logits = []
    for end in range(prompt, tokens.shape[1] + 1):
        cached = end > prompt
        feed["input_ids"] = tokens[:, end - 1 if cached else 0 : end]
        feed |= {"encoder_hidden_states": states, "use_cache_branch": torch.tensor([cached]).numpy()}
        renewed = [value.name for value in past if not cached or ".decoder." in value.name]
        step, *present = decoder.run(["logits", *(n.replace("past_key_values", "present") for n in renewed)], feed)
        feed |= dict(zip(renewed, present, strict=True))
        logits.append(step)
    return logits


def check(model: Any, folder: Path) -> float:
    """The largest difference in the logits, from features that pass through both graphs."""
    extractor, random = WhisperFeatureExtractor.from_pretrained(folder), torch.Generator().manual_seed(0)
    rate = extractor.sampling_rate
    sounds = [torch.randn(3 * rate, generator=random) / 10, torch.sin(torch.linspace(0, 200, 20 * rate) ** 2) / 2]
    features = extractor([sound.numpy() for sound in sounds], sampling_rate=rate, return_tensors="pt").input_features
    tokens = torch.randint(model.config.vocab_size, (len(sounds), 3 + CACHED_STEPS), generator=random)
    tokens[:, 0] = model.config.decoder_start_token_id
    with torch.no_grad():
        expected = model(input_features=features, decoder_input_ids=tokens, use_cache=False).logits
    [states] = session(folder / ENCODER).run(["last_hidden_state"], {"input_features": features.numpy()})
    decoder, found = session(folder / DECODER), []
    for rows, prompt in (2, 3), (2, 1), (1, 2):
        steps = decode(decoder, states[:rows], tokens[:rows].numpy(), prompt)
        wanted = expected[:rows].split([prompt] + [1] * (len(steps) - 1), dim=1)
        found += [difference(*pair) for pair in zip(steps, wanted, strict=True)]
    return float(torch.stack(found).max())


def export_whisper(source: str, settings: Path, folder: Path) -> float:
    """`settings` is a folder with the source's `SETTINGS`."""
    for name in SETTINGS:
        if not (settings / name).exists():
            sys.exit(f"{source} lacks its {name}")
        shutil.copyfile(settings / name, folder / name)
    model, loading = WhisperForConditionalGeneration.from_pretrained(
        source, dtype=torch.float32, output_loading_info=True
    )
    # Missing weights are filled at random, which the check against PyTorch would not notice.
    if missing := sorted(loading["missing_keys"]):
        sys.exit(f"{source} lacks {len(missing)} weights, such as {missing[0]}")
    if model.config.activation_function != "gelu":
        sys.exit(f"{source} has the activation {model.config.activation_function}, and only gelu can be exported")
    tokenizer = AutoTokenizer.from_pretrained(source)
    if len(tokenizer) <= model.config.eos_token_id:
        sys.exit(f"{source} lacks its tokenizer")
    tokenizer.backend_tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "onnx").mkdir()
    Encoder(model).save(folder / ENCODER)
    Decoder(model).save(folder / DECODER)
    return check(model.eval(), folder)
