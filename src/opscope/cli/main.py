"""Parse the command line, and turn expected errors into one line and an exit code."""

from __future__ import annotations

import argparse
import os
import signal
import sys
from collections.abc import Sequence
from importlib import import_module
from typing import NoReturn

import opscope
from opscope.common.errors import OpscopeError
from opscope.common.text import printable

_COMMANDS = (
    "run",
    "attach",
    "report",
    "diff",
    "fit",
    "sql",
    "export",
    "top",
    "merge",
    "doctor",
    "demo",
)
_BAD_INPUT = 2


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        if message.startswith("unrecognized") and "{}" in message:  # the options of fit's command
            raise OpscopeError(f"{message}; put -- before the command")
        raise OpscopeError(f"{message} (see `{self.prog} --help`)")


def _parser(chosen: Sequence[str]) -> argparse.ArgumentParser:
    """Only the chosen command adds its arguments, since `report` imports the analyses to do so."""
    parser = _Parser(prog="opscope", description=opscope.__doc__)
    parser.add_argument("--version", action="version", version=f"opscope {opscope.__version__}")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    for name in _COMMANDS:
        module = import_module(f"opscope.cli.commands.{name}")
        summary = (module.__doc__ or "").partition("\n")[0]
        command = commands.add_parser(name, help=summary, description=summary, allow_abbrev=False)
        if name in chosen:
            module.add_arguments(command)
        command.set_defaults(run=module.run)
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    try:
        argv = sys.argv[1:] if argv is None else argv
        args = _parser(argv[:1]).parse_args(argv)
        status: int = args.run(args)
        sys.stdout.flush()
        return status
    except BrokenPipeError:  # as in `opscope report ... | head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 128 + signal.SIGPIPE
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
    except (OpscopeError, OSError) as error:
        print(f"opscope: {printable(str(error))}", file=sys.stderr)
        return _BAD_INPUT
    except _out_of_memory_errors():
        pass  # leaving the handler frees what the exception's frames hold
    print(
        "opscope: out of memory: use a larger machine, or record less with --max-size or --steps",
        file=sys.stderr,
    )
    return _BAD_INPUT


def _out_of_memory_errors() -> tuple[type[Exception], ...]:
    duckdb = sys.modules.get("duckdb")
    return (MemoryError, duckdb.OutOfMemoryException) if duckdb else (MemoryError,)
