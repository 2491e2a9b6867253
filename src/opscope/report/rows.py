"""The rows of a query as JSON."""

from __future__ import annotations

import json
import re
from collections.abc import Iterator

import msgspec

from opscope.trace.sql import Rows

_BEYOND_ASCII = re.compile(r"[^\x00-\x7e]+")


def json_lines(rows: Rows) -> Iterator[str]:
    """A list with one object a row and a line. NaN and infinity, which JSON lacks, become null."""
    encode = msgspec.json.Encoder(enc_hook=str, decimal_format="number").encode
    yield "["
    for number, row in enumerate(rows, 1):
        text = encode(dict(zip(rows.columns, row, strict=True))).decode()
        text = _BEYOND_ASCII.sub(lambda match: json.dumps(match[0])[1:-1], text)
        yield f"  {text}," if number < len(rows) else f"  {text}"
    yield "]"
