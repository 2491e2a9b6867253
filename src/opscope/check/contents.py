"""Look at the values in tensors, and mark memory as unwritten.

The native engine scans CPU memory itself. Everything else goes through torch operators on the
tensor's own device, which bring back one or two numbers and never the contents.
"""

from __future__ import annotations

import contextlib
import math
from collections.abc import Iterator
from typing import Any

import torch

from opscope.capture.hooks.calls import Layout, Operand
from opscope.capture.hooks.delivery import Source
from opscope.capture.session import Session

# Two bytes, repeated. As a float it is tiny and finite, so a faulty program runs much as it does on
# the zeros that fresh memory usually holds.
_POISON = 0x0DEB
_INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
_CHUNK = 1 << 22  # elements hashed at once, to bound the temporaries
_ODD = -0x61C8864680B583EB  # a multiplier that mixes bits well, as an int64

Range = tuple[float, float]


def is_finite(values: Range) -> bool:
    return -math.inf < values[0] and values[1] < math.inf


def is_capturing() -> bool:
    """While a device graph is captured no kernel runs, and waiting for one would break it."""
    for module in (torch.cuda, vars(torch).get("npu")):
        if module and module.is_initialized() and module.is_current_stream_capturing():
            return True
    return False


class Contents:
    """Every method takes operands that have a storage."""

    def __init__(self, session: Session, source: Source) -> None:
        self._session, self._source, self._native = session, source, source.native

    @contextlib.contextmanager
    def quietly(self) -> Iterator[None]:
        """Keep the operators in the body from the program's modes, transforms and JIT trace."""
        tracing = torch._C._get_tracing_state()
        if tracing:
            torch._C._set_tracing_state(None)  # type: ignore[attr-defined]
        try:
            with self._session.muted(), torch._C._DisableFuncTorch():
                yield
        finally:
            if tracing:
                torch._C._set_tracing_state(tracing)  # type: ignore[attr-defined]

    def storage(self, operand: Operand) -> torch.UntypedStorage:
        with torch._C.DisableTorchFunction():
            return self._source.tensor(operand).untyped_storage()

    def digest(self, operand: Operand) -> int:
        if self._native and operand.layout.on_cpu:
            return self._native.digest(operand.impl)
        with self.quietly():
            total: Any = 0
            for part in self._integers(operand).reshape(-1).split(_CHUNK):
                weights = torch.arange(1, len(part) + 1, device=part.device).mul_(_ODD)
                mixed = weights.add_(part).mul_(_ODD)
                total = total * 31 + mixed.bitwise_xor_(mixed >> 29).mul_(_ODD).sum()
            return int(total)

    def extremes(self, operand: Operand) -> Range:
        """Of a floating tensor: its least and greatest value, or two NaNs if it has one."""
        if self._native and operand.layout.on_cpu:
            return self._native.extremes(operand.impl)
        with self.quietly():
            dtype = getattr(torch, operand.layout.dtype)
            values = self._view(operand, dtype)
            values = torch.view_as_real(values) if dtype.is_complex else values
            low, high = torch.stack(torch.aminmax(values)).tolist()
            return low, high

    def count_not_finite(self, operand: Operand) -> int:
        with self.quietly():
            return operand.layout.numel - int(self._floats(operand).isfinite().sum())

    def first_not_finite(self, operand: Operand, nan: bool) -> list[int] | None:
        """The index of the first NaN, or else of the first infinity."""
        with self.quietly():
            values = self._floats(operand)
            found, flat = (values.isnan() if nan else values.isinf()).reshape(-1).max(0)
            rest, index = int(flat), []
            for size in reversed(operand.layout.shape):
                rest, position = divmod(rest, size)
                index.append(position)
            return index[::-1] if found else None

    def unwritten(self, operand: Operand) -> int:
        """How many elements still hold the poison. Narrow ones count only in runs of 8 bytes."""
        if self._native and operand.layout.on_cpu:
            return self._native.count_pattern(operand.impl, _POISON)
        size = operand.layout.itemsize
        with self.quietly():
            values = self._integers(operand).reshape(-1)
            if size >= 4:
                return int((values == _poison(min(size, 8))).sum()) // max(size // 8, 1)
            run = 8 // size
            if len(values) < run:
                return 0
            whole = values[: len(values) // run * run].clone(memory_format=torch.contiguous_format)
            words = whole.view(torch.int64)
            found = words == _poison(8)
            if size == 1:  # the view may begin in the middle of a pair
                found |= words == _poison(8, _POISON >> 8 | (_POISON & 255) << 8)
            return run * int(found.sum())

    def poison(self, operand: Operand, start: int = 0) -> None:
        """Mark the operand's storage as unwritten, from the byte `start` on."""
        with self.quietly():
            storage, first = self.storage(operand), -(-start // 2)
            pairs = max(storage.nbytes() // 2 - first, 0)
            view_of(storage, torch.int16, first, (pairs,), (1,)).fill_(_POISON)
            if not operand.layout.on_cpu:  # another stream may be the next to write it
                torch.accelerator.current_stream(storage.device).synchronize()

    def poison_like(self, target: Operand, source: Operand) -> None:
        """After a conversion, mark in `target` the elements that were unwritten in `source`."""
        sizes = source.layout.itemsize, target.layout.itemsize
        if not all(size in (2, 4, 8) for size in sizes) or target.layout.may_repeat:
            return
        with self.quietly():
            mask = self._view(source, _INTEGERS[sizes[0]], broadcast=True) == _poison(sizes[0])
            if sizes[0] > 2 or mask.all():  # one narrow element may be a real value
                elements = self._view(target, _INTEGERS[sizes[1]], broadcast=True)
                mask = mask.to(elements.device)
                same_count = mask.numel() == elements.numel()
                mask = mask.reshape(elements.shape) if same_count else mask
                elements.masked_fill_(mask, _poison(sizes[1]))

    def _view(self, operand: Operand, dtype: torch.dtype, broadcast: bool = False) -> torch.Tensor:
        """A new tensor on the same memory, with a version counter of its own."""
        layout = operand.layout
        shape = layout.shape if broadcast else _without_copies(layout)
        offset = (operand.address - operand.base) // layout.itemsize
        return view_of(self.storage(operand), dtype, offset, shape, layout.strides)

    def _floats(self, operand: Operand) -> torch.Tensor:
        return self._view(operand, getattr(torch, operand.layout.dtype), broadcast=True)

    def _integers(self, operand: Operand) -> torch.Tensor:
        if integer := _INTEGERS.get(operand.layout.itemsize):
            return self._view(operand, integer)
        return torch.view_as_real(self._view(operand, torch.complex128)).view(torch.int64)


def view_of(
    storage: torch.UntypedStorage,
    dtype: torch.dtype,
    offset: int,
    shape: tuple[int, ...],
    strides: tuple[int, ...],
) -> torch.Tensor:
    return torch.empty(0, dtype=dtype, device=storage.device).set_(storage, offset, shape, strides)


def raw_dtype(layout: Layout) -> torch.dtype:
    """The layout's own type if a plain tensor can have it, or else an integer of its size."""
    dtype = getattr(torch, layout.dtype, None)
    plain = isinstance(dtype, torch.dtype) and not layout.dtype.startswith(("q", "bits"))
    return dtype if plain and dtype else _INTEGERS[layout.itemsize]


def _without_copies(layout: Layout) -> tuple[int, ...]:
    return tuple(
        size if stride else 1 for size, stride in zip(layout.shape, layout.strides, strict=True)
    )


def _poison(size: int, pair: int = _POISON) -> int:
    return int.from_bytes(pair.to_bytes(2, "little") * (size // 2), "little", signed=True)
