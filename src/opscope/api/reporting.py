"""From a path to its report and its page."""

from __future__ import annotations

import os
import tempfile
from collections.abc import Iterator

from msgspec.structs import replace

from opscope.analysis.options import Options
from opscope.analysis.overview.build import MOST_BLOCKS, overview, ranks_to_show
from opscope.analysis.overview.payload import Overview
from opscope.analysis.ranks.attempts import (
    Attempt,
    RankResult,
    analyse_rank,
    curves_of,
    explain_moments,
)
from opscope.analysis.ranks.curves import Curves, CurveStore
from opscope.analysis.ranks.devices import JobDevices
from opscope.analysis.ranks.job import job_report
from opscope.analysis.results import Report
from opscope.analysis.summary import summarise
from opscope.api.jobs import Job, open_path
from opscope.api.runners import Runner
from opscope.common.errors import OpscopeError
from opscope.trace.model import Trace
from opscope.trace.table import Column

_CURVE_BYTES_IN_MEMORY = 2**22


def report_path(
    path: str | os.PathLike[str], options: Options, scheduler: str | None = None
) -> Report:
    return analyse(open_path(path), options, scheduler).report


def analyse(
    opened: Job | Trace, options: Options, scheduler: str | None = None
) -> TraceAnalysis | JobAnalysis:
    """`scheduler` is the address of a Dask cluster, on which to analyse a job's ranks."""
    if isinstance(opened, Trace):
        return TraceAnalysis(opened, options)
    return JobAnalysis(opened, options, scheduler)


class TraceAnalysis:
    """Of a trace with at most one rank. Its findings name that rank, if it is one of several."""

    def __init__(self, trace: Trace, options: Options) -> None:
        self._trace, self._own = trace, summarise(trace, options)
        self.report = self._own
        if trace.folded_spans():  # its blocks are not numbered as those of SQL are
            findings = [replace(finding, blocks=[]) for finding in self._own.findings]
            self.report = replace(self._own, findings=findings)
        ranks = {p.rank for p in trace.processes if p.rank or (p.world_size or 0) > 1}
        if len(ranks) == 1 and (rank := ranks.pop()) is not None:
            for finding in self.report.findings:
                finding.rank, finding.ranks = rank, [rank]

    def overviews(self, most_blocks: int = MOST_BLOCKS) -> Iterator[tuple[int | None, Overview]]:
        yield None, overview(self._trace, self._own, self.report.findings, most_blocks)


class JobAnalysis:
    """Each rank is analysed alone, and only small results meet here."""

    def __init__(self, job: Job, options: Options, scheduler: str | None) -> None:
        self._job, self._runner = job, Runner(job, scheduler)
        self._results: dict[Attempt, RankResult] = {}
        with (
            self._runner.in_parallel(),
            tempfile.SpooledTemporaryFile(_CURVE_BYTES_IN_MEMORY) as scratch,
        ):
            devices = self._analyse_ranks(options, CurveStore(scratch))
            attempts, problems = list(job.readers), self._runner.problems
            report = job_report(
                attempts, self._results, problems, devices, self._block_rows(), options
            )
        report.source.path = job.path
        report.source.complete &= not job.gaps
        report.caveats += job.gaps
        if job.whole:
            report.counts = replace(report.counts, **job.whole.counts)
        self.report = report

    def _analyse_ranks(self, options: Options, store: CurveStore) -> JobDevices:
        def keep(attempt: Attempt, curves: Curves) -> None:
            for key, curve in curves.items():
                store.put((attempt, *key), curve)

        runner, everyone = self._runner, dict.fromkeys(self._job.readers, options)
        for attempt, (result, curves) in runner.map(analyse_rank, everyone):
            if attempt.rank is not None or not result.is_idle:
                self._results[attempt] = result
                keep(attempt, curves)
        if not self._results:
            raise OpscopeError(next(iter(runner.problems.values())))
        devices = JobDevices(self._results, store)
        for attempt, curves in runner.map(curves_of, devices.missing_curves()):
            keep(attempt, curves)
        peaks = devices.find_peaks()
        detail = {
            attempt: [(time_ns, time_ns + 1) for time_ns, _ in moments.values()]
            for attempt, moments in peaks.items()
            if self._results[attempt].folded
        }
        for attempt, breakdowns in runner.map(explain_moments, peaks, detail):
            devices.add_breakdowns(attempt, breakdowns)
        return devices

    def _block_rows(self) -> dict[Attempt, Column | range]:
        rows: dict[Attempt, Column | range] = {}
        first = 0
        for attempt, result in self._results.items():
            known = self._job.readers[attempt].block_rows
            rows[attempt] = range(first, first + result.blocks) if known is None else known
            first += result.blocks
        return rows

    def overviews(self, most_blocks: int = MOST_BLOCKS) -> Iterator[tuple[int | None, Overview]]:
        """Of the last attempts of a few ranks, one at a time."""
        latest = {attempt.rank: attempt for attempt in self._results}
        chosen = [latest[rank] for rank in ranks_to_show(self.report)]

        def view(trace: Trace, result: RankResult) -> Overview:
            limit = most_blocks // len(chosen)
            return overview(trace, result.report(), self.report.findings, limit)

        for attempt, each in self._runner.map(view, {a: self._results[a] for a in chosen}):
            yield attempt.rank, each
