"""A sign of life during a long read."""

from __future__ import annotations

import contextlib
import sys
import threading
from collections.abc import Iterator

from opscope.common.text import printable

_QUIET_SECONDS = 1.0


@contextlib.contextmanager
def progress(doing: str) -> Iterator[None]:
    """On a terminal, show how long the work has taken, once that is long enough to wonder."""
    if not sys.stderr.isatty():
        yield
        return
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
