"""Explain a recording, or a file that another profiler wrote."""

from __future__ import annotations

import argparse
import sys

from opscope._errors import OpscopeError
from opscope._text import printable
from opscope.cli.outputs import check_output, open_output
from opscope.cli.progress import progress

_THRESHOLDS = {
    "min_saving": ("SHARE", "leave out advice that lowers the peak by less (0.02)"),
    "idle_ops": ("N", "operators between two uses that make a block idle, as do 3 steps (3000)"),
    "leak_min_steps": ("N", "steps over which memory must pile up (4)"),
    "leak_min_bytes": ("SIZE", "the least growth a step that counts as a leak (1KiB)"),
    "leak_marks": (
        "A,B,C",
        "what is allocated between marks A and B must be free by C; or NAME[:N]",
    ),
    "pinned_view_ratio": ("N", "how many times larger than its views a storage must be (4)"),
    "pinned_view_min_bytes": ("SIZE", "the least memory that views must pin in all (1MiB)"),
    "fragmentation_min_share": ("SHARE", "the least share of reserved memory unused (0.2)"),
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("path", metavar="PATH", help="a recording, or a file or folder of another profiler")
    add("--json", action="store_true", help="print the whole report as JSON")
    add("--html", metavar="FILE", help="also write an interactive page, as one offline file")
    add("--full", action="store_true", help="show every finding and row, and library lines")
    add(
        "--fail-on",
        metavar="KIND,...",
        help="exit 1 on a finding of these kinds, or of a severity such as `warning` or worse",
    )
    add("--scheduler", metavar="ADDRESS", help="analyse the ranks on this Dask cluster")
    group = parser.add_argument_group("thresholds, also keys of [tool.opscope] in pyproject.toml")
    for name, (metavar, meaning) in _THRESHOLDS.items():
        group.add_argument(f"--{name.replace('_', '-')}", metavar=metavar, help=meaning)


def run(args: argparse.Namespace) -> int:
    from opscope._config import load_options
    from opscope._reporting import report_path

    failing, options = _failing(args.fail_on), load_options(**_thresholds(args))
    check_output("--html", args.html, args.path)
    with progress(f"Analysing {args.path}"):
        if args.html:
            from opscope._reporting.page import report_with_page

            report, page = report_with_page(args.path, options, args.scheduler)
            with open_output(args.html) as stream:
                stream.write(page)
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


def _thresholds(args: argparse.Namespace) -> dict[str, object]:
    given = {name: value for name in _THRESHOLDS if (value := getattr(args, name))}
    if "leak_marks" in given:
        given["leak_marks"] = given["leak_marks"].split(",")
    return given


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
