"""The ranks whose peak is well above the typical rank's, and the lines that make it so."""

from __future__ import annotations

import sys
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass

from opscope.analysis.results import Device, LineBytes, RankSummary

_MIN_SHARE = 0.2  # of the typical peak
_MIN_BYTES = 2**20
_KEPT_LINES = 100
_SHOWN_LINES = 5
_MIN_LINE_SHARE = 0.02  # of the excess


@dataclass
class Usage:
    """A rank's own peak on its main device."""

    peak: int
    steps: int
    lines: dict[tuple[str, int], int]


def main_device(peaks: Mapping[str, int]) -> str | None:
    """The busiest accelerator, or else the CPU."""
    used = [name for name, peak in peaks.items() if peak]
    return max(used, key=lambda name: (not name.startswith("cpu"), peaks[name]), default=None)


def main_peak(rank: RankSummary) -> int:
    device = main_device(rank.peak_allocated_bytes)
    return rank.peak_allocated_bytes[device] if device else 0


def usage_of(device: Device, steps: int) -> Usage:
    kept = device.by_line[:_KEPT_LINES]
    lines = {(sys.intern(line.file), line.line): line.bytes for line in kept}
    return Usage(device.peak_allocated_bytes, steps, lines)


def outliers(usages: Mapping[int, Usage]) -> dict[int, tuple[int, list[LineBytes]]]:
    """For each outlier: its bytes above the typical rank's, and the lines that they are from."""
    # A rank that ended early never reached its peak, and says nothing of what is usual.
    usual_steps = sorted(usage.steps for usage in usages.values())[len(usages) // 2 :][:1]
    peers = [u for u in usages.values() if u.steps >= min([*usual_steps, 2])]
    if len(peers) < 2:
        return {}
    typical = sorted(peers, key=lambda usage: usage.peak)[(len(peers) - 1) // 2]
    found = {}
    for rank, usage in usages.items():
        excess = usage.peak - typical.peak
        if excess >= max(_MIN_SHARE * typical.peak, _MIN_BYTES):
            above = Counter(usage.lines) - Counter(typical.lines)
            lines = [
                LineBytes(*line, size)
                for line, size in above.most_common(_SHOWN_LINES)
                if size >= _MIN_LINE_SHARE * excess
            ]
            found[rank] = excess, lines
    return found
