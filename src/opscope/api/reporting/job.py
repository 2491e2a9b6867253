"""One report for a job: each rank is analysed alone, and only small results meet here."""

from __future__ import annotations

import tempfile
from functools import partial

from opscope.analysis.options import Options
from opscope.analysis.ranks.digest import Digest, digest
from opscope.analysis.ranks.table import Run
from opscope.analysis.ranks.totals import Totals
from opscope.analysis.results import Report, Source
from opscope.api.reporting.curves import CurveStore
from opscope.api.reporting.devices import Devices
from opscope.api.reporting.runners import open_runner
from opscope.api.reporting.shares import Job, Share
from opscope.common.errors import OpscopeError
from opscope.trace.hosts import unnamed_hosts_caveat

_CURVE_BYTES_IN_MEMORY = 2**22


def report_job(job: Job, options: Options, scheduler: str | None) -> Report:
    totals = Totals(restarted=any(share.attempt for share in job.shares))
    with (
        open_runner(job.shares, scheduler) as runner,
        tempfile.SpooledTemporaryFile(_CURVE_BYTES_IN_MEMORY) as file,
    ):
        devices, first_block = Devices(CurveStore(file), runner), 0
        work = partial(digest, options=options)
        for share, result in zip(job.shares, runner((s, work) for s in job.shares), strict=True):
            run = Run(share.rank, share.attempt, share.host, share.world_size)
            if isinstance(result, str):
                totals.add_unreadable(run, result)
            elif share.rank is not None or not _is_idle(result.report):
                _renumber_blocks(result, share, first_block)
                first_block += result.blocks
                totals.add(run, result)
                devices.add(share, run, result)
        if not totals.span:
            raise OpscopeError(next(iter(totals.problems.values())))
        totals.name_devices()
        explained, doubtful = devices.explain(totals.span)
    source = Source(format=job.format, complete=not job.gaps, path=job.path)
    report = totals.report(source, explained, job.counts)
    report.caveats += job.gaps + [unnamed_hosts_caveat(doubtful)] * bool(doubtful)
    return report


def _is_idle(report: Report) -> bool:
    """As a launcher is: it imports torch and never uses it."""
    return not (report.devices or report.counts.ops or report.counts.kernels)


def _renumber_blocks(result: Digest, share: Share, first: int) -> None:
    """Findings refer to rows of the whole job's table, as SQL shows it."""
    rows = range(first, first + result.blocks) if share.block_rows is None else share.block_rows
    for finding in result.report.findings:
        finding.blocks = [int(rows[row]) for row in finding.blocks]
