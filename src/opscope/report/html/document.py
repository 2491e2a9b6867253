"""The one file: styles, data and script, under a policy that forbids the network."""

from __future__ import annotations

import base64
import hashlib
import html
from collections.abc import Sequence
from importlib.resources import files
from typing import Any

from opscope.common.text import printable
from opscope.report.html.packing import pack

_ICON = (
    "data:image/svg+xml,%3Csvg xmlns='http://www.w3.org/2000/svg' viewBox='0 0 16 16'%3E"
    "%3Cpath fill='%230072b2' d='M1 15V10h4V6h4V1h3v7h3v7z'/%3E%3C/svg%3E"
)


def document(title: str, page: dict[str, Any], traces: Sequence[str] = ()) -> str:
    """`traces` are packs, each of which the page opens only when it is looked at."""
    script, style = (
        files("opscope.report.html").joinpath(name).read_text("utf-8")
        for name in ("page.js", "page.css")
    )
    policy = (
        f"default-src 'none'; script-src {_digest(script)}; style-src {_digest(style)};"
        " img-src data:; base-uri 'none'; form-action 'none'"
    )
    packs = {"page": pack(page)} | {f"trace-{number}": text for number, text in enumerate(traces)}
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
