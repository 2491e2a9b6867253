"""Find the table in a dump file, and gather the rows of several files."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np

from opscope.common.errors import OpscopeError
from opscope.formats.cann import files_under
from opscope.formats.cells import LARGEST
from opscope.formats.chunk import Chunk, require_columns
from opscope.formats.delimited import find_sheet
from opscope.formats.files import left_out
from opscope.formats.memscope.decode import STACKS, TIMES, Decoder
from opscope.formats.memscope.events import Events, Kind
from opscope.formats.sqlite import Database, is_sqlite, open_database
from opscope.trace.columns import groups
from opscope.trace.model import Trace

_DUMP_NAME = re.compile(r"(?:memscope|leaks)_dump_\d+\.csv")
_REQUIRED = {
    "Event": ("event",),
    "Event Type": ("eventtype",),
    "Timestamp(ns)": TIMES,
    "Process Id": ("processid",),
    "Device Id": ("deviceid",),
    "Ptr": ("ptr", "addr"),
    "Attr": ("attr", "sizebyte"),
}
_WANTED = {
    *(name for names in _REQUIRED.values() for name in names),
    *("id", "recordindex", "name", "threadid", "totalallocatedbyte", "totalreservedbyte", *STACKS),
}


def is_dump(path: Path) -> bool:
    if is_sqlite(path):
        with open_database(path) as database:
            return bool(_dump_tables(database))
    return find_sheet(path, _is_header) is not None


def find_dumps(path: Path, trace: Trace) -> list[Path]:
    """A file that has only a dump's name gets a caveat, or a device would be missed in silence."""
    dumps = []
    for file in files_under(path):
        if is_dump(file):
            dumps.append(file)
        elif _DUMP_NAME.fullmatch(file.name) and file.stat().st_size:
            trace.complete = False
            trace.caveats.append(left_out(str(file)))
    return dumps


def read_events(paths: Sequence[Path], trace: Trace) -> Events:
    """All rows in order of time. Their strings, stacks and layouts go into the trace's pools."""
    decoder = Decoder(trace)
    files = [Events.concatenate([decoder.decode(c) for c in _chunks(p, trace)]) for p in paths]
    if len(files) > 1:
        _refuse_separate_runs(paths, files, trace)
    events = Events.concatenate(files)
    del files
    if not len(events):
        raise OpscopeError(f"{paths[0]} has no events: give a dump that the run finished writing")
    if decoder.rounded:
        if len(np.unique(events.process)) > 1 or events.serial.min() < 0:
            raise OpscopeError(
                f"{paths[0]} has times like {decoder.rounded}, which lost digits in a spreadsheet:"
                " use the file as it was written"
            )
        events.time_ns, trace.timed = events.serial + 1, False
        trace.caveats.append(
            f"A spreadsheet rounded the times ({decoder.rounded}), so events are in order of ID."
        )
    if decoder.skipped and not len(events.of(Kind.MALLOC, Kind.OP_BEGIN, Kind.LAUNCH)):
        raise OpscopeError(
            f"{paths[0]} has only unknown events, or allocations without a size:"
            " give the dump as it was written"
        )
    if decoder.skipped:
        trace.complete = False
        trace.caveats.append(f"Rows left out for an unknown event or no size: {decoder.skipped}.")
    events = events.take(np.lexsort((events.serial, events.process, events.time_ns)))
    if len(paths) > 1:  # the tool copies some rows into every device's file
        keys = events.time_ns, events.process, events.serial, events.kind, events.address
        events = events.take(np.sort(groups(*keys)[0]))
    return events


def _is_header(names: set[str]) -> bool:
    return "processid" in names and len(names & {"event", "eventtype", "ptr", "attr", "addr"}) > 2


def _dump_tables(database: Database) -> list[str]:
    columns = {name: set(database.columns(name)) for name in database.tables}
    return [name for name, own in columns.items() if "event" in own and _is_header(own)]


def _chunks(path: Path, trace: Trace) -> Iterator[Chunk]:
    if sheet := not is_sqlite(path) and find_sheet(path, _is_header):
        require_columns(path, sheet.names, _REQUIRED)
        yield from sheet.chunks(_WANTED, optional=STACKS)
        trace.complete &= sheet.complete
        trace.caveats += sheet.caveats
        return
    with open_database(path) as database:
        for table in _dump_tables(database):
            titles = {n: title for n, title in database.columns(table).items() if n in _WANTED}
            require_columns(path, titles, _REQUIRED)
            first = 1
            for rows in database.chunks(table, list(titles), "TEXT"):
                columns = dict(zip(titles, zip(*rows, strict=True), strict=True))
                yield Chunk(path, titles, dict(columns), range(first, first + len(rows)))
                first += len(rows)
        trace.complete &= database.complete


def _refuse_separate_runs(paths: Sequence[Path], files: Sequence[Events], trace: Trace) -> None:
    """What one run left live would be added to the next one's peak."""
    spans: dict[tuple[int, int], tuple[int, int, Path]] = {}
    for path, events in zip(paths, files, strict=True):
        memory = events.take((events.kind == Kind.MALLOC) & (events.device > 0))
        for pid in np.unique(memory.process).tolist():
            times = events.time_ns[events.process == pid]
            for device in np.unique(memory.device[memory.process == pid]).tolist():
                begin, end, _ = spans.get((device, pid), (LARGEST, 0, path))
                spans[device, pid] = (min(begin, times.min()), max(end, times.max()), path)
    for (device, _), (_, end, first) in spans.items():
        for (other, _), (begin, _, second) in spans.items():
            if other == device and end < begin and first != second:
                raise OpscopeError(
                    f"{first} and {second} are separate runs on {trace.strings[device]}:"
                    " give one of them, or compare them with `opscope diff`"
                )
