"""Runs the commands, settings and health checks of compose.yaml as plain processes, on Linux.

Only addresses and paths are changed. No image is built, and a stand-in takes Jaeger's traces.
ORTYARD names another build of ortyard.
"""

import http.client
import json
import os
import re
import secrets
import shutil
import socket
import subprocess
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from typing import Any

import yaml
from processes import HOME, MODEL, MODEL_SOURCE, ORTYARD, ROOT, Command, attempt, farm, ready_line, run, started

TEXT = (ROOT / "compose.yaml").read_text()
SENTENCES = ROOT / "examples/sentences.txt"
# nats-server would read this start as a date, were it not quoted.
SECRETS = {name: f"2024-{secrets.token_hex(16)}" for name in ("NATS_TOKEN", "ORTYARD_HTTP_TOKEN")}
VARIABLE = re.compile(r"\$\$|\$\{(\w+):([-?])([^}]*)\}")


def interpolate(text: str) -> str:
    def value(found: re.Match[str]) -> str:
        name, kind, default = found.groups()
        return "$" if name is None else default if kind == "-" else SECRETS[name]

    return VARIABLE.sub(value, text)


def check_file() -> None:
    for name in SECRETS:
        assert set(re.findall(rf"\$\{{?{name}(..)", TEXT)) == {":?"}, f"{name} must be required, and have no default"
    for name, service in yaml.safe_load(interpolate(TEXT))["services"].items():
        assert "network_mode" not in service, f"{name} would listen on another's network"
        for port in service.get("ports", []):
            assert re.fullmatch(r"127\.0\.0\.1:\d+:\d+", port), f"{name} publishes {port}"
        arguments = str([service.get("command"), service.get("build"), service["healthcheck"]["test"]])
        assert not any(secret in arguments for secret in SECRETS.values()), f"{name} has a secret in its arguments"
        if "worker" in name:
            assert not {"ports", "container_name"} & set(service), f"{name} cannot be scaled"


def check_with_compose() -> None:
    ways = (["docker-compose"], ["docker", "compose"])
    compose = next((way for way in ways if shutil.which(way[0]) and attempt([*way, "version"]).returncode == 0), None)
    if compose is None:
        print("compose: SKIPPED `docker compose config`, because Compose is not installed")
        return
    config = [*compose, "--env-file", os.devnull, "--profile", "gpu", "config", "--quiet"]
    run(config, SECRETS)
    for name in SECRETS:
        assert name in attempt(config, {**SECRETS, name: ""}).stderr, f"Compose does not ask for {name}"


def nats_server() -> str:
    """Finds it where `ortyard up` does, after that has fetched it if need be."""
    with farm("--no-worker"):
        fetched = [path for path in sorted(HOME.glob("programs/nats-server-*")) if os.access(path, os.X_OK)]
    return os.environ.get("ORTYARD_NATS_SERVER") or str(fetched[-1] if fetched else "nats-server")


def free_ports(count: int) -> list[int]:
    with ExitStack() as held:
        return [held.enter_context(socket.create_server(("127.0.0.1", 0))).getsockname()[1] for _ in range(count)]


def get(port: int, path: str, token: str | None = None) -> tuple[int, bytes]:
    connection = http.client.HTTPConnection("127.0.0.1", port, timeout=10)
    try:
        connection.request("GET", path, headers={"Authorization": f"Bearer {token}"} if token else {})
        response = connection.getresponse()
        return response.status, response.read()
    finally:
        connection.close()


def until(what: str, happened: Callable[[], bool]) -> None:
    deadline = time.monotonic() + 60
    while not happened():
        assert time.monotonic() < deadline, f"waited in vain until {what}"
        time.sleep(0.2)


@contextmanager
def collector() -> Iterator[tuple[int, list[bytes]]]:
    """Its port, and the OTLP traces that it has been sent."""
    bodies: list[bytes] = []

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self) -> None:
            body = self.rfile.read(int(self.headers["Content-Length"]))
            if self.path == "/v1/traces":
                bodies.append(body)
            self.send_response_only(200)
            self.send_header("Content-Length", "0")
            self.end_headers()

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield server.server_port, bodies
        server.shutdown()


def listeners(pid: int) -> set[tuple[str, int]]:
    """The TCP addresses on which a process listens, with hosts as the kernel prints them."""
    sockets = {os.path.basename(os.path.realpath(link)) for link in Path(f"/proc/{pid}/fd").iterdir()}
    rows = [line.split() for table in Path("/proc/net").glob("tcp*") for line in table.read_text().splitlines()[1:]]
    found = [row[1].split(":") for row in rows if row[3] == "0A" and f"socket:[{row[9]}]" in sockets]
    return {(host, int(port, 16)) for host, port in found}


class Services:
    """compose.yaml, moved to loopback and into a folder."""

    def __init__(self, folder: Path, collector_port: int) -> None:
        self.nats_port, self.monitor_port, self.http_port = free_ports(3)
        moves = {
            "0.0.0.0:4222": f"127.0.0.1:{self.nats_port}",
            "nats:4222": f"127.0.0.1:{self.nats_port}",
            "127.0.0.1:8222": f"127.0.0.1:{self.monitor_port}",
            "jaeger:4318": f"127.0.0.1:{collector_port}",
            "0.0.0.0": "127.0.0.1",
            "8080": str(self.http_port),
            "/etc/nats": str(folder),
            "/data": str(folder / "data"),
        }
        for old in moves:
            assert old in TEXT, f"compose.yaml no longer has {old}"
        moved = re.sub("|".join(map(re.escape, moves)), lambda found: moves[found[0]], TEXT)
        file = yaml.safe_load(interpolate(moved))
        self.all: dict[str, Any] = file["services"]
        for config in self.all["nats"]["configs"]:
            Path(config["target"]).write_text(file["configs"][config["source"]]["content"])
        assert self.all["nats"]["volumes"] == [f"nats:{folder / 'data'}"], "the store is not on the volume"
        self.programs = {"ortyard": str(ORTYARD), "nats-server": nats_server()}

    def settings(self, name: str) -> dict[str, str]:
        return dict(self.all[name]["environment"])

    def command(self, words: list[str]) -> Command:
        return [self.programs.get(words[0], words[0]), *words[1:]]

    def is_healthy(self, name: str) -> bool:
        kind, *words = self.all[name]["healthcheck"]["test"]
        assert kind == "CMD"
        return attempt(self.command(words), {**self.settings(name), "no_proxy": "127.0.0.1"}).returncode == 0

    @contextmanager
    def running(self, name: str) -> Iterator[subprocess.Popen[str]]:
        service = self.all[name]
        entrypoint = ["ortyard"] if "build" in service else []
        with started(self.command(entrypoint + service["command"]), self.settings(name)) as process:
            if entrypoint:
                ready_line(process)
            until(f"{name} is healthy", lambda: self.is_healthy(name))
            ports = {"nats": [self.nats_port, self.monitor_port], "coordinator": [self.http_port]}.get(name, [])
            assert listeners(process.pid) == {("0100007F", port) for port in ports}, f"{name} listens elsewhere"
            yield process
        assert process.returncode == 0, f"{name} ended with {process.returncode} after SIGTERM"

    def cli(self, *arguments: str | Path) -> str:
        """As `docker compose exec coordinator ortyard` would run."""
        return run([ORTYARD, *arguments], self.settings("coordinator"))


def check_logins(services: Services) -> None:
    refused = attempt([ORTYARD, "status"], {"NATS_URL": services.settings("worker")["NATS_URL"]})
    assert refused.returncode != 0, "NATS lets a client in without the token"
    assert get(services.http_port, "/readyz")[0] == 200
    assert get(services.http_port, "/v1/models")[0] == 401
    assert get(services.http_port, "/v1/models", SECRETS["ORTYARD_HTTP_TOKEN"])[0] == 200


def check_farm(services: Services, traces: list[bytes]) -> None:
    assert not services.is_healthy("nats")
    with services.running("nats"):
        server = json.loads(get(services.monitor_port, "/varz")[1])
        assert server["max_payload"] == 8 << 20 and server["jetstream"]["config"]["sync_always"]
        assert not services.is_healthy("coordinator")
        with services.running("coordinator"):
            services.cli("model", "add", MODEL_SOURCE)
            job = services.cli("submit", MODEL, SENTENCES).strip()
            check_logins(services)
            assert not services.is_healthy("worker")

    # The model and the job outlast `down` and `up`.
    with ExitStack() as running:
        for name in ("nats", "coordinator", "worker", "worker"):
            running.enter_context(services.running(name))
        assert len(json.loads(services.cli("status", "--json"))["workers"]) == 2
        assert json.loads(services.cli("job", "wait", job))["state"] == "succeeded"
        rows = services.cli("run", "--no-cache", MODEL, SENTENCES).splitlines()
        assert [len(json.loads(row)["vector"]) for row in rows] == [384] * len(SENTENCES.read_text().splitlines())
    assert any(job.encode() in body for body in traces), "the job's trace was not exported"


def main() -> None:
    check_file()
    check_with_compose()
    with tempfile.TemporaryDirectory() as folder, collector() as (port, traces):
        check_farm(Services(Path(folder), port), traces)
    print("compose: passed")


if __name__ == "__main__":
    main()
