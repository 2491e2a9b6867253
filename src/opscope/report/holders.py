"""What was live before an attach has no line, so the summary lists its holders in their place."""

from __future__ import annotations

from collections import Counter

from msgspec.structs import replace

from opscope.analysis.results import Device
from opscope.log.codes import HELD_BY

_ROWS = 8


def largest_holders(device: Device) -> list[tuple[str, int]]:
    held = Counter({k: size for k, size in device.by_category.items() if k.startswith(HELD_BY)})
    return held.most_common(_ROWS)


def holders_as_one(device: Device) -> Device:
    sizes: Counter[str] = Counter()
    for label, size in device.by_category.items():
        sizes["held from before" if label.startswith(HELD_BY) else label] += size
    return replace(device, by_category=dict(sizes.most_common()))
