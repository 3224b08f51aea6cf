"""The sentences of speech.py, their sound files, and the word error rate."""

import json
import os
from collections.abc import Sequence
from itertools import cycle
from pathlib import Path
from typing import Any

import jiwer
import numpy as np
import soundfile
import soxr
from huggingface_hub import hf_hub_download

SENTENCES = Path(__file__).with_name("speech_sentences.txt").read_text().splitlines()
VOICES, VOICE = "rhasspy/piper-voices", "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"
RATE, WINDOW_S, PAUSE_S = 16_000, 30, 0.4
CORES = len(os.sched_getaffinity(0))


def samples(file: Path) -> Any:
    """As Whisper takes them."""
    sound, rate = soundfile.read(file, dtype="float32")
    return sound if rate == RATE else soxr.resample(sound, rate, RATE, quality="VHQ")


def duration(file: Path) -> float:
    return float(soundfile.info(file).duration)


def write(file: Path, sound: Any) -> None:
    """Under another name first, so that an interrupted run leaves nothing to reuse."""
    draft = file.with_suffix(".part")
    soundfile.write(draft, np.clip(sound, -1, 1), RATE, "PCM_16", format="WAV")
    draft.replace(file)


def store(folder: Path, wavs: Sequence[bytes]) -> list[Path]:
    folder.mkdir(exist_ok=True)
    files = [folder / f"{index:02}.wav" for index in range(len(wavs))]
    for file, wav in zip(files, wavs, strict=True):
        file.write_bytes(wav)
    return files


def join(clips: Sequence[Path], file: Path, seconds: float | None = None) -> str:
    """Writes the sentences' clips with pauses, once or round and round for `seconds`, and returns what is said."""
    pause = np.zeros(round(PAUSE_S * RATE), np.float32)
    spoken = [(text, np.concatenate([samples(clip), pause])) for text, clip in zip(SENTENCES, clips, strict=True)]
    chosen, length = [], 0
    for text, sound in spoken if seconds is None else cycle(spoken):
        if seconds is not None and length >= seconds * RATE:
            break
        chosen.append((text, sound))
        length += len(sound)
    write(file, np.concatenate([sound for _, sound in chosen]))
    return " ".join(text for text, _ in chosen)


class Scorer:
    """Compares texts after Whisper's English normaliser."""

    def __init__(self, source: str) -> None:
        from transformers.models.whisper.english_normalizer import EnglishTextNormalizer

        name = "normalizer.json"
        spellings = Path(source, name) if Path(source).is_dir() else Path(hf_hub_download(source, name))
        self.normalise = EnglishTextNormalizer(json.loads(spellings.read_bytes()))

    def error_rate(self, said: Sequence[str], heard: Sequence[str]) -> float:
        """In percent of the words said."""
        return 100 * float(jiwer.wer(list(map(self.normalise, said)), list(map(self.normalise, heard))))
