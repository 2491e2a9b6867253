import contextlib
import subprocess
import sys

import pytest


@pytest.fixture(scope="module")
def start():
    """Start a program that prints a line when it is ready, and that ends when its input does."""
    with contextlib.ExitStack() as running:

        def start(*args, **options):
            command = [sys.executable, *map(str, args)]
            pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
            process = running.enter_context(
                subprocess.Popen(command, text=True, **pipes, **options)
            )
            running.callback(process.kill)
            assert process.stdout.readline() == "ready\n", process.stderr.read()
            return process

        yield start
