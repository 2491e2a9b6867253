"""msMemScope and msleaks: their dumps, CSV or SQLite, and logs of their operator messages."""

from __future__ import annotations

from pathlib import Path

from opscope.formats.chrome_trace import opening_text
from opscope.trace.model import Trace


def detect(path: Path) -> bool:
    if opening_text(path):  # spare a Chrome trace the imports
        return False
    from opscope.formats.cann import files_under
    from opscope.formats.memscope import aten_log, dump

    return any(map(dump.is_dump, files_under(path))) or aten_log.is_log(path)


def read(path: Path) -> Trace:
    from opscope.formats.memscope import aten_log, dump
    from opscope.formats.memscope.build import build

    trace = Trace("memscope")
    if dumps := dump.find_dumps(path, trace):
        build(dump.read_events(dumps, trace), trace)
    else:
        aten_log.read_log(path, trace)
    return trace
