"""Follow each NaN and infinity from its source, storage to storage."""

from __future__ import annotations

import math
from collections.abc import Iterable
from typing import Any

import torch

from opscope.capture.hooks.calls import WRITES, Call, Operand
from opscope.capture.hooks.stack import calling_frame, user_line
from opscope.check.contents import Range, is_finite
from opscope.check.insides import inside_of
from opscope.check.journal import at_line
from opscope.check.memory import StorageMap
from opscope.check.rules import moves_elements
from opscope.check.rules.nonfinite.sources import (
    Entry,
    Scanned,
    SourceKind,
    Sources,
    Spread,
    Taint,
    numbers_given,
    type_of,
)
from opscope.check.rules.nonfinite.uses import passes_literal_nan
from opscope.check.tools import Tools
from opscope.log.codes import Role

_MOST_BATCH_BYTES = 1 << 28  # larger shared memory is no batch, and is not read unless it is used

_NUMPY, _PYTHON, _FILE = "from NumPy", "from Python numbers", "from a file"
_PROCESS = "from another process"

# These outlast a recording's objects, so that a forked worker knows what its parent knew.
_entries: StorageMap[Entry] = StorageMap()
_taints: StorageMap[Taint | None] = StorageMap()  # None: no source to blame, as for a mask


class Flow:
    def __init__(self, tools: Tools) -> None:
        self._tools, self._contents = tools, tools.contents
        self.sources = Sources(tools)
        self._passed_at: dict[int, Taint | None] = {}  # the latest, by the operator's site
        self.taints = _taints.values
        for taint in filter(None, list(self.taints.values())):  # its sites were the parent's
            taint.source.places = [at_line("entered", taint.source.line)]
            taint.source.became_nan = []

    def close(self) -> None:
        _entries.clear()
        _taints.clear()

    def mark(self, operand: Operand, taint: Taint | None) -> None:
        _taints.put(operand.storage, self._contents.storage(operand), taint, self._tools.source)

    def unmark(self, operand: Operand) -> None:
        _taints.discard(operand.storage)

    def mark_copy(self, given: Operand, copy: Operand) -> None:
        """For a copy that no floating-point operator shows."""
        if given.storage in self.taints:
            self.mark(copy, self.taints[given.storage])
        elif entry := _entries.values.get(given.storage):
            _entries.put(copy.storage, self._contents.storage(copy), entry._replace(view=None))

    def note_entry(self, call: Call) -> None:
        """`lift_fresh` ends `from_numpy` and `tensor`, and `set_` ends loading and unpickling."""
        operand = (call.outputs or call.after)[0]
        if not operand.storage or operand.storage in self.taints:
            return
        is_bytes = operand.layout.dtype == "uint8"  # which may get a type later
        if not (operand.layout.floating or is_bytes):
            return
        earlier = _entries.values.get(operand.storage)
        if earlier and (earlier.way == _FILE or call.operator.short_name == "set_"):
            return
        storage, batch = self._contents.storage(operand), ""
        if call.operator.short_name == "set_":
            way = _PROCESS if operand.layout.on_cpu and storage.is_shared() else _FILE
            may_be_batch = way == _PROCESS and operand.layout.extent <= _MOST_BATCH_BYTES
            if may_be_batch and operand.layout.floating and self.not_finite([operand]):
                batch = self.batch_name(operand)
        elif operand.exposed:  # NumPy may yet write to it, so it is read only when it is used
            way = _NUMPY
        elif not operand.layout.floating or is_finite(found := self._contents.extremes(operand)):
            return
        elif not math.isnan(found[0]):
            self.mark(operand, None)
            return
        elif passes_literal_nan(calling_frame()):
            self.mark(operand, self.sources.written(call))
            return
        else:
            way = _PYTHON
        entry = Entry(way, user_line(), (operand.address - operand.base, operand.layout), batch)
        _entries.put(operand.storage, storage, entry)

    def batch_name(self, operand: Operand) -> str:
        return f"{type_of(operand)} {self._contents.digest(operand):x}"

    def begin(self, call: Call) -> None:
        call.state[self] = {
            operand.impl: self._contents.extremes(operand)
            for operand in call.inputs
            if operand.role == Role.UPDATE and operand.storage and operand.layout.floating
        }

    def range_before(self, call: Call, operand: Operand) -> Range:
        for given, before in zip(call.inputs, call.screened or (), strict=False):
            if given.impl == operand.impl and isinstance(before, tuple):
                return before
        return call.state.get(self, {}).get(operand.impl) or self._contents.extremes(operand)

    def not_finite(self, operands: Iterable[Operand]) -> Scanned:
        extremes = self._contents.extremes
        return [(o, found) for o in operands if not is_finite(found := extremes(o))]

    def scan(self, values: Iterable[Any]) -> dict[int, tuple[Operand, Range]]:
        """The tensors among these that are not finite, by their position."""
        describe = self._tools.source.describe
        operands = {n: describe(value) for n, value in enumerate(values) if torch.is_tensor(value)}
        return {
            number: scanned
            for number, operand in operands.items()
            if operand.storage and operand.layout.floating
            for scanned in self.not_finite([operand])
        }

    def spread(self, call: Call, results: list[Operand], bad: Scanned) -> Taint | None:
        """Trace the results that are not finite to their source, which may be this operator."""
        if call.operator.custom and all(operand.storage in self.taints for operand, _ in bad):
            return None  # the operators that it called have accounted for them
        inputs = [
            (now, self.range_before(call, now))
            for now in call.after
            if now.storage and now.layout.floating and now.role not in (Role.WRITE, Role.VIEW)
        ]
        nan = any(math.isnan(found[0]) for _, found in bad)
        with_nan = [(operand, found) for operand, found in inputs if math.isnan(found[0])]
        suspects = with_nan or [(o, found) for o, found in inputs if not is_finite(found)]
        numbers = numbers_given(self._tools, call)
        given = any(map(math.isnan, numbers)) if nan else not all(map(math.isfinite, numbers))
        passed_on = with_nan or (suspects and not nan) or any(o.opaque for o in call.after)
        known = [(o, found) for o, found in suspects if not self._is_kernels_work(call, o)]
        taint = self.inherited(known, call, bad[0][0])

        if given or passed_on:
            if call.outer and suspects and not (given or known):
                for operand, _ in bad:  # the custom operator will answer for them
                    if operand.whole:
                        self.unmark(operand)
                return None
            if given and nan and not (taint and taint.nan):
                taint = self.sources.written(call)
        elif taint and not ("softmax" in call.operator.short_name and _is_mask(taint)):
            # An infinity became a NaN. If that is a row masked whole, the softmax is to blame.
            source = taint.source
            source.became_nan = source.became_nan or [self.sources.place("became NaN", call)]
            taint = Taint(source, True, Spread.THROUGH_A_MODEL)
        elif self._tools.chosen(call):
            source = self.sources.made(call, bad, inputs, nan, bad[0][0] is results[0])
            taint = Taint(source, nan, Spread.THROUGH_A_MODEL)
        else:
            taint = None
        for operand, _ in bad:
            self.mark(operand, taint)
        self._passed_at[call.site] = taint
        return taint

    def inherited(
        self, suspects: Scanned, call: Call | None = None, result: Operand | None = None
    ) -> Taint | None:
        """What a result takes from these inputs: of several sources, the likeliest to be wrong."""
        pairs = [(c, o) for o, found in suspects if (c := self.taint_of(o, found, call))]
        if not pairs:
            return None
        best, operand = max(pairs, key=lambda pair: _suspicion(pair[0]))
        for other, _ in pairs:
            other.source.merged_into.add(best.source)
        if best.spread == Spread.THROUGH_A_MODEL or not (call and result):
            return best
        return best._replace(spread=max(best.spread, self._spread_by(call, operand, result)))

    def taint_of(self, operand: Operand, found: Range, call: Call | None) -> Taint | None:
        """For a tensor that is not finite. If no known operator wrote it, it entered."""
        if operand.storage in self.taints:
            return self.taints[operand.storage]
        entry, nan = _entries.values.get(operand.storage), math.isnan(found[0])
        # gloo copies a reduction's result out of a buffer of its own.
        reduced = not entry and calling_frame().f_code.co_filename.endswith("distributed_c10d.py")
        if reduced or self._tools.writers.is_communicated(operand):
            return Taint(self.sources.received, nan, Spread.THROUGH_A_MODEL)
        if not entry and torch._C._current_autograd_node() is not None:
            # A composite operator saved it, as `cross_entropy` does its log-probabilities.
            block = self._tools.block(operand)
            if taint := self._passed_at.get(block.site if block else -1):
                return taint._replace(nan=nan)
            return None
        if not (nan or entry):
            return None  # most likely a mask
        return Taint(self.sources.entered(operand, found, entry, call), nan, Spread.IN_PLACE)

    def _is_kernels_work(self, call: Call, operand: Operand) -> bool:
        """Inside a custom operator: memory that its kernel may have written with no operator."""
        inside = inside_of(call.outer)
        if not inside or operand.storage in self.taints:
            return False
        entry = _entries.values.get(operand.storage)
        if entry and entry.way == _PYTHON:
            return False
        given = call.outer and any(operand.storage == o.storage for o in call.outer.inputs)
        return not given and (operand.exposed or operand.base in inside.bases)

    def _spread_by(self, call: Call, given: Operand, result: Operand) -> Spread:
        if moves_elements(call.operator):
            return Spread.IN_PLACE
        if torch._C._current_autograd_node() is not None:
            return Spread.THROUGH_A_MODEL
        count = self._contents.count_not_finite
        if given.layout.shape == result.layout.shape and count(given) == count(result):
            return Spread.IN_PLACE
        tensors = (self._tools.tensor(call, o) for o in call.after if o.storage)
        with torch._C.DisableTorchFunction():
            learned = any(t.requires_grad or isinstance(t, torch.nn.Parameter) for t in tensors)
        return Spread.THROUGH_A_MODEL if learned else Spread.INTO_OTHER_VALUES


def results_of(call: Call) -> list[Operand]:
    """The floating-point tensors that the operator computed."""
    results = [o for o in call.outputs if o.role == Role.OUTPUT]
    if call.operator.writes and not call.failed:
        results += [o for o in call.after if o.role in WRITES]
    return [o for o in results if o.storage and o.layout.floating]


def _suspicion(taint: Taint) -> tuple[bool, bool, Spread]:
    kind = taint.source.kind
    return kind is SourceKind.MADE, kind is not SourceKind.RECEIVED, taint.spread


def _is_mask(taint: Taint) -> bool:
    return taint.source.value == "-inf"
