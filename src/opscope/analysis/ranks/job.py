"""One report for a job, from the reports of its ranks."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Collection, Hashable, Iterator, Mapping, Sequence

from msgspec.structs import asdict

from opscope.analysis.divergence import replicas
from opscope.analysis.options import Options, unsuppressed
from opscope.analysis.ranks import describe_ranks, hangs
from opscope.analysis.ranks.attempts import Attempt, RankResult, Results, job_span
from opscope.analysis.ranks.deaths import Blame, order_deaths
from opscope.analysis.ranks.devices import JobDevices
from opscope.analysis.ranks.findings import job_findings
from opscope.analysis.ranks.table import rank_table
from opscope.analysis.results import (
    SEVERITIES,
    Counts,
    DeviceTime,
    ExplainedGrowth,
    Finding,
    OpCost,
    Report,
    Source,
    WhatIf,
)
from opscope.analysis.step_time import own_time
from opscope.trace.table import Column

_MOST_CAVEATS = 8


def job_report(
    attempts: Sequence[Attempt],
    results: Results,
    problems: Mapping[Attempt, str],
    devices: JobDevices,
    block_rows: Mapping[Attempt, Column | range],
    options: Options,
) -> Report:
    """`problems` says why some `attempts` could not be read."""
    report = _add_up(results, devices)
    found = _explain_endings(results, report) + _compare_replicas(results, report)
    kept = unsuppressed(found, options.suppress)
    report.suppressed += len(found) - len(kept)
    report.source.complete &= not problems
    report.devices = devices.explained()
    report.host = devices.fullest_host()
    report.findings = kept + job_findings(results, devices, block_rows)
    report.findings.sort(key=lambda finding: SEVERITIES.index(finding.severity))
    report.ranks = rank_table(attempts, results, devices, report.findings)
    missing = [row.rank for row in report.ranks if row.state == "missing"]
    gaps = _job_caveats(attempts, results, problems, missing)
    report.caveats = [*gaps, *report.caveats, *devices.caveats()]
    return report


def _explain_endings(results: Results, report: Report) -> list[Finding]:
    """Put each attempt's deaths in order, and give its hang, if it had one."""
    attempts, found = _by_attempt(results), []
    for number, ranks in attempts.items():
        positions = {rank: result.position for rank, result in ranks.items()}
        deaths = [position.death for position in positions.values() if position.death]
        order_deaths(deaths)
        report.not_analysed |= hangs.blind_spots(positions)
        hang, caveats = hangs.find_hang(positions)
        report.caveats += caveats
        if hang:
            found.append(hang)
            if len(attempts) > 1:
                hang.evidence["attempt"] = number + 1
            for death in deaths:  # which rank gave up or was killed first is chance
                death.was_first &= death.blame == Blame.OWN
    return found


def _compare_replicas(results: Results, report: Report) -> list[Finding]:
    """The drift of the first attempt that has one."""
    found = []
    for ranks in _by_attempt(results).values():
        own = {rank: result.replica for rank, result in ranks.items()}
        report.not_analysed |= replicas.blind_spots(own)
        if drift := replicas.find_drift(own):
            found.append(drift)
    return found[:1]


def _by_attempt(results: Results) -> dict[int, dict[int, RankResult]]:
    """By the attempt's number, and then by rank."""
    attempts: dict[int, dict[int, RankResult]] = defaultdict(dict)
    for attempt, result in results.items():
        if attempt.rank is not None:
            attempts[attempt.number][attempt.rank] = result
    return attempts


def _add_up(results: Results, devices: JobDevices) -> Report:
    """All that is a plain sum or a list of the ranks' own. One report is unpacked at a time."""
    begin, end = job_span(results)
    source = Source(format="", complete=True, begin_ns=begin, duration_ns=end - begin)
    total = Report(source=source, counts=Counts())
    counts: Counter[str] = Counter()
    operators: dict[str, OpCost] = {}
    device_times: dict[str, dict[Attempt, DeviceTime]] = defaultdict(dict)
    growth: dict[Hashable, ExplainedGrowth] = {}  # of the rank on which it is largest
    caveats: dict[str, list[Attempt]] = defaultdict(list)
    unanalysed: dict[str, list[Attempt]] = defaultdict(list)
    for attempt, result in results.items():
        report = result.report()
        source.format = report.source.format
        source.complete &= report.source.complete
        if report.source.duration_ns is None:
            source.duration_ns = None
        counts.update(asdict(report.counts))
        total.suppressed += report.suppressed
        total.what_if = max(total.what_if, report.what_if, key=_peak_before)
        for process in report.processes:
            if total.processes and process.features == total.processes[-1].features:
                process.features = total.processes[-1].features  # one copy for all ranks
            total.processes.append(process)
        for cost in report.operators:
            summed = operators.setdefault(cost.name, OpCost(cost.name, 0, 0, 0))
            summed.calls += cost.calls
            summed.time_ns += cost.time_ns
            summed.allocated_bytes += cost.allocated_bytes
        for name, time in report.device_time.items():
            device_times[devices.name(attempt, name)][attempt] = time
        if report.step_time and (attempt.rank is not None or not total.step_time):
            total.step_time = max(
                total.step_time or report.step_time, report.step_time, key=own_time
            )
        for each in report.explained_growth:
            each.rank = attempt.rank
            cause = each.location, each.reason
            growth[cause] = max(growth.get(cause, each), each, key=lambda each: each.bytes)
        for caveat in report.caveats:
            caveats[caveat].append(attempt)
        if attempt.rank is not None:
            total.counts.steps = max(total.counts.steps, result.steps)
            for kind, why in report.not_analysed.items():
                total.not_analysed.setdefault(kind, why)
                unanalysed[kind].append(attempt)

    total.counts = Counts(**{**counts, "steps": total.counts.steps})
    total.operators = sorted(operators.values(), key=lambda op: (-op.time_ns, op.name))
    total.explained_growth = sorted(growth.values(), key=lambda each: -each.bytes)
    for name, times in device_times.items():
        for attempt, time in times.items():
            apart = len(times) > 1 and attempt.rank is not None
            total.device_time[f"{name} (rank {attempt.rank})" if apart else name] = time
    for kind, attempts in unanalysed.items():
        if only := _only(attempts, results):
            total.not_analysed[kind] += f", on {only}"
    for caveat, attempts in list(caveats.items())[:_MOST_CAVEATS]:
        only = _only(attempts, results)
        total.caveats.append(f"On {only}: {caveat}" if only else caveat)
    if (rest := len(caveats) - _MOST_CAVEATS) > 0:
        total.caveats.append(f"{rest} more caveats: give one rank's folder or file to see its own.")
    return total


def _ranks(attempts: Collection[Attempt]) -> set[int]:
    return {attempt.rank for attempt in attempts if attempt.rank is not None}


def _only(attempts: Collection[Attempt], results: Results) -> str:
    """Names the ranks of `attempts`, unless they are all that were read."""
    ranks = _ranks(attempts)
    return describe_ranks(ranks) if ranks and ranks != _ranks(results) else ""


def _job_caveats(
    attempts: Sequence[Attempt],
    results: Results,
    problems: Mapping[Attempt, str],
    missing: list[int],
) -> Iterator[str]:
    if missing:
        yield f"Nothing is here from {describe_ranks(missing)}: figures cover the other ranks."
    if problems:
        who = describe_ranks(_ranks(problems)) if _ranks(problems) else "everything"
        yield f"Could not read {who}: {next(iter(problems.values()))}."
    if restarts := max(attempt.number for attempt in attempts):
        endings = [
            f" Attempt {attempt.number + 1} ended when rank {attempt.rank} {result.death.how}."
            for attempt, result in sorted(results.items(), key=lambda item: item[0].number)
            if attempt.number < restarts and result.death and result.death.was_first
        ]
        why = endings[0] if endings else ""
        yield f"The job was started {restarts + 1} times: the table of ranks shows the last.{why}"


def _peak_before(changes: list[WhatIf]) -> int:
    """The fullest rank's changes stand for the job."""
    return max((each.peak_allocated_bytes + each.saved_bytes for each in changes), default=0)
