"""Predict the largest batch, length or other size that fits in memory."""

from __future__ import annotations

import argparse
import shutil
import signal
import sys
import tempfile
from pathlib import Path
from typing import TYPE_CHECKING

from opscope.cli.progress import progress
from opscope.common.errors import OpscopeError
from opscope.common.units import parse_bytes

if TYPE_CHECKING:
    from opscope.analysis.fit import Fit, Question
    from opscope.cli.trials import Failure
    from opscope.trace.model import Trace


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s [options] (-- COMMAND with {} for the size | RECORDING=N...)"
    add = parser.add_argument
    add("--budget", metavar="SIZE", help="the memory to fit in (default: the card's capacity)")
    add("--sizes", metavar="N,...", help="the sizes to run at (default: chosen as it goes)")
    add("--at", metavar="N,...", help="also predict the peak at these sizes")
    add("--steps", metavar="N", help="the length of the real job, to count a leak's growth")
    add("--verify", action="store_true", help="run the answer, and exit 1 if it does not fit")
    add("--json", action="store_true", help="print the answer as JSON")
    add("program", nargs="*", help=argparse.SUPPRESS)


def run(args: argparse.Namespace) -> int:
    from opscope.analysis.fit import Question
    from opscope.cli.trials import PLACEHOLDER
    from opscope.report.console import open_console
    from opscope.report.fit import print_fit
    from opscope.report.json import to_json

    question = Question(
        budget=parse_bytes(args.budget) if args.budget else None,
        at=_numbers("--at", args.at),
        steps=max(_numbers("--steps", args.steps), default=0),
    )
    if question.budget == 0:
        raise OpscopeError("--budget is 0: give the memory to fit in, such as 24GiB")
    if any(PLACEHOLDER in word for word in args.program):
        answer = _from_command(args, question)
    else:
        answer = _from_recordings(args, question)
    if args.json:
        print(to_json(answer))
    else:
        print_fit(answer, open_console())
    return int(answer.verified is False)


def _from_command(args: argparse.Namespace, question: Question) -> Fit:
    from opscope.analysis.fit import FEWEST_RUNS
    from opscope.cli.sizing import Search
    from opscope.cli.trials import run_trial

    if not shutil.which(args.program[0]):
        raise OpscopeError(
            f"cannot run {args.program[0]}: no such command; put python before a script"
        )
    sizes = _numbers("--sizes", args.sizes)
    if 0 < len(sizes) < FEWEST_RUNS:
        raise OpscopeError(f"--sizes needs {FEWEST_RUNS} different sizes or more, such as 8,16,32")
    for number in (signal.SIGTERM, signal.SIGHUP):  # so that a trial is ended then too
        signal.signal(number, lambda number, _: sys.exit(128 + number))
    with tempfile.TemporaryDirectory(prefix="opscope-fit-") as scratch:

        def trial(size: int) -> Trace | Failure:
            print(f"opscope: trying size {size}", file=sys.stderr, flush=True)
            with progress(f"Running size {size}"):
                return run_trial(args.program, size, Path(scratch))

        search = Search(trial, question)
        answer = search.at_sizes(sizes) if sizes else search.automatically()
        if args.verify:
            search.verify(answer)
    return answer


def _from_recordings(args: argparse.Namespace, question: Question) -> Fit:
    from opscope.analysis.fit import fit
    from opscope.api.loading import load_trace

    pairs = [word.rpartition("=") for word in args.program]
    if not pairs or not all(path and size.isdecimal() for path, _, size in pairs):
        raise OpscopeError(
            "nothing to vary: give -- COMMAND with {} where the size goes, or recordings with"
            " their sizes, as in small.opscope=8"
        )
    if args.verify or args.sizes:
        raise OpscopeError("--verify and --sizes run the program: give -- COMMAND, or drop them")
    paths = {_numbers(path, size)[0]: path for path, _, size in pairs}
    if len(paths) < len(pairs):
        raise OpscopeError("two recordings have the same size: give one for each size")
    with progress("Fitting"):
        return fit({size: load_trace(path) for size, path in paths.items()}, question)


def _numbers(subject: str, text: str | None) -> list[int]:
    parts = [part.strip() for part in text.split(",")] if text else []
    if not all(part.isdecimal() and len(part) < 10 and int(part) for part in parts):
        raise OpscopeError(f"{subject} cannot take {text!r}: give whole numbers from 1, as in 8,16")
    return sorted(set(map(int, parts)))
