"""Installs what a row needs under --home, on first use."""

import shutil
import subprocess
import sys
from pathlib import Path

HERE = Path(__file__).resolve().parent
QUIET = {
    "ORT_DISABLE_TELEMETRY": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "DO_NOT_TRACK": "1",
    "INFINITY_ANONYMOUS_USAGE_STATS": "0",
}
# These need an older Python. The torch that pip would fetch for Infinity brings gigabytes of CUDA.
OWN_PYTHON = {"triton": [], "infinity": ["pytorch-cpu=2.8.0", "numpy=1.26.4"]}


def from_conda_forge(prefix: Path, otherwise: str, *packages: str) -> None:
    if not shutil.which("micromamba"):
        sys.exit(f"install micromamba, or {otherwise}")
    subprocess.run(["micromamba", "create", "-qy", "-p", prefix, "-c", "conda-forge", *packages], check=True)


def python(home: Path, name: str) -> Path:
    """The interpreter of a venv that has requirements/<name>.txt."""
    venv, pins = home / "venvs" / name, HERE / "requirements" / f"{name}.txt"
    program, installed = venv / "bin/python", venv / "installed.txt"
    if installed.exists() and installed.read_text() == pins.read_text():
        return program
    print(f"installing {venv}", file=sys.stderr)
    if name not in OWN_PYTHON:
        subprocess.run([sys.executable, "-m", "venv", venv], check=True)
    elif not program.exists():
        from_conda_forge(venv, f"choose rows without {name}", "python=3.11", "pip", *OWN_PYTHON[name])
    subprocess.run([program, "-m", "pip", "install", "--quiet", "-r", pins], check=True)
    shutil.copyfile(pins, installed)
    return program


def redis_server(home: Path) -> Path:
    program = Path(shutil.which("redis-server") or home / "redis/bin/redis-server")
    if not program.exists():
        from_conda_forge(home / "redis", "put redis-server on the PATH", "redis-server")
    return program
