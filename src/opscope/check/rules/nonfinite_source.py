"""Where a NaN or an infinity was first made, and how that is put in a finding."""

from __future__ import annotations

import math
from typing import Any

import torch

from opscope.capture.hooks.calls import Call, Operand
from opscope.capture.hooks.stack import calling_frame
from opscope.check.contents import Range
from opscope.check.journal import Place, argument_name, at_caller, at_site
from opscope.check.rules import names
from opscope.check.tools import Tools
from opscope.common.paths import Owner, owner

# An infinity from these is an overflow of a finite result, and not a pole or a saturated `exp`.
_ACCUMULATING = names("""
    mul square pow sum mean var std norm linalg_norm linalg_vector_norm dot mm bmm matmul addmm
    linear einsum cumsum to to_copy
""")
_MOST_INPUTS_SHOWN = 6
_HUGE = 1e15  # no healthy model has such values, though a mask may, below zero

Scanned = list[tuple[Operand, Range]]


class NonfiniteSource:
    """An operator at one site that made values which are not finite from values that were."""

    def __init__(
        self, tools: Tools, call: Call, value: str, bad: Scanned, inputs: Scanned, noticeable: bool
    ) -> None:
        node = torch._C._current_autograd_node()
        self.value = value  # "NaN", "inf" or "-inf"
        self.noticeable = noticeable  # it is not in an output that may be scratch space
        self.backward = node is not None
        # Loss scaling lets a float16 gradient overflow on purpose.
        self.half = self.backward and any(o.layout.dtype == "float16" for o, _ in (*bad, *inputs))
        self.overflow = value != "NaN" and _can_overflow(call, numbers_given(tools, call))
        self.limit = torch.finfo(getattr(torch, bad[0][0].layout.dtype)).max

        self.handled = False  # something has masked, replaced or absorbed it
        self.merged_into: set[NonfiniteSource] = set()  # a storage carries only one source
        self.forgiven = False  # loss scaling has seen it
        self.reported = False
        self.became_nan: list[Place | None] = []

        self._journal, self._op = tools.journal, call.operator.name
        self._diverged = any(_HUGE < high < math.inf for _, (_, high) in inputs)
        self._places = [*_own_places(call, node), at_caller(call)]
        self._evidence: dict[str, Any] = {
            "output": _name(call, bad[0][0]),
            "inputs": [
                f"{_name(call, operand)} from {low:.6g} to {high:.6g}"
                for operand, (low, high) in inputs[:_MOST_INPUTS_SHOWN]
            ],
            "made_in_step": tools.session.step,
        }
        if node is not None:
            self._evidence["node"] = node.name()

    def is_dealt_with(self) -> bool:
        """Whether it was handled, by itself or after it had joined another's values."""
        seen, new = set[NonfiniteSource](), {self}
        while new:
            seen |= new
            new = {later for source in new for later in source.merged_into} - seen
        return any(source.handled for source in seen)

    def report(self, harm: str, where: Place | None, severity: str) -> None:
        self.reported = True
        when = f" in the backward pass ({self._evidence['node']})" if self.backward else ""
        became = ", which later became NaN" if self.became_nan else ""
        variety = ".diverged" if self._diverged else ".backward" if self.backward else ""
        self._journal.report(
            self,
            f"nonfinite{variety}",
            self._op,
            f"{self._op} made the first {self.value}{when}{became}, and {harm}.",
            [*self._places, *self.became_nan, where],
            self._evidence,
            severity,
        )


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
    users_formula = custom and owner(calling_frame().f_code.co_filename) == Owner.USER
    return places[::-1] if users_formula else places


def _name(call: Call, operand: Operand) -> str:
    return f"{argument_name(call, operand)} {operand.layout.dtype}{list(operand.layout.shape)}"
