"""Drive opscope as a user would."""

import contextlib
import io
import json
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest

from opscope.cli.main import main

SHARED = Path(__file__).parents[2] / "shared"
needs_shared = pytest.mark.skipif(not SHARED.is_dir(), reason="../shared is not here")


def python(*args, status=0, timeout=240, **kwargs):
    """Run a new interpreter. `status=None` accepts any exit status."""
    command = [sys.executable, *map(str, args)]
    done = subprocess.run(command, capture_output=True, text=True, timeout=timeout, **kwargs)
    assert status in (None, done.returncode), f"exit {done.returncode}\n{done.stderr}"
    return done


def cli(*args, **kwargs):
    return python("-m", "opscope", *args, **kwargs)


def cli_here(*args, status=0, cwd="."):
    """Like `cli`, in this process: for the commands that only read, it saves starting Python."""
    stdout, stderr = io.StringIO(), io.StringIO()
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(cwd)
        with contextlib.redirect_stdout(stdout), contextlib.redirect_stderr(stderr):
            code = main(list(map(str, args)))
    assert status in (None, code), f"exit {code}\n{stderr.getvalue()}"
    return subprocess.CompletedProcess(args, code, stdout.getvalue(), stderr.getvalue())


def report(path, *args, **kwargs):
    return json.loads(cli("report", path, "--json", *args, **kwargs).stdout)


def write_program(folder, source, name="program.py"):
    script = Path(folder, name)
    script.write_text(textwrap.dedent(source).lstrip("\n"))
    return script


def run_program(folder, source, *options, **kwargs):
    """`opscope run` on `source`. Gives the recording's path and the finished process."""
    recording = Path(folder, "run.opscope")
    done = cli("run", "-o", recording, *options, write_program(folder, source), **kwargs)
    return recording, done


def line_of(source, text):
    """The number of the one line of `source`, as `write_program` saves it, that has `text`."""
    lines = textwrap.dedent(source).lstrip("\n").splitlines()
    (number,) = [number for number, line in enumerate(lines, 1) if text in line]
    return number
