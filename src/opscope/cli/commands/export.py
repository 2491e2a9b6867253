"""Write a trace for Perfetto, PyTorch's memory viewer or MindStudio Insight, or as Parquet."""

from __future__ import annotations

import argparse
import sys
from typing import TYPE_CHECKING

from opscope.cli.progress import progress
from opscope.common.errors import OpscopeError
from opscope.common.text import printable
from opscope.log.settings import parse_steps

if TYPE_CHECKING:
    from opscope.formats.export.common import Export

_NEXT_STEPS = {
    "perfetto": "open it at https://ui.perfetto.dev",
    "snapshot": "open it at https://pytorch.org/memory_viz",
    "memscope": "open it in MindStudio Insight",
    "parquet": "it has one file a table",
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("path", metavar="PATH")
    parser.add_argument("--to", required=True, choices=list(_NEXT_STEPS), help="the format")
    parser.add_argument(
        "-o", "--output", required=True, metavar="OUT", help="the file; for parquet, a folder"
    )
    parser.add_argument("--steps", metavar="FIRST[-LAST]", help="only these steps, such as 10-12")


def run(args: argparse.Namespace) -> int:
    from opscope.formats.export.output import destination, write_export

    path = destination(args.path, args.to, args.output)
    with progress(f"Exporting {args.path}"):
        export = _prepare(args.path, args.to, args.steps)
        write_export(export, args.to, path)
    for line in (f"Wrote {path}: {_NEXT_STEPS[args.to]}", *export.notes):
        print(printable(line), file=sys.stderr)
    return 0


def _prepare(path: str, to: str, steps: str | None) -> Export:
    """The trace, with the results that the format has a place for."""
    import msgspec

    from opscope.analysis.summary import summarise
    from opscope.analysis.timeline import allocated, device_names, reported, reserved
    from opscope.api.config import load_options
    from opscope.api.loading import load_trace
    from opscope.api.tables import tables_of
    from opscope.formats.export.common import Export, Memory
    from opscope.trace.window import cut, times_of_steps

    numbers = _one_range(steps) if steps else None
    trace = whole = load_trace(path, fold=bool(numbers) or to == "parquet")
    if numbers:
        times = times_of_steps(whole, numbers)
        if any(process.folded for process in whole.processes):
            whole = load_trace(path, fold=True, detail=[times])
        trace = cut(whole, *times)
    source = tables_of(trace)
    notes = [] if trace.complete else ["The input is incomplete, and so is this."]
    export = Export(source.trace, notes=notes, batches=source.batches)
    for name in device_names(trace) if to != "parquet" else []:
        curves = allocated(trace, name), reserved(trace, name), reported(trace, name, "driver")
        export.memory[name] = Memory(*curves)
    if to == "perfetto":
        export.findings = msgspec.to_builtins(
            summarise(whole, load_options()).findings, enc_hook=str
        )
        for finding in export.findings if numbers else ():
            finding["blocks"] = []  # they are rows of the whole trace
    return export


def _one_range(steps: str) -> range:
    ranges = parse_steps(steps)
    if len(ranges) > 1:
        raise OpscopeError(f"--steps cannot take {steps!r} here: give one range, such as 10-12")
    return ranges[0]
