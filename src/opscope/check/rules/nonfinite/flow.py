"""Follow each NaN and infinity from its source, storage to storage."""

from __future__ import annotations

import math
import threading
from collections.abc import Iterable
from dataclasses import dataclass, field
from enum import Enum, IntEnum
from typing import Any, NamedTuple

import torch

from opscope.capture.hooks.calls import WRITES, Call, Operand
from opscope.capture.hooks.stack import Line, calling_frame, user_line
from opscope.check.contents import Range, is_finite
from opscope.check.insides import inside_of
from opscope.check.journal import argument_name, at_call, at_caller, at_line, at_site
from opscope.check.memory import Region, StorageMap
from opscope.check.rules import moves_elements, names
from opscope.check.syntax import passes_literal_nan
from opscope.check.tools import Tools
from opscope.common.paths import Owner, owner
from opscope.log.codes import Role
from opscope.log.notes.checks import Place

# An infinity from these is an overflow of a finite result, and not a pole or a saturated `exp`.
_ACCUMULATING = names("""
    mul square pow sum mean var std norm linalg_norm linalg_vector_norm dot mm bmm matmul addmm
    linear einsum cumsum to to_copy
""")
_MOST_INPUTS_SHOWN = 6
_HUGE = 1e15  # no healthy model has such values, though a mask may, below zero
_MOST_BATCH_BYTES = 1 << 28  # larger shared memory is no batch, and is not read unless it is used

Scanned = list[tuple[Operand, Range]]


class Birth(Enum):
    MADE = "an operator made it from finite values"
    ENTERED = "it came from outside torch"
    RECEIVED = "another rank sent it, and answers for it"
    WRITTEN = "the program asked for a NaN, as for padding"


class Spread(IntEnum):
    """How far a value has got. One that was not made may only mark what is missing."""

    IN_PLACE = 0
    INTO_OTHER_VALUES = 1
    THROUGH_A_MODEL = 2


@dataclass(eq=False)
class Source:
    """All the values of one kind that are not finite and began at one place."""

    birth: Birth
    value: str  # "NaN", "inf" or "-inf"
    origin: str  # the first half of a message
    problem: str
    op: str | None
    line: Line | None
    places: list[Place | None]
    evidence: dict[str, Any]
    batch: str = ""  # see `Sent`
    backward: bool = False
    half: bool = False  # a float16 gradient, which loss scaling lets overflow on purpose
    overflowed_at: float = 0  # the largest value of its type, if a finite result exceeded it
    noticeable: bool = True  # it is not in an output that may be scratch space
    differentiable: bool = False  # made in forward, from a tensor that requires grad
    compiled: bool = False
    became_nan: list[Place | None] = field(default_factory=list)
    merged_into: set[Source] = field(default_factory=set)  # a storage carries only one source

    # What the program did about it.
    removed: set[bool] = field(default_factory=set)  # True for its NaNs, False for its infinities
    tested_at: set[int] = field(default_factory=set)  # sites
    recovered: bool = False  # the program rejected it, and went on with finite values
    forgiven: bool = False  # it is never reported, as when loss scaling has seen it
    reported: bool = False

    def successors(self) -> set[Source]:
        """Itself, and those whose values it has joined."""
        seen, new = set[Source](), {self}
        while new:
            seen |= new
            new = {later for source in new for later in source.merged_into} - seen
        return seen


class Carried(NamedTuple):
    source: Source
    nan: bool
    spread: Spread


class _Entry(NamedTuple):
    """Memory that torch was handed with its contents."""

    way: str
    line: Line | None
    region: Region
    batch: str = ""


class _Thread(threading.local):
    replayed: Line | None = None  # the statement of a compiled graph that is being run again


_NUMPY, _PYTHON, _FILE = "from NumPy", "from Python numbers", "from a file"
_PROCESS = "from another process"

# These outlast a recording's objects, so that a forked worker knows what its parent knew.
_entries: StorageMap[_Entry] = StorageMap()
_carried: StorageMap[Carried | None] = StorageMap()  # None: no source to blame, as for a mask


class Flow:
    def __init__(self, tools: Tools) -> None:
        self._tools, self._contents = tools, tools.contents
        self._sources: dict[tuple[Any, ...], Source] = {}
        self._received = Source(Birth.RECEIVED, "inf", "", "", None, None, [], {}, forgiven=True)
        self._passed_at: dict[int, Carried | None] = {}  # the latest, by the operator's site
        self.carried = _carried.values
        self.thread = _Thread()
        for carried in filter(None, list(self.carried.values())):  # its sites were the parent's
            carried.source.places = [at_line("entered", carried.source.line)]
            carried.source.became_nan = []

    @property
    def sources(self) -> list[Source]:
        return list(self._sources.values())

    def close(self) -> None:
        _entries.clear()
        _carried.clear()

    def mark(self, operand: Operand, carried: Carried | None) -> None:
        _carried.put(operand.storage, self._contents.storage(operand), carried, self._tools.source)

    def unmark(self, operand: Operand) -> None:
        _carried.discard(operand.storage)

    def mark_copy(self, given: Operand, copy: Operand) -> None:
        """For a copy that no floating-point operator shows."""
        if given.storage in self.carried:
            self.mark(copy, self.carried[given.storage])
        elif entry := _entries.values.get(given.storage):
            _entries.put(copy.storage, self._contents.storage(copy), entry)

    def note_entry(self, call: Call) -> None:
        """`lift_fresh` ends `from_numpy` and `tensor`, and `set_` ends loading and unpickling."""
        operand = (call.outputs or call.after)[0]
        if not operand.storage or operand.storage in self.carried:
            return
        if (
            not operand.layout.floating and operand.layout.dtype != "uint8"
        ):  # bytes get a type later
            return
        earlier = _entries.values.get(operand.storage)
        if earlier and (earlier.way == _FILE or call.operator.short_name == "set_"):
            return
        storage, batch = self._contents.storage(operand), ""
        if call.operator.short_name == "set_":
            way = _PROCESS if operand.layout.on_cpu and storage.is_shared() else _FILE
            small = way == _PROCESS and operand.layout.extent <= _MOST_BATCH_BYTES
            if (
                small
                and operand.layout.floating
                and not is_finite(self._contents.extremes(operand))
            ):
                batch = self.batch_name(operand)
        elif operand.exposed:  # NumPy may yet write to it, so it is read only when it is used
            way = _NUMPY
        elif not operand.layout.floating or is_finite(found := self._contents.extremes(operand)):
            return
        elif not math.isnan(found[0]):
            self.mark(operand, None)
            return
        elif passes_literal_nan(calling_frame()):
            self.mark(operand, self._written(call))
            return
        else:
            way = _PYTHON
        entry = _Entry(way, user_line(), Region.of(operand, self._contents), batch)
        _entries.put(operand.storage, storage, entry)

    def batch_name(self, operand: Operand) -> str:
        return f"{_type_of(operand)} {self._contents.digest(operand):x}"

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

    def spread(self, call: Call, results: list[Operand], bad: Scanned) -> Carried | None:
        """Trace the results that are not finite to their source, which may be this operator."""
        if call.operator.custom and all(operand.storage in self.carried for operand, _ in bad):
            return None  # the operators that it called have accounted for them
        inputs = [
            (now, self.range_before(call, now))
            for now in call.after
            if now.storage and now.layout.floating and now.role not in (Role.WRITE, Role.VIEW)
        ]
        nan = any(math.isnan(found[0]) for _, found in bad)
        with_nan = [(operand, found) for operand, found in inputs if math.isnan(found[0])]
        suspects = with_nan or [(o, found) for o, found in inputs if not is_finite(found)]
        numbers = _numbers_given(self._tools, call)
        given = any(map(math.isnan, numbers)) if nan else not all(map(math.isfinite, numbers))
        passed_on = with_nan or (suspects and not nan) or any(o.opaque for o in call.after)
        known = [(o, found) for o, found in suspects if not self._is_kernels_work(call, o)]
        carried = self.inherited(known, call, bad[0][0])

        if given or passed_on:
            if call.outer and suspects and not (given or known):
                for operand, _ in bad:  # the custom operator will answer for them
                    if operand.whole:
                        self.unmark(operand)
                return None
            if given and nan and not (carried and carried.nan):
                carried = self._written(call)
        elif carried and not ("softmax" in call.operator.short_name and _is_mask(carried)):
            # An infinity became a NaN. If that is a row masked whole, the softmax is to blame.
            source = carried.source
            source.became_nan = source.became_nan or [self._place("became NaN", call)]
            carried = Carried(source, True, Spread.THROUGH_A_MODEL)
        elif self._tools.chosen(call):
            source = self._made(call, bad, inputs, nan, bad[0][0] is results[0])
            carried = Carried(source, nan, Spread.THROUGH_A_MODEL)
        else:
            carried = None
        for operand, _ in bad:
            self.mark(operand, carried)
        self._passed_at[call.site] = carried
        return carried

    def inherited(
        self, suspects: Scanned, call: Call | None = None, result: Operand | None = None
    ) -> Carried | None:
        """What a result takes from these inputs: of several sources, the likeliest to be wrong."""
        pairs = [(c, o) for o, found in suspects if (c := self.carried_by(o, found, call))]
        if not pairs:
            return None
        best, operand = max(pairs, key=lambda pair: _suspicion(pair[0]))
        for other, _ in pairs:
            other.source.merged_into.add(best.source)
        if best.spread == Spread.THROUGH_A_MODEL or not (call and result):
            return best
        return best._replace(spread=max(best.spread, self._spread_by(call, operand, result)))

    def carried_by(self, operand: Operand, found: Range, call: Call | None) -> Carried | None:
        """For a tensor that is not finite. If no known operator wrote it, it entered."""
        if operand.storage in self.carried:
            return self.carried[operand.storage]
        entry, nan = _entries.values.get(operand.storage), math.isnan(found[0])
        # gloo copies a reduction's result out of a buffer of its own.
        reduced = not entry and calling_frame().f_code.co_filename.endswith("distributed_c10d.py")
        if reduced or self._tools.writers.is_communicated(operand):
            return Carried(self._received, nan, Spread.THROUGH_A_MODEL)
        if not entry and torch._C._current_autograd_node() is not None:
            # A composite operator saved it, as `cross_entropy` does its log-probabilities.
            block = self._tools.block(operand)
            if carried := self._passed_at.get(block.site if block else -1):
                return carried._replace(nan=nan)
            return None
        if not (nan or entry):
            return None  # most likely a mask
        return Carried(
            self._entered(operand, _value_of([found]), entry, call), nan, Spread.IN_PLACE
        )

    def _is_kernels_work(self, call: Call, operand: Operand) -> bool:
        """Inside a custom operator: memory that its kernel may have written with no operator."""
        inside = inside_of(call.outer)
        if not inside or operand.storage in self.carried:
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

    def _place(self, role: str, call: Call) -> Place | None:
        return at_line(role, self.thread.replayed) or at_call(role, call)

    def _entered(
        self, operand: Operand, value: str, entry: _Entry | None, call: Call | None
    ) -> Source:
        what = "A NaN" if value == "NaN" else f"An infinity ({value})"
        used = self._place("first used", call) if call else None
        if entry:
            line, origin = entry.line, f"{what} entered {entry.way}"
            places = [at_line("entered", line), used]
        else:
            line, origin = user_line(), f"{what} came from outside the checked operators"
            places = [self._tools.allocated(operand), used]
        new = Source(Birth.ENTERED, value, origin, "nonfinite.data", None, line, places, {})
        source = self._sources.setdefault((origin, line), new)
        if not source.reported:  # the latest is the likeliest to do the harm
            whole = self._tools.revisit(entry.region) if entry else None
            source.evidence = self._locate(operand, whole, value == "NaN")
            source.batch, source.places = entry.batch if entry else "", places
        return source

    def _locate(self, used: Operand, whole: Operand | None, nan: bool) -> dict[str, Any]:
        """The index is in the tensor that entered, of which `used` may be one row."""
        index = self._contents.first_not_finite(used, nan)
        if whole and whole.storage == used.storage and whole.layout.floating and index is not None:
            steps = zip(index, used.layout.strides, strict=True)
            address = used.address + used.layout.itemsize * sum(i * step for i, step in steps)
            if (within := _index_at(address, whole)) is not None:
                used, index = whole, within
        return {"tensor": _type_of(used), "index": index}

    def _written(self, call: Call) -> Carried:
        line = self.thread.replayed or user_line()
        origin, places = "The program wrote a NaN here", [self._place("written", call)]
        evidence = {"written_in_step": self._tools.session.step}
        new = Source(Birth.WRITTEN, "NaN", origin, "nonfinite.data", None, line, places, evidence)
        return Carried(self._sources.setdefault((origin, line), new), True, Spread.IN_PLACE)

    def made_in_graph(self, line: Line | None, found: Range, backward: bool, half: bool) -> Carried:
        """For a compiled graph that could not be run again, or was finite when it was."""
        value, when = _value_of([found]), " in the backward pass" if backward else ""
        origin = f"The compiled graph that begins here made the first {value}{when}"
        problem, places = "nonfinite.compiled", [at_line("compiled", line)]
        evidence = {"made_in_step": self._tools.session.step}
        new = Source(Birth.MADE, value, origin, problem, None, line, places, evidence)
        new.backward, new.half, new.compiled = backward, backward and half, True
        source = self._sources.setdefault((origin, line), new)
        return Carried(source, value == "NaN", Spread.THROUGH_A_MODEL)

    def _made(self, call: Call, bad: Scanned, inputs: Scanned, nan: bool, first: bool) -> Source:
        value, op = _value_of([found for _, found in bad]), call.operator.name
        node, replayed = torch._C._current_autograd_node(), self.thread.replayed
        key = replayed or call.site, op, value, node is None
        if key in self._sources:
            return self._sources[key]
        evidence = {
            "output": _name(call, bad[0][0]),
            "inputs": [
                f"{_name(call, operand)} from {low:.6g} to {high:.6g}"
                for operand, (low, high) in inputs[:_MOST_INPUTS_SHOWN]
            ],
            "made_in_step": self._tools.session.step,
        }
        places = [at_line("forward", replayed)] if replayed else _own_places(call, node)
        line = replayed or user_line()
        origin = f"{op} made the first {value}"
        source = Source(Birth.MADE, value, origin, "nonfinite", op, line, places, evidence)
        source.noticeable, source.compiled = first or call.operator.custom, bool(replayed)
        with torch._C.DisableTorchFunction():
            graded = (self._tools.tensor(call, operand).requires_grad for operand, _ in inputs)
            source.differentiable = node is None and any(graded)
        if node is not None:
            source.origin += f" in the backward pass ({node.name()})"
            source.backward = True
            source.half = any(operand.layout.dtype == "float16" for operand, _ in (*bad, *inputs))
            source.problem, evidence["node"] = "nonfinite.backward", node.name()
        if any(_HUGE < high < math.inf for _, (_, high) in inputs):
            source.problem = "nonfinite.diverged"
        if not nan and _can_overflow(call, _numbers_given(self._tools, call)):
            source.overflowed_at = torch.finfo(getattr(torch, bad[0][0].layout.dtype)).max
        return self._sources.setdefault(key, source)


def results_of(call: Call) -> list[Operand]:
    """The floating-point tensors that the operator computed."""
    results = [o for o in call.outputs if o.role == Role.OUTPUT]
    if call.operator.writes and not call.failed:
        results += [o for o in call.after if o.role in WRITES]
    return [o for o in results if o.storage and o.layout.floating]


def _suspicion(carried: Carried) -> tuple[bool, bool, Spread]:
    birth = carried.source.birth
    return birth is Birth.MADE, birth is not Birth.RECEIVED, carried.spread


def _is_mask(carried: Carried) -> bool:
    return carried.source.value == "-inf"


def _value_of(ranges: list[Range]) -> str:
    if any(math.isnan(low) for low, _ in ranges):
        return "NaN"
    return "inf" if any(high == math.inf for _, high in ranges) else "-inf"


def _index_at(address: int, view: Operand) -> list[int] | None:
    layout = view.layout
    rest, index = (address - view.address) // layout.itemsize, [0] * len(layout.shape)
    for dim in sorted(range(len(index)), key=lambda dim: -layout.strides[dim]):
        if layout.strides[dim] and rest > 0:
            index[dim] = min(rest // layout.strides[dim], layout.shape[dim] - 1)
            rest -= index[dim] * layout.strides[dim]
    return None if rest else index


def _numbers_given(tools: Tools, call: Call) -> list[float]:
    """Those among the operator's arguments."""
    values = tools.source.scalars(call)
    flat = (item for value in values for item in (value if isinstance(value, list) else [value]))
    return [item for item in flat if isinstance(item, (int, float))]


def _can_overflow(call: Call, numbers: list[float]) -> bool:
    name = call.operator.short_name.strip("_")
    return name in _ACCUMULATING and not (name == "pow" and any(n < 0 for n in numbers))


def _own_places(call: Call, node: Any) -> list[Place | None]:
    places = [at_site("forward", call.site), at_site("backward", call.site, inside=True)]
    custom = isinstance(node, torch._C._FunctionBase)
    if custom and owner(calling_frame().f_code.co_filename) == Owner.USER:  # the user's formula
        places.reverse()
    return [*places, at_caller(call)]


def _type_of(operand: Operand) -> str:
    return f"{operand.layout.dtype}{list(operand.layout.shape)}"


def _name(call: Call, operand: Operand) -> str:
    return f"{argument_name(call, operand)} {_type_of(operand)}"
