"""Run a command at one size under `opscope run`, and end it once its steps repeat."""

from __future__ import annotations

import contextlib
import os
import signal
import subprocess
import sys
import time
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import psutil

from opscope.analysis.steps import main_steps
from opscope.api.loading import load_trace
from opscope.common.errors import OpscopeError
from opscope.log.notes.program import OptimizerMade
from opscope.trace.model import Trace
from opscope.trace.notes import notes_of

PLACEHOLDER = "{}"
_STEPS = 5  # the first two fill the optimizer's state, and the rest show any growth
# A loop that steps no optimizer may only come before training: it gets time to end, and much
# more if it runs no model, or if an optimizer is waiting, as during a first evaluation.
_LOOP_SECONDS, _PREPARATION_SECONDS = 15, 600
_MOST_MICRO_BATCHES = 256
_GLANCE_SECONDS = 0.25
_ERROR_BYTES = 4000


class Failure(NamedTuple):
    status: int
    output: str  # the end of what the program printed
    out_of_memory: bool


def run_trial(command: Sequence[str], size: int, scratch: Path) -> Trace | Failure:
    recording, output = scratch / f"{size}.opscope", scratch / f"{size}.txt"
    words = [word.replace(PLACEHOLDER, str(size)) for word in command]
    with open(output, "wb") as stream:
        # In a session of its own, Ctrl-C does not make a trainer save over a real checkpoint.
        child = subprocess.Popen(
            [sys.executable, "-m", "opscope", "run", "-q", "-o", str(recording), "--", *words],
            stdin=subprocess.DEVNULL,
            stdout=stream,
            stderr=stream,
            start_new_session=True,
        )
    try:
        status = _wait(child, recording)
    finally:
        _kill(child)
    if not status:
        return load_trace(recording)
    with open(output, "rb") as printed:
        printed.seek(max(output.stat().st_size - _ERROR_BYTES, 0))
        text = printed.read().decode(errors="replace")
    trace = _so_far(recording)
    starved = status == 128 + signal.SIGKILL or bool(trace and len(trace.ooms))
    return Failure(status, text, starved)


def _wait(child: subprocess.Popen[bytes], recording: Path) -> int | None:
    """The exit status, or None once enough has been recorded."""
    pause, loop_began = _GLANCE_SECONDS, None
    while True:
        with contextlib.suppress(subprocess.TimeoutExpired):
            return child.wait(pause)
        began = time.monotonic()
        trace = _so_far(recording)
        pause = max(_GLANCE_SECONDS, 4 * (time.monotonic() - began))
        if not trace or not (counts := _marked_steps(trace)):
            continue
        if min(counts) >= _STEPS:
            # A short program ends by itself, and then what follows its steps is counted too.
            with contextlib.suppress(subprocess.TimeoutExpired):
                return child.wait(_seconds_for(trace, steps=10) + 1)
            return None
        trains = any(site.node for site in trace.sites)
        if len(main_steps(trace)) >= (_MOST_MICRO_BATCHES if trains else _STEPS):
            loop_began = loop_began or began
            has_model = trains or any(site.module for site in trace.sites)
            is_the_job = has_model and not notes_of(trace, OptimizerMade)
            if began - loop_began > (_LOOP_SECONDS if is_the_job else _PREPARATION_SECONDS):
                return None


def _so_far(recording: Path) -> Trace | None:
    try:
        return load_trace(recording)
    except (OpscopeError, OSError):  # it has not imported torch yet
        return None


def _marked_steps(trace: Trace) -> list[int]:
    """For each rank, how many steps its optimizer or its own calls have ended."""
    counts = np.bincount(trace.steps.process, minlength=len(trace.processes))
    ranks: dict[int | None, int] = {}
    for process, count in zip(trace.processes, counts.tolist(), strict=True):
        marked = count if process.step_source != "loop" else 0
        ranks[process.rank] = max(ranks.get(process.rank, 0), marked)
    return [count for rank, count in ranks.items() if rank is not None or len(ranks) == 1]


def _seconds_for(trace: Trace, steps: int) -> float:
    """At the latest step's pace, but no more than a few seconds."""
    done = main_steps(trace)
    return min(steps * float(done.end_ns[-1] - done.begin_ns[-1]) / 1e9, 2.0)


def _kill(child: subprocess.Popen[bytes]) -> None:
    """SIGKILL, which the log survives. A launcher's ranks have sessions of their own."""
    started = []
    if child.poll() is None:
        with contextlib.suppress(psutil.Error):
            started = psutil.Process(child.pid).children(recursive=True)
    with contextlib.suppress(ProcessLookupError):
        os.killpg(child.pid, signal.SIGKILL)
    for process in started:
        with contextlib.suppress(psutil.Error):
            process.kill()
    child.wait()
    psutil.wait_procs(started, timeout=1)  # a device is free only once they are gone
