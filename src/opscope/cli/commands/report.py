"""Explain a recording, or a file that another profiler wrote."""

from __future__ import annotations

import argparse
import sys

from opscope._errors import OpscopeError
from opscope._text import printable
from opscope.cli.reporting import add_threshold_arguments, options_from, progress


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("path", metavar="PATH")
    add("--json", action="store_true", help="print the whole report as JSON")
    add("--html", metavar="FILE", help="also write an interactive page, as one offline file")
    add("--full", action="store_true", help="show every finding and row, and library lines")
    add(
        "--fail-on",
        metavar="KIND,...",
        help="exit 1 on a finding of these kinds, or of a severity such as `warning` or worse",
    )
    add("--scheduler", metavar="ADDRESS", help="analyse the ranks on this Dask cluster")
    add_threshold_arguments(parser)


def run(args: argparse.Namespace) -> int:
    from opscope._reporting import report_path

    failing, options = _failing(args.fail_on), options_from(args)
    with progress(f"Analysing {args.path}"):
        if args.html:
            from opscope.cli.pages import write_report_page

            report = write_report_page(args.path, options, args.html, args.scheduler)
        else:
            report = report_path(args.path, options, args.scheduler)
    if args.json:
        from opscope.report.json import to_json

        print(to_json(report))
    else:
        from opscope.report.console import open_console
        from opscope.report.terminal import print_report

        print_report(report, open_console(), args.full, args.html)
    for kind in sorted(failing & set(report.not_analysed)):
        why = printable(report.not_analysed[kind])
        print(f"opscope: --fail-on could not look for {kind}: {why}", file=sys.stderr)
    return int(any({finding.kind, finding.severity} & failing for finding in report.findings))


def _failing(text: str | None) -> set[str]:
    from opscope.analysis.results import KINDS, SEVERITIES

    names = {name.strip() for name in text.split(",")} if text else set()
    for name in sorted(names):
        if name in SEVERITIES:
            names.update(SEVERITIES[: SEVERITIES.index(name)])
        elif name not in KINDS:
            known = ", ".join((*KINDS, *SEVERITIES))
            raise OpscopeError(f"--fail-on has no kind {name!r}: choose from {known}")
    return names
