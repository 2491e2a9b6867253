"""Write a trace for Perfetto, PyTorch's memory viewer or MindStudio Insight, or as Parquet."""

from __future__ import annotations

import argparse
import sys
from typing import TYPE_CHECKING

from opscope.cli.progress import progress
from opscope.common.text import printable

if TYPE_CHECKING:
    from opscope.formats.export import Job
    from opscope.trace.model import Trace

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


def run(args: argparse.Namespace) -> int:
    from opscope.api.loading import load_trace
    from opscope.formats.export import destination, export

    path = destination(args.path, args.to, args.output)
    with progress(f"Exporting {args.path}"):
        job = _job(load_trace(args.path), args.to)
        export(job, args.to, path)
    for line in (f"Wrote {path}: {_NEXT_STEPS[args.to]}", *job.notes):
        print(printable(line), file=sys.stderr)
    return 0


def _job(trace: Trace, to: str) -> Job:
    """The trace, with the results that the format has a place for."""
    import msgspec

    from opscope.analysis.summary import summarise
    from opscope.analysis.timeline import allocated, device_names, reported, reserved
    from opscope.api.config import load_options
    from opscope.formats.export import Job, Memory

    job = Job(trace, notes=[] if trace.complete else ["The input is incomplete, and so is this."])
    for name in device_names(trace) if to != "parquet" else []:
        curves = allocated(trace, name), reserved(trace, name), reported(trace, name, "driver")
        job.memory[name] = Memory(*curves)
    if to == "perfetto":
        job.findings = msgspec.to_builtins(summarise(trace, load_options()).findings, enc_hook=str)
    return job
