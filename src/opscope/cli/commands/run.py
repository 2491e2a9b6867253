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
from opscope.log.settings import Settings, add_flags, create_recording, given_options


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s [options] (SCRIPT | -m MODULE | -- COMMAND) [ARG...]"
    parser.epilog = "Without -o, the recording goes to NAME-TIME.opscope."
    add_flags(parser)
    parser.add_argument(
        "--standby", action="store_true", help="record nothing until opscope attach asks"
    )
    parser.add_argument("-m", dest="module", nargs=argparse.REMAINDER, help=argparse.SUPPRESS)
    parser.add_argument("program", nargs=argparse.REMAINDER, help=argparse.SUPPRESS)


def run(args: argparse.Namespace) -> int:
    from opscope.cli.launch import die_by_sigint, launch, stand_by

    name, command = _command(args)
    if args.standby:
        if args.output or given_options(args):
            raise OpscopeError("--standby records nothing: give the options to opscope attach")
        stand_by(command)
    settings = Settings(args.output or _default_path(name, args.job), **given_options(args))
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
        if shutil.which(program[0]):
            raise OpscopeError(f"{program[0]} is a command, not a script: put -- before it")
        raise OpscopeError(f"{program[0]} does not exist: give the path of a Python script")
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
    except MemoryError:
        print(f"opscope: no memory left for the summary of {printable(path)}", file=sys.stderr)
    except Exception as error:
        cause = str(error) if isinstance(error, OpscopeError) else f"no summary: {error!r}"
        print(f"opscope: {printable(cause)}", file=sys.stderr)
