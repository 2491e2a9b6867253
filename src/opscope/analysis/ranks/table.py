"""The table of ranks: how each one ended, and which stand out."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field

from opscope.analysis.ranks.deaths import Death, judge
from opscope.analysis.ranks.outliers import Usage, outliers
from opscope.analysis.results import Finding, RankSummary

_MOST_MISSING_ROWS = 100_000  # a file can claim any size for its job


@dataclass(eq=False)
class Run:
    """The little that is kept of one attempt of one rank."""

    rank: int | None
    attempt: int
    host: str = ""
    world_size: int | None = None
    state: str = "unreadable"
    steps: int = 0
    peaks: dict[str, int] = field(default_factory=dict)
    usage: Usage | None = None
    death: Death | None = None
    crashes: list[Finding] = field(default_factory=list)
    suffix: str = ""  # for the names of its devices
    first_to_die: bool = False
    followed: bool = False


def judge_attempts(runs: Sequence[Run]) -> None:
    attempts: dict[int, dict[int, Run]] = defaultdict(dict)
    for run in runs:
        if run.rank is not None:
            attempts[run.attempt][run.rank] = run
    for ranks in attempts.values():
        first, followers = judge({rank: run.death for rank, run in ranks.items() if run.death})
        for rank, run in ranks.items():
            run.first_to_die, run.followed = rank == first, rank in followers


def rank_table(runs: Sequence[Run], findings: Sequence[Finding]) -> list[RankSummary]:
    """`runs` are in order of attempt for each rank."""
    latest = {run.rank: run for run in runs if run.rank is not None}
    attempts = Counter(run.rank for run in runs)
    last_attempt = max(run.attempt for run in latest.values())
    found = Counter(rank for finding in findings for rank in finding.ranks)
    standing_out = outliers({rank: run.usage for rank, run in latest.items() if run.usage})
    rows = {}
    for rank, run in latest.items():
        excess, lines = standing_out.get(rank, (0, []))
        rows[rank] = RankSummary(
            rank=rank,
            host=run.host,
            state=run.state,
            steps=run.steps,
            peak_allocated_bytes={name + run.suffix: peak for name, peak in run.peaks.items()},
            findings=found[rank],
            outlier_bytes=excess,
            outlier_lines=lines,
            restarts=attempts[rank] - 1,
            failure=run.death.how if run.death else None,
            failure_location=run.death.location if run.death else None,
            first_to_die=run.first_to_die and run.attempt == last_attempt,
            followed=run.followed,
        )
    world_size = max(run.world_size or 0 for run in latest.values() if run.attempt == last_attempt)
    for rank in range(min(world_size, _MOST_MISSING_ROWS)):
        if rank not in rows:
            rows[rank] = RankSummary(rank=rank, state="missing")
    return [rows[rank] for rank in sorted(rows)]
