"""Sizes, durations and counts as people read and type them."""

from __future__ import annotations

import re

from opscope.common.errors import OpscopeError

_SIZE = re.compile(r"(\d+(?:\.\d+)?)\s*(?:([kmgt])(i?))?b?", re.IGNORECASE)


def format_bytes(size: float) -> str:
    for unit in ("B", "KiB", "MiB", "GiB", "TiB"):
        if abs(size) < 1024 or unit == "TiB":
            break
        size /= 1024
    return f"{size:.0f} B" if unit == "B" else f"{size:.1f} {unit}"


def format_duration(nanoseconds: float) -> str:
    for unit, scale in (("h", 3.6e12), ("min", 6e10), ("s", 1e9), ("ms", 1e6), ("us", 1e3)):
        if abs(nanoseconds) >= scale:
            return f"{nanoseconds / scale:.1f} {unit}"
    return f"{nanoseconds:.0f} ns"


def parse_bytes(size: str | int) -> int:
    """Read `500MB` (powers of 1000), `2GiB` (powers of 1024) or a plain number of bytes."""
    match = _SIZE.fullmatch(str(size).strip())
    if not match:
        raise OpscopeError(f"{size!r} is not a size: write it like 500MB or 2GiB")
    number, prefix, binary = match.groups()
    power = "kmgt".index(prefix.lower()) + 1 if prefix else 0
    return int(float(number) * (1024 if binary else 1000) ** power)


def counted(number: int, noun: str) -> str:
    """As in `1 block`, `1,024 blocks` or `2 processes`."""
    return f"{number:,} {noun}{'' if number == 1 else 'es' if noun.endswith('s') else 's'}"
