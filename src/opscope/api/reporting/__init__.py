"""From a path to its report."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Container, Iterator
from dataclasses import replace

from opscope.analysis.options import Options
from opscope.analysis.results import Report
from opscope.analysis.summary import summarise
from opscope.api.reporting.shares import open_path
from opscope.common.errors import OpscopeError
from opscope.trace.model import Trace


def report_path(
    path: str | os.PathLike[str], options: Options, scheduler: str | None = None
) -> Report:
    """`scheduler` is the address of a Dask cluster, on which to analyse a job's ranks."""
    job = open_path(path)
    if isinstance(job, Trace):
        return report_trace(job, options)
    from opscope.api.reporting.job import report_job

    return report_job(job, options, scheduler)


def report_trace(trace: Trace, options: Options) -> Report:
    """For a trace of at most one rank. Its findings name that rank, if it is one of several."""
    report = summarise(trace, options)
    ranks = {p.rank for p in trace.processes if p.rank or (p.world_size or 0) > 1}
    if len(ranks) == 1 and (rank := ranks.pop()) is not None:
        for finding in report.findings:
            finding.rank, finding.ranks = rank, [rank]
    return report


def rank_traces(
    path: str | os.PathLike[str], ranks: Container[int] | None = None
) -> Iterator[tuple[int, Trace]]:
    """The latest attempt of each readable rank, or of those in `ranks`, loaded one at a time.

    A path with no ranks gives its one trace, as rank 0. Devices have their plain names here.
    """
    job = open_path(path)
    if isinstance(job, Trace):
        yield next((p.rank for p in job.processes if p.rank is not None), 0), job
        return
    latest = {share.rank: share for share in job.shares if share.rank is not None}
    for rank, share in latest.items():
        if ranks is None or rank in ranks:
            with contextlib.suppress(OpscopeError):  # the report says which are unreadable
                yield rank, replace(share.load(), path=job.path)
