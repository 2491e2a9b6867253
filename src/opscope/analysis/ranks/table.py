"""The table of ranks: how each one ended, and which peak well above the typical rank."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping, Sequence

from opscope.analysis.ranks.attempts import Attempt, RankResult, Results
from opscope.analysis.ranks.devices import JobDevices
from opscope.analysis.results import Finding, LineBytes, RankSummary

_MOST_MISSING_ROWS = 100_000  # a file can claim any size for its job
_OUTLIER_SHARE = 0.2  # of the typical peak
_OUTLIER_BYTES = 2**20
_OUTLIER_LINES = 5
_OUTLIER_LINE_SHARE = 0.02  # of the excess


def rank_table(
    attempts: Sequence[Attempt], results: Results, devices: JobDevices, findings: Sequence[Finding]
) -> list[RankSummary]:
    """A row for each rank's last attempt. Those that have no result could not be read."""
    latest = {attempt.rank: attempt for attempt in attempts if attempt.rank is not None}
    last_number = max(attempt.number for attempt in latest.values())
    starts = Counter(attempt.rank for attempt in attempts)
    found = Counter(rank for finding in findings for rank in finding.ranks)
    rows, world_size = {}, 0
    for rank, attempt in latest.items():
        row = rows[rank] = RankSummary(
            rank=rank,
            host=attempt.host,
            state="unreadable",
            findings=found[rank],
            restarts=starts[rank] - 1,
        )
        result = results.get(attempt)
        if attempt.number == last_number:
            world_size = max(world_size, (result or attempt).world_size or 0)
        if not result:
            continue
        row.host, row.state, row.steps = result.user.host, result.state, result.steps
        row.peak_allocated_bytes = {
            devices.name(attempt, name): peak for name, peak in _peaks(result).items()
        }
        row.peak_resident_bytes = result.host.peak_resident_bytes if result.host else None
        if death := result.death:
            row.state = "failed" if row.state == "finished" else row.state
            row.failure, row.failure_location = death.how, death.location
            row.first_to_die = death.was_first and attempt.number == last_number
            row.followed = death.followed
    _mark_outliers(rows, {rank: results[each] for rank, each in latest.items() if each in results})
    for rank in range(min(world_size, _MOST_MISSING_ROWS)):
        if rank not in rows:
            rows[rank] = RankSummary(rank=rank, state="missing")
    return [rows[rank] for rank in sorted(rows)]


def _mark_outliers(rows: Mapping[int, RankSummary], results: Mapping[int, RankResult]) -> None:
    used = [row for row in rows.values() if main_peak(row)]
    if not used:
        return
    # A rank that ended early never reached its peak, and says nothing of what is usual.
    least_steps = min(sorted(row.steps for row in used)[len(used) // 2], 2)
    peers = sorted((row for row in used if row.steps >= least_steps), key=main_peak)
    if len(peers) < 2:
        return
    typical = peers[(len(peers) - 1) // 2]
    usual_lines = _lines_at_peak(results[typical.rank])
    for row in used:
        excess = main_peak(row) - main_peak(typical)
        if excess >= max(_OUTLIER_SHARE * main_peak(typical), _OUTLIER_BYTES):
            above = _lines_at_peak(results[row.rank]) - usual_lines
            row.outlier_bytes = excess
            row.outlier_lines = [
                LineBytes(*line, size)
                for line, size in above.most_common(_OUTLIER_LINES)
                if size >= _OUTLIER_LINE_SHARE * excess
            ]


def _peaks(result: RankResult) -> dict[str, int]:
    return {name: device.peak_allocated_bytes for name, device in result.totals.items()}


def _lines_at_peak(result: RankResult) -> Counter[tuple[str, int]]:
    device = result.report().devices[_main_device(_peaks(result))]
    return Counter({(line.file, line.line): line.bytes for line in device.by_line})


def _main_device(peaks: Mapping[str, int]) -> str:
    """The busiest accelerator, or else the CPU."""
    used = [name for name, peak in peaks.items() if peak]
    return max(used, key=lambda name: (not name.startswith("cpu"), peaks[name]), default="")


def main_peak(row: RankSummary) -> int:
    return row.peak_allocated_bytes.get(_main_device(row.peak_allocated_bytes), 0)
