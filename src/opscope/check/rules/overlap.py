"""Tensors of one operator share memory in a way that makes its result depend on its order."""

from __future__ import annotations

import math
import weakref
from typing import Any, NamedTuple

import torch

from opscope.capture.hooks.calls import WRITES, Call, Layout, Operand, Operator, Screen
from opscope.capture.hooks.stack import called_method, calling_frame
from opscope.check.geometry import copies, first_clash, identity, overlaps, repeats
from opscope.check.insides import inside_of
from opscope.check.journal import argument_name, at_call, at_caller, at_site, describe
from opscope.check.rules import Rule, Stages, cause_of
from opscope.check.rules.undeclared_alias import fresh_outputs, promises_fresh_outputs
from opscope.check.syntax import follows_call
from opscope.check.tools import Tools
from opscope.log.codes import Role

_FILLS = ("fill_", "zero_")
_READ_SOURCE_FIRST = ("fill_", "masked_fill_", "index_fill_")
# Each result element needs many source elements, so even the very same view cannot be both.
_NOT_ELEMENTWISE = {
    **dict.fromkeys(("mm", "bmm", "matmul", "mv", "linear", "outer", "linalg_cross"), 0),
    **dict.fromkeys(("addmm", "addmv", "addbmm", "baddbmm", "addr"), 1),  # from this argument on
}
_ALIASING = ("detach", "alias")
_MOST_REMEMBERED = 8192


class _Broadcast(NamedTuple):
    """The view, with several elements at one address, that a tensor was cut from."""

    site: int
    storage: int
    layout: Layout


class Overlap(Rule):
    follows_data = True

    def __init__(self, tools: Tools) -> None:
        super().__init__(tools)
        self._cut_from: dict[int, tuple[_Broadcast, weakref.ref[Any], object]] = {}  # by TensorImpl
        self._made_at: dict[tuple[int, int], int] = {}  # only a hint: its keys can be reused

    def screen(self, operator: Operator) -> Screen:
        aliases = operator.short_name in _ALIASING
        return Screen.NO_OVERLAP | (Screen.DELIVER_IN_FORWARD if aliases else Screen.NOTHING)

    def stages(self, operator: Operator) -> Stages:
        if operator.views:
            return None, self._follow_view
        if operator.custom:
            return None, self._end_custom
        if operator.namespace != "aten":  # collectives work in place by design
            return None, None
        if operator.writes:
            return None, self._check_writes
        several = len(operator.aliased_returns) > 1 and promises_fresh_outputs(operator)
        return None, self._check_outputs if several else None

    def _end_custom(self, call: Call) -> None:
        self._check_writes(call)
        self._check_outputs(call)

    def _follow_view(self, call: Call) -> None:
        if not call.after or not (given := call.after[0]).storage:
            return
        parent = self._broadcast_of(given)
        for view in call.outputs:
            if view.role != Role.VIEW or not view.storage:
                continue
            if call.operator.short_name in _ALIASING:
                self._remember((view.impl, view.storage), call.site)
            inherits = view.storage == given.storage and call.operator.short_name != "as_strided"
            root = parent if inherits else None
            if not root and view.layout.may_repeat and repeats(view.layout):
                root = _Broadcast(call.site, view.storage, view.layout)
                self._remember((0, view.storage), call.site)
            in_backward = root and torch._C._current_graph_task_id() != -1
            if root and not in_backward and _has_its_class(call):
                self._track(view, root)

    def _broadcast_of(self, operand: Operand) -> _Broadcast | None:
        known = self._cut_from.get(operand.impl)
        if known and known[0].storage == operand.storage:
            return known[0]
        if operand.layout.may_repeat and repeats(operand.layout):
            site = self._made_at.get((0, operand.storage), 0)
            return _Broadcast(site, operand.storage, operand.layout)
        return None

    def _track(self, view: Operand, root: _Broadcast) -> None:
        cut_from, impl = self._cut_from, view.impl
        if impl not in cut_from:
            tensor = self.tools.source.tensor(view, stand_in=False)
            if not isinstance(tensor, torch.nn.Parameter):  # swap_tensors refuses weak references
                reference = weakref.ref(tensor, lambda _: cut_from.pop(impl, None))
                cut_from[impl] = root, reference, self.tools.source.attend(view.storage)

    def _remember(self, key: tuple[int, int], site: int) -> None:
        if torch._C._current_graph_task_id() == -1:
            if len(self._made_at) > _MOST_REMEMBERED:
                self._made_at = dict(list(self._made_at.items())[_MOST_REMEMBERED // 2 :])
            self._made_at[key] = site

    def _check_writes(self, call: Call) -> None:
        written = [o for o in call.after if o.role in WRITES and o.storage]
        if call.failed or not written or not self.tools.chosen(call):
            return
        for target in written:
            if (root := self._broadcast_of(target)) and not _fills_every_copy(call, target, root):
                self._report_broadcast(call, target, root)
                return
        read = [o for o in call.after if o.role == Role.READ and o.storage]
        if len(written) > 1:
            if pair := first_clash(written, _unpaired(call, written, read)):
                self._report_pair(call, *pair)
            return
        (target,) = written
        for source in read:
            if overlaps(target, source):
                self._check_source(call, target, source)

    def _check_source(self, call: Call, target: Operand, source: Operand) -> None:
        name = call.operator.short_name
        first_mixed = _NOT_ELEMENTWISE.get(name.rstrip("_"), math.inf)
        if identity(target) != identity(source):
            if name not in _READ_SOURCE_FIRST and not _spreads_own_slice(name, target, source):
                self._report_pair(call, target, source)
        elif not call.operator.custom and source.position >= first_mixed:
            self._report_pair(call, target, source)
        elif (
            name == "add_" and source.impl != target.impl and follows_call(calling_frame(), "mul_")
        ):
            # `a.mul_(x).add_(b)` blends two tensors. If they are one, a `clone()` is missing.
            self._report_same(call, target, source)

    def _check_outputs(self, call: Call) -> None:
        outputs = fresh_outputs(call)
        if len(outputs) > 1 and self.tools.chosen(call) and (pair := first_clash(outputs)):
            self._report_pair(call, *pair, outputs=True)

    def _report_pair(
        self, call: Call, target: Operand, other: Operand, outputs: bool = False
    ) -> None:
        op, inside = call.operator.name, inside_of(call)
        first, second = argument_name(call, target), argument_name(call, other)
        if outputs or other.role in WRITES:
            problem, text = "outputs", f"{op} wrote `{first}` and `{second}`, which share elements."
        else:
            problem, text = "source", f"{op} wrote `{first}`, which overlaps its source `{second}`."
        lines = []
        if inside and outputs:  # the later view is the one that starts too early
            lines = [inside.viewed(max(other, target, key=lambda o: o.address)), inside.returned()]
        self.journal.report(
            cause_of("overlap", call, problem, 0 if outputs else call.site),
            f"overlap.{problem}",
            op,
            text,
            [
                *lines,
                at_call("called" if outputs else "written", call),
                at_caller(call),
                inside.written(other) if inside else None,
                self.tools.allocated(target),
            ],
            {
                "written": {"name": first, **describe(target)},
                "overlapping": {"name": second, **describe(other)},
                "distance": f"{other.address - target.address} bytes",
            },
            precise=any(lines) or not outputs,
        )

    def _report_broadcast(self, call: Call, target: Operand, root: _Broadcast) -> None:
        name, layout = argument_name(call, target), root.layout
        how = "expanded" if copies(layout) > 1 else "overlapping"
        self.journal.report(
            ("overlap", "expanded", root.site or call.site),
            "overlap.expanded",
            call.operator.name,
            f"{call.operator.name} wrote into an {how} view of shape {list(layout.shape)}, where"
            " several elements share one address: the write changes them all.",
            [
                at_site("view made", root.site, inside=call.outer is not None),
                at_call("written", call),
                at_caller(call),
                self.tools.allocated(target),
            ],
            {
                "written": {"name": name, **describe(target)},
                "view": {"shape": list(layout.shape), "strides": list(layout.strides)},
            },
            severity="error" if repeats(target.layout) or how == "expanded" else "warning",
        )

    def _report_same(self, call: Call, target: Operand, source: Operand) -> None:
        made = (self._made_at.get((o.impl, o.storage)) for o in (target, source))
        self.journal.report(
            cause_of("overlap", call, "same"),
            "overlap.same",
            call.operator.name,
            f"{call.operator.name} blended two tensors that are the same memory, so the source"
            " had already been scaled along with the destination.",
            [
                at_site("view made", next(filter(None, made), None)),
                at_call("written", call),
                self.tools.allocated(target),
            ],
            {"written": describe(target), "overlapping": describe(source)},
            severity="warning",
        )


def _has_its_class(call: Call) -> bool:
    """Whether the output can be given a Python object: torch will not make it a Parameter."""
    return not call.operator.class_undecided or called_method() == "detach"


def _fills_every_copy(call: Call, target: Operand, root: _Broadcast) -> bool:
    return call.operator.short_name in _FILLS and copies(target.layout) == copies(root.layout)


def _spreads_own_slice(name: str, target: Operand, source: Operand) -> bool:
    """As in `x[:] = x[:, :1]`, where the shared elements are only copied onto themselves."""
    ours, theirs = target.layout, source.layout
    pairs = zip(
        reversed(list(zip(theirs.shape, theirs.strides, strict=True))),
        reversed(list(zip(ours.shape, ours.strides, strict=True))),
        strict=False,
    )
    aligned = all(dim == own or dim[0] == 1 or not dim[1] for dim, own in pairs)
    return name == "copy_" and aligned and theirs.numel // copies(theirs) < ours.numel


def _unpaired(call: Call, written: list[Operand], read: list[Operand]) -> list[Operand]:
    """The sources, less those that are exactly their own destination."""
    if not call.operator.short_name.startswith("_foreach_"):
        targets = {identity(target) for target in written}
        return [source for source in read if identity(source) not in targets]
    lists: dict[int, list[Operand]] = {}
    for operand in call.after:
        lists.setdefault(operand.position, []).append(operand)
    return [
        source
        for sources in lists.values()
        for source, target in zip(sources, lists[written[0].position], strict=False)
        if source.role == Role.READ
        and source.storage
        and (source.address != target.address or identity(source) != identity(target))
    ]
