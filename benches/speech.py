"""Checks and times `speak` and `transcribe` beside piper-tts, transformers and faster-whisper.

Needs `piper-tts`, `faster-whisper`, `jiwer`, `soundfile`, `soxr`, `nats-py` and what tools/export.py needs. Models are
loaded and warm before a clock starts, but the time of the command line includes its own start.
"""

import argparse
import asyncio
import io
import os
import statistics
import subprocess
import sys
import time
import wave
from collections import defaultdict
from collections.abc import Awaitable, Callable, Iterator, Sequence
from fnmatch import fnmatch
from pathlib import Path
from typing import Any

import numpy as np
from speech_audio import CORES, RATE, SENTENCES, WINDOW_S, Scorer, duration, join, samples, store, write
from speech_clients import Clients, peak_mb, speech_farm
from speech_peers import FasterWhisper, Piper, Transformers, convert, peer

ROOT = Path(__file__).parent.parent
MEL_TOLERANCE = 1e-3
# In points of word error rate. A voice adds noise at random, and long files are cut in different places.
SAME_AUDIO, OTHER_CUTS, OTHER_AUDIO = 1, 2, 3
# Above this word error rate a speed means nothing.
MOST_ERRORS = 15
MOST_FIRST_AUDIO_RATIO, STREAMED_SENTENCES = 1.2, 10
MOST_GROWTH_MB = 50
# The silence that ortyard puts after a sentence, and piper-tts does not.
PAUSE_S = 0.2

failures: list[str] = []


def require(holds: bool, failure: str) -> None:
    """Fails at the end, so that every figure is printed."""
    if not holds:
        failures.append(failure)


def wanted(given: argparse.Namespace, name: str) -> bool:
    return any(fnmatch(name, pattern) for pattern in given.only)


def model_folder(given: argparse.Namespace, kind: str) -> Path:
    return Path(given.work, f"{Path(given.source).name}-{kind}")


def exported(given: argparse.Namespace) -> Path:
    folder: Path = given.whisper or model_folder(given, "onnx")
    if not given.whisper and not (folder / "config.json").exists():
        subprocess.run([sys.executable, ROOT / "tools/export.py", given.source, folder], check=True)
    return folder


def piper_clips(work: Path) -> list[Path]:
    """The sentences as piper-tts says them, at Whisper's rate."""
    clips = [work / "piper" / f"{index:02}-16k.wav" for index in range(len(SENTENCES))]
    if not all(clip.exists() for clip in clips):
        with peer(Piper, per_core=True) as piper:
            for clip, spoken in zip(clips, store(work / "piper", piper.each("speak", SENTENCES)), strict=True):
                write(clip, samples(spoken))
    return clips


def texts(outputs: Sequence[Any]) -> list[str]:
    return [output["text"] for output in outputs]


def check_log_mel(program: Path, source: str, clips: Sequence[Path], long: Path) -> None:
    from transformers import WhisperFeatureExtractor

    extractor, worst = WhisperFeatureExtractor.from_pretrained(source), []
    noise = np.random.default_rng(0).uniform(-1, 1, 5 * RATE + 77)
    for sound in [*map(samples, clips), samples(long)[: WINDOW_S * RATE], noise, noise[:100], np.zeros(RATE)]:
        sound = sound.astype("<f4")
        [expected] = extractor(sound, sampling_rate=RATE, return_tensors="np").input_features
        actual = np.frombuffer(subprocess.check_output([program], input=sound.tobytes()), "<f4")
        worst.append(np.abs(actual.reshape(expected.shape) - expected).max())
    print(f"log-mel of {len(worst)} sounds: differs by at most {np.max(worst):.1e}")
    require(np.max(worst) <= MEL_TOLERANCE, f"the log-mel differs by more than {MEL_TOLERANCE}")


async def accuracy(given: argparse.Namespace) -> None:
    """Word error rates of a round trip, and the log-mel."""
    by_piper, long, scorer = piper_clips(given.work), given.work / "ortyard.wav", Scorer(given.source)
    async with speech_farm(given.work, voice=True, whisper=exported(given)) as clients:
        clips = store(given.work / "ortyard", await clients.speak_nats(SENTENCES))
        said = join(clips, long)
        ours_long, *ours = texts(await clients.transcribe_nats([long]) + await clients.transcribe_nats(clips))
    with peer(Transformers, given.source, per_core=True) as reference:
        theirs_long, *theirs = reference.each("transcribe", [long, *clips, *by_piper])
    theirs, of_piper = theirs[: len(clips)], theirs[len(clips) :]

    our_rate, their_rate, piper_rate = (scorer.error_rate(SENTENCES, heard) for heard in (ours, theirs, of_piper))
    same = sum(one.strip() == other.strip() for one, other in zip(ours, theirs, strict=True))
    print(f"{len(clips)} clips: WER {our_rate:.2f}% by ortyard, {their_rate:.2f}% by transformers; {same} texts equal")
    require(abs(our_rate - their_rate) <= SAME_AUDIO, "the word error rates of the clips differ")
    print(f"voices, heard by transformers: WER {their_rate:.2f}% of ortyard, {piper_rate:.2f}% of piper-tts")
    require(their_rate <= piper_rate + OTHER_AUDIO, "ortyard is harder to understand than piper-tts")
    our_rate, their_rate = (scorer.error_rate([said], [heard]) for heard in (ours_long, theirs_long))
    print(f"one file of {duration(long):.0f} s: WER {our_rate:.2f}% by ortyard, {their_rate:.2f}% by transformers")
    require(our_rate <= their_rate + OTHER_CUTS, "ortyard makes more errors in the long file")
    check_log_mel(given.log_mel, given.source, clips[:5], long)


def seconds_of(wav: bytes) -> float:
    with wave.open(io.BytesIO(wav)) as file:
        return float(len(file.readframes(file.getnframes())) / file.getsampwidth() / file.getframerate())


async def speak(given: argparse.Namespace) -> None:
    """Seconds of audio made in a second, and the wait for the first."""
    sentences, rates, waits = SENTENCES[: given.clips], defaultdict(list), defaultdict(list)
    made: dict[str, float] = {}
    with peer(Piper) as plain, peer(Piper, per_core=True) as tuned:
        async with speech_farm(given.work, voice=True) as clients:
            ways: dict[str, Callable[[Sequence[str]], Awaitable[list[bytes]]]] = {
                "ortyard-nats": clients.speak_nats,
                "ortyard-nats-one-job": clients.speak_one_job,
                "ortyard-cli": clients.speak_cli,
                "ortyard-http": clients.speak_http,
                "piper-plain": lambda each: asyncio.to_thread(plain.each, "speak", each),
                "piper-per-core": lambda each: asyncio.to_thread(tuned.each, "speak", each),
            }
            await clients.speak_nats(SENTENCES[: 2 * CORES])
            for name in [name for name in ways if wanted(given, name)] * given.rounds:
                began = time.perf_counter()
                pauses = PAUSE_S * len(sentences) * name.startswith("ortyard")
                made[name] = sum(map(seconds_of, await ways[name](sentences))) - pauses
                rates[name].append(made[name] / (time.perf_counter() - began))
            many, first = SENTENCES[:STREAMED_SENTENCES], SENTENCES[0]
            for _ in range(3 * given.rounds):
                waits[f"ortyard, {len(many)} sentences"].append(await clients.first_audio_s(many))
                waits["ortyard, the first alone"].append(await clients.first_audio_s([first]))
                waits["piper-plain, the first alone"].append(plain.once("first_audio_s", first))
                waits["piper-per-core, the first alone"].append(tuned.once("first_audio_s", first))
    for name, found in rates.items():
        print(f"{name}: {statistics.median(found):.1f} s/s ({min(found):.1f} to {max(found):.1f}), {made[name]:.0f} s")
        require(abs(made[name] / statistics.median(made.values()) - 1) < 0.2, f"{name} made another amount of audio")
    medians = {name: statistics.median(found) for name, found in waits.items()}
    for name, median in medians.items():
        print(f"first audio, {name}: {1000 * median:.0f} ms")
    of_many, of_one, *_ = medians.values()
    require(of_many <= MOST_FIRST_AUDIO_RATIO * of_one, "the first audio waits for later sentences")


def whisper_peers(given: argparse.Namespace) -> Iterator[tuple[str, tuple[Any, ...], list[str]]]:
    """For each set of processes: a name, what they load, and the wanted ways to run it."""
    converted = model_folder(given, "ctranslate2")
    engines: dict[str, tuple[Any, ...]] = {"transformers": (Transformers, given.source)}
    engines |= {f"faster-whisper-{kind}": (FasterWhisper, converted, kind) for kind in ("float32", "int8")}
    for name, engine in engines.items():
        for group in ["plain", "batched"], ["per-core"]:
            if ways := [way for way in group if wanted(given, f"{name}-{way}")]:
                if converted in engine:
                    convert(given.source, converted)
                yield name, engine, ways


async def transcribe(given: argparse.Namespace) -> None:
    """Seconds of audio transcribed in a second, of short clips and of one long file."""
    clips, long, scorer = piper_clips(given.work), given.work / "long.wav", Scorer(given.source)
    loads = {"clips": (clips[: given.clips], SENTENCES[: given.clips])} if given.clips else {}
    loads |= {"long": ([long], [join(clips, long, given.seconds)])} if given.seconds else {}

    def report(name: str, load: str, began: float, heard: Sequence[str]) -> None:
        elapsed, (files, said) = time.perf_counter() - began, loads[load]
        seconds, errors = sum(map(duration, files)), scorer.error_rate(said, heard)
        print(f"{name}, {load} ({seconds:.0f} s): {seconds / elapsed:.1f} s/s, WER {errors:.2f}%", flush=True)
        require(errors <= MOST_ERRORS or not name.startswith("ortyard"), f"{name} makes too many errors in {load}")

    ours = {"nats": Clients.transcribe_nats, "cli": Clients.transcribe_cli, "http": Clients.transcribe_http}
    if ours := {f"ortyard-{way}": ask for way, ask in ours.items() if wanted(given, f"ortyard-{way}")}:
        async with speech_farm(given.work, whisper=exported(given)) as clients:
            await clients.transcribe_nats(clips[:CORES])
            for name, ask in ours.items():
                for load, (files, _) in loads.items():
                    began = time.perf_counter()
                    report(name, load, began, texts(await ask(clients, files)))
    for name, engine, ways in whisper_peers(given):
        with peer(*engine, per_core=ways == ["per-core"]) as other:
            for way in ways:
                for load, (files, _) in loads.items():
                    # One file cannot be shared among processes, and faster-whisper batches only within a file.
                    one_file_a_batch = way == "batched" and FasterWhisper in engine
                    if (way == "per-core" and load == "long") or (one_file_a_batch and load == "clips"):
                        continue
                    began = time.perf_counter()
                    heard = other.once("in_batches", files) if way == "batched" else other.each("transcribe", files)
                    report(f"{name}-{way}", load, began, heard)


async def peaks(given: argparse.Namespace, file: Path, way: str) -> dict[str, float]:
    async with speech_farm(given.work, whisper=exported(given)) as clients:
        [output] = await (clients.transcribe_path if way == "path" else clients.transcribe_cli)([file])
        require(output["segments"][-1]["end"] > duration(file) - WINDOW_S, f"{file.name} by {way} ends early")
        runners = clients.runners()
        assert runners
        found = {"runner": sum(map(peak_mb, runners)), "up": peak_mb(clients.live.pid)}
        return found if way == "path" else found | {"CLI": clients.cli_peak_mb}


async def memory(given: argparse.Namespace) -> None:
    """Peak memory for a minute and for an hour, by path over NATS and as bytes from the command line."""
    clips, files = piper_clips(given.work), {length: given.work / f"{length}s.wav" for length in (60, given.seconds)}
    for length, file in files.items():
        if not file.exists():
            join(clips, file, length)
    for way in "path", "bytes":
        found = {}
        for length, file in files.items():
            found[length] = await peaks(given, file, way)
            sizes = ", ".join(f"{name} {size:.0f} MB" for name, size in found[length].items())
            print(f"{length} s by {way}: {sizes}", flush=True)
        for name, size in found[given.seconds].items():
            require(size - found[60][name] <= MOST_GROWTH_MB, f"by {way}, {name} grows with the file")


def arguments() -> argparse.Namespace:
    parser, common = argparse.ArgumentParser(description=__doc__), argparse.ArgumentParser(add_help=False)
    common.add_argument("--work", type=Path, default=ROOT / "target/speech", help="keeps audio and models between runs")
    common.add_argument("--source", default="openai/whisper-tiny", help="a multilingual Whisper for PyTorch")
    common.add_argument("--whisper", type=Path, help="a folder with its ONNX files [default: exported into --work]")
    commands, options = parser.add_subparsers(required=True), {}
    for command in accuracy, speak, transcribe, memory:
        options[command] = commands.add_parser(command.__name__, parents=[common], help=command.__doc__)
        options[command].set_defaults(command=command)
    options[accuracy].add_argument("--log-mel", type=Path, default=ROOT / "target/release/examples/log_mel")
    for command, clips in (speak, 20), (transcribe, 12):
        options[command].add_argument("--only", nargs="+", default=["*"], help="contestants, such as 'ortyard-*'")
        options[command].add_argument("--clips", type=int, default=clips, help=f"at most {len(SENTENCES)}")
    options[speak].add_argument("--rounds", type=int, default=3)
    for command, seconds in (transcribe, 240), (memory, 3600):
        options[command].add_argument("--seconds", type=int, default=seconds, help="the length of the long file")
    return parser.parse_args()


def main() -> None:
    os.environ |= {"ORT_DISABLE_TELEMETRY": "1", "HF_HUB_DISABLE_PROGRESS_BARS": "1"}
    given = arguments()
    given.work = given.work.resolve()
    given.work.mkdir(parents=True, exist_ok=True)
    asyncio.run(given.command(given))
    sys.exit("\n".join(failures) or None)


if __name__ == "__main__":
    main()
