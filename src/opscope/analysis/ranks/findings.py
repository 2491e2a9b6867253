"""The findings of a job: one a cause, with the figures of the rank that it costs most."""

from __future__ import annotations

from collections import Counter
from collections.abc import Hashable, Iterator, Mapping
from dataclasses import dataclass, field

from opscope.analysis.ranks import describe_ranks
from opscope.analysis.ranks.attempts import Attempt, Results
from opscope.analysis.ranks.deaths import Blame
from opscope.analysis.ranks.devices import JobDevices
from opscope.analysis.results import SEVERITIES, Finding
from opscope.trace.table import Column

_FATAL = ("oom", "crash")


@dataclass
class _Cause:
    worst: Finding
    position: int  # the earliest at which a rank listed it
    ranks: set[int] = field(default_factory=set)
    devices: set[str] = field(default_factory=set)  # by the job's names
    varies: bool = False


def job_findings(
    results: Results, devices: JobDevices, block_rows: Mapping[Attempt, Column | range]
) -> list[Finding]:
    """Worst first, and before all what ended the first rank to die.

    `block_rows` gives the number of each rank's blocks in the whole job's table, as SQL shows it.
    """
    causes: dict[Hashable, _Cause] = {}
    restarted = any(attempt.number for attempt in results)
    firsts = [a for a, result in results.items() if result.death and result.death.was_first]
    for attempt in sorted(results, key=lambda each: (each.number, each not in firsts)):
        seen: Counter[Hashable] = Counter()
        for position, (finding, key) in enumerate(_own_findings(attempt, results)):
            own_rows = [] if results[attempt].folded else finding.blocks  # SQL has more rows
            finding.blocks = [int(block_rows[attempt][row]) for row in own_rows]
            if restarted and attempt.rank is not None:
                finding.evidence["attempt"] = attempt.number + 1
            seen[key] += 1  # what one rank tells apart stays apart
            cause = causes.setdefault((key, seen[key]), _Cause(finding, position))
            worst = cause.worst
            cause.varies |= (finding.message, finding.location) != (worst.message, worst.location)
            if (finding.bytes_per_step, finding.bytes) > (worst.bytes_per_step, worst.bytes):
                cause.worst = finding
            cause.position = min(cause.position, position)
            if attempt.rank is not None:
                cause.ranks.add(attempt.rank)
            if finding.device:
                cause.devices.add(devices.name(attempt, finding.device))
    first_to_die = max(firsts, key=lambda attempt: attempt.number).rank if firsts else None

    def order(cause: _Cause) -> tuple[int, bool, bool, int, int]:
        fatal = cause.worst.kind in _FATAL
        first = fatal and first_to_die in cause.ranks
        severity = SEVERITIES.index(cause.worst.severity)
        return severity, not first, not fatal, cause.position, -cause.worst.bytes

    return [_for_all_its_ranks(cause) for cause in sorted(causes.values(), key=order)]


def _own_findings(attempt: Attempt, results: Results) -> Iterator[tuple[Finding, Hashable]]:
    """Each with what it has in common with the same finding on another rank."""
    death = results[attempt].death
    for finding in results[attempt].report().findings:
        finding.rank = attempt.rank
        # Sizes, counts and device numbers differ from rank to rank, and so do messages.
        device_type = (finding.device or "").partition(" ")[0].partition(":")[0]
        where: Hashable = finding.location, finding.op, device_type
        if finding.kind == "crash" and death:
            if death.followed:
                continue
            if death.was_first and (followers := _followers(attempt.number, results)):
                finding.evidence["followed_by"] = describe_ranks(followers)
            if death.blame != Blame.OWN:  # ranks that one signal ends are each at their own line
                where = death.how
        yield finding, (finding.kind, finding.severity, attempt.rank is None, where)


def _followers(number: int, results: Results) -> list[int]:
    return [
        attempt.rank
        for attempt, result in results.items()
        if attempt.number == number and attempt.rank is not None
        if result.death and result.death.followed
    ]


def _for_all_its_ranks(cause: _Cause) -> Finding:
    finding = cause.worst
    finding.ranks = sorted(cause.ranks)
    if len(cause.devices) == 1:
        (finding.device,) = cause.devices
    if len(cause.ranks) > 1:
        if cause.varies:
            finding.evidence["shown_for"] = f"rank {finding.rank}"
        finding.rank = None
    return finding
