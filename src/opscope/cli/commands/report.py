"""Explain a recording, or a file that another profiler wrote."""

from __future__ import annotations

import argparse


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("path", metavar="PATH")
    parser.add_argument("--json", action="store_true", help="print the whole report as JSON")


def run(args: argparse.Namespace) -> int:
    from opscope._loading import load_trace
    from opscope.analysis.options import Options
    from opscope.analysis.summary import summarise
    from opscope.report.json import to_json

    print(to_json(summarise(load_trace(args.path), Options())))
    return 0
