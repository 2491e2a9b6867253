"""Record a running program for a while, and explain its memory."""

from __future__ import annotations

import argparse
import contextlib
import fcntl
import json
import math
import os
import sys
import tempfile
import time
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Any

from opscope.cli.progress import progress
from opscope.common.errors import OpscopeError
from opscope.common.text import printable
from opscope.common.units import counted
from opscope.log import contract
from opscope.log.settings import LEVELS, Settings, create_recording

if TYPE_CHECKING:
    from opscope.cli.target import Target

_DEFAULT_SECONDS = 10.0
_POLL_SECONDS = 0.02
_ANSWER_SECONDS = 120  # for a process to start, or to stop
_LATE_RANK_SECONDS = 2  # for which the others may go on, once one process has its steps
_UNDER_WAY = ("starting", "recording")

# Runs on a new thread of the target. Only the first to create the process's file goes on.
_AGENT = """
import json, os
def main(request):
    try:
        file = os.path.join(request["folder"], str(os.getpid()))
        open(file, "x").close()
    except OSError:
        return
    try:
        exec(request["import"], {})
        from opscope.capture.attached import serve
        serve(request)
    except Exception as error:
        if os.path.exists(file):
            with open(file, "w") as stream:
                json.dump({"state": "failed", "cause": str(error)}, stream)
"""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = f"It records for {_DEFAULT_SECONDS:g} s by default. Ctrl-C ends it sooner."
    parser.add_argument("pid", type=int, metavar="PID", help="a Python process that uses torch")
    parser.add_argument("-o", "--output", metavar="DIR", help="a new or empty folder to record to")
    parser.add_argument("-q", "--quiet", action="store_true", help="print no report")
    length = parser.add_mutually_exclusive_group()
    length.add_argument("--duration", type=float, metavar="SECONDS", help="how long to record")
    length.add_argument(
        "--steps", type=int, metavar="N", help="record N steps of an optimizer or of opscope.step()"
    )
    parser.add_argument("--children", action="store_true", help="take its ranks and workers too")
    parser.add_argument("--level", choices=LEVELS, default="ops", help="memory: allocations only")


def run(args: argparse.Namespace) -> int:
    from opscope.api.config import load_options
    from opscope.api.reporting import report_path
    from opscope.report.console import open_console
    from opscope.report.terminal import print_report

    if sys.platform != "linux":
        raise OpscopeError("attaching works only on Linux: use opscope run")
    if args.duration is not None and not args.duration >= 0:
        raise OpscopeError("--duration must be a number of seconds, 0 or more")
    if args.steps is not None and args.steps < 1:
        raise OpscopeError("--steps must be 1 or more")
    options, targets = load_options(), _targets(args.pid, args.children)
    path = args.output or f"attach-{args.pid}-{time.strftime('%Y%m%d-%H%M%S')}.opscope"
    built: set[tuple[str, str | None]] = set()
    with progress("Building the engine for the program's Python and torch"):
        for target in targets:
            target.prepare(built)

    settings = Settings(create_recording(path), level=args.level, engine="native")
    os.chmod(settings.path, 0o700)
    os.chown(settings.path, *targets[0].owner)
    try:
        targets[0].check_can_write(settings.path)
        _record(targets, settings, args)
    finally:
        if os.listdir(settings.path) == [contract.HEADER]:  # so that the folder can be used again
            os.remove(Path(settings.path, contract.HEADER))
        is_empty = not os.listdir(settings.path)
        if is_empty and not args.output:
            os.rmdir(settings.path)
    if is_empty:
        raise OpscopeError(f"nothing was recorded: process {args.pid} ended, or you interrupted")
    if not args.quiet:
        with progress(f"Analysing {path}"):
            report = report_path(path, options)
        print_report(report, open_console(sys.stdout))
    return 0


def _targets(pid: int, children: bool) -> list[Target]:
    from opscope.cli.target import Target

    if not 0 < pid < 2**31:
        raise OpscopeError(f"there is no process {pid}: find yours with ps")
    first, others = Target(pid), []
    for child in first.process.children(recursive=True):
        with contextlib.suppress(OpscopeError):  # it has just ended, or is not the user's
            others.append(Target(child.pid))
    others = [each for each in others if each.has_torch and each.owner == first.owner]
    targets = ([first] if first.has_torch else []) + (others if children else [])
    if not targets:
        remedy = "add --children" if others else "give the pid of a Python program that uses it"
        raise OpscopeError(f"process {pid} has not imported torch: {remedy}")
    if others and not children:
        left_out = counted(len(others), "process")
        print(f"opscope: leaving out {left_out} below {pid}: add --children", file=sys.stderr)
    return targets


class _Control:
    """The folder through which the processes are told to stop: see capture/attached.py."""

    def __init__(self, folder: str) -> None:
        self.folder = Path(folder)

    def states(self) -> dict[int, dict[str, str]]:
        found = {}
        for file in self.folder.glob("[0-9]*"):
            try:
                found[int(file.name)] = json.loads(file.read_text())
            except ValueError:  # it is empty at first, and while it is being written
                found[int(file.name)] = {"state": "starting"}
        return found

    def has(self, *wanted: str) -> bool:
        """Whether a process that is still alive is in one of these states."""
        return any(s["state"] in wanted and _is_alive(pid) for pid, s in self.states().items())

    def wait_while(self, states: tuple[str, ...], seconds: float, unless: str = "") -> None:
        deadline = time.monotonic() + seconds
        while self.has(*states) and not self.has(unless) and time.monotonic() < deadline:
            time.sleep(_POLL_SECONDS)


def _is_alive(pid: int) -> bool:
    import psutil

    with contextlib.suppress(psutil.NoSuchProcess):
        return bool(psutil.Process(pid).status() != "zombie")
    return False


def _record(targets: list[Target], settings: Settings, args: argparse.Namespace) -> None:
    from opscope.capture.host import timer

    seconds = _DEFAULT_SECONDS if args.duration is None else args.duration
    owner = targets[0].owner
    # Root must not write into a folder in which another user can put links.
    own = owner[0] == os.geteuid()
    sampling = timer.sampling(settings.path) if own else contextlib.nullcontext()
    with tempfile.TemporaryDirectory(prefix="opscope-") as folder, sampling:
        control = _Control(folder)
        try:
            with open(control.folder / "lock", "x") as lock:
                os.chown(lock.name, *owner)
                os.chown(folder, *owner)
                fcntl.flock(lock, fcntl.LOCK_EX)
                request = {"folder": folder, "settings": asdict(settings), "steps": args.steps}
                _start(targets, control, request)
                with progress("Recording"):
                    control.wait_while(
                        _UNDER_WAY, math.inf if args.steps else seconds, unless="has its steps"
                    )
                    control.wait_while(_UNDER_WAY, _LATE_RANK_SECONDS if args.steps else 0)
        except KeyboardInterrupt:
            pass
        finally:
            control.wait_while(_UNDER_WAY, _ANSWER_SECONDS)


def _start(targets: list[Target], control: _Control, request: dict[str, Any]) -> None:
    """It is enough that one of them starts."""
    from opscope.cli.target import IMPORT_OPSCOPE

    failures = []
    for target in targets:
        started_ns = int((target.process.create_time() + 1) * 1e9)  # it is known to a second
        own = {**request, "import": IMPORT_OPSCOPE, "started_ns": started_ns}
        own["forked"] = target.forked_from in {each.pid for each in targets}
        answer = control.folder / str(target.pid)
        try:
            if not answer.exists():  # else it was forked by one that is recorded already
                target.start_thread(f"{_AGENT}main({own!r})", control.folder, answer.exists)
            deadline = time.monotonic() + _ANSWER_SECONDS
            while not answer.exists() and target.is_alive():
                if time.monotonic() > deadline:
                    raise OpscopeError(f"process {target.pid} does not release the GIL: try again")
                time.sleep(_POLL_SECONDS)
        except OpscopeError as error:
            failures.append(str(error))
    deadline = time.monotonic() + _ANSWER_SECONDS
    control.wait_while(("starting",), _ANSWER_SECONDS)
    for pid, each in control.states().items():
        # A file that is being rewritten reads as "starting" too.
        if each["state"] == "starting" and _is_alive(pid) and time.monotonic() >= deadline:
            failures.append(f"process {pid} has not answered in {_ANSWER_SECONDS} s: try again")
    failed = ((pid, each) for pid, each in control.states().items() if each["state"] == "failed")
    failures += [f"cannot record process {pid}: {each['cause']}" for pid, each in failed]
    if len(failures) >= len(targets):
        raise OpscopeError(failures[0])
    for failure in failures:
        print(f"opscope: {printable(failure)}", file=sys.stderr)
