"""Compare two runs, or two steps of one."""

from __future__ import annotations

import argparse
import re

from opscope.cli.outputs import check_output, open_output
from opscope.cli.progress import progress
from opscope.common.errors import OpscopeError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("a", metavar="A", help="the base: a recording, or a file that another profiler wrote")
    add("b", metavar="B", nargs="?", help="what to compare with it (with --steps, A by default)")
    add("--steps", metavar="M,N", help="compare step M of A with step N of B")
    add("--rank", metavar="N", type=int, help="compare this rank alone (default: the whole job)")
    add("--exact", action="store_true", help="name the first value that differs in any bit")
    add("--fail-on", choices=["divergence"], help="exit 1 if the values differ")
    add("--json", action="store_true", help="print the whole comparison as JSON")
    add("--html", metavar="FILE", help="also write an interactive page, as one offline file")
    add("--csv", metavar="FILE", help="also write every row of the alignment")
    add("--full", action="store_true", help="show every row that changed")
    add("--no-source", dest="source", action="store_false", help="show and embed no source lines")


def run(args: argparse.Namespace) -> int:
    from opscope.api.comparing import compare_paths
    from opscope.report.diff import print_diff, write_csv

    steps = _steps(args.steps)
    if not args.b and not steps:
        raise OpscopeError("nothing to compare with: give a second run, or --steps M,N")
    for flag, file in (("--html", args.html), ("--csv", args.csv)):
        check_output(flag, file, args.a, args.b or args.a)
    with progress(f"Comparing {args.a}"):
        diff, aligned, curves = compare_paths(
            args.a, args.b or args.a, steps, args.rank, args.exact
        )
        if (args.exact or args.fail_on) and not (diff.values and diff.values.compared):
            raise OpscopeError(
                "the two have no values to compare: record both with `opscope run --values`"
            )
        if args.html:
            from opscope.report.html.diff import render_diff_page

            with open_output(args.html) as stream:
                stream.write(render_diff_page(diff, curves, args.source))
        if args.csv:
            if not aligned:
                raise OpscopeError("the two have no sequence in common to align: leave out --csv")
            with open_output(args.csv) as stream:
                write_csv(aligned, stream)
    if args.json:
        from opscope.report.json import to_json

        print(to_json(diff))
    else:
        from opscope.report.console import open_console

        print_diff(diff, open_console(), args.full, args.source)
    return 1 if args.fail_on and diff.divergence else 0


def _steps(text: str | None) -> tuple[int, int] | None:
    if text is None:
        return None
    match = re.fullmatch(r"\s*(\d{1,18})\s*(?:,\s*(\d{1,18})\s*)?", text)
    if not match:
        raise OpscopeError(f"--steps cannot read {text!r}: give two step numbers, such as 3,7")
    return int(match[1]), int(match[2] or match[1])
