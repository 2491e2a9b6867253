"""The devices of a job. One that ranks share peaks when the sum of their curves does."""

from __future__ import annotations

from collections import defaultdict
from dataclasses import dataclass, field
from functools import partial

from opscope.analysis.ranks.digest import Curves, Digest, curves_of, explain_moments
from opscope.analysis.ranks.shared import SharedPeak, add_up
from opscope.analysis.ranks.table import Run
from opscope.analysis.results import Device
from opscope.api.reporting.curves import CurveStore, Stored
from opscope.api.reporting.runners import Runner
from opscope.api.reporting.shares import Share


@dataclass(eq=False)
class _Use:
    """One rank's use of one device."""

    share: Share
    run: Run
    device: str
    begin_ns: int
    own: Device  # without its divisions once the device is known to be shared
    curves: dict[str, Stored] = field(default_factory=dict)


class Devices:
    def __init__(self, store: CurveStore, runner: Runner) -> None:
        self._store, self._runner = store, runner
        self._uses: list[_Use] = []
        self._seen: set[tuple[str, str]] = set()

    def add(self, share: Share, run: Run, digest: Digest) -> None:
        for name, own in digest.report.devices.items():
            if (run.host, name) in self._seen:
                own.by_category, own.by_module, own.by_scope = {}, {}, {}
                own.by_line, own.timeline = [], []
            self._seen.add((run.host, name))
            self._uses.append(_Use(share, run, name, digest.span[0], own))
            self._keep(self._uses[-1], digest.curves)

    def _keep(self, use: _Use, curves: Curves) -> None:
        for (device, total), curve in curves.items():
            if device == use.device:
                use.curves[total] = self._store.put(curve)

    def explain(self, span: tuple[int, int]) -> tuple[dict[str, Device], list[str]]:
        """Every device, and the names of those that are shared by ranks of unknown hosts."""
        named = defaultdict(list)
        for use in self._uses:
            named[use.device + use.run.suffix].append(use)
        shared = {name: uses for name, uses in named.items() if len(uses) > 1}
        devices = self._explain_shared(shared, span)
        for name, (use, *others) in named.items():
            if not others:
                devices[name] = use.own
                if use.own.peak_time_ns is not None:
                    use.own.peak_time_ns += use.begin_ns - span[0]
        doubtful = [name for name, uses in shared.items() if not all(u.run.host for u in uses)]
        return dict(sorted(devices.items())), sorted(doubtful)

    def _explain_shared(
        self, shared: dict[str, list[_Use]], span: tuple[int, int]
    ) -> dict[str, Device]:
        self._fetch_curves([use for uses in shared.values() for use in uses if not use.curves])
        peaks = {}
        moments: dict[Share, dict[str, tuple[int, int]]] = defaultdict(dict)
        suffixes = {}
        for name, uses in shared.items():
            device, peak_ns = self._add_up(uses, span)
            peaks[name] = SharedPeak(device)
            for use in uses:
                curve = use.curves.get("allocated")
                if curve and (level := self._store.level_at(curve, peak_ns)):
                    moments[use.share][use.device] = peak_ns, level
                    suffixes[use.share] = use.run.suffix
        tasks = ((share, partial(explain_moments, moments=own)) for share, own in moments.items())
        for share, parts in zip(moments, self._runner(tasks), strict=True):
            for name, part in {}.items() if isinstance(parts, str) else parts.items():
                peaks[name + suffixes[share]].add(part)
        return {name: peak.result() for name, peak in peaks.items()}

    def _fetch_curves(self, uses: list[_Use]) -> None:
        wanted = defaultdict(list)
        for use in uses:
            wanted[use.share].append(use)
        tasks = (
            (share, partial(curves_of, devices=[use.device for use in own]))
            for share, own in wanted.items()
        )
        for own, curves in zip(wanted.values(), self._runner(tasks), strict=True):
            for use in own:
                self._keep(use, {} if isinstance(curves, str) else curves)

    def _add_up(self, uses: list[_Use], span: tuple[int, int]) -> tuple[Device, int]:
        allocated, reserved = (
            [use.curves[total] for use in uses if total in use.curves]
            for total in ("allocated", "reserved")
        )
        total = add_up(self._store.windows(allocated) if allocated else [], span)
        timed = all(use.own.peak_time_ns is not None for use in uses)
        finals = {use.run.rank: use.own.final_allocated_bytes for use in uses}  # the last attempts
        device = Device(
            peak_allocated_bytes=total.peak,
            peak_reserved_bytes=add_up(self._store.windows(reserved), span).peak
            if reserved
            else None,
            # The driver's total is the whole device's already.
            peak_driver_bytes=max(use.own.peak_driver_bytes or 0 for use in uses) or None,
            final_allocated_bytes=min(sum(finals.values()), total.peak),
            peak_time_ns=max(total.peak_ns - span[0], 0) if timed else None,
            approximate=any(use.own.approximate for use in uses),
            timeline=total.timeline,
        )
        return device, total.peak_ns
