"""The models in plain ONNX Runtime, for the peers' handlers, the limit and the expected answers."""

import json
import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime
from tokenizers import Tokenizer, Truncation

MAX_TOKENS = 256


@dataclass(frozen=True)
class Settings:
    graph: str
    workers: int = 1
    threads: int = 1  # of each worker; 0 leaves it to ONNX Runtime
    batch: int = 32
    run_tokens: int = 0  # if set, a batch is sorted by length and cut into runs of this many padded tokens

    @staticmethod
    def inherited() -> "Settings":
        return Settings(**json.loads(os.environ["PEER_SETTINGS"]))


def runs(lengths: Sequence[int], tokens: int) -> list[list[int]]:
    """Places in `lengths`, grouped so that little is padding."""
    groups: list[list[int]] = []
    for place in sorted(range(len(lengths)), key=lengths.__getitem__):
        if groups and lengths[place] * (len(groups[-1]) + 1) <= tokens:
            groups[-1].append(place)
        else:
            groups.append([place])
    return groups


class Model:
    def __init__(self, settings: Settings) -> None:
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = settings.threads
        self.session = onnxruntime.InferenceSession(settings.graph, options, ["CPUExecutionProvider"])
        self.run_tokens, self.reads_text = settings.run_tokens, Path(settings.graph).stem != "tiny"
        if self.reads_text:
            tokenizer = Tokenizer.from_file(str(Path(settings.graph).parent.with_name("tokenizer.json")))
            tokenizer.padding, tokenizer.truncation = None, Truncation(MAX_TOKENS)
            self.tokenizer = tokenizer.compile()

    def answer(self, inputs: Sequence[bytes]) -> Any:
        """A row of floats for each input, which is UTF-8 or 16 floats."""
        if not self.reads_text:
            return self.session.run(None, {"x": np.frombuffer(b"".join(inputs), np.float32).reshape(-1, 16)})[0]
        texts = self.tokenise(inputs)
        if not self.run_tokens:
            return self.embed(texts)
        vectors = np.empty((len(texts), 384), np.float32)
        for run in runs([len(text) for text in texts], self.run_tokens):
            vectors[run] = self.embed([texts[place] for place in run])
        return vectors

    def tokenise(self, texts: Sequence[bytes]) -> list[list[int]]:
        return [self.tokenizer.encode(text.decode()).ids for text in texts]

    def embed(self, texts: Sequence[list[int]]) -> Any:
        ids, mask, types = np.zeros((3, len(texts), max(len(text) for text in texts)), np.int64)
        for row, text in enumerate(texts):
            ids[row, : len(text)], mask[row, : len(text)] = text, 1
        states = self.session.run(None, {"input_ids": ids, "attention_mask": mask, "token_type_ids": types})[0]
        # The mean's divisor would cancel in the normalising.
        sums = np.matmul(mask[:, None].astype(np.float32), states).squeeze(1)
        return sums / np.linalg.norm(sums, axis=1, keepdims=True)
