"""Explain a recording, or a file that another profiler wrote."""

from __future__ import annotations

import argparse
import sys
from typing import TYPE_CHECKING

from opscope.cli.outputs import check_output, open_output
from opscope.cli.progress import progress
from opscope.common.errors import OpscopeError
from opscope.common.text import printable
from opscope.common.units import format_bytes

if TYPE_CHECKING:
    from opscope.analysis.results import Report


def add_arguments(parser: argparse.ArgumentParser) -> None:
    from opscope.analysis.passes import THRESHOLDS

    add = parser.add_argument
    add("path", metavar="PATH", help="a recording, or a file or folder of another profiler")
    add("--json", action="store_true", help="print the whole report as JSON")
    add("--html", metavar="FILE", help="also write an interactive page, as one offline file")
    add("--full", action="store_true", help="show every finding and row, and library lines")
    add("--no-source", dest="source", action="store_false", help="show and embed no source lines")
    add(
        "--fail-on",
        metavar="KIND,...",
        help="exit 1 on a finding of these kinds, or of a severity such as `warning` or worse",
    )
    add("--what-if", action="store_true", help="show the changes that would lower the peak most")
    add("--scheduler", metavar="ADDRESS", help="analyse the ranks on this Dask cluster")
    group = parser.add_argument_group("thresholds, also keys of [tool.opscope] in pyproject.toml")
    for name, field in THRESHOLDS.items():
        (about,) = field.type.__metadata__
        default = (
            format_bytes(field.default)
            if about.title == "SIZE" and field.default
            else field.default
        )
        group.add_argument(
            f"--{name.replace('_', '-')}",
            metavar=about.title,
            help=f"{about.description} ({default})" if default else about.description,
            type=(lambda text: text.split(",")) if "," in about.title else str,
        )


def run(args: argparse.Namespace) -> int:
    from opscope.api.config import load_options
    from opscope.api.jobs import open_path
    from opscope.api.reporting import analyse

    failing, options = _failing(args.fail_on), load_options(**_thresholds(args))
    check_output("--html", args.html, args.path)
    with progress(f"Analysing {args.path}"):
        analysis = analyse(open_path(args.path), options, args.scheduler)
        report = analysis.report
        if args.html:
            from opscope.report.html import render_page

            with open_output(args.html) as stream:
                stream.write(render_page(report, analysis.overviews(), args.source))
    if budget := options.thresholds.get("budget"):
        report.caveats += _unmet_budget(report, budget)
    if args.json:
        from opscope.report.json import to_json

        print(to_json(report))
    else:
        from opscope.report.console import open_console
        from opscope.report.terminal import print_report

        what_if = args.what_if or bool(args.budget)
        print_report(report, open_console(), args.full, args.html, args.source, what_if)
    return _gate(report, failing)


def _unmet_budget(report: Report, budget: int) -> list[str]:
    peaks = [device.peak_allocated_bytes for device in report.devices.values()]
    if max(peaks, default=0) <= budget or any(c.cheapest_that_fits for c in report.what_if):
        return []
    return [f"No set of the changes that opscope can replay fits in {format_bytes(budget)}."]


def _gate(report: Report, failing: set[str]) -> int:
    """A match is an answer whatever else is unknown. Without one, unknown is not clean."""
    from opscope.analysis.passes import KINDS
    from opscope.report.findings import kinds_not_analysed

    unseen = [
        f"{', '.join(wanted)} ({reason})"
        for reason, kinds in kinds_not_analysed(report).items()
        if (wanted := [kind for kind in kinds if {kind, KINDS[kind]} & failing])
    ]
    matched = any({finding.kind, finding.severity} & failing for finding in report.findings)
    message = f"--fail-on could not look for {'; '.join(unseen)}"
    if not matched and failing & set(report.not_analysed):
        raise OpscopeError(message)
    if unseen:
        print(f"opscope: {printable(message)}", file=sys.stderr)
    return int(matched)


def _thresholds(args: argparse.Namespace) -> dict[str, object]:
    from opscope.analysis.passes import THRESHOLDS

    return {name: value for name in THRESHOLDS if (value := getattr(args, name))}


def _failing(text: str | None) -> set[str]:
    from opscope.analysis.passes import KINDS
    from opscope.analysis.results import SEVERITIES

    names = {name.strip() for name in text.split(",")} if text else set()
    for name in sorted(names):
        if name in SEVERITIES:
            names.update(SEVERITIES[: SEVERITIES.index(name)])
        elif name not in KINDS:
            known = ", ".join((*KINDS, *SEVERITIES))
            raise OpscopeError(f"--fail-on has no kind {name!r}: choose from {known}")
    return names
