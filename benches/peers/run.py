"""Runs ortyard and its peers in turns, checks every answer, and prints ratios. README.md has the method."""

import argparse
import os
import signal
import sys
from pathlib import Path

from installing import HERE, QUIET, python

ROWS = ["tiny", "submit", "latency", "short", "mixed", "int8-short", "int8-mixed", "memory", "slots", "start"]


def arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("rows", nargs="*", metavar="ROW", help=f"{', '.join(ROWS)} [default: all]")
    parser.add_argument("--seconds", type=int, default=4, help="measured in each turn, after a second of warm-up")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--short", type=Path, metavar="FILE", help="a text a line [default: generated]")
    parser.add_argument("--mixed", type=Path, metavar="FILE", help="a text a line [default: generated]")
    parser.add_argument("--without", action="append", default=[], choices=["infinity", "triton-stock"])
    parser.add_argument("--home", type=Path, default=HERE.parent.parent / "target/peers", help="for venvs and models")
    given = parser.parse_args()
    if unknown := set(given.rows) - set(ROWS):
        parser.error(f"no such row: {', '.join(sorted(unknown))}")
    if min(given.seconds, given.rounds) < 1:
        parser.error("--seconds and --rounds start at 1")
    given.rows, given.home = given.rows or ROWS, given.home.resolve()
    return given


if __name__ == "__main__":
    given = arguments()
    driver = python(given.home, "driver")
    # benches/ is on the path for farm.py.
    wanted = QUIET | {"PYTHONPATH": str(HERE.parent)}
    if Path(sys.executable) != driver or not wanted.items() <= os.environ.items():
        os.execve(driver, [str(driver), *sys.argv], os.environ | wanted)

    from rows import measure

    # Unwinding stops the servers.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    if failed := [row for row in given.rows if not measure(row, given)]:
        sys.exit(f"answers were wrong or missing in: {', '.join(failed)}")
