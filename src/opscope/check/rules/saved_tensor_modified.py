"""A tensor that autograd saved for backward changed without its version counter knowing.

Each new node's saved tensors are hashed, and again just before the node runs. The hashes are kept
in the node's own metadata, so they go when the graph goes.
"""

from __future__ import annotations

import itertools
import threading
import weakref
from collections import Counter, deque
from typing import Any, NamedTuple

import torch
from torch.autograd.function import FunctionCtx

from opscope.capture.hooks.calls import WRITES, Call, Operand, Operator, Screen
from opscope.check.geometry import Span, overlaps
from opscope.check.graph import may_save, nodes_since, saved_tensors
from opscope.check.journal import at_line, at_site, describe
from opscope.check.memory import Region
from opscope.check.rules import EXPORT, Rule, Stages
from opscope.check.tools import Tools
from opscope.check.tripwires import Wire

_KIND = "saved_tensor_modified"
_KEY = "opscope_saved"
_FOLLOWED_TIMES = 32  # for each line that saves memory which NumPy can reach
_MOST_FOLLOWED_BYTES = 1 << 24


class _Write(NamedTuple):
    time: int
    span: Span
    op: str
    site: int


class _History:
    """Of one storage, for as long as some node has it saved."""

    def __init__(self, attention: object) -> None:
        self.attention = attention
        self.writes: deque[_Write] = deque(maxlen=64)
        self.saved: list[weakref.ref[_Saved]] = []


class _Saved:
    def __init__(self, operand: Operand, digest: int, version: int, site: int, op: str) -> None:
        self.span = Span(operand.address, operand.layout)
        self.digest, self.version, self.site, self.op = digest, version, site, op
        self.time = next(_clock)
        self.engine_time = 0
        self.history: _History
        self.wire: Wire | None = None

    @property
    def is_followed(self) -> bool:
        return self.wire is not None and (self.wire.armed or self.wire.line is not None)


class _Pending(NamedTuple):
    """A tensor or a Function's context, whose node has yet to save all that it will."""

    reference: weakref.ref[Any]
    first: int  # the sequence number of the operator's first node; -1 for a context
    site: int
    op: str
    attention: object = None  # so that the next operator is seen


class _Thread(threading.local):
    def __init__(self) -> None:
        self.sequence = torch._C._autograd._get_sequence_nr()  # earlier nodes have been seen
        self.pending: list[_Pending] = []


_clock = itertools.count()


class SavedTensorModified(Rule):
    follows_data = True

    def __init__(self, tools: Tools) -> None:
        super().__init__(tools)
        self._source = self.tools.source
        self._thread = _Thread()
        self._histories: weakref.WeakValueDictionary[int, _History] = weakref.WeakValueDictionary()
        self._followed: Counter[int] = Counter()
        self._suspects: set[int] = set()  # sites whose saved tensors changed at an unknown line
        self._save_for_backward = FunctionCtx.save_for_backward
        self.node_begins = self._verify

    def activate(self, on: bool) -> None:
        """No operator shows that a `torch.autograd.Function` has saved something."""
        original, rule = self._save_for_backward, self

        def save_for_backward(ctx: Any, *tensors: Any) -> None:
            original(ctx, *tensors)
            if not torch.compiler.is_compiling():
                rule._expect(ctx)

        FunctionCtx.save_for_backward = save_for_backward if on else original  # type: ignore[method-assign, assignment]

    def finish(self) -> None:
        self._thread.pending.clear()

    def _expect(self, ctx: Any) -> None:
        name = type(ctx).__name__.removesuffix("Backward")
        if isinstance(ctx, torch._C._FunctionBase) and self.tools.chosen_name(name):
            site = self.tools.session.engine.site() or 0
            self._thread.pending.append(
                _Pending(weakref.ref(ctx), -1, site, name, self._source.attend())
            )

    def screen(self, operator: Operator) -> Screen:
        if operator.short_name == EXPORT:
            return Screen.DELIVER
        return Screen.NOTHING if operator.views else Screen.NO_GRAPH

    def stages(self, operator: Operator) -> Stages:
        if operator.views:
            return self._before_raw_access if operator.short_name == EXPORT else self._settle, None
        return self._before_raw_access if operator.custom else self._settle, self._end

    def _before_raw_access(self, call: Call) -> None:
        """No operator shows the writes of a custom kernel, or of NumPy after `numpy()`."""
        self._settle(call)
        for operand in call.inputs:
            history = self._histories.get(operand.storage)
            for reference in history.saved if history else ():
                if (saved := reference()) and not saved.is_followed:
                    self._follow(saved, operand)

    def _end(self, call: Call) -> None:
        if call.operator.writes:
            for operand in call.after:
                if operand.role in WRITES and (history := self._histories.get(operand.storage)):
                    span = Span(operand.address, operand.layout)
                    history.writes.append(_Write(next(_clock), span, call.operator.name, call.site))
        thread, sequence = self._thread, torch._C._autograd._get_sequence_nr()
        if sequence == thread.sequence or call.outer or not torch.is_grad_enabled():
            return
        first, thread.sequence = thread.sequence, sequence
        for output in call.outputs if self.tools.chosen(call) else ():
            if output.storage and output.layout.floating and not call.operator.class_undecided:
                tensor = self._source.tensor(output, stand_in=False)
                site, op = call.site, call.operator.name
                if self._source.native:
                    self._walk(tensor, first, site, op)
                else:  # a dispatch mode runs before autograd has given it a node
                    thread.pending.append(_Pending(weakref.ref(tensor), first, site, op))

    def _settle(self, call: Call | None) -> None:
        """Hash what the pending nodes have saved by now."""
        thread = self._thread
        if not thread.pending:
            return
        pending = thread.pending
        # Under a dispatch mode, autograd detaches an output while it is still saving it.
        again = call and call.operator.short_name == "detach"
        thread.pending = [entry for entry in pending if again and entry.first >= 0]
        for entry in pending:
            reference, first, site, name, _ = entry
            if isinstance(value := reference(), torch.Tensor):
                self._walk(value, first, site, name)
            elif value is not None and value.to_save is not None:  # its forward is still running
                thread.pending.append(entry)
            elif value is not None:
                with torch._C.DisableTorchFunction():
                    self._record(value, site, name)

    def _walk(self, tensor: torch.Tensor, first: int, site: int, op: str) -> None:
        with torch._C.DisableTorchFunction():
            for node in nodes_since(tensor, first):
                if not isinstance(node, torch._C._FunctionBase):
                    self._record(node, site, op)

    def _record(self, node: Any, site: int, op: str) -> None:
        if not may_save(node):
            return
        records = node.metadata.setdefault(_KEY, {})
        for name, tensor in saved_tensors(node):
            if name in records:
                continue
            operand = self._source.describe(tensor)
            if not operand.storage or (operand.layout.dtype == "uint8" and "result" in name):
                continue  # bytes that an operator returns are a workspace, which backward may use
            saved = records[name] = _Saved(
                operand, self.contents.digest(operand), tensor._version, site, op
            )
            saved.engine_time = self.tools.session.engine.now() or 0
            saved.history = self._histories.get(operand.storage) or _History(
                self._source.attend(operand.storage, writes_only=True)
            )
            self._histories[operand.storage] = saved.history
            saved.history.saved = [*saved.history.saved[-7:], weakref.ref(saved)]
            if operand.exposed or site in self._suspects:
                self._follow(saved, operand)

    def _follow(self, saved: _Saved, operand: Operand) -> None:
        """`operand` is any tensor in the saved one's storage."""
        self._followed[saved.site] += 1
        layout = saved.span.layout
        often = self._followed[saved.site] > _FOLLOWED_TIMES
        usual = not often and layout.extent <= _MOST_FOLLOWED_BYTES
        offset = saved.span.address - operand.base
        if offset < 0 or not (usual or saved.site in self._suspects):
            return
        region = Region(self.contents.storage(operand), offset, layout)
        reference, digest = weakref.ref(saved), saved.digest

        def has_changed() -> bool | None:
            now = self.tools.revisit(region) if reference() else None
            return self.contents.digest(now) != digest if now else None

        saved.wire = self.tools.tripwires.arm(has_changed)

    def _verify(self) -> None:
        self._settle(None)
        node: Any = torch._C._current_autograd_node()
        if node is None or not may_save(node) or not (records := node.metadata.get(_KEY)):
            return
        with torch._C.DisableTorchFunction():
            for name, tensor in saved_tensors(node):
                if not (saved := records.get(name)):
                    continue
                operand = self._source.describe(tensor)
                # Autograd reports a new version itself. A new shape is memory being given back.
                comparable = operand.storage and tensor._version == saved.version
                if comparable and operand.layout.key == saved.span.layout.key:
                    digest = self.contents.digest(operand)
                    if digest != saved.digest:
                        self._report(node, name, saved, operand)
                        saved.digest = digest
                if saved.wire:
                    saved.wire.disarm()
        if not torch._C._autograd._get_current_graph_task_keep_graph():
            records.clear()  # so that the optimizer's writes need no closer look

    def _report(self, node: Any, name: str, saved: _Saved, operand: Operand) -> None:
        if operand.exposed and operand.layout.on_cpu and self.contents.storage(operand).is_shared():
            return  # other processes update it on purpose, as in Hogwild training
        later = (write for write in saved.history.writes if write.time > saved.time)
        write = next((write for write in later if overlaps(write.span, saved.span)), None)
        line = saved.wire.line if saved.wire else None
        moved = operand.address != saved.span.address
        unseen = "by assigning `.data`" if moved else "outside any operator"
        how = f"by {write.op}" if write else unseen
        # `p.data = ...` runs no operator, but what it assigns is mostly made on the same line.
        block = self.tools.block(operand) if moved else None
        assigned = block.site if block and block.time > saved.engine_time else None
        key = _KIND, saved.site, name
        self.journal.report(
            key,
            _KIND,
            write.op if write else saved.op,
            f"A tensor that {saved.op} saved for backward was changed {how}, unseen by autograd:"
            f" {node.name()} computed gradients from the wrong values.",
            [
                at_line("written", line),
                at_site("written", write.site if write else None, inside=True),
                at_site("assigned", assigned),
                at_site("saved", saved.site),
                at_site("backward", self.tools.session.engine.site(), inside=True),
                self.tools.allocated(operand),
            ],
            {
                "saved_by": saved.op,
                "saved_as": name,
                "node": node.name(),
                "tensor": describe(operand),
            },
            precise=bool(line or write),
        )
        (self._suspects.discard if self.journal.is_precise(key) else self._suspects.add)(saved.site)
