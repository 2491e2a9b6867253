"""From a path to its report."""

from __future__ import annotations

import os

from opscope._loading import load_trace
from opscope.analysis.options import Options
from opscope.analysis.results import Report
from opscope.analysis.summary import summarise


def report_path(
    path: str | os.PathLike[str], options: Options, scheduler: str | None = None
) -> Report:
    return summarise(load_trace(path), options)
