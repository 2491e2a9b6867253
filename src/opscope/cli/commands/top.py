"""Follow a running job: its memory, growth a step, top lines and current operator."""

from __future__ import annotations

import argparse
import math
import shlex
import sys
import time
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from opscope.common.errors import OpscopeError
from opscope.common.text import printable

if TYPE_CHECKING:
    from rich.console import RenderableType

    from opscope.analysis.status import JobStatus
    from opscope.log.reader.follow import JobFollower

# Seconds to wait: for `opscope run` to make the folder, for its program to import torch, and for
# a job that is not known to have ended to start another process.
_FOLDER_WAIT, _PROCESS_WAIT, _NEXT_PROCESS_WAIT = 1.5, 30.0, 5.0
_GLANCE = 0.1


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("path", metavar="PATH", help="a recording, or the folder of one process in it")
    add("--once", action="store_true", help="print one frame and exit")
    add("--interval", type=float, default=1.0, metavar="SECONDS", help="between frames (1)")


def run(args: argparse.Namespace) -> int:
    from rich.live import Live

    from opscope.report.console import open_console, text
    from opscope.report.top import render_frame

    if not (args.interval > 0 and math.isfinite(args.interval)):
        raise OpscopeError("--interval must be a positive number of seconds, such as 0.5")
    job, console = _open(args.path), open_console()
    statuses = _follow(job, args.interval)
    status = next(statuses)

    def frame(status: JobStatus, height: int | None = None) -> RenderableType:
        size = console.width, height
        return render_frame(args.path, status, time.time_ns(), size, console.encoding)

    if args.once or not job.running:
        console.print(frame(status))
    elif sys.stdout.isatty() and not console.is_dumb_terminal:
        try:
            with Live(console=console, screen=True, auto_refresh=False) as live:
                live.update(frame(status, console.height), refresh=True)
                for status in statuses:
                    live.update(frame(status, console.height), refresh=True)
        finally:
            console.print(frame(status, console.height))
    else:
        console.print(frame(status))
        for status in statuses:
            console.print(text(""), frame(status))
    if not job.running:
        command = text(f"opscope report {shlex.quote(args.path)}", "bold")
        console.print(text("").append("\nNext: ").append_text(command), soft_wrap=True)
    return 0


def _open(name: str) -> JobFollower:
    from opscope.log import contract
    from opscope.log.reader import detect
    from opscope.log.reader.folder import check_version, read_json
    from opscope.log.reader.follow import JobFollower

    path = Path(name)
    _wait(lambda: path.is_file() or (path.is_dir() and any(path.iterdir())), _FOLDER_WAIT)
    if not path.exists():
        raise OpscopeError(f"{name} does not exist: give the folder that `opscope run` writes to")
    if not detect(path):
        raise OpscopeError(
            f"{name} is not a recording: give the folder that `opscope run` writes to, or use"
            " `opscope report` for another profiler's file"
        )
    job = JobFollower(path)
    if not job.folders() and not job.command_ended():
        print(f"opscope: waiting for {printable(name)} to get a process", file=sys.stderr)
        _wait(lambda: bool(job.folders()) or job.command_ended(), _PROCESS_WAIT)
    if (path / contract.HEADER).is_file():
        check_version(read_json(path / contract.HEADER), path)
    if not job.folders():
        raise OpscopeError(f"{name} holds no events: try again once its program has imported torch")
    return job


def _wait(condition: Callable[[], bool], seconds: float) -> None:
    deadline = time.monotonic() + seconds
    while not condition() and (left := deadline - time.monotonic()) > 0:
        time.sleep(min(_GLANCE, left))


def _follow(job: JobFollower, interval: float) -> Iterator[JobStatus]:
    from opscope.analysis.status import ProcessStatus, job_status, process_status

    statuses: dict[str, ProcessStatus] = {}
    while True:
        for trace in job.poll():
            statuses[trace.path] = process_status(trace)
        if not statuses:
            raise OpscopeError(job.problems[0])
        for path, each in statuses.items():
            each.process.rank = job.ranks.get(path)
        status = job_status(statuses.values())
        left_out = [f"A process is left out: {problem}." for problem in job.problems]
        yield replace(status, caveats=status.caveats + left_out)
        if job.running:
            time.sleep(interval)
            continue
        _wait(lambda: job.has_new_process() or job.command_ended(), _NEXT_PROCESS_WAIT)
        if not job.has_new_process():
            return
