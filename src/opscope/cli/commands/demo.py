"""Record a small built-in training run that leaks, and show what holds the memory."""

from __future__ import annotations

import argparse
import shutil
import sys
import tempfile
from pathlib import Path

from opscope.cli.commands import run as run_command
from opscope.common.text import printable


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "-o", "--output", metavar="DIR", help="a new or empty folder (default: a temporary one)"
    )


def run(args: argparse.Namespace) -> int:
    from opscope.capture.engine import require_torch

    require_torch()
    # A file inside an installed package would not count as the user's. The folder is left in
    # place, for the commands that the summary suggests.
    folder = Path(tempfile.mkdtemp(prefix="opscope-demo-"))
    script = shutil.copyfile(Path(__file__).parents[1] / "demo_program.py", folder / "train.py")
    print(f"$ opscope run {printable(str(script))}", file=sys.stderr, flush=True)
    parser = argparse.ArgumentParser()
    run_command.add_arguments(parser)
    output = args.output or folder / "demo.opscope"
    return run_command.run(parser.parse_args([f"--output={output}", str(script)]))
