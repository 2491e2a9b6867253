"""Reads the definitions file, and translates the log's numbers into those of a Trace."""

from __future__ import annotations

import json
from collections import defaultdict
from typing import Any

import numpy as np

from opscope.log.codes import dtype_name
from opscope.log.reader.generated import GeneratedFiles
from opscope.trace.model import NEVER, Layout, Note, Trace
from opscope.trace.sites import Frame, Site
from opscope.trace.table import Column

_FIELDS: dict[str, tuple[Any, ...]] = {
    "string": (int, str),
    "label": (int, str),
    "op": (int, str),
    "device": (int, str),
    "module": (int, str, str),
    "submitted": (int, int, int),
    "frame": (int, int, int, int, int),
    "site": (int, int, int, int, int, int),
    "layout": (int, str, int, str, list, (list, type(None))),
    "note": (str, int, int, dict),
    "oom": (int,) * 7,
}
_MAX_NUMBER = 2**28


class Definitions:
    """Feed it whole lines, in as many pieces as they come. It fills the pools of `trace`."""

    def __init__(self, trace: Trace, version: int) -> None:
        self.trace, self._version = trace, version
        self.damaged = False
        self.noted_serials: set[int] = set()  # of the blocks that notes name
        self.ooms: list[list[int]] = []
        self._texts: dict[int, str] = {0: ""}
        self._stacks: dict[int, tuple[Frame, ...]] = {0: ()}
        self._numbers: dict[str, dict[int, int]] = defaultdict(lambda: {0: 0})
        self._numbers["device"][0] = trace.strings.add("cpu")
        self._lookups: dict[str, Column] = {}
        self._submitters: dict[int, tuple[Frame, ...]] = {}  # by the number of a scope
        self._generated = GeneratedFiles()

    def feed(self, data: bytes) -> None:
        rows = [row for line in data.splitlines() if (row := self._parse(line))]
        self._lookups.clear()
        for note in (row for row in rows if row[0] == "note"):
            self._generated.learn(note[1], note[4])
        for table, *fields in rows:
            try:
                self._define(table, fields)
            except (KeyError, ValueError):
                self.damaged = True

    def _parse(self, line: bytes) -> list[Any] | None:
        try:
            row = json.loads(line)
            if row[0] not in _FIELDS and self._version > 1:  # a later opscope wrote it
                return None
            types = _FIELDS[row[0]]
            if len(row) > len(types) and all(map(isinstance, row[1:], types)):
                return row[: len(types) + 1]
        except (ValueError, LookupError, TypeError, RecursionError):
            pass
        self.damaged = True
        return None

    def _define(self, table: str, fields: list[Any]) -> None:
        trace, numbers = self.trace, self._numbers
        if table == "note":
            kind, time_ns, site, data = fields
            if not 0 <= time_ns < NEVER:
                raise ValueError(time_ns)
            trace.notes.append(
                Note(kind, time_ns, 0, self._with_sites(data), numbers["site"][site])
            )
            return
        if table == "oom":
            if not all(-1 <= value < 2**64 for value in fields):
                raise ValueError(fields)
            self.ooms.append([min(value, NEVER - 1) for value in fields])
            return
        number, *values = fields
        if not 0 < number < _MAX_NUMBER:
            raise ValueError(number)
        if table == "string":
            self._texts[number] = values[0]
        elif table == "frame":
            parent, file, line, function = values
            frame = Frame(self._texts[file], line % 2**31, self._texts[function])
            self._stacks[number] = _called(frame, self._stacks[parent])
        elif table == "site":
            numbers[table][number] = trace.sites.add(self._generated.explain(self._site(*values)))
        elif table == "layout":
            numbers[table][number] = trace.layouts.add(_layout(*values))
        elif table == "module":
            root, path = values
            numbers[table][number] = trace.strings.add(f"{root}.{path}" if path else root)
        elif table == "submitted":
            numbers["label"][number] = numbers["label"][values[1]]
            self._submitters[number] = trace.sites[numbers["site"][values[0]]].call_path
        else:
            numbers[table][number] = trace.strings.add(values[0])

    def _site(self, stack: int, module: int, scope: int, node: int, forward_site: int) -> Site:
        strings, numbers = self.trace.strings, self._numbers
        forward = self.trace.sites[numbers["site"][forward_site]]
        return Site(
            self._stacks[stack],
            strings[numbers["module"][module]] or forward.module,
            strings[numbers["label"][scope]] or forward.scope,
            self._texts[node],
            forward.call_path,
            self._submitters.get(scope, ()),
        )

    def _with_sites(self, value: Any) -> Any:
        """Replace the site numbers in a note's data with Site objects."""
        if isinstance(value, list):
            return [self._with_sites(item) for item in value]
        if not isinstance(value, dict):
            return value
        serials = value.get("serials")
        for serial in (value.get("serial"), *(serials if isinstance(serials, list) else ())):
            if isinstance(serial, int) and 0 < serial < NEVER:
                self.noted_serials.add(serial)
        return {
            key: self.trace.sites[self._numbers["site"].get(item, 0)]
            if (key == "site" or key.endswith("_site")) and isinstance(item, int)
            else self._with_sites(item)
            for key, item in value.items()
        }

    def translate(self, table: str, numbers: Column) -> Column:
        """The positions in the Trace's pool of the log's `numbers`. An unknown one gives 0."""
        if table == "string":  # most are parts of stacks, which the pool has no need of
            for number in set(np.unique(numbers).tolist()) - self._numbers[table].keys():
                if number in self._texts:
                    self._numbers[table][number] = self.trace.strings.add(self._texts[number])
                    self._lookups.pop(table, None)
        if table not in self._lookups:
            known = self._numbers[table]
            lookup = np.full(max(known) + 2, -1, np.int32)
            lookup[list(known)] = list(known.values())
            self._lookups[table] = lookup
        positions = self._lookups[table].take(numbers, mode="clip")
        if positions.min(initial=0) < 0:
            self.damaged = True
            return np.maximum(positions, 0)
        return positions


def _called(frame: Frame, callers: tuple[Frame, ...]) -> tuple[Frame, ...]:
    # multiprocessing starts a child with `python -c`, and that line is not the user's.
    if len(callers) == 1 and callers[0].file == "<string>" and "/multiprocessing/" in frame.file:
        return (frame,)
    return (frame, *callers)


def _layout(dtype: str, itemsize: int, device: str, shape: list[Any], strides: Any) -> Layout:
    numbers = [itemsize, *shape, *(strides or [])]
    whole = all(isinstance(number, int) and abs(number) < NEVER for number in numbers)
    if not whole or (strides is not None and len(strides) != len(shape)):
        raise ValueError(numbers)
    strides = None if strides is None else tuple(strides)
    return Layout(dtype_name(dtype), tuple(shape), strides, itemsize, device)
