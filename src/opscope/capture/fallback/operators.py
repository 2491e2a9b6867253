"""Logs each operator, the tensors that it touches, and the memory that it returns."""

from __future__ import annotations

import re
import threading
from typing import Any, NamedTuple

import torch

from opscope.capture import roles
from opscope.capture.fallback.blocks import Blocks, plain_storage
from opscope.capture.fallback.dispatch import flatten, schema_values
from opscope.capture.fallback.log import Access, Log
from opscope.capture.fallback.sites import Sites
from opscope.capture.faults import contained
from opscope.log.codes import Origin, Role

_CPU_OOM = re.compile(r"can't allocate memory: you tried to allocate (\d+) bytes")


class _Open(NamedTuple):
    site: int
    logged: bool
    builds_graph: bool
    inputs: list[Access]
    deferred: bool  # only its outputs tell whether it read its inputs


class ThreadState(threading.local):
    muted = 0
    site = 0  # of the operator in flight


class Operators:
    def __init__(
        self, log: Log, sites: Sites, blocks: Blocks, thread: ThreadState, forked: bool
    ) -> None:
        self._log, self._sites, self._blocks, self._thread = log, sites, blocks, thread
        self._forked = forked
        self.logged = False

    def observe(self, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        op = None if self._thread.muted else self._begin(func._schema, args, kwargs)
        if op is None:
            return func(*args, **kwargs)
        result = None
        self._thread.site = op.site
        try:
            result = func(*args, **kwargs)
            return result
        except RuntimeError as error:
            if match := _CPU_OOM.search(str(error)):
                thread = threading.get_native_id()
                self._log.define("oom", self._log.now(), op.site, thread, 0, int(match[1]), -1, 0)
            raise
        finally:
            self._thread.site = 0
            self._end(func._schema, op, result)

    @contained
    def _begin(self, schema: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> _Open:
        site, logged = self._sites.current(), self.logged
        builds_graph = self._sites.link_new_nodes(site) and torch.is_grad_enabled()
        if logged:
            name = ".".join(filter(None, (schema.name, schema.overload_name)))
            self._log.begin(self._log.intern("op", name), site)
        # In a forked child, what is met with no allocation is the parent's, unless it is new data.
        old = self._forked and schema.name != "aten::lift_fresh"
        values = schema_values(schema, args, kwargs)
        inputs = [
            self._describe(tensor, role, Origin.INHERITED if old else Origin.EXTERNAL, site)
            for value, role in zip(values, roles.argument_roles(schema, values), strict=False)
            for tensor in flatten(value)
        ]
        deferred = any(access[0] == roles.VIEW_OR_READ for access in inputs)
        if logged and not deferred:
            self._log.accesses(inputs)
        return _Open(site, logged, builds_graph, inputs, deferred)

    @contained
    def _end(self, schema: Any, op: _Open, result: Any) -> None:
        given = {serial for _, serial, _, _ in op.inputs}
        aliases = [value.alias_info for value in schema.returns if value.alias_info]
        outputs, copied = [], False
        origin = Origin.EXTERNAL if schema.name == "aten::set_" else Origin.ALLOCATED
        for tensor in flatten(result):
            access = self._describe(tensor, roles.output_role(schema), origin, op.site)
            fresh = access[1] not in given if access[1] else not aliases
            copied |= fresh
            if fresh or not any(alias.is_write for alias in aliases):
                outputs.append(access if fresh else (Role.VIEW, *access[1:]))
        if op.logged:
            settled = Role.READ if copied else Role.VIEW
            inputs = [(settled, *a[1:]) if a[0] == roles.VIEW_OR_READ else a for a in op.inputs]
            self._log.accesses((inputs if op.deferred else []) + outputs)
            self._log.end(op.builds_graph)
        self._blocks.growth.after_operator()

    def _describe(self, tensor: torch.Tensor, role: int, origin: Origin, site: int) -> Access:
        with torch._C.DisableTorchFunction():
            storage = plain_storage(tensor)
            sized = not tensor.is_nested and not tensor._has_symbolic_sizes_strides
            layout = self._log.intern(
                "layout",
                str(tensor.dtype).removeprefix("torch."),
                tensor.dtype.itemsize,
                str(tensor.device),
                tuple(tensor.size()) if sized else (),
                None if storage is None else tensor.stride(),
            )
            if storage is None:
                return role, 0, layout, 0
            serial = self._blocks.block(storage, origin, site).serial
            return role, serial, layout, int(tensor.storage_offset())
