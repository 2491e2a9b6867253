"""Tell an Ascend timeline from other Chrome traces by how it opens."""

from __future__ import annotations

import re

# Kineto writes an object whose times are numbers. These are what only Ascend's tools write.
_ASCEND_JSON = re.compile(
    r'"name"\s*:\s*"(?:Ascend Hardware|CANN|AI Core Freq|Overlap Analysis|torch_to_npu)"'
    r'|"(?:Physic Stream Id|async_npu|Task Type)"'
)
_BARE_ARRAY_WITH_TEXT_TIMES = re.compile(r'\s*\[.*?"ts"\s*:\s*"\d{16}', re.DOTALL)


def is_timeline(text: str) -> bool:
    marked = _ASCEND_JSON.search(text) or _BARE_ARRAY_WITH_TEXT_TIMES.match(text)
    return bool(marked) or _is_old_timeline(text)


def _is_old_timeline(text: str) -> bool:
    """Its times can be numbers too, and its first device event can lie far into the file."""
    if not text.lstrip().startswith("[") or '"Sequence number"' not in text:
        return False
    return '"External id"' not in text and '"Fwd thread id"' in text and '"Ev Idx"' not in text
