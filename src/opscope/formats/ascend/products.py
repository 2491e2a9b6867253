"""Tell the profiler's files apart by content, and group them by the capture that they describe."""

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


class Product(Enum):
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
class Capture:
    """One stretch of profiling of one process."""

    root: Path
    files: dict[Product, list[Path]] = field(default_factory=lambda: defaultdict(list))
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


def classify(path: Path) -> Product | None:
    if is_sqlite(path):
        with open_database(path) as database:
            tables = database.tables.keys()
        if "stringids" in tables and tables & {"pytorchapi", "memoryrecord", "opmemory"}:
            return Product.TORCH_DATABASE
        if "stringids" in tables and tables & {"task", "npuopmem"}:
            return Product.MSPROF_DATABASE
        return Product.SUMMARY if tables & {"steptracetime", "commanalyzertime"} else None
    if text := opening_text(path):
        return Product.TIMELINE if is_timeline(text) else None
    if sheet := find_sheet(path, is_header):
        return _sheet_product(set(sheet.names))
    return Product.SUMMARY if _SUMMARY_JSON.match(head_text(path, 512)) else None


def is_header(names: set[str]) -> bool:
    return _sheet_product(names) is not None


def _sheet_product(names: set[str]) -> Product | None:
    named = names & {"name", "opname"}
    timed = names & {"starttimeus", "taskstarttimeus", "durationus", "taskdurationus"}
    if timed and names & {"acceleratorcore", "tasktype", "waittimeus", "taskwaittimeus"}:
        return Product.KERNELS if named or len(timed) > 1 else None
    if {"kerneltype", "tasktimeus"} <= names:
        return Product.TASKS
    if {"optype", "coretype", "count", "totaltimeus"} <= names:
        return Product.KERNEL_TOTALS
    if "allocationtimeus" in names or {"sizekb", "releasetimeus"} <= names:
        return Product.BLOCKS
    if names & {"totalallocatedmb", "totalallocatedkb"} and names & {"component", "timestampus"}:
        return Product.LEVELS
    if names & _SUMMARY_COLUMNS or {"component", "timestampus"} <= names:
        return Product.SUMMARY
    return None


def find_captures(path: Path) -> list[Capture]:
    captures: dict[Path, Capture] = {}
    unreadable = []
    for file in files_under(path):
        product = classify(file)
        if product is None and _EVENT_FILE.fullmatch(file.name) and file.stat().st_size > 4:
            unreadable.append(file)
        if product not in (None, Product.SUMMARY):
            root = _root(file) if path.is_dir() else file
            captures.setdefault(root, Capture(root)).files[product].append(file)
    for file in unreadable:
        if _root(file) in captures:
            captures[_root(file)].unreadable.append(file)
    # The PyTorch profiler's output repeats that of the msprof collection inside its folder.
    outer = [
        capture
        for root, capture in captures.items()
        if not (root.name.startswith("PROF_") and root.parent in captures)
    ]
    found = [part for capture in outer for part in _split_ranks(capture)]
    for capture in found:
        capture.rank = _rank(capture)
    return found


def _root(file: Path) -> Path:
    folder = file.absolute().parent
    while _OUTPUT_FOLDER.fullmatch(folder.name):
        folder = folder.parent
    return folder


def _split_ranks(capture: Capture) -> list[Capture]:
    """People gather the databases or timelines of several ranks in one folder."""
    for product in (Product.TORCH_DATABASE, Product.TIMELINE):
        files = capture.files[product]
        if len(files) > 1 and not any(file.name.startswith("msprof_") for file in files):
            return [Capture(file, defaultdict(list, {product: [file]})) for file in files]
    return [capture]


def _rank(capture: Capture) -> int | None:
    folder = capture.root if capture.root.is_dir() else _root(capture.root)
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
