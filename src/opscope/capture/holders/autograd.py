"""Read autograd's graph and gradients, which other threads change without the GIL.

Backward destroys a saved tensor before it clears the pointer to it, and may wait for the GIL in
between. A reader that comes then crashes the process, and no check can rule that out. So while a
search lasts, other threads wait before they begin a backward pass.
"""

from __future__ import annotations

import os
import threading
import time
from typing import Any, NamedTuple

import torch
from torch._C import _current_graph_task_id
from torch.autograd import Variable

from opscope.capture.collector import other_threads
from opscope.capture.saved_tensors import node_class, saved_fields, unpack_hooks

_TENSOR: Any = torch._C.TensorBase
_VARIABLE: Any = Variable
_DRAIN_SECONDS = 1.0  # for which backward passes that have begun are awaited
_HOLD_SECONDS = 30.0  # then a thread goes on: the search may be waiting for a lock that it has

_gate_in_place = threading.Lock()


class NodeParts(NamedTuple):
    before: list[Any]  # the nodes that made its inputs
    saved: list[Any]
    leaf: list[Any]  # the tensor of an AccumulateGrad
    spent: bool  # backward has released what it saved
    number: int


def in_backward() -> bool:
    return _current_graph_task_id() != -1


class Autograd:
    """A context in which the graph can be read. If backward does not stop, it seems to be empty."""

    def __init__(self, engine: Any) -> None:
        # torch's own getter is not safe beside an in-place operator on another thread.
        self.node_of = getattr(engine, "node_of", _TENSOR.grad_fn.__get__)
        self._gate: _Gate | None = None

    def __enter__(self) -> Autograd:
        # A pass that this thread is in cannot end meanwhile, and may have a thread for each device.
        if not in_backward() and _gate_in_place.acquire(blocking=False):
            self._gate = _Gate()
            try:
                self._gate.close()
            except BaseException:  # as by Ctrl-C
                self._gate.open()
                raise
        return self

    def __exit__(self, *_: object) -> None:
        if self._gate:
            self._gate.open()

    @property
    def is_readable(self) -> bool:
        return self._gate is not None and self._gate.drained

    def has_graph(self, tensor: Any) -> bool:
        try:
            return _TENSOR._base.__get__(tensor) is not None or self.node_of(tensor) is not None
        except RuntimeError:  # torch 2.8 leaves emptied tensors behind
            return False

    def tensor_parts(self, tensor: Any) -> list[Any]:
        # Asking a view for its `grad_fn` may rebuild it. Its base leads to the same graph.
        base = _TENSOR._base.__get__(tensor)
        node = self.node_of(tensor if base is None else base)
        return [part for part in (node, self.gradient(tensor)) if part is not None]

    def gradient(self, tensor: Any) -> Any:
        """torch warns if one that can have none is asked."""
        if not self.is_readable or _TENSOR._base.__get__(tensor) is not None:
            return None
        can_have_one = self.node_of(tensor) is None or _TENSOR.retains_grad.__get__(tensor)
        return _TENSOR.grad.__get__(tensor) if can_have_one else None

    def node_parts(self, node: Any) -> NodeParts:
        if not self.is_readable:
            return NodeParts([], [], [], False, -1)
        cls: Any = node_class(node)
        values = [value for field in saved_fields(cls) for value in field.read(node, packed=True)]
        saved = [value for value in values if value is not None]
        try:
            before = [edge[0] for edge in cls.next_functions.__get__(node) if edge[0] is not None]
            number = cls._sequence_nr(node)
        except RuntimeError:  # a custom Function's context that has outlived its node
            return NodeParts([], saved, [], False, -1)
        leaf = [node.variable] if cls.__name__ == "AccumulateGrad" else []
        return NodeParts(before, saved, leaf, bool(values) and not saved, number)

    def unpack_hooks(self, node: Any) -> list[Any]:
        return unpack_hooks(node) if self.is_readable else []


class _Gate:
    """Stands in for autograd's engine, which Python looks up afresh for each backward pass."""

    def __init__(self) -> None:
        self.drained = False  # no pass is under way, and none can begin
        self._engine = _VARIABLE._execution_engine
        self._closed = threading.Lock()
        self._closed.acquire()
        self._owner = threading.get_ident()
        self._waiting = {self._owner}

    def close(self) -> None:
        _VARIABLE._execution_engine = self
        deadline = time.monotonic() + _DRAIN_SECONDS
        while _threads_that_call_backward() - self._waiting:
            if time.monotonic() > deadline:
                return
            time.sleep(0.001)
        self.drained = True

    def open(self) -> None:
        self.drained = False
        _VARIABLE._execution_engine = self._engine
        self._closed.release()
        _gate_in_place.release()

    def __getattr__(self, name: str) -> Any:
        # A nested pass goes on, as the one around it must end.
        if name == "run_backward" and not in_backward() and threading.get_ident() != self._owner:
            self._waiting.add(threading.get_ident())
            if self._closed.acquire(timeout=_HOLD_SECONDS):
                self._closed.release()
            self.drained = False
        return getattr(self._engine, name)


def _threads_that_call_backward() -> set[int]:
    """Libraries such as Megatron call the engine themselves, and not through `torch.autograd`."""
    return {
        thread
        for thread, stack in other_threads().items()
        for frame in stack
        if "run_backward" in (names := frame.f_code.co_names) and "_execution_engine" in names
    }


def _open_in_child() -> None:
    """The thread that would have opened the gate is not in the child."""
    gate = _VARIABLE._execution_engine
    if type(gate) is _Gate and gate._owner != threading.get_ident():
        gate.open()


os.register_at_fork(after_in_child=_open_in_child)
