"""Tell the profiler's files apart by content, and group them by the profile that they describe."""

from __future__ import annotations

import json
import re
from collections import defaultdict
from dataclasses import dataclass, field
from enum import Enum, auto
from pathlib import Path

from opscope.formats.ascend.signature import is_timeline
from opscope.formats.cann import files_under
from opscope.formats.chrome_trace import opening_text
from opscope.formats.delimited import find_sheet
from opscope.formats.files import head_text
from opscope.formats.sqlite import is_sqlite, open_database


class FileKind(Enum):
    KERNELS = auto()  # kernel_details.csv, op_summary.csv
    TASKS = auto()  # task_time.csv
    KERNEL_TOTALS = auto()  # op_statistic.csv
    LEVELS = auto()  # memory_record.csv
    BLOCKS = auto()  # operator_memory.csv
    TIMELINE = auto()  # trace_view.json, msprof.json
    TORCH_DATABASE = auto()
    MSPROF_DATABASE = auto()
    SUMMARY = auto()


@dataclass
class Profile:
    """One stretch of profiling of one process."""

    root: Path
    files: dict[FileKind, list[Path]] = field(default_factory=lambda: defaultdict(list))
    rank: int | None = None
    unreadable: list[Path] = field(default_factory=list)


_OUTPUT_FOLDER = re.compile(
    r"ASCEND_PROFILER_OUTPUT|mindstudio_profiler_output|summary|timeline|device_\d+|host"
)
_EVENT_FILE = re.compile(
    r"(?:kernel_details|op_summary|memory_record|operator_memory).*\.csv|trace_view.*\.json"
    r"|msprof_.*\.(?:json|db)|ascend_pytorch_profiler.*\.db"
)
_SUMMARY_JSON = re.compile(
    r'\s*\{\s*"(?:step\d*"\s*:\s*\{\s*"(?:p2p|collective)|config"\s*:\s*\{\s*"common_config)"'
)
_SUMMARY_COLUMNS = {"hostselfdurationus", "communicationnotoverlapped", "hitrate", "apiname"}


def classify(path: Path) -> FileKind | None:
    if is_sqlite(path):
        with open_database(path) as database:
            tables = database.tables.keys()
        if "stringids" in tables and tables & {"pytorchapi", "memoryrecord", "opmemory"}:
            return FileKind.TORCH_DATABASE
        if "stringids" in tables and tables & {"task", "npuopmem"}:
            return FileKind.MSPROF_DATABASE
        return FileKind.SUMMARY if tables & {"steptracetime", "commanalyzertime"} else None
    if text := opening_text(path):
        return FileKind.TIMELINE if is_timeline(text) else None
    if sheet := find_sheet(path, is_header):
        return _sheet_kind(set(sheet.names))
    return FileKind.SUMMARY if _SUMMARY_JSON.match(head_text(path, 512)) else None


def is_header(names: set[str]) -> bool:
    return _sheet_kind(names) is not None


def _sheet_kind(names: set[str]) -> FileKind | None:
    named = names & {"name", "opname"}
    timed = names & {"starttimeus", "taskstarttimeus", "durationus", "taskdurationus"}
    if timed and names & {"acceleratorcore", "tasktype", "waittimeus", "taskwaittimeus"}:
        return FileKind.KERNELS if named or len(timed) > 1 else None
    if {"kerneltype", "tasktimeus"} <= names:
        return FileKind.TASKS
    if {"optype", "coretype", "count", "totaltimeus"} <= names:
        return FileKind.KERNEL_TOTALS
    if "allocationtimeus" in names or {"sizekb", "releasetimeus"} <= names:
        return FileKind.BLOCKS
    if names & {"totalallocatedmb", "totalallocatedkb"} and names & {"component", "timestampus"}:
        return FileKind.LEVELS
    if names & _SUMMARY_COLUMNS or {"component", "timestampus"} <= names:
        return FileKind.SUMMARY
    return None


def find_profiles(path: Path) -> list[Profile]:
    profiles: dict[Path, Profile] = {}
    unreadable = []
    for file in files_under(path):
        kind = classify(file)
        if kind is None and _EVENT_FILE.fullmatch(file.name) and file.stat().st_size > 4:
            unreadable.append(file)
        if kind not in (None, FileKind.SUMMARY):
            root = _root(file) if path.is_dir() else file
            profiles.setdefault(root, Profile(root)).files[kind].append(file)
    for file in unreadable:
        if _root(file) in profiles:
            profiles[_root(file)].unreadable.append(file)
    # The PyTorch profiler's output repeats that of the msprof collection inside its folder.
    outer = [
        profile
        for root, profile in profiles.items()
        if not (root.name.startswith("PROF_") and root.parent in profiles)
    ]
    found = [each for profile in outer for each in _split_ranks(profile)]
    for profile in found:
        profile.rank = _rank(profile)
    return found


def _root(file: Path) -> Path:
    folder = file.absolute().parent
    while _OUTPUT_FOLDER.fullmatch(folder.name):
        folder = folder.parent
    return folder


def _split_ranks(profile: Profile) -> list[Profile]:
    """People gather the databases or timelines of several ranks in one folder."""
    for kind in (FileKind.TORCH_DATABASE, FileKind.TIMELINE):
        files = profile.files[kind]
        if len(files) > 1 and not any(file.name.startswith("msprof_") for file in files):
            return [Profile(file, defaultdict(list, {kind: [file]})) for file in files]
    return [profile]


def _rank(profile: Profile) -> int | None:
    folder = profile.root if profile.root.is_dir() else _root(profile.root)
    infos = list(folder.glob("profiler_info*.json"))
    if len(infos) != 1 or not infos[0].is_file():
        return None
    if match := re.fullmatch(r"profiler_info_(\d{1,9})", infos[0].stem):
        return int(match[1])
    try:
        rank = json.loads(head_text(infos[0]))["rank_id"]
    except (ValueError, KeyError, TypeError, RecursionError):
        return None
    return rank if isinstance(rank, int) and 0 <= rank < 2**31 else None
