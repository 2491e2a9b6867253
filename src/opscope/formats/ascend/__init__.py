"""Exports of the Ascend PyTorch profiler and of msprof: folders, databases, CSV and JSON."""

from __future__ import annotations

from pathlib import Path

from opscope.common.errors import OpscopeError
from opscope.formats.ascend.signature import is_timeline
from opscope.formats.chrome_trace import opening_text
from opscope.trace.model import Trace


def detect(path: Path) -> bool:
    if text := opening_text(path):
        return is_timeline(text)
    from opscope.formats.ascend.profiles import FileKind, classify
    from opscope.formats.cann import files_under

    if path.is_file():
        return classify(path) is not None
    # Summaries alone leave a raw collection in the same folder to its own reader.
    return any(classify(file) not in (None, FileKind.SUMMARY) for file in files_under(path))


def read(path: Path) -> Trace:
    from opscope.formats.ascend.build import read_profiles
    from opscope.formats.ascend.profiles import find_profiles

    profiles = find_profiles(path)
    if not profiles:
        raise OpscopeError(
            f"{path} is a summary of an Ascend profile, with no events: give the profile's folder,"
            " or its kernel_details.csv, trace_view.json or main database"
        )
    return read_profiles(profiles)
