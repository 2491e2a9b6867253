"""Add the ranks' reports into one as they arrive, keeping little of each."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping

from msgspec.structs import asdict, replace

from opscope.analysis.ranks.deaths import Blame
from opscope.analysis.ranks.digest import Digest
from opscope.analysis.ranks.folding import Folds
from opscope.analysis.ranks.outliers import main_device, usage_of
from opscope.analysis.ranks.table import Run, judge_attempts, rank_table
from opscope.analysis.ranks.wording import describe_ranks
from opscope.analysis.results import (
    Counts,
    Device,
    DeviceTime,
    Finding,
    OpCost,
    ProcessSummary,
    Report,
    Source,
)
from opscope.trace.hosts import DeviceUser, device_suffixes

_MOST_CAVEATS = 8


class Totals:
    def __init__(self, restarted: bool) -> None:
        self.runs: list[Run] = []
        self.problems: dict[Run, str] = {}
        self.span: tuple[int, int] | None = None
        self._restarted = restarted
        self._users: dict[Run, DeviceUser] = {}
        self._complete = self._timed = True
        self._counts: Counter[str] = Counter()
        self._suppressed = 0
        self._folds = Folds()
        self._processes: list[ProcessSummary] = []
        self._operators: dict[str, OpCost] = {}
        self._device_time: list[tuple[Run, str, DeviceTime]] = []
        self._caveats: dict[str, list[Run]] = defaultdict(list)
        self._not_analysed: dict[str, tuple[str, list[Run]]] = {}

    def add_unreadable(self, run: Run, problem: str) -> None:
        self.runs.append(run)
        self.problems[run] = problem

    def add(self, run: Run, digest: Digest) -> None:
        report = digest.report
        run.host, run.world_size, run.death = digest.user.host, digest.world_size, digest.death
        run.state, run.steps = report.processes[0].state, report.counts.steps
        run.peaks = {name: device.peak_allocated_bytes for name, device in report.devices.items()}
        if name := main_device(run.peaks):
            run.usage = usage_of(report.devices[name], run.steps)
        self.runs.append(run)
        self._users[run] = digest.user
        begin, end = self.span or digest.span
        self.span = min(begin, digest.span[0]), max(end, digest.span[1])
        self._complete &= report.source.complete
        self._timed &= report.source.duration_ns is not None
        self._counts.update(asdict(report.counts))
        self._suppressed += report.suppressed
        self._device_time += [(run, *item) for item in report.device_time.items()]
        self._add_findings(run, report.findings)
        for process in report.processes:
            if self._processes and process.features == self._processes[-1].features:
                process.features = self._processes[-1].features  # one copy for all ranks
            self._processes.append(process)
        for cost in report.operators:
            total = self._operators.setdefault(cost.name, OpCost(cost.name, 0, 0, 0))
            total.calls += cost.calls
            total.time_ns += cost.time_ns
            total.allocated_bytes += cost.allocated_bytes
        for caveat in report.caveats:
            self._caveats[caveat].append(run)
        for kind, why in report.not_analysed.items() if run.rank is not None else ():
            self._not_analysed.setdefault(kind, (why, []))[1].append(run)

    def _add_findings(self, run: Run, findings: list[Finding]) -> None:
        for finding in findings:
            finding.rank = run.rank
            if self._restarted and run.rank is not None:
                finding.evidence = finding.evidence | {"attempt": run.attempt + 1}
        # Whether a crash is a cause is known only once all ranks are in.
        held = [f for f in findings if f.kind == "crash" and run.death]
        run.crashes = held
        self._folds.add(f for f in findings if f not in held)

    def name_devices(self) -> None:
        """Call this after the last `add`."""
        suffixes = device_suffixes(list(self._users.values()))
        for run, suffix in zip(self._users, suffixes, strict=True):
            run.suffix = suffix

    def report(
        self, source: Source, devices: dict[str, Device], counts: Mapping[str, int]
    ) -> Report:
        assert self.span
        judge_attempts(self.runs)
        findings = self._findings()
        ranks = rank_table(self.runs, findings)
        steps = max(run.steps for run in self.runs if run.rank is not None)
        missing = [row.rank for row in ranks if row.state == "missing"]
        return Report(
            source=replace(
                source,
                complete=source.complete and self._complete and not self.problems,
                begin_ns=self.span[0],
                duration_ns=self.span[1] - self.span[0] if self._timed else None,
            ),
            counts=Counts(**{**self._counts, "steps": steps, **counts}),
            devices=devices,
            processes=self._processes,
            ranks=ranks,
            findings=findings,
            suppressed=self._suppressed,
            operators=sorted(self._operators.values(), key=lambda op: (-op.time_ns, op.name)),
            device_time=self._name_device_time(),
            not_analysed={
                kind: why + (f", on {only}" if (only := self._only(runs)) else "")
                for kind, (why, runs) in self._not_analysed.items()
            },
            caveats=[*self._job_caveats(missing), *self._rank_caveats()],
        )

    def _findings(self) -> list[Finding]:
        followers = defaultdict(list)
        for run in self.runs:
            if run.followed and run.rank is not None:
                followers[run.attempt].append(run.rank)
        first = None
        for run in sorted(self.runs, key=lambda run: (run.attempt, not run.first_to_die)):
            if not run.death or run.followed:
                continue
            if run.first_to_die:
                first = run.rank
                for crash in run.crashes if followers[run.attempt] else ():
                    then = describe_ranks(followers[run.attempt])
                    crash.evidence = crash.evidence | {"followed_by": then}
            # Ranks that one signal ends are each at a line of their own.
            cause = None if run.death.blame == Blame.OWN else run.death.how
            self._folds.add(run.crashes, cause)
        findings = self._folds.findings(first)
        suffixes = {run.rank: run.suffix for run in self.runs}
        for finding in findings:
            named = {suffixes[rank] for rank in finding.ranks} or {suffixes.get(None, "")}
            if finding.device and len(named) == 1:
                finding.device += named.pop()
        return findings

    def _name_device_time(self) -> dict[str, DeviceTime]:
        users = Counter(name + run.suffix for run, name, _ in self._device_time)
        named = {}
        for run, name, time in self._device_time:
            name += run.suffix
            apart = users[name] > 1 and run.rank is not None
            named[f"{name} (rank {run.rank})" if apart else name] = time
        return named

    def _only(self, runs: list[Run]) -> str:
        """Names the ranks of `runs`, unless they are all that were read."""
        ranks = {run.rank for run in runs if run.rank is not None}
        everyone = {run.rank for run in self._users} - {None}
        return describe_ranks(ranks) if ranks and ranks != everyone else ""

    def _job_caveats(self, missing: list[int]) -> Iterator[str]:
        if missing:
            yield f"Nothing is here from {describe_ranks(missing)}: figures cover the other ranks."
        if self.problems:
            ranks = {run.rank for run in self.problems if run.rank is not None}
            who = describe_ranks(ranks) if ranks else "everything"
            yield f"Could not read {who}: {next(iter(self.problems.values()))}."
        if self._restarted:
            attempts = max(run.attempt for run in self.runs) + 1
            first = min(
                (run for run in self.runs if run.first_to_die and run.attempt < attempts - 1),
                key=lambda run: run.attempt,
                default=None,
            )
            why = (
                f" Attempt {first.attempt + 1} ended when rank {first.rank} {first.death.how}."
                if first and first.death
                else ""
            )
            yield f"The job was started {attempts} times: the table of ranks shows the last.{why}"

    def _rank_caveats(self) -> Iterator[str]:
        listed = list(self._caveats.items())
        for caveat, runs in listed[:_MOST_CAVEATS]:
            yield f"On {only}: {caveat}" if (only := self._only(runs)) else caveat
        if rest := listed[_MOST_CAVEATS:]:
            yield f"{len(rest)} more caveats: give one rank's folder or file to see its own."
