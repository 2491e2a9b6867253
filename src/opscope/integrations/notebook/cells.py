"""Run a notebook's cell under a recording, and show its report."""

from __future__ import annotations

import argparse
import ast
import contextlib
import keyword
import linecache
import shlex
import shutil
import sys
import tempfile
import weakref
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NoReturn

from IPython.core.error import UsageError
from IPython.display import display

from opscope.api.loading import load_trace
from opscope.api.recording import record
from opscope.api.results import Trace
from opscope.common.errors import OpscopeError
from opscope.common.text import printable
from opscope.log.settings import add_flags, given_options
from opscope.trace import model
from opscope.trace.table import Pool


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise UsageError(f"{message} (see `opscope run --help`)")


def record_cell(shell: Any, line: str, cell: str) -> Any:
    """Gives the value of the cell's last expression."""
    __tracebackhide__ = True
    args, run = _parse(line), _compile(shell, line, cell)
    with contextlib.ExitStack() as stack:
        path = stack.enter_context(_reported(shell, args))
        try:
            stack.enter_context(record(path, **given_options(args)))
        except OpscopeError as error:
            raise UsageError(printable(str(error))) from None
        return run()


def _parse(line: str) -> argparse.Namespace:
    parser = _Parser(prog="%%opscope", add_help=False, allow_abbrev=False)
    add_flags(parser)
    parser.add_argument("--var", default="opscope_trace")
    parser.add_argument("code", nargs="*")
    try:
        args = parser.parse_args(shlex.split(line, comments=True))
    except ValueError as error:
        raise UsageError(f"cannot read the options: {error}") from None
    if args.code:
        raise UsageError("%%opscope takes only options: put the code on the lines below it")
    if not args.var.isidentifier() or keyword.iskeyword(args.var):
        raise UsageError(f"--var takes the name of a variable, not {args.var!r}")
    return args


def _compile(shell: Any, line: str, cell: str) -> Callable[[], Any]:
    """The code's name and line numbers are those that the notebook shows."""
    __tracebackhide__ = True
    name = _name_of_running_cell(shell)
    _remember(name, f"%%opscope {line}\n{cell}".splitlines(keepends=True))
    blank_lines = cell[: len(cell) - len(cell.lstrip())].count("\n")  # IPython strips them
    source = "\n" * (1 + blank_lines) + shell.transform_cell(cell)
    tree = shell.transform_ast(shell.compile.ast_parse(source, name))
    last = None
    if tree.body and isinstance(tree.body[-1], ast.Expr) and not cell.rstrip().endswith(";"):
        last = shell.compile(ast.Expression(tree.body.pop().value), name, "eval")
    body = shell.compile(tree, name, "exec")

    def run() -> Any:
        __tracebackhide__ = True
        exec(body, shell.user_global_ns, shell.user_ns)
        return eval(last, shell.user_global_ns, shell.user_ns) if last else None

    return run


def _name_of_running_cell(shell: Any) -> str:
    # IPython's versions differ in whether `execution_count` is already that of the next cell.
    running = shell.displayhook.exec_result
    name = f"In[{(running and running.execution_count) or shell.execution_count}]"
    while name in linecache.cache:  # cells that are kept out of the history share a number
        name += "'"
    return name


def _remember(name: str, lines: list[str]) -> None:
    linecache.cache[name] = (sum(map(len, lines)), None, lines, name)


@contextlib.contextmanager
def _reported(shell: Any, args: argparse.Namespace) -> Iterator[Path]:
    """Gives the folder to record to. However the body ends, the report of that folder follows."""
    __tracebackhide__ = True
    scratch = None if args.output else tempfile.mkdtemp(prefix="opscope-")
    # Absolute, as the cell may change the working folder.
    path = Path(args.output or Path(scratch or "", "cell.opscope")).absolute()
    earlier, trace = set(path.glob("*")), None
    try:
        yield path
    finally:
        try:
            if set(path.glob("*")) - earlier:
                trace = shell.user_ns[args.var] = Trace(_with_cell_names(load_trace(path), shell))
                if not args.quiet:
                    display(trace.report())
        except Exception as error:  # it must not take the place of the cell's own
            cause = str(error) if isinstance(error, OpscopeError) else repr(error)
            print(f"opscope: no report: {printable(cause)}", file=sys.stderr)
        finally:
            if scratch and trace:
                weakref.finalize(trace, shutil.rmtree, scratch, ignore_errors=True)
            elif scratch:
                shutil.rmtree(scratch, ignore_errors=True)


def _with_cell_names(trace: model.Trace, shell: Any) -> model.Trace:
    """Code from other cells runs under made-up file names. Call those `In[N]` too."""
    names = {}
    for file in {frame.file for site in trace.sites for frame in (*site.stack, *site.call_path)}:
        if label := shell.compile.format_code_name(file):
            names[file] = label[1]
            if label[1] not in linecache.cache:
                _remember(label[1], linecache.getlines(file))

    def renamed(value: Any) -> Any:
        if isinstance(value, dict):
            return {key: renamed(item) for key, item in value.items()}
        if isinstance(value, (list, tuple)):
            return getattr(value, "_make", type(value))(map(renamed, value))
        return names.get(value, value) if isinstance(value, str) else value

    trace.sites, trace.notes = Pool(*map(renamed, trace.sites)), renamed(trace.notes)
    return trace
