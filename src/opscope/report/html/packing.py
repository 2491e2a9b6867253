"""Data for the page, as text that is small and that can never be taken for markup.

A pack is base64 of zlib of: the length of some JSON, the JSON, and the bytes of its columns.
web/src/unpack.ts reads it.
"""

from __future__ import annotations

import base64
import json
import math
import struct
import zlib
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from msgspec import to_builtins

from opscope.common.text import printable
from opscope.trace.table import Column

_MOST_ROWS = 5000


class Steps(NamedTuple):
    """A column that is smaller as the differences between neighbours."""

    values: Column


def first_rows(rows: Sequence[object]) -> dict[str, Any]:
    """As much of a table as a page holds."""
    return {"rows": to_builtins(rows[:_MOST_ROWS]), "leftOut": max(len(rows) - _MOST_ROWS, 0)}


def pack(data: dict[str, Any]) -> str:
    """`data` holds plain values and columns of integers, which the page reads as doubles."""
    body = bytearray()

    def encode(value: Any) -> Any:
        if isinstance(value, (Steps, np.ndarray)):
            delta = isinstance(value, Steps)
            numbers = np.asarray(value.values if isinstance(value, Steps) else value, np.int64)
            planes = _byte_planes(np.diff(numbers, prepend=0) if delta else numbers)
            body.extend(planes.tobytes())
            return {"$column": [len(body) - planes.size, len(numbers), len(planes), int(delta)]}
        if isinstance(value, dict):
            return {key: encode(item) for key, item in value.items()}
        if isinstance(value, (list, tuple)):
            return [encode(item) for item in value]
        if isinstance(value, float) and not math.isfinite(value):
            return None
        return printable(value) if isinstance(value, str) else value

    head = json.dumps(encode(data), separators=(",", ":")).encode()
    return base64.b64encode(zlib.compress(struct.pack("<I", len(head)) + head + body)).decode()


def _byte_planes(numbers: Column) -> Column:
    """The low byte of every number, then the next, and so on: like bytes compress together."""
    zigzag = ((numbers << 1) ^ (numbers >> 63)).astype("<u8")
    width = (int(zigzag.max(initial=0)).bit_length() + 7) // 8
    return zigzag.view(np.uint8).reshape(-1, 8).T[:width]
