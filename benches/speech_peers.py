"""The programs that speech.py compares with. Each runs in processes of its own, so that their threads do not meet."""

import io
import json
import multiprocessing
import time
import wave
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from huggingface_hub import hf_hub_download
from speech_audio import CORES, RATE, SENTENCES, VOICE, VOICES, WINDOW_S, samples

BATCH, LOAD_TIMEOUT_S = 8, 300
GREEDY = {"language": "en", "task": "transcribe", "num_beams": 1}

# The model of a peer's process.
engine: Any = None


class Piper:
    def __init__(self, threads: int | None) -> None:
        import onnxruntime
        from piper import PiperConfig, PiperVoice

        config = PiperConfig.from_dict(json.loads(Path(hf_hub_download(VOICES, f"{VOICE}.json")).read_bytes()))
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = threads or 0
        session = onnxruntime.InferenceSession(hf_hub_download(VOICES, VOICE), options, ["CPUExecutionProvider"])
        self.voice = PiperVoice(session=session, config=config)
        self.speak(SENTENCES[0])

    def speak(self, text: str) -> bytes:
        wav = io.BytesIO()
        with wave.open(wav, "wb") as file:
            self.voice.synthesize_wav(text, file)
        return wav.getvalue()

    def first_audio_s(self, text: str) -> float:
        began = time.perf_counter()
        assert next(iter(self.voice.synthesize(text))).audio_int16_bytes
        return time.perf_counter() - began


class Transformers:
    def __init__(self, threads: int | None, source: str) -> None:
        import torch
        import transformers

        transformers.logging.set_verbosity_error()
        if threads:
            torch.set_num_threads(threads)
        self.pipeline = transformers.pipeline("automatic-speech-recognition", source, device="cpu", dtype=torch.float32)
        self.generate([np.zeros(RATE, np.float32)], max_new_tokens=4)

    def generate(self, sounds: Sequence[Any], **options: Any) -> list[str]:
        # Features that are longer than a window make `generate` go from one window to the next by its timestamps.
        whole = {"truncation": False, "padding": "longest"} if max(map(len, sounds)) > WINDOW_S * RATE else {}
        features = self.pipeline.feature_extractor(
            list(sounds), sampling_rate=RATE, return_tensors="pt", return_attention_mask=True, **whole
        )
        tokens = self.pipeline.model.generate(**features, return_timestamps=True, **GREEDY, **options)
        return list(self.pipeline.tokenizer.batch_decode(tokens, skip_special_tokens=True))

    def transcribe(self, file: Path) -> str:
        return self.generate([samples(file)])[0]

    def in_batches(self, files: Sequence[Path]) -> list[str]:
        sounds = [samples(file) for file in files]
        if max(map(len, sounds)) <= WINDOW_S * RATE:
            return [text for at in range(0, len(sounds), BATCH) for text in self.generate(sounds[at : at + BATCH])]
        options = {"chunk_length_s": WINDOW_S, "batch_size": BATCH, "return_timestamps": True}
        return [result["text"] for result in self.pipeline(sounds, generate_kwargs=dict(GREEDY), **options)]


class FasterWhisper:
    def __init__(self, threads: int | None, folder: Path, precision: str) -> None:
        from faster_whisper import BatchedInferencePipeline, WhisperModel

        # Its default is four threads on any machine.
        self.model = WhisperModel(str(folder), "cpu", compute_type=precision, cpu_threads=threads or CORES)
        self.batcher = BatchedInferencePipeline(self.model)
        self.text(self.model, np.zeros(RATE, np.float32), max_new_tokens=4)

    @staticmethod
    def text(model: Any, sound: Any, **options: Any) -> str:
        greedy = {"beam_size": 1, "temperature": 0.0, "condition_on_previous_text": False}
        segments, _ = model.transcribe(sound, language="en", **greedy, **options)
        return "".join(segment.text for segment in segments)

    def transcribe(self, file: Path) -> str:
        return self.text(self.model, samples(file))

    def in_batches(self, files: Sequence[Path]) -> list[str]:
        """It batches the parts of one file, which it cuts at pauses."""
        return [self.text(self.batcher, samples(file), batch_size=BATCH, without_timestamps=False) for file in files]


def convert(source: str, folder: Path) -> Path:
    """Whisper in the format of faster-whisper."""
    if not folder.exists():
        # Imported first: after ctranslate2, it can find a libstdc++ loaded that is too old for it.
        import torch  # noqa: F401
        from ctranslate2.converters import TransformersConverter

        draft = folder.with_name(f"{folder.name}.part")
        converter = TransformersConverter(source, copy_files=["tokenizer.json", "preprocessor_config.json"])
        converter.convert(str(draft), force=True)
        draft.rename(folder)
    return folder


def load(kind: Callable[..., Any], arguments: Sequence[Any], all_loaded: Any) -> None:
    global engine
    engine = kind(*arguments)
    all_loaded.wait(LOAD_TIMEOUT_S)


def call(method: str, argument: Any) -> Any:
    return getattr(engine, method)(argument)


@dataclass
class Peer:
    pool: ProcessPoolExecutor

    def each(self, method: str, arguments: Sequence[Any]) -> list[Any]:
        return list(self.pool.map(call, [method] * len(arguments), arguments))

    def once(self, method: str, argument: Any) -> Any:
        return self.pool.submit(call, method, argument).result()


@contextmanager
def peer(kind: Callable[..., Any], *arguments: Any, per_core: bool = False) -> Iterator[Peer]:
    """Loaded and warm: one process with the default threads, or one of a single thread for each core."""
    context = multiprocessing.get_context("spawn")
    processes, threads = (CORES, 1) if per_core else (1, None)
    with ProcessPoolExecutor(
        processes, context, load, (kind, (threads, *arguments), context.Barrier(processes))
    ) as pool:
        # The pool starts a process only for a task that finds none idle.
        list(pool.map(abs, range(processes)))
        yield Peer(pool)
