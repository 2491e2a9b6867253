"""The one file: styles, data and script, under a policy that forbids the network.

The data is in packs: text that is small, and that can never be taken for markup. A pack is base64
of zlib of the length of some JSON, the JSON, and the bytes of its columns.
web/src/unpack.ts reads it.
"""

from __future__ import annotations

import base64
import hashlib
import html
import json
import os
import struct
import zlib
from collections.abc import Sequence
from importlib.resources import files
from typing import Any

import numpy as np
from msgspec import Struct
from msgspec.structs import astuple

from opscope.analysis.results import Place
from opscope.common.text import printable
from opscope.report.source import Located, short_place, source_line
from opscope.trace.table import Column

_CODE_WIDTH = 200
_ICON = (
    "data:image/svg+xml,%3Csvg xmlns='http://www.w3.org/2000/svg' viewBox='0 0 16 16'%3E"
    "%3Cpath fill='%230072b2' d='M1 15V10h4V6h4V1h3v7h3v7z'/%3E%3C/svg%3E"
)


def document(title: str, page: str, traces: Sequence[str] = ()) -> str:
    """`page` and `traces` are packs. A trace is opened only when it is looked at."""
    script, style = (
        files("opscope.report.html").joinpath(name).read_text("utf-8")
        for name in ("page.js", "page.css")
    )
    policy = (
        f"default-src 'none'; script-src {_digest(script)}; style-src {_digest(style)};"
        " img-src data:; base-uri 'none'; form-action 'none'"
    )
    packs = {"page": page} | {f"trace-{number}": text for number, text in enumerate(traces)}
    lines = [
        '<!doctype html>\n<html lang="en">\n<head>\n<meta charset="utf-8">',
        f'<meta http-equiv="Content-Security-Policy" content="{policy}">',
        '<meta name="viewport" content="width=device-width, initial-scale=1">',
        f"<title>{html.escape(printable(title))} - opscope</title>",
        f'<link rel="icon" href="{_ICON}">',
        f"<style>{style}</style>\n</head>\n<body>",
        "<noscript>This report is drawn by a script: allow it to run.</noscript>",
        *(f'<script type="text/plain" id="{name}">{text}</script>' for name, text in packs.items()),
        f"<script>{script}</script>\n</body>\n</html>\n",
    ]
    return "\n".join(lines)


def _digest(text: str) -> str:
    return f"'sha256-{base64.b64encode(hashlib.sha256(text.encode()).digest()).decode()}'"


def source_name(path: str) -> str:
    """Without its folders, since a page is made to be passed on."""
    return os.path.basename(os.path.abspath(path)) if path else "trace"


def line_data(at: Located | None, source_ns: int | None) -> dict[str, str]:
    """The only way in which source reaches a page: the one line that something names."""
    code = source_line(at, source_ns)[:_CODE_WIDTH]
    return {"place": short_place(at) if at and at.file else "", "code": code}


def pack(data: object, source_ns: int | None = None) -> str:
    """`data` holds structs, plain values, and columns of integers, which the page reads as doubles.

    A struct with a `file` and a `line` has its `place` and its `code` instead of its file.
    """
    body = bytearray()

    def encode(value: Any) -> Any:
        if isinstance(value, np.ndarray):
            planes, is_delta = _byte_planes(value.astype(np.int64))
            body.extend(planes.tobytes())
            return {"$column": [len(body) - planes.size, len(value), len(planes), int(is_delta)]}
        if isinstance(value, Struct):
            value = dict(zip(value.__struct_encode_fields__, astuple(value), strict=True))
            if "file" in value:
                value |= line_data(Place(value.pop("file"), value["line"]), source_ns)
        if isinstance(value, dict):
            return {printable(key): encode(item) for key, item in value.items()}
        if isinstance(value, (list, tuple)):
            return [encode(item) for item in value]
        return printable(value) if isinstance(value, str) else value

    head = json.dumps(encode(data), separators=(",", ":")).encode()
    return base64.b64encode(zlib.compress(struct.pack("<I", len(head)) + head + body)).decode()


def _byte_planes(numbers: Column) -> tuple[Column, bool]:
    """The low byte of every number, then the next, and so on: like bytes compress together.

    The numbers are the differences between neighbours, where those are much smaller.
    """
    deltas = np.diff(numbers, prepend=0)
    is_delta = 4 * abs(deltas).sum(dtype=float) < abs(numbers).sum(dtype=float)
    numbers = deltas if is_delta else numbers
    zigzag = ((numbers << 1) ^ (numbers >> 63)).astype("<u8")
    width = (int(zigzag.max(initial=0)).bit_length() + 7) // 8
    return zigzag.view(np.uint8).reshape(-1, 8).T[:width], bool(is_delta)
