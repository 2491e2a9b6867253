"""From a path to a printed report."""

from __future__ import annotations

from typing import TextIO

from opscope._loading import load_trace
from opscope.analysis.options import Options
from opscope.analysis.summary import summarise
from opscope.report.console import open_console
from opscope.report.terminal import print_report


def print_summary(path: str, stream: TextIO) -> None:
    print_report(summarise(load_trace(path), Options()), open_console(stream))
