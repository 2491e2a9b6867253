"""Join the recordings that the hosts of one job made apart."""

from __future__ import annotations

import argparse
import shlex

from opscope.common.text import printable
from opscope.common.units import counted


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("paths", metavar="PATH", nargs="+", help="a host's recording")
    parser.add_argument(
        "-o", "--output", metavar="DIR", required=True, help="a new or empty folder"
    )


def run(args: argparse.Namespace) -> int:
    from opscope.log.reader.gather import gather

    count = gather(args.paths, args.output)
    command = f"opscope report {shlex.quote(args.output)}"
    print(f"Merged {counted(count, 'process')}.\nNext: {printable(command)}")
    return 0
