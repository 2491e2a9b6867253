"""Give each nn.Module its path, and tag parameters and buffers, those from before the start too."""

from __future__ import annotations

import contextlib
import inspect
import itertools
import sys
import weakref
from collections.abc import Iterable, Iterator
from types import CodeType, FrameType
from typing import Any

import torch
from torch.nn import Module
from torch.nn.modules import module as registration

from opscope.capture.collector import other_threads
from opscope.capture.faults import contained
from opscope.capture.holders.autograd import Autograd
from opscope.capture.holders.roots import local_values
from opscope.capture.live_objects import instances
from opscope.capture.optimizers import tag_state
from opscope.capture.session import Session
from opscope.common.paths import Owner, owner

_MODULE_CALL = Module._wrapped_call_impl.__code__
_MOST_OF_ONE_NAME = 64


def attach(session: Session) -> None:
    modules = _Modules(session)
    session.requests["modules"] = modules.name_those_being_called
    session.on_step.append(modules.retag_now_and_then)
    session.on_stop.append(modules.retag)
    for handle in (
        registration.register_module_module_registration_hook(modules.on_submodule),
        registration.register_module_parameter_registration_hook(modules.on_parameter),
        registration.register_module_buffer_registration_hook(modules.on_buffer),
    ):
        session.cleanup.callback(handle.remove)
    session.cleanup.callback(modules.named.clear)
    if not session.forked:  # walking every object would copy the parent's pages
        modules.adopt_existing()


class _Modules:
    """Keyed by address, as a module may define its own equality. Nothing here keeps one alive."""

    def __init__(self, session: Session) -> None:
        self.session = session
        self.named: dict[int, tuple[weakref.ref[Module], int]] = {}
        self.roots: dict[str, tuple[weakref.ref[Module], int]] = {}
        self.parents: dict[int, weakref.ref[Module]] = {}
        self.children: dict[int, weakref.ref[Module]] = {}

    def adopt_existing(self) -> None:
        session = self.session
        wanted = (torch.Tensor, Module, torch.optim.Optimizer)
        found = instances(wanted)
        with session.muted(), Autograd(session.engine) as autograd:
            for item in found:
                if issubclass(type(item), torch.Tensor):
                    self._adopt_tensor(item, autograd)
            for item in found:
                if issubclass(type(item), Module):
                    for child in _children(item):
                        self._link(item, child)
                    self._tag(item, 0)
                elif issubclass(type(item), torch.optim.Optimizer) and "state" in vars(item):
                    tag_state(session, item)

    def _adopt_tensor(self, tensor: torch.Tensor, autograd: Autograd) -> None:
        try:
            gradient = autograd.gradient(tensor)
        except RuntimeError:  # in torch 2.8, the heap also lists one that another thread is freeing
            return
        self.session.engine.tag(tensor, 0, 0, True)
        if gradient is not None:
            self.session.tag(gradient, "gradient", earlier=True)

    @contained
    def on_submodule(self, parent: Module, name: str, child: Module | None) -> None:
        if not torch.compiler.is_compiling():
            self._link(parent, child)

    @contained
    def on_parameter(self, module: Module, name: str, parameter: Any) -> None:
        if not torch.compiler.is_compiling():
            self.session.tag(parameter, "parameter", self._number(module))

    @contained
    def on_buffer(self, module: Module, name: str, buffer: Any) -> None:
        if not torch.compiler.is_compiling():
            self.session.tag(buffer, "buffer", self._number(module))

    def _number(self, module: Module) -> int:
        return self.named[id(module)][1] if id(module) in self.named else 0

    def _link(self, parent: Module, child: Module | None) -> None:
        if child is None:
            return
        key, parents, children = id(child), self.parents, self.children
        parents[key] = weakref.ref(parent)
        children[key] = weakref.ref(child, lambda _: (parents.pop(key, 0), children.pop(key, 0)))

    def _root(self, module: Module) -> Module:
        """The outermost container, which may be one that is never called, such as a ModuleList."""
        seen = {id(module)}
        while link := self.parents.get(id(module)):
            parent = link()
            if parent is None or id(parent) in seen or module not in _children(parent):
                break
            seen.add(id(parent))
            module = parent
        return module

    def name_those_being_called(self) -> None:
        # With this frame in one of its own locals, the cycle would keep its callers' tensors alive.
        stacks = [
            [frame for frame in stack if frame.f_code is _MODULE_CALL]
            for stack in (*other_threads().values(), _callers(sys._getframe()))
        ]
        for calls in stacks:
            for call in reversed(calls):
                module = call.f_locals.get("self")
                if module is not None and id(module) not in self.named:
                    root = self._root(module)
                    self._name_tree(root, self._distinct(root, _root_name(root, call), call))

    def _distinct(self, root: Module, name: str, call: FrameType) -> str:
        """Number live models of one name, as a teacher and a student of one class would be.

        Those that one place calls in turn, such as each fold's or an ensemble's, share a name.
        """
        if not _has_parameters(root):
            return name
        place = hash(tuple((frame.f_code.co_filename, frame.f_lasti) for frame in _users(call)))
        for number in range(1, _MOST_OF_ONE_NAME):
            candidate = f"{name}#{number}" if number > 1 else name
            link, its_place = self.roots.get(candidate, (None, place))
            other = link() if link else None
            if its_place == place or other is None or self._root(other) is root:
                self.roots[candidate] = weakref.ref(root), place
                return candidate
        return name

    def _name_tree(self, root: Module, root_name: str) -> None:
        engine, named = self.session.engine, self.named

        def forget(key: int) -> None:
            if named.pop(key, None):
                engine.name_module(key, 0)

        # In reverse, so that a weight which several modules share ends up with the first.
        for path, module in reversed(list(Module.named_modules(root))):
            # torch.compile's wrapper is not part of the path that the user knows.
            path = ".".join(part for part in path.split(".") if part != "_orig_mod")
            key, number = id(module), self.session.files.module(root_name, path)
            named[key] = weakref.ref(module, lambda _, key=key: forget(key)), number  # type: ignore[misc]
            engine.name_module(key, number)
            self._tag(module, number)

    def _tag(self, module: Module, number: int) -> None:
        for attribute, category in (("_parameters", "parameter"), ("_buffers", "buffer")):
            if tensors := vars(module).get(attribute):
                self.session.tag(dict(tensors), category, number)

    def retag_now_and_then(self) -> None:
        """`.to()` and loading give parameters new memory without telling any hook."""
        step = self.session.step
        if not step & (step - 1):
            self.retag()

    def retag(self) -> None:
        for link, number in list(self.named.values()):
            if (module := link()) is not None:
                self._tag(module, number)


def _children(module: Module) -> list[Module]:
    return list(vars(module).get("_modules", {}).values())


def _callers(frame: FrameType | None) -> Iterator[FrameType]:
    while frame:
        yield frame
        frame = frame.f_back


def _users(call: FrameType) -> list[FrameType]:
    return [frame for frame in _callers(call) if owner(frame.f_code.co_filename) == Owner.USER]


def _root_name(root: Module, call: FrameType) -> str:
    """The user's name for it: a global, a local or an attribute of `self`. Or else its class."""
    frames = _users(call)
    scopes: Iterable[dict[str, Any]] = (frame.f_globals for frame in frames)
    # A tracer written in Python copies a frame's snapshot of its locals back into it.
    traced = inspect.isfunction(sys.gettrace()) or inspect.isfunction(sys.getprofile())
    if _has_parameters(root) and not traced:
        callers = [frame for frame in frames if not _is_method(frame.f_code, type(root))]
        scopes = itertools.chain(scopes, _local_scopes(callers))  # its own methods do not name it
    names = (name for scope in scopes for name, value in list(scope.items()) if value is root)
    return next((n for n in names if n != "self" and not n.startswith("_")), type(root).__name__)


def _is_method(code: CodeType, kind: type) -> bool:
    """By its file, since torch.compile runs a copy. A user's `train` is not the module's."""
    own = getattr(inspect.unwrap(getattr(kind, code.co_name, id)), "__code__", None)
    return own is not None and own.co_filename == code.co_filename


def _local_scopes(frames: list[FrameType]) -> Iterator[dict[str, Any]]:
    for frame in reversed(frames):
        # Reading the locals would update the dictionary that the program got from `locals()`.
        if not {"locals", "vars"} & set(frame.f_code.co_names):
            values = local_values(frame)
            yield values
            with contextlib.suppress(AttributeError):
                yield object.__getattribute__(values.get("self"), "__dict__")


def _has_parameters(module: Module) -> bool:
    return next(Module.parameters(module), None) is not None
