"""Drive opscope as a user would."""

import json
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest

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
