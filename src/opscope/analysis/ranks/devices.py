"""The devices and hosts of a job. One that ranks share peaks when the sum of their curves does."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Mapping

from msgspec.structs import replace

from opscope.analysis.breakdown import NO_MODULE, NO_SCOPE, UNKNOWN, LineTotals
from opscope.analysis.ranks.attempts import Attempt, Results, job_span
from opscope.analysis.ranks.curves import HOST, CurveStore
from opscope.analysis.results import Device, Host, LineBytes
from opscope.log.reader import SHARED_PEAK_CAVEAT
from opscope.trace.hosts import job_device_names, unnamed_hosts_caveat

_UNKNOWN_IN = {
    "by_category": UNKNOWN,
    "by_module": NO_MODULE,
    "by_scope": NO_SCOPE,
    "by_phase": UNKNOWN,
}


class JobDevices:
    """A shared peak takes two more questions to the ranks that share it.

    First put the `missing_curves` in the store, under (attempt, device, total). Then have the
    moments of `find_peaks` explained, and give each answer to `add_breakdowns`.
    """

    def __init__(self, results: Results, store: CurveStore) -> None:
        self._results, self._store, self._span = results, store, job_span(results)
        names = job_device_names([result.user for result in results.values()])
        self._names = dict(zip(results, names, strict=True))
        self._users: dict[str, list[tuple[Attempt, str]]] = defaultdict(list)
        for attempt, result in results.items():
            for device in result.totals:
                self._users[self.name(attempt, device)].append((attempt, device))
        self._shared = {name: users for name, users in self._users.items() if len(users) > 1}
        self._peaks: dict[str, _SharedPeak] = {}

    def name(self, attempt: Attempt, device: str) -> str:
        """The job's name for one of a rank's devices, such as `cuda:0 (node1)`."""
        return self._names[attempt].get(device, device)

    def missing_curves(self) -> dict[Attempt, list[str]]:
        missing = defaultdict(list)
        for users in self._shared.values():
            for attempt, device in users:
                if (attempt, device, "allocated") not in self._store:
                    missing[attempt].append(device)
        return missing

    def find_peaks(self) -> dict[Attempt, dict[str, tuple[int, int]]]:
        """For each rank: the time at which each shared device peaked, and its own level then."""
        moments: dict[Attempt, dict[str, tuple[int, int]]] = defaultdict(dict)
        for name, users in self._shared.items():
            total, peak_ns = self._add_up(users)
            self._peaks[name] = _SharedPeak(total)
            for attempt, device in users:
                if level := self._store.level_at((attempt, device, "allocated"), peak_ns):
                    moments[attempt][device] = peak_ns, level
        return moments

    def add_breakdowns(self, attempt: Attempt, breakdowns: Mapping[str, Device]) -> None:
        for device, breakdown in breakdowns.items():
            self._peaks[self.name(attempt, device)].add(breakdown)

    def explained(self) -> dict[str, Device]:
        return {
            name: self._peaks[name].result() if name in self._shared else self._own(*users[0])
            for name, users in sorted(self._users.items())
        }

    def fullest_host(self) -> Host | None:
        hosts: dict[str, dict[Attempt, Host]] = defaultdict(dict)
        for attempt, result in self._results.items():
            if result.host:
                hosts[result.user.host][attempt] = result.host
        totals = (
            self._add_up_host(name if len(hosts) > 1 else "", own) for name, own in hosts.items()
        )
        return max(totals, key=lambda host: host.peak_resident_bytes, default=None)

    def caveats(self) -> list[str]:
        doubtful = [
            name
            for name, users in sorted(self._shared.items())
            if not all(self._results[attempt].user.host for attempt, _ in users)
        ]
        caveats = [unnamed_hosts_caveat(doubtful)] if doubtful else []
        if any(self._results[a].folded for users in self._shared.values() for a, _ in users):
            caveats.append(SHARED_PEAK_CAVEAT)
        return caveats

    def _own(self, attempt: Attempt, name: str) -> Device:
        result = self._results[attempt]
        device = result.report().devices[name]
        if device.peak_time_ns is not None:
            device.peak_time_ns += result.span[0] - self._span[0]
        return device

    def _add_up_host(self, name: str, own: Mapping[Attempt, Host]) -> Host:
        # The ranks map the same libraries, so only the one with most of them counts.
        most = max(own, key=lambda attempt: own[attempt].by_kind["mapped_files"])
        keys = [
            (attempt, HOST, kind)
            for attempt, host in own.items()
            for kind in host.by_kind
            if kind != "mapped_files" or attempt is most
        ]
        total = self._store.add_up(keys, self._span)
        by_kind: Counter[str] = Counter()
        for key in keys:
            by_kind[key[-1]] += self._store.level_at(key, total.peak_ns)
        last = set({attempt.rank: attempt for attempt in own}.values())
        finals = (
            self._store.level_at(k, self._results[k[0]].span[1]) for k in keys if k[0] in last
        )
        return replace(
            own[most],
            name=name,
            peak_resident_bytes=total.peak,
            final_resident_bytes=min(sum(finals), total.peak),
            peak_cgroup_bytes=max(host.peak_cgroup_bytes or 0 for host in own.values()) or None,
            by_kind=dict(by_kind.most_common()),
            timeline=total.timeline,
        )

    def _add_up(self, users: list[tuple[Attempt, str]]) -> tuple[Device, int]:
        total = self._store.add_up([(*user, "allocated") for user in users], self._span)
        reserved = self._store.add_up([(*user, "reserved") for user in users], self._span)
        own = {attempt: self._results[attempt].totals[device] for attempt, device in users}
        timed = all(each.peak_time_ns is not None for each in own.values())
        # Of each rank's attempts, the last is the one that stays.
        finals = {attempt.rank: each.final_allocated_bytes for attempt, each in own.items()}
        device = Device(
            peak_allocated_bytes=total.peak,
            peak_reserved_bytes=reserved.peak or None,
            # These two are the whole device's already.
            peak_driver_bytes=max(each.peak_driver_bytes or 0 for each in own.values()) or None,
            capacity_bytes=max(each.capacity_bytes or 0 for each in own.values()) or None,
            final_allocated_bytes=min(sum(finals.values()), total.peak),
            peak_time_ns=max(total.peak_ns - self._span[0], 0) if timed else None,
            approximate=any(each.approximate for each in own.values()),
            lower_bound=any(each.lower_bound for each in own.values()),
            timeline=total.timeline,
        )
        return device, total.peak_ns


class _SharedPeak:
    """Adds up what the ranks held at `device`'s peak, one rank at a time."""

    def __init__(self, device: Device) -> None:
        self._device = device
        self._divisions: dict[str, Counter[str]] = {name: Counter() for name in _UNKNOWN_IN}
        self._lines = LineTotals()

    def add(self, own: Device) -> None:
        for name, total in self._divisions.items():
            total.update(getattr(own, name))
        self._lines.add(own.by_line)
        device = self._device
        if own.peak_location or own.peak_op:  # this rank's allocation reached the peak
            device.peak_location, device.peak_op = own.peak_location, own.peak_op
            device.peak_step = own.peak_step
        elif device.peak_step is None and not (device.peak_location or device.peak_op):
            device.peak_step = own.peak_step

    def result(self) -> Device:
        device = self._device
        explained = self._divisions["by_category"].total()
        # The curve of a folded rank lacked its short-lived blocks.
        device.peak_allocated_bytes = max(device.peak_allocated_bytes, explained)
        if unexplained := device.peak_allocated_bytes - explained:
            self._lines.add([LineBytes("", 0, unexplained)])  # a rank could not be read again
            for name, unknown in _UNKNOWN_IN.items():
                self._divisions[name][unknown] += unexplained
        for name, total in self._divisions.items():
            setattr(device, name, dict(total.most_common()))
        device.by_line = self._lines.largest_first()
        return device
