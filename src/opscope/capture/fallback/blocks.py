"""The live blocks, known from the storages that operators touch."""

from __future__ import annotations

import itertools
import weakref
from collections import Counter
from functools import partial
from typing import Any

import torch
from torch._compile import _disable_dynamo

from opscope.capture.engine import Block
from opscope.capture.fallback.growth import Growth
from opscope.capture.fallback.log import Log
from opscope.capture.fallback.sites import Sites
from opscope.log.codes import Origin

Key = tuple[int, int]  # device, address


def plain_storage(tensor: torch.Tensor) -> Any:
    """None for sparse, nested, meta, fake and wrapper tensors, and for empty storages."""
    wrapper = type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__
    if wrapper or tensor.layout != torch.strided or tensor.is_nested:
        return None
    try:
        storage = tensor.untyped_storage()
        return storage if storage.data_ptr() and storage.nbytes() else None
    except (RuntimeError, NotImplementedError):  # as inside vmap
        return None


class Blocks:
    def __init__(self, log: Log, sites: Sites, growth: Growth) -> None:
        self._log, self._sites, self.growth = log, sites, growth
        self.live: dict[Key, Block] = {}
        self.levels: Counter[int] = Counter({0: 0})
        self.peaks: Counter[int] = Counter()
        self._serials = itertools.count(1)
        # By the address of the StorageImpl, which its Python object lasts as long as.
        self._storages: dict[int, tuple[weakref.ref[Any], Key]] = {}
        self._sharers: dict[Key, set[int]] = {}  # the storages over each block

    def forget_all(self) -> None:
        self._storages.clear()

    def key(self, storage: Any) -> Key:
        device = storage.device
        number = 0 if device.type == "cpu" else self._log.intern("device", str(device))
        return number, storage.data_ptr()

    def block(self, storage: Any, origin: Origin, site: int) -> Block:
        """The storage's block, which is registered with this origin and site if it is new."""
        key, identity = self.key(storage), storage._cdata
        known = self._storages.get(identity)
        if not known or known[1] != key:
            # In torch 2.8, a weak reference in C++ keeps that object after the memory has gone.
            for other in list(self._sharers.get(key, ())):
                if torch.UntypedStorage._expired(other):
                    self._release(other)
            if key not in self.live:
                device, address = key
                origin = Origin.OBSERVED if device and origin != Origin.EARLIER else origin
                serial, time = next(self._serials), self._log.now()
                block = Block(serial, address, storage.nbytes(), time, site, 0, 0, device, origin)
                self.live[key] = block
                self._change_level(block, block.size)
                self._log.alloc(block)
                self._log.note_level(device, self.levels[device])
                self.growth.on_allocation(block)
            self._sharers.setdefault(key, set()).add(identity)
            self._release(identity)  # its old memory, if it was resized
            self._storages[identity] = weakref.ref(storage, partial(self._on_freed, identity)), key
        return self.live[key]

    @_disable_dynamo  # or a free within a compiled function would have this compiled too
    def _on_freed(self, identity: int, _: object) -> None:
        self._release(identity)

    def _release(self, identity: int) -> None:
        if not (known := self._storages.pop(identity, None)) or self._log.is_inherited():
            return
        key = known[1]
        self._sharers[key].discard(identity)
        if not self._sharers[key]:
            del self._sharers[key]
            block = self.live.pop(key)
            self._change_level(block, -block.size)
            self._log.free(block.serial, self._sites.current(may_name_modules=False))
            self.growth.on_free(block)

    def _change_level(self, block: Block, change: int) -> None:
        if block.origin != Origin.INHERITED:
            self.levels[block.device] += change
            self.peaks[block.device] = max(self.peaks[block.device], self.levels[block.device])

    def tag(self, block: Block, category: int, module: int) -> None:
        if block.category % 2 > category % 2:  # a user's label stays
            category = block.category
        tagged = block._replace(category=category, module=module or block.module)
        if tagged != block:
            self.live[block.device, block.address] = tagged
            self._log.tag(tagged)
