"""The operator that first makes a NaN or a harmful infinity.

Making one is often harmless: torch's own gradient formulas divide by zero and then mask the result.
So each is followed from its source, storage to storage. It is reported when it does harm, or at the
end if nothing ever dealt with it.
"""

from __future__ import annotations

import math

import torch

from opscope.capture.hooks.calls import WRITES, Call, Operand, Operator
from opscope.capture.hooks.stack import calling_frame
from opscope.check.contents import Range, is_finite
from opscope.check.insides import Inside, inside_of
from opscope.check.journal import Place, at_call
from opscope.check.memory import StorageMap
from opscope.check.rules import EXPORT, Context, Rule, Stages
from opscope.check.rules.nonfinite_source import NonfiniteSource, Scanned, numbers_given
from opscope.common.paths import Owner, owner
from opscope.log.codes import Role

_TO_PYTHON = ("item", "_local_scalar_dense")
_LOSS_SCALING = "_amp_foreach_non_finite_check_and_unscale_"
_TESTS = ("isnan", "isinf", "isfinite", "isposinf", "isneginf")
_COMPARISONS = ("gt", "ge", "lt", "le")
_CHOICES = ("argmax", "argmin")
_DIVISORS = {"div": 1, "true_divide": 1, "rsqrt": 0, "reciprocal": 0}  # the argument's position
_NEGLIGIBLE = 1e-6


class Nonfinite(Rule):
    follows_data = True

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._sources: dict[tuple[int, str, str], NonfiniteSource] = {}
        # None stands for a constant that a custom operator wrote down on purpose.
        self._storages: StorageMap[NonfiniteSource | None] = StorageMap(self.contents)
        self._carried = self._storages.values
        self._strict = self.tools.session.settings.strict

    def stages(self, operator: Operator) -> Stages:
        computes = operator.custom or operator.namespace == "aten"
        if operator.output_role == Role.EMPTY or not computes:
            return None, None
        if operator.base_name == "aten::lift_fresh":  # the end of `torch.tensor(...)`
            return None, self._note_literal
        return self._begin if Role.UPDATE in operator.roles else None, self._end

    def finish(self) -> None:
        for source in self._sources.values():
            nan = source.value == "NaN" or source.became_nan
            excused = source.is_dealt_with() or source.half or source.reported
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
        """Trace the results that are not finite to their source, which may be this operator."""
        if call.operator.custom and all(operand.storage in self._carried for operand, _ in bad):
            return  # the operators that it called have accounted for them
        inputs = [
            (now, self._range_before(call, now))
            for now in call.after
            if now.storage and now.layout.floating and now.role not in (Role.WRITE, Role.VIEW)
        ]
        nan = any(math.isnan(found[0]) for _, found in bad)
        with_nan = [operand for operand, found in inputs if math.isnan(found[0])]
        with_inf = [operand for operand, found in inputs if not is_finite(found)]
        numbers = numbers_given(self.tools, call)
        given = any(map(math.isnan, numbers)) if nan else not all(map(math.isfinite, numbers))
        inherited = [self._carried.get(operand.storage) for operand in with_nan or with_inf]
        source = next(filter(None, inherited), None)
        if given or with_nan or (with_inf and not nan) or any(o.opaque for o in call.after):
            # The operator only passed them on.
            inside = inside_of(call.outer)
            if not source and not (inside and (given or self._are_given(with_inf, inside))):
                for operand, _ in bad:
                    if operand.whole:
                        self._storages.discard(operand.storage)
                return
        elif source and not ("softmax" in call.operator.short_name and source.value == "-inf"):
            # An infinity became a NaN. If that is a row masked whole, the softmax is to blame.
            source.became_nan = source.became_nan or [at_call("became NaN", call)]
            source.handled = False
        elif self.context.chosen(call):
            source = self._source_at(call, bad, inputs, nan, bad[0][0] is first)
        else:
            return
        for operand, _ in bad:
            self._storages.put(operand, source)
        if source:
            for other in filter(None, inherited):
                other.merged_into.add(source)
            spoiled = [operand for operand, _ in bad if operand.role in WRITES]
            if source.backward:  # a write through `.data` shows only when the parameter is used
                spoiled += with_inf
            is_mask = source.value == "-inf" and not (nan or source.backward)
            if not is_mask and any(self._is_parameter(call, o) for o in spoiled):
                self._report(source, "it reached a parameter", at_call("reached", call))
            self._raise_early(source, nan)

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

    def _source_at(
        self, call: Call, bad: Scanned, inputs: Scanned, nan: bool, first: bool
    ) -> NonfiniteSource:
        value = "NaN" if nan else "inf" if any(high == math.inf for _, (_, high) in bad) else "-inf"
        key = call.site, call.operator.name, value
        if key not in self._sources:
            noticeable = first or call.operator.custom
            self._sources[key] = NonfiniteSource(self.tools, call, value, bad, inputs, noticeable)
        return self._sources[key]

    def _consume(self, call: Call, carriers: list[Operand], gave_floats: bool) -> None:
        """The operator was given such a storage, and its results are all finite."""
        name = call.operator.short_name
        for operand in carriers:
            source = self._carried.get(operand.storage)
            if source and operand.role == Role.WRITE:  # overwritten, as in `x[0] = 0`
                source.handled = True
            if not source or not operand.layout.floating or operand.role in (Role.VIEW, Role.WRITE):
                continue
            if call.operator.views and not gave_floats and name not in (EXPORT, "detach"):
                continue
            found = self._range_before(call, operand)
            nan, present = math.isnan(found[0]), not is_finite(found)
            is_divisor = _DIVISORS.get(name.rstrip("_")) == operand.position
            if name == "detach":
                if present:
                    self._raise_early(source, nan=False)
            elif name in _TO_PYTHON or name == EXPORT:
                if (nan or (present and name != EXPORT)) and not source.half:
                    self._report(source, "the program read it as a number", at_call("read", call))
            elif name in _TESTS:
                source.handled |= source.backward  # the step is skipped, as in loss scaling
            elif present and source.overflow and is_divisor:
                if not self._loses_values(call, source):
                    source.handled = True
                elif not source.backward:
                    how = "dividing by it turned real values into zeros"
                    self._report(source, how, at_call("divided", call))
            elif nan and name in _CHOICES:
                self._report(source, "it decided an index", at_call("read", call))
            elif gave_floats or not nan or (name in _COMPARISONS and not _is_validation()):
                source.handled = True

    def _loses_values(self, call: Call, source: NonfiniteSource) -> bool:
        """Whether a quotient would have been far from zero, had its divisor not overflowed."""
        dividend = call.inputs[0]
        if len(call.inputs) < 2 or not (dividend.storage and dividend.layout.floating):
            return True
        largest = max(map(abs, self._range_before(call, dividend)))
        return largest > _NEGLIGIBLE * math.sqrt(source.limit)  # a norm is the root of such a sum

    def _raise_early(self, source: NonfiniteSource, nan: bool) -> None:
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
        self, source: NonfiniteSource, harm: str, where: Place | None, severity: str = "error"
    ) -> None:
        if not source.forgiven and (self._strict or not source.reported):
            source.report(harm, where, severity)


def _is_validation() -> bool:
    """torch's own comparisons check arguments, and are about to raise."""
    return owner(calling_frame().f_code.co_filename) == Owner.RUNTIME
