"""The operator that first makes a NaN or a harmful infinity.

Making one is often harmless: torch's own gradient formulas divide by zero and then mask the result.
So each is followed from its source, storage to storage. It is reported when it does harm, or at the
end if nothing ever dealt with it.
"""

from __future__ import annotations

import math
from dataclasses import dataclass, field
from typing import Any

import torch

from opscope._codes import Role
from opscope._paths import Owner, owner
from opscope.capture.hooks.calls import Call, Operand, Operator
from opscope.capture.hooks.stack import calling_frame
from opscope.check.contents import Range, is_finite
from opscope.check.insides import WRITES, Inside, inside_of
from opscope.check.journal import Place, argument_name, at_call, at_caller, at_site
from opscope.check.memory import StorageMap
from opscope.check.rules import Context, Rule, Stages, names

_TO_PYTHON = ("item", "_local_scalar_dense")
_EXPORT = "resolve_neg"  # the last operator of `tolist()`, `numpy()` and printing
_LOSS_SCALING = "_amp_foreach_non_finite_check_and_unscale_"
_TESTS = ("isnan", "isinf", "isfinite", "isposinf", "isneginf")
_COMPARISONS = ("gt", "ge", "lt", "le")
_CHOICES = ("argmax", "argmin")
_DIVISORS = {"div": 1, "true_divide": 1, "rsqrt": 0, "reciprocal": 0}  # the argument's position
# An infinity from these is an overflow of a finite result, and not a pole or a saturated `exp`.
_ACCUMULATING = names("""
    mul square pow sum mean var std norm linalg_norm linalg_vector_norm dot mm bmm matmul addmm
    linear einsum cumsum to to_copy
""")
_MOST_INPUTS_SHOWN = 6
_HUGE = 1e15  # no healthy model has such values, though a mask may, below zero

Scanned = list[tuple[Operand, Range]]


@dataclass(eq=False)
class _Source:
    """An operator at one site that made values which are not finite from values that were."""

    op: str
    value: str  # "NaN", "inf" or "-inf"
    places: list[Place | None]
    evidence: dict[str, Any]
    backward: bool
    half: bool  # a float16 gradient, which loss scaling lets overflow on purpose
    overflow: bool
    noticeable: bool  # it was in the first output: the others can be scratch space
    diverged: bool  # its inputs were finite, but already huge
    handled: bool = False
    forgiven: bool = False
    reported: bool = False
    became_nan: list[Place | None] = field(default_factory=list)


class Nonfinite(Rule):
    follows_data = True

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._sources: dict[tuple[Any, ...], _Source] = {}
        self._storages: StorageMap[_Source | None] = StorageMap(self.contents)  # None: deliberate
        self._carried = self._storages.values
        self._strict = self.tools.session.settings.strict

    def stages(self, operator: Operator) -> Stages:
        if operator.output_role == Role.EMPTY or not (
            operator.custom or operator.namespace == "aten"
        ):
            return None, None
        if operator.base_name == "aten::lift_fresh":  # the end of `torch.tensor(...)`
            return None, self._note_literal
        return self._begin if Role.UPDATE in operator.roles else None, self._end

    def finish(self) -> None:
        for source in self._sources.values():
            nan = source.value == "NaN" or source.became_nan
            excused = source.handled or source.half or source.reported
            if source.noticeable and not excused and (nan or source.value == "inf"):
                self._report(source, "nothing removed it", None, "error" if nan else "warning")

    def _begin(self, call: Call) -> None:
        call.state[self] = {
            operand.impl: self.contents.extremes(operand)
            for operand in call.inputs
            if operand.role == Role.UPDATE and operand.storage and operand.layout.floating
        }

    def _end(self, call: Call) -> None:
        results = [o for o in call.outputs if o.role == Role.OUTPUT]
        if call.operator.writes and not call.failed:
            results += [o for o in call.after if o.role in WRITES]
        results = [o for o in results if o.storage and o.layout.floating]
        bad = [(o, found) for o in results if not is_finite(found := self.contents.extremes(o))]
        carriers = [o for o in call.inputs if self._carried.get(o.storage)] if self._carried else []
        if call.operator.short_name == _LOSS_SCALING:
            for operand in carriers:
                if (source := self._carried[operand.storage]) and source.backward:
                    source.forgiven = True
        elif bad:
            self._spread(call, bad, first=results[0])
        elif carriers and not call.failed:
            self._consume(call, carriers, bool(results))

    def _range_before(self, call: Call, operand: Operand) -> Range:
        before = call.state.get(self, {}).get(operand.impl)
        return before or self.contents.extremes(operand)

    def _spread(self, call: Call, bad: Scanned, first: Operand) -> None:
        inputs = [
            (now, self._range_before(call, now))
            for now in call.after
            if now.storage and now.layout.floating and now.role not in (Role.WRITE, Role.VIEW)
        ]
        nan = any(math.isnan(found[0]) for _, found in bad)
        with_nan = [operand for operand, found in inputs if math.isnan(found[0])]
        with_inf = [operand for operand, found in inputs if not is_finite(found)]
        scalars = _floats(self.tools.source.scalars(call))
        given = any(map(math.isnan, scalars)) if nan else not all(map(math.isfinite, scalars))
        inherited = [self._carried.get(operand.storage) for operand in with_nan or with_inf]
        source = next(filter(None, inherited), None)
        if call.operator.custom and all(operand.storage in self._carried for operand, _ in bad):
            return  # the operators that it called have accounted for them
        if given or with_nan or (with_inf and not nan) or any(o.opaque for o in call.after):
            inside = inside_of(call.outer)
            if not source and not (inside and (given or self._are_given(with_inf, inside))):
                for operand, _ in bad:
                    if operand.whole:
                        self._storages.discard(operand.storage)
                return
        elif source and not ("softmax" in call.operator.short_name and source.value == "-inf"):
            source.became_nan = source.became_nan or [at_call("became NaN", call)]
            source.handled = False
        elif self.context.chosen(call):
            source = self._source(call, bad, inputs, nan, bad[0][0] is first)
        else:
            return
        for operand, _ in bad:
            self._storages.put(operand, source)
        if source:
            # A write through `.data` shows only when the parameter is next used.
            spoiled = [o for o, _ in bad if o.role in WRITES] + (
                with_inf if source.backward else []
            )
            is_mask = source.value == "-inf" and not (nan or source.backward)
            if not is_mask and any(self._is_parameter(call, o) for o in spoiled):
                self._report(source, "it reached a parameter", at_call("reached", call))
            self._raise_early(call, source, nan)

    def _are_given(self, operands: list[Operand], inside: Inside) -> bool:
        """Constants that a custom operator was given or wrote down, and not its kernel's work."""
        return any(
            operand.storage in self._carried
            or not (operand.exposed or operand.base in inside.bases)
            for operand in operands
        )

    def _note_literal(self, call: Call) -> None:
        for operand in call.outputs if call.outer else ():
            literal = operand.storage and operand.layout.floating and not operand.exposed
            if literal and not is_finite(self.contents.extremes(operand)):
                self._storages.put(operand, None)

    def _source(self, call: Call, bad: Scanned, inputs: Scanned, nan: bool, first: bool) -> _Source:
        operator = call.operator
        value = "NaN" if nan else "inf" if any(high == math.inf for _, (_, high) in bad) else "-inf"
        key = call.site, operator.name, value
        if key in self._sources:
            return self._sources[key]
        node = torch._C._current_autograd_node()
        output = bad[0][0]
        evidence: dict[str, Any] = {
            "output": _name(call, output),
            "inputs": [
                f"{_name(call, operand)} from {low:.6g} to {high:.6g}"
                for operand, (low, high) in inputs[:_MOST_INPUTS_SHOWN]
            ],
            "made_in_step": self.tools.session.step,
        }
        if node is not None:
            evidence["node"] = node.name()
        negative = any(number < 0 for number in _floats(self.tools.source.scalars(call)))
        places = [at_site("forward", call.site), at_site("backward", call.site, inside=True)]
        if owner(calling_frame().f_code.co_filename) == Owner.USER and _is_python_node(node):
            places.reverse()  # the formula at fault is the user's own
        source = self._sources[key] = _Source(
            operator.name,
            value,
            [*places, at_caller(call)],
            evidence,
            backward=node is not None,
            half=node is not None and any(o.layout.dtype == "float16" for o, _ in (*bad, *inputs)),
            overflow=not nan
            and operator.short_name.strip("_") in _ACCUMULATING
            and not (operator.short_name.startswith("pow") and negative),
            noticeable=first or operator.custom,
            diverged=any(_HUGE < high < math.inf for _, (_, high) in inputs),
        )
        return source

    def _consume(self, call: Call, carriers: list[Operand], gave_floats: bool) -> None:
        """The operator was given such a storage, and its results are all finite."""
        name = call.operator.short_name
        for operand in carriers:
            source = self._carried.get(operand.storage)
            if not source or not operand.layout.floating or operand.role in (Role.VIEW, Role.WRITE):
                if source and operand.role == Role.WRITE:  # overwritten, as in `x[0] = 0`
                    source.handled = True
                continue
            if call.operator.views and not gave_floats and name not in (_EXPORT, "detach"):
                continue
            found = self._range_before(call, operand)
            nan, present = math.isnan(found[0]), not is_finite(found)
            if name == "detach":
                if present:
                    self._raise_early(call, source, False)
            elif name in _TO_PYTHON or name == _EXPORT:
                if (nan or (present and name != _EXPORT)) and not source.half:
                    self._report(source, "the program read it as a number", at_call("read", call))
            elif name in _TESTS:
                source.handled |= source.backward  # the step is skipped, as in loss scaling
            elif (
                present and source.overflow and _DIVISORS.get(name.rstrip("_")) == operand.position
            ):
                if not source.backward:
                    how = "dividing by it turned real values into zeros"
                    self._report(source, how, at_call("divided", call))
            elif nan and name in _CHOICES:
                self._report(source, "it decided an index", at_call("read", call))
            elif gave_floats or not nan or (name in _COMPARISONS and not _is_validation()):
                source.handled = True

    def _raise_early(self, call: Call, source: _Source, nan: bool) -> None:
        """Strict mode cannot wait for harm: it stops at a forward NaN, and at a spoiled `.grad`."""
        if not self._strict or source.half:
            return
        node = torch._C._current_autograd_node()
        if node is None and nan and source.noticeable:
            self._report(source, "strict mode allows none", None)
        elif node is not None and node.name().endswith("AccumulateGrad"):
            self._report(source, "it reached a gradient", None)

    def _is_parameter(self, call: Call, operand: Operand) -> bool:
        with torch._C.DisableTorchFunction():
            tensor = self.tools.source.tensor(operand, stand_in=call.operator.class_undecided)
            return tensor.requires_grad and tensor.is_leaf

    def _report(
        self, source: _Source, harm: str, where: Place | None, severity: str = "error"
    ) -> None:
        if source.forgiven or (source.reported and not self._strict):
            return
        source.reported = True
        when = f" in the backward pass ({source.evidence['node']})" if source.backward else ""
        became = ", which later became NaN" if source.became_nan else ""
        problem = "nonfinite.backward" if source.backward else "nonfinite"
        self.journal.report(
            source,
            "nonfinite.diverged" if source.diverged else problem,
            source.op,
            f"{source.op} made the first {source.value}{when}{became}, and {harm}.",
            [*source.places, *source.became_nan, where],
            source.evidence,
            severity,
        )


def _is_python_node(node: Any) -> bool:
    return isinstance(node, torch._C._FunctionBase)


def _is_validation() -> bool:
    """torch's own comparisons check arguments, and are about to raise."""
    return owner(calling_frame().f_code.co_filename) == Owner.RUNTIME


def _name(call: Call, operand: Operand) -> str:
    return f"{argument_name(call, operand)} {operand.layout.dtype}{list(operand.layout.shape)}"


def _floats(values: list[Any]) -> list[float]:
    flat = (item for value in values for item in (value if isinstance(value, list) else [value]))
    return [item for item in flat if isinstance(item, (int, float))]
