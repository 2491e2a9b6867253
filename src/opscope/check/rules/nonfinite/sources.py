"""Where a NaN or an infinity began, with the words and the evidence for its finding."""

from __future__ import annotations

import math
import threading
from dataclasses import dataclass, field
from enum import Enum, IntEnum
from typing import Any, NamedTuple

import torch

from opscope.capture.hooks.calls import Call, Layout, Operand
from opscope.capture.hooks.stack import Line, calling_frame, user_line
from opscope.check.contents import Range
from opscope.check.journal import argument_name, at_call, at_caller, at_line, at_site
from opscope.check.rules import names
from opscope.check.tools import Tools
from opscope.common.paths import Owner, owner
from opscope.log.notes.checks import Place

# An infinity from these is an overflow of a finite result, and not a pole or a saturated `exp`.
_ACCUMULATING = names("""
    mul square pow sum mean var std norm linalg_norm linalg_vector_norm dot mm bmm matmul addmm
    linear einsum cumsum to to_copy
""")
_MOST_INPUTS_SHOWN = 6
_HUGE = 1e15  # no healthy model has such values, though a mask may, below zero

Scanned = list[tuple[Operand, Range]]


class SourceKind(Enum):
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

    kind: SourceKind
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
    ignored: bool = False  # it is never reported, as when loss scaling has seen it
    reported: bool = False

    def successors(self) -> set[Source]:
        """Itself, and those whose values it has joined."""
        seen, new = set[Source](), {self}
        while new:
            seen |= new
            new = {later for source in new for later in source.merged_into} - seen
        return seen


class Taint(NamedTuple):
    """What is known of the values in one storage that are not finite."""

    source: Source
    nan: bool
    spread: Spread


class Entry(NamedTuple):
    """Memory that torch was handed with its contents."""

    way: str
    line: Line | None
    view: tuple[int, Layout] | None  # its offset in bytes and its layout; None in a copy
    batch: str = ""


class _Thread(threading.local):
    replayed: Line | None = None  # the statement of a compiled graph that is being run again


class Sources:
    """It has one for each place and kind of value, however often that recurs."""

    def __init__(self, tools: Tools) -> None:
        self._tools, self._contents = tools, tools.contents
        self._sources: dict[tuple[Any, ...], Source] = {}
        self.received = Source(SourceKind.RECEIVED, "inf", "", "", None, None, [], {}, ignored=True)
        self.thread = _Thread()

    def all(self) -> list[Source]:
        return list(self._sources.values())

    def place(self, role: str, call: Call) -> Place | None:
        return at_line(role, self.thread.replayed) or at_call(role, call)

    def entered(
        self, operand: Operand, found: Range, entry: Entry | None, call: Call | None
    ) -> Source:
        value = _value_of([found])
        what = "A NaN" if value == "NaN" else f"An infinity ({value})"
        used = self.place("first used", call) if call else None
        if entry:
            line, origin = entry.line, f"{what} entered {entry.way}"
            places = [at_line("entered", line), used]
        else:
            line, origin = user_line(), f"{what} came from outside the checked operators"
            places = [self._tools.allocated(operand), used]
        new = Source(SourceKind.ENTERED, value, origin, "nonfinite.data", None, line, places, {})
        source = self._sources.setdefault((origin, line), new)
        if not source.reported:  # the latest is the likeliest to do the harm
            whole = _view_in(operand, *entry.view) if entry and entry.view else None
            source.evidence = self._locate(operand, whole, value == "NaN")
            source.batch, source.places = entry.batch if entry else "", places
        return source

    def _locate(self, used: Operand, whole: Operand | None, nan: bool) -> dict[str, Any]:
        """The index is in the tensor that entered, of which `used` may be one row."""
        index = self._contents.first_not_finite(used, nan)
        if whole and whole.layout.floating and index is not None:
            steps = zip(index, used.layout.strides, strict=True)
            address = used.address + used.layout.itemsize * sum(i * step for i, step in steps)
            if (within := _index_at(address, whole)) is not None:
                used, index = whole, within
        return {"tensor": type_of(used), "index": index}

    def written(self, call: Call) -> Taint:
        line = self.thread.replayed or user_line()
        origin, places = "The program wrote a NaN here", [self.place("written", call)]
        evidence = {"written_in_step": self._tools.session.step}
        new = Source(
            SourceKind.WRITTEN, "NaN", origin, "nonfinite.data", None, line, places, evidence
        )
        return Taint(self._sources.setdefault((origin, line), new), True, Spread.IN_PLACE)

    def made_in_graph(self, line: Line | None, found: Range, backward: bool, half: bool) -> Taint:
        """For a compiled graph that could not be run again, or was finite when it was."""
        value, when = _value_of([found]), " in the backward pass" if backward else ""
        origin = f"The compiled graph that begins here made the first {value}{when}"
        problem, places = "nonfinite.compiled", [at_line("compiled", line)]
        evidence = {"made_in_step": self._tools.session.step}
        new = Source(SourceKind.MADE, value, origin, problem, None, line, places, evidence)
        new.backward, new.half, new.compiled = backward, backward and half, True
        source = self._sources.setdefault((origin, line), new)
        return Taint(source, value == "NaN", Spread.THROUGH_A_MODEL)

    def made(self, call: Call, bad: Scanned, inputs: Scanned, nan: bool, first: bool) -> Source:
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
        source = Source(SourceKind.MADE, value, origin, "nonfinite", op, line, places, evidence)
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
        if not nan and _can_overflow(call, numbers_given(self._tools, call)):
            source.overflowed_at = torch.finfo(getattr(torch, bad[0][0].layout.dtype)).max
        return self._sources.setdefault(key, source)


def _value_of(ranges: list[Range]) -> str:
    if any(math.isnan(low) for low, _ in ranges):
        return "NaN"
    return "inf" if any(high == math.inf for _, high in ranges) else "-inf"


def _view_in(operand: Operand, offset: int, layout: Layout) -> Operand:
    """The place of another view of its storage. It has no tensor of its own to read."""
    return operand._replace(address=operand.base + offset, layout=layout)


def _index_at(address: int, view: Operand) -> list[int] | None:
    layout = view.layout
    rest, index = (address - view.address) // layout.itemsize, [0] * len(layout.shape)
    for dim in sorted(range(len(index)), key=lambda dim: -layout.strides[dim]):
        if layout.strides[dim] and rest > 0:
            index[dim] = min(rest // layout.strides[dim], layout.shape[dim] - 1)
            rest -= index[dim] * layout.strides[dim]
    return None if rest else index


def numbers_given(tools: Tools, call: Call) -> list[float]:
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


def type_of(operand: Operand) -> str:
    return f"{operand.layout.dtype}{list(operand.layout.shape)}"


def _name(call: Call, operand: Operand) -> str:
    return f"{argument_name(call, operand)} {type_of(operand)}"
