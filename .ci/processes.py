"""What the checks of the examples and of compose.yaml share."""

import json
import os
import subprocess
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
TARGET = ROOT / "target"
HOME = TARGET / "tmp/home"
ORTYARD = Path(os.environ.get("ORTYARD", TARGET / "debug/ortyard")).absolute()
MODEL_SOURCE = "Xenova/all-MiniLM-L6-v2"
MODEL = "all-minilm-l6-v2"

Command = Sequence[str | Path]
Settings = Mapping[str, str]


def environment(settings: Settings | None) -> dict[str, str]:
    """Leaves out the settings that could lead to a farm or a collector of the user's own."""
    inherited = {
        name: value
        for name, value in os.environ.items()
        if name in ("ORTYARD_NATS_SERVER", "ORTYARD_MIRROR") or not name.startswith(("NATS_", "ORTYARD_", "OTEL_"))
    }
    return {**inherited, "ORTYARD_HOME": str(HOME), "ORT_DISABLE_TELEMETRY": "1", **(settings or {})}


def attempt(command: Command, settings: Settings | None = None, cwd: Path = ROOT) -> subprocess.CompletedProcess[str]:
    return subprocess.run(
        command,
        env=environment(settings),
        cwd=cwd,
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
        timeout=600,
        check=False,
    )


def run(command: Command, settings: Settings | None = None, cwd: Path = ROOT) -> str:
    ended = attempt(command, settings, cwd)
    assert ended.returncode == 0, f"{command} ended with {ended.returncode}:\n{ended.stdout}{ended.stderr}"
    return ended.stdout


@contextmanager
def started(command: Command, settings: Settings | None = None) -> Iterator[subprocess.Popen[str]]:
    """Its log is shown only if the block fails."""
    with (
        tempfile.TemporaryFile("a+") as log,
        subprocess.Popen(command, env=environment(settings), stdout=subprocess.PIPE, stderr=log, text=True) as process,
    ):
        try:
            yield process
        except Exception:
            log.seek(0)
            print(f"The log of {command}:\n{log.read()}")
            raise
        finally:
            process.terminate()
            try:
                process.wait(40)
            finally:
                process.kill()


def ready_line(process: subprocess.Popen[str]) -> str:
    assert process.stdout
    line: str = process.stdout.readline()
    assert "ready" in line, f"{process.args!r} did not start"
    return line


@contextmanager
def farm(*flags: str) -> Iterator[str]:
    """An empty `ortyard up`, and its URL."""
    with (
        tempfile.TemporaryDirectory() as data,
        started([ORTYARD, "up", "--json", "--port", "0", "--data-dir", data, *flags]) as up,
    ):
        yield json.loads(ready_line(up))["server"]
