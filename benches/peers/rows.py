"""Who takes part in each row, with which settings, and how the turns are taken and printed."""

import math
import tempfile
import time
from argparse import Namespace
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from statistics import median

from inference import Settings
from ours import Ortyard
from systems import System
from theirs import Celery, Infinity, Limit, Mosec, Triton
from workloads import CORES, Check, Workload, download, texts, tiny

IN_FLIGHT, IDLE_S = 256, 3
# The best that were found on two cores: a batch and the tokens of a run for mosec and Triton, and Infinity's batch.
TUNED = {"short": (32, 128, 8), "mixed": (16, 64, 2)}
Systems = dict[str, System]


def tiny_systems(row: str, work: Workload, home: Path) -> Systems:
    settings = Settings(str(work.graph))
    systems: Systems = {"ortyard": Ortyard(Check(work), submit=row == "submit")}
    if row == "submit":
        return systems | {"Celery on Redis": Celery(Check(work), home, replace(settings, workers=CORES))}
    systems["ortyard, worker apart"] = Ortyard(Check(work), "--no-worker")
    if row == "latency":
        return systems | {"mosec, no batching": Mosec(Check(work), home, replace(settings, batch=1))}
    systems["mosec, tuned"] = Mosec(Check(work), home, settings)
    # No other setting was found to be faster on this model.
    return systems | {"Triton, stock": Triton(Check(work), home, replace(settings, threads=0))}


def text_systems(row: str, work: Workload, given: Namespace, scratch: Path) -> Systems:
    home, (batch, run_tokens, infinity_batch) = given.home, TUNED[work.name]
    stock = Settings(str(work.graph), threads=0)
    tuned = Settings(str(work.graph), workers=CORES, batch=batch, run_tokens=run_tokens)
    if row == "slots":
        return {f"ortyard --slots {n}": Ortyard(Check(work), f"--slots={n}") for n in (1, 2, 4, 8)}
    if row == "memory":
        triton = Triton(Check(work), home, replace(tuned, workers=2))
        return {"ortyard --slots 2": Ortyard(Check(work), "--slots=2"), "Triton, tuned, 2 instances": triton}
    peers: Systems = {"Triton, tuned": Triton(Check(work), home, tuned)}
    if not row.startswith("int8") and "triton-stock" not in given.without:
        peers["Triton, stock"] = Triton(Check(work), home, stock)
    if row == "start":
        stored = Ortyard(Check(work), data=scratch / "data")
        return {"ortyard, model stored": stored, "ortyard --model, empty folder": Ortyard(Check(work))} | peers
    peers = {"mosec, tuned": Mosec(Check(work), home, tuned)} | peers
    if row.startswith("int8"):
        quantised = replace(tuned, graph=str(download(home, "onnx/model_quantized.onnx")))
        # The Hub's graph promises no accuracy, so its bar only tells a text's vector from nonsense.
        peers["mosec, tuned, the Hub's int8"] = Mosec(Check(work, least_cosine=0.9), home, quantised)
        return {"ortyard, int8": Ortyard(Check(work, least_cosine=0.97), int8=True)} | peers
    if "infinity" not in given.without:
        peers["Infinity, tuned"] = Infinity(Check(work), home, replace(stock, batch=infinity_batch))
    return {"ortyard": Ortyard(Check(work)), "ONNX Runtime alone": Limit(Check(work))} | peers


def in_turns(systems: Systems, rounds: int, turn: Callable[[System], float]) -> dict[str, list[float]]:
    names = list(systems)
    figures: dict[str, list[float]] = {name: [] for name in names}
    for number in range(rounds):
        # Every other round runs backwards, so that a drift of the machine favours nobody.
        for name in reversed(names) if number % 2 else names:
            figures[name].append(turn(systems[name]))
    return figures


def figures_of(row: str, systems: Systems, given: Namespace) -> tuple[str, dict[str, list[float]]]:
    def start(system: System) -> float:
        with system:
            system.first_answer()
            return time.monotonic() - system.started

    def memory(system: System) -> float:
        # One at a time, as PSS would divide the pages that two systems share between them.
        with system:
            system.prepare()
            system.load(given.seconds, IN_FLIGHT)
            time.sleep(IDLE_S)
            return system.pss_mib()

    if row == "start":
        # This fills the page cache, and the data folder that is kept.
        in_turns(systems, 1, start)
        return "seconds to the first answer", in_turns(systems, given.rounds, start)
    if row in ("memory", "slots"):
        return "MiB of PSS, idle after load", in_turns(systems, given.rounds, memory)
    with ExitStack() as running:
        for system in systems.values():
            running.enter_context(system)
        for system in systems.values():
            system.prepare()
        if row == "latency":
            figures = in_turns(systems, given.rounds, lambda system: system.load(given.seconds, 1).p50_ms or math.nan)
            return "median ms with one in flight", figures
        figures = in_turns(systems, given.rounds, lambda system: system.load(given.seconds, IN_FLIGHT).per_s)
        return f"jobs/s with {IN_FLIGHT} in flight", figures


def spread(values: list[float]) -> str:
    middle = median(values)
    form = ",.0f" if middle >= 100 else ".2f" if middle >= 1 else ".3f"
    return f"{middle:{form}} ({min(values):{form}} to {max(values):{form}})"


def measure(row: str, given: Namespace) -> bool:
    """Prints a row, and tells whether all its answers were right."""
    began = time.monotonic()
    with tempfile.TemporaryDirectory() as scratch:
        if row in ("tiny", "submit", "latency"):
            systems = tiny_systems(row, tiny(given.home), given.home)
        else:
            kind = "short" if row in ("short", "int8-short", "start") else "mixed"
            systems = text_systems(row, texts(given.home, kind, getattr(given, kind)), given, Path(scratch))
        unit, figures = figures_of(row, systems, given)
    print(f"\n{row}: {unit} (rounds: {given.rounds}, cores: {CORES}, took {time.monotonic() - began:.0f} s)")
    for name, found in figures.items():
        check = systems[name].check
        verdict = f"{check.wrong:,} wrong of {check.answers:,}, least cosine {check.worst_cosine:.6f}"
        print(f"  {name:<32}{spread(found):<32}{verdict}")
    ours = [name for name, system in systems.items() if isinstance(system, Ortyard)]
    peers = {name: found for name, found in figures.items() if name not in ours}
    if row.startswith("int8"):
        best = max("mosec, tuned", "Triton, tuned", key=lambda name: median(figures[name]))
        peers[f"{best}, the best in fp32"] = peers.pop(best)
    for name in ours:
        for peer, found in peers.items():
            ratios = [mine / other if other else math.inf for mine, other in zip(figures[name], found, strict=True)]
            print(f"  {name} / {peer}: {spread(ratios)}")
    print(end="", flush=True)
    return all(system.check.answers and not system.check.wrong for system in systems.values())
