"""Record a program, and explain its memory when it ends."""

from __future__ import annotations

import argparse
import itertools
import os
import shutil
import signal
import sys
import time
from pathlib import Path

from opscope.cli.progress import progress
from opscope.common.errors import OpscopeError
from opscope.common.text import printable
from opscope.common.units import parse_bytes
from opscope.log.settings import CHECK_RULES, ENGINES, LEVELS, Settings, create_recording


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s [options] (SCRIPT | -m MODULE | -- COMMAND) [ARG...]"
    add = parser.add_argument
    add("-o", "--output", metavar="DIR", help="a new or empty folder (default: NAME-TIME.opscope)")
    add("--level", choices=LEVELS, default="ops", help="memory: allocations only, for long jobs")
    add("--engine", choices=ENGINES, default="auto", help="auto: native if it can be compiled")
    add(
        "--max-size",
        metavar="SIZE",
        help="disk for each process; beyond it old detail goes (default: 1GiB, or 5%% of what"
        " is free if that is less)",
    )
    add("--steps", metavar="LIST", help="record operators only in these steps, such as 3,10-12")
    add("--job", metavar="ID", help="let several hosts write into one DIR")
    add("-q", "--quiet", action="store_true", help="print no summary")
    add = parser.add_argument_group("finding corruption").add_argument
    add("--check", action="store_true", help="check each operator on its real inputs")
    add("--check-rules", metavar="RULE,...", help=f"only these of: {', '.join(CHECK_RULES)}")
    add("--check-ops", metavar="GLOB,...", help="check only these operators")
    add("--check-steps", metavar="LIST", help="check only these steps")
    add("--strict", action="store_true", help="raise an exception at the faulty operator")
    add(
        "--watch",
        metavar="FIRST[:N],LAST",
        action="append",
        default=[],
        help="watch operator FIRST's outputs until operator LAST ends",
    )
    add("--watch-dump", metavar="SIZE", default=0, help="save this much of the watched contents")
    parser.add_argument("-m", dest="module", nargs=argparse.REMAINDER, help=argparse.SUPPRESS)
    parser.add_argument("program", nargs=argparse.REMAINDER, help=argparse.SUPPRESS)


def run(args: argparse.Namespace) -> int:
    from opscope.cli.launch import die_by_sigint, launch

    name, command = _command(args)
    checked = args.check or args.strict or args.check_ops or args.check_steps
    settings = Settings(
        args.output or _default_path(name, args.job),
        args.level,
        args.engine,
        max_size=parse_bytes(args.max_size) if args.max_size else None,
        steps=args.steps,
        job=args.job,
        check=split_list(args.check_rules) or list(CHECK_RULES if checked else ()),
        check_ops=split_list(args.check_ops),
        check_steps=args.check_steps,
        strict=args.strict,
        watch=args.watch,
        watch_dump=parse_bytes(args.watch_dump),
    )
    if args.engine == "native":  # asked for by name, so its absence is an error, and up front
        from opscope.capture import engine

        engine.require_torch()
        engine.load("native")
    path = settings.path
    settings.path = create_recording(path, args.job)
    status = launch(command, settings)
    interrupted = status == -signal.SIGINT
    try:
        if not args.quiet:
            _summarise(path)
    except KeyboardInterrupt:
        interrupted = True
    if interrupted:
        die_by_sigint()
    return 128 - status if status < 0 else status


def split_list(text: str | None) -> list[str]:
    return [part.strip() for part in text.split(",")] if text else []


def _command(args: argparse.Namespace) -> tuple[str, list[str]]:
    """A name for the program, and its command line."""
    program = args.program
    if args.module:
        return args.module[0], [sys.executable, "-m", *args.module, *program]
    if program[:1] == ["--"] and program[1:]:
        if not shutil.which(program[1]):
            raise OpscopeError(
                f"cannot run {program[1]}: no such command; leave out -- for a script"
            )
        return Path(program[1]).stem, program[1:]
    if not program or program == ["--"]:
        raise OpscopeError("nothing to run: give a script, -m MODULE or -- COMMAND")
    if not os.path.exists(program[0]):
        raise OpscopeError(
            f"{program[0]} does not exist: give a script, or put -- before a command"
        )
    return Path(program[0]).stem, [sys.executable, *program]


def _default_path(name: str, job: str | None) -> str:
    if job:
        return f"{job}.opscope"
    stem = f"{name}-{time.strftime('%Y%m%d-%H%M%S')}"
    paths = (f"{stem}{f'-{n}' if n else ''}.opscope" for n in itertools.count())
    return next(path for path in paths if not os.path.exists(path))


def _summarise(path: str) -> None:
    """A failure here leaves the exit status the program's."""
    try:
        from opscope.api.config import load_options
        from opscope.api.reporting import report_path
        from opscope.report.console import open_console
        from opscope.report.terminal import print_report

        with progress(f"Analysing {path}"):
            report = report_path(path, load_options())
        print_report(report, open_console(sys.stderr))
    except Exception as error:
        cause = str(error) if isinstance(error, OpscopeError) else f"no summary: {error!r}"
        print(f"opscope: {printable(cause)}", file=sys.stderr)
