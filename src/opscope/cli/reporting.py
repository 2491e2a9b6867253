"""What the commands that analyse a trace share: their options, and progress on a long read."""

from __future__ import annotations

import argparse
import contextlib
import sys
from collections.abc import Iterator
from typing import TYPE_CHECKING, TextIO

from opscope._text import printable

if TYPE_CHECKING:
    from opscope.analysis.options import Options

_THRESHOLDS = {
    "min_saving": ("SHARE", "leave out advice that lowers the peak by less (0.02)"),
    "idle_ops": ("N", "operators between two uses that make a block idle, as do 3 steps (3000)"),
    "leak_min_steps": ("N", "steps over which memory must pile up (4)"),
    "leak_min_bytes": ("SIZE", "the least growth a step that counts as a leak (1KiB)"),
    "leak_marks": (
        "A,B,C",
        "what is allocated between marks A and B must be free by C; or NAME[:N]",
    ),
    "pinned_view_ratio": ("N", "how many times larger than its views a storage must be (4)"),
    "pinned_view_min_bytes": ("SIZE", "the least memory that views must pin in all (1MiB)"),
    "fragmentation_min_share": ("SHARE", "the least share of reserved memory unused (0.2)"),
}
_QUIET_SECONDS = 1.0


def add_threshold_arguments(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("thresholds, also keys of [tool.opscope] in pyproject.toml")
    for name, (metavar, meaning) in _THRESHOLDS.items():
        group.add_argument(f"--{name.replace('_', '-')}", metavar=metavar, help=meaning)


def options_from(args: argparse.Namespace) -> Options:
    from opscope._config import load_options

    given = {name: value for name in _THRESHOLDS if (value := getattr(args, name, None))}
    if "leak_marks" in given:
        given["leak_marks"] = given["leak_marks"].split(",")
    return load_options(**given)


@contextlib.contextmanager
def progress(doing: str) -> Iterator[None]:
    """On a terminal, show how long the work has taken, once that is long enough to wonder."""
    if not sys.stderr.isatty():
        yield
        return
    import threading

    done = threading.Event()

    def tick() -> None:
        seconds = 0
        while not done.wait(_QUIET_SECONDS):
            seconds += 1
            print(f"\r{printable(doing)[:60]}... {seconds} s", end="", file=sys.stderr, flush=True)
        if seconds:
            print("\r\x1b[K", end="", file=sys.stderr, flush=True)

    ticker = threading.Thread(target=tick, daemon=True)
    ticker.start()
    try:
        yield
    finally:
        done.set()
        ticker.join()


def print_summary(path: str, stream: TextIO) -> None:
    from opscope._config import load_options
    from opscope._reporting import report_path
    from opscope.report.console import open_console
    from opscope.report.terminal import print_report

    with progress(f"Analysing {path}"):
        report = report_path(path, load_options())
    print_report(report, open_console(stream))
