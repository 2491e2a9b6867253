"""Remember storages and views between operators, without keeping them alive."""

from __future__ import annotations

import weakref
from functools import partial
from typing import Any, Generic, TypeVar

import torch
from torch.multiprocessing.reductions import StorageWeakRef

from opscope.capture.hooks.calls import Layout, Operand
from opscope.capture.hooks.delivery import Source
from opscope.check.contents import Contents, raw_dtype, view_of

T = TypeVar("T")


class StorageMap(Generic[T]):
    """`values` is keyed by `Operand.storage`. An entry goes before its key can be reused.

    A value must not hold a Region of its own storage. In torch 2.8 that keeps the storage's Python
    object, whose end is what removes the entry.
    """

    def __init__(self) -> None:
        self.values: dict[int, T] = {}
        self._references: dict[int, Any] = {}

    def put(
        self, key: int, storage: torch.UntypedStorage, value: T, source: Source | None = None
    ) -> None:
        """With `source`, every operator that uses the storage is delivered while it is here."""
        if key not in self._references:
            # A storage's Python object lasts as long as the storage. The callbacks run no Python
            # code, which `torch.compile` might try to trace.
            tables = self.values, self._references
            self._references[key] = [weakref.ref(storage, partial(t.pop, key)) for t in tables]
            self._references[key].append(source and source.attend(key))
        self.values[key] = value

    def discard(self, key: int) -> None:
        self.values.pop(key, None)
        self._references.pop(key, None)

    def clear(self) -> None:
        self._references.clear()
        self.values.clear()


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

    def is_at(self, address: int) -> bool:
        """Whether the storage is alive, and its data has not moved from this address."""
        storage = torch.UntypedStorage._new_with_weak_ptr(self._storage.cdata)
        return storage is not None and storage.data_ptr() == address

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
