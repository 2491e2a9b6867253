"""Remember storages and views between operators, without keeping them alive."""

from __future__ import annotations

from typing import Generic, TypeVar

import torch
from torch.multiprocessing.reductions import StorageWeakRef

from opscope.capture.hooks.calls import Layout, Operand
from opscope.capture.hooks.delivery import Source
from opscope.check.contents import Contents, raw_dtype, view_of

T = TypeVar("T")


class StorageMap(Generic[T]):
    """`values` is keyed by `Operand.storage`. A weak reference keeps a key from being reused."""

    def __init__(self, contents: Contents) -> None:
        self.values: dict[int, T] = {}
        self._contents = contents
        self._references: dict[int, StorageWeakRef] = {}
        self._purge_at = 64

    def put(self, operand: Operand, value: T) -> None:
        if len(self._references) > self._purge_at:
            for key, reference in list(self._references.items()):
                if reference.expired():
                    self.discard(key)
            self._purge_at = 64 + 2 * len(self._references)
        if operand.storage not in self._references:
            self._references[operand.storage] = StorageWeakRef(self._contents.storage(operand))
        self.values[operand.storage] = value

    def discard(self, key: int) -> None:
        self.values.pop(key, None)
        self._references.pop(key, None)

    def is_at(self, key: int, address: int) -> bool:
        """Whether the storage is alive, and its data has not moved from this address."""
        reference = self._references.get(key)
        storage = torch.UntypedStorage._new_with_weak_ptr(reference.cdata) if reference else None
        return storage is not None and storage.data_ptr() == address


class Region:
    """A view's place in its storage."""

    def __init__(self, storage: torch.UntypedStorage, offset: int, layout: Layout) -> None:
        self._storage = StorageWeakRef(storage)
        self.offset, self.layout = offset, layout

    @classmethod
    def of(cls, operand: Operand, contents: Contents) -> Region:
        return cls(contents.storage(operand), operand.address - operand.base, operand.layout)

    @property
    def freed(self) -> bool:
        return self._storage.expired()

    def operand(self, contents: Contents, source: Source) -> Operand | None:
        """None once the storage is freed, and while it is too small, as FSDP's often are."""
        storage = torch.UntypedStorage._new_with_weak_ptr(self._storage.cdata)
        layout = self.layout
        if storage is None or storage.nbytes() < self.offset + layout.extent:
            return None
        with contents.quietly():
            offset = self.offset // layout.itemsize
            tensor = view_of(storage, raw_dtype(layout), offset, layout.shape, layout.strides)
            return source.describe(tensor)
