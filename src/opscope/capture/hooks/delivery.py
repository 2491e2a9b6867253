"""Hand each operator to the registered observers, from whichever engine is in use."""

from __future__ import annotations

import threading
from collections.abc import Sequence
from typing import Any

import torch

from opscope.capture import custom_ops, lifecycle
from opscope.capture import engine as engines
from opscope.capture.fallback.dispatch import Interceptor
from opscope.capture.faults import contained, say_once
from opscope.capture.hooks import calls
from opscope.capture.hooks.calls import Call, Operand, Operator, Screen
from opscope.capture.hooks.describing import describe_call, describe_results, describe_tensor
from opscope.log.codes import Role


class Observer:
    """Its own use of torch is muted. An exception that it raises goes on to the program."""

    thorough = False  # it also wants backward nodes, and what custom operators call inside

    def begin(self, call: Call) -> None: ...

    def end(self, call: Call) -> None: ...

    def node_begins(self) -> None: ...

    def screen(self, operator: Operator) -> Screen:
        """Asked of a thorough observer that is the only one. See `Call.screened`."""
        return Screen.DELIVER


class Source:
    """One engine's operators. Each observer that saw a call begin also sees it end."""

    native: Any = None  # the native engine's module, if that is the engine

    def __init__(self) -> None:
        self._observers: tuple[Observer, ...] = ()
        self._thorough: tuple[Observer, ...] = ()
        self._lock = threading.RLock()

    def observe(self, observer: Observer, on: bool) -> bool:
        """Add or remove an observer. Gives whether that changed anything."""
        with self._lock:
            if on == (observer in self._observers):
                return False
            others = tuple(other for other in self._observers if other is not observer)
            self._observers = (*others, observer) if on else others
            self._thorough = tuple(each for each in self._observers if each.thorough)
            self._switch()
            return True

    def _begin(
        self,
        operator: Operator,
        inputs: Sequence[Operand],
        site: int,
        outer: Call | None,
        handle: Any,
        beside_screened: bool = False,
        screened: Sequence[Any] | None = None,
    ) -> Call:
        call = Call(operator, inputs, site, outer, handle)
        call.beside_screened, call.screened = beside_screened, screened
        call.observers = self._thorough if outer or screened is not None else self._observers
        for observer in call.observers:
            try:
                observer.begin(call)
            except BaseException as error:
                call.error = call.error or error
        return call

    def _end(
        self, call: Call, after: Sequence[Operand], outputs: Sequence[Operand], failed: bool
    ) -> None:
        call.after, call.outputs, call.failed = after, outputs, failed
        for observer in call.observers:
            try:
                observer.end(call)
            except BaseException as error:
                call.error = call.error or error
        call.handle = None
        call.inputs = call.after = call.outputs = ()
        call.state.clear()
        if call.error and failed:  # the operator's own exception is already on its way
            say_once(f"a hook raised {call.error!r} while {call.operator.name} was failing")
        try:
            if call.error and not failed:
                raise call.error
        finally:
            call.error = None

    def _node_begins(self) -> None:
        for observer in self._thorough:
            observer.node_begins()

    def _switch(self) -> None:
        raise NotImplementedError

    def attend(self, storage: int = 0, writes_only: bool = False) -> object:
        """While the result is alive, operators that use the storage are delivered. 0 is any."""
        return self.native.attend(storage, writes_only) if self.native else True

    def describe(self, tensor: torch.Tensor) -> Operand:
        """The operand holds the tensor."""
        raise NotImplementedError

    def tensor(self, operand: Operand, stand_in: bool = True) -> torch.Tensor:
        """A stand-in is detached. It is safe where torch has yet to choose the tensor's class."""
        assert operand.held is not None
        return operand.held

    def scalars(self, call: Call) -> list[Any]:
        """One value an argument, of which only the numbers and the lists of them can be used."""
        return call.handle


class _NativeSource(Source):
    def __init__(self, native: Any) -> None:
        super().__init__()
        self.native = native
        native.set_up_hooks(
            *(Operand, calls.Layout, _find_operator, self._begin, self._end, self._node_begins),
            *(self._find_tests, self._late, calls.TORCH_NAMESPACES),
        )

    def _switch(self) -> None:
        custom_ops.observe("hooks", bool(self._observers))
        screened = len(self._observers) == len(self._thorough) == 1
        self.native.deliver(bool(self._observers), bool(self._thorough), screened)

    @contained
    def _find_tests(self, operator: Operator | None) -> int:
        observers = self._thorough
        return int(observers[0].screen(operator) if operator and observers else Screen.DELIVER)

    def _late(
        self,
        operator: Operator,
        inputs: Sequence[Operand],
        site: int,
        handle: Any,
        before: Sequence[Any],
        outputs: Sequence[Operand],
        failed: bool,
    ) -> None:
        call = self._begin(operator, inputs, site, None, handle, screened=before)
        self._end(call, inputs, outputs, failed)

    def describe(self, tensor: torch.Tensor) -> Operand:
        with torch._C.DisableTorchFunction():
            return Operand._make((*self.native.describe(tensor._cdata)[:-1], tensor))

    def tensor(self, operand: Operand, stand_in: bool = True) -> torch.Tensor:
        held = operand.held
        return self.native.tensor_at(operand.impl, stand_in) if held is None else held

    def scalars(self, call: Call) -> list[Any]:
        return call.handle if isinstance(call.handle, list) else self.native.scalars(call.handle)


@contained
def _find_operator(name: str) -> Operator:
    base_name, _, overload = name.partition(".")
    return calls.operator_of(torch._C._get_schema(base_name, overload))


class _PythonSource(Source):
    """A dispatch mode sees operators below autograd, and nothing inside a custom one."""

    def __init__(self, engine: Any) -> None:
        super().__init__()
        self._engine = engine
        self._interceptor: Interceptor | None = None
        self._thread = threading.local()

    def _switch(self) -> None:
        if self._observers and not self._interceptor:
            self._interceptor = Interceptor(self._observe)
        elif self._interceptor and not self._observers:
            self._interceptor.remove()
            self._interceptor = None

    def _observe(self, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        prepared = None if self._engine.thread.muted else self._prepare(func, args, kwargs)
        if not prepared:
            return func(*args, **kwargs)
        inputs = prepared.inputs
        if self._thorough and self._is_in_new_node():
            self._muted(self._node_begins)
        call = self._muted(
            self._begin, prepared.operator, inputs, self._site() or 0, None, prepared.handle
        )
        result, failed = None, True
        try:
            result, failed = func(*args, **kwargs), False
            return result
        finally:
            after, outputs = describe_results(call, result) or (inputs, [])
            self._muted(self._end, call, after, outputs, failed)

    @contained
    def _prepare(self, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Call | None:
        compiling = torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.FAKE)
        return None if compiling else describe_call(func, args, kwargs)

    @contained
    def _site(self) -> int:
        session = lifecycle.current
        return self._engine.site() if session and session.engine is self._engine else 0

    @contained
    def _is_in_new_node(self) -> bool:
        if (node := torch._C._current_autograd_node()) is None:
            return False
        previous = getattr(self._thread, "node", None)
        self._thread.node = torch._C._current_graph_task_id(), node._sequence_nr()
        return self._thread.node != previous

    def _muted(self, function: Any, *args: Any) -> Any:
        self._engine.mute(True)
        try:
            return function(*args)
        finally:
            self._engine.mute(False)

    def describe(self, tensor: torch.Tensor) -> Operand:
        return describe_tensor(tensor, 0, Role.READ)


_sources: dict[Any, Source] = {}


def source_for(name: str, engine: Any) -> Source:
    if engine not in _sources:
        _sources[engine] = _NativeSource(engine) if name == "native" else _PythonSource(engine)
    return _sources[engine]


def current_source() -> Source:
    """That of the recording in progress, so that both see the same operators, or else the best."""
    if session := lifecycle.current:
        return source_for(session.engine_name, session.engine)
    name, engine, _ = engines.load()
    return source_for(name, engine)
