"""Watched memory: finding it, reading it without keeping it alive, and saving its contents."""

from __future__ import annotations

import itertools
import re
from dataclasses import dataclass

import torch

from opscope.capture.engine import Block
from opscope.capture.hooks.calls import Operand
from opscope.capture.live_objects import instances
from opscope.check.geometry import Span, byte_span
from opscope.check.journal import at_site
from opscope.check.memory import Region
from opscope.check.tools import Tools
from opscope.check.tripwires import Wire
from opscope.common.errors import OpscopeError
from opscope.log.notes.checks import Place


class _BlockBytes:
    """Part of a CPU block that no Python tensor reaches, such as a kernel's own workspace."""

    freed = False

    def __init__(self, block: Block, address: int, length: int) -> None:
        self._where = block.address, block.serial, address - block.address, length

    def operand(self, tools: Tools) -> Operand | None:
        copy = tools.source.native.read_block(*self._where)
        self.freed = copy is None
        with tools.contents.quietly():
            return copy and tools.source.describe(torch.frombuffer(copy, dtype=torch.uint8))


@dataclass(eq=False)
class Watched:
    name: str
    memory: Region | _BlockBytes
    span: Span
    places: list[Place | None]
    digest: int = 0
    wire: Wire | None = None

    @property
    def key(self) -> tuple[object, ...]:
        return self.name, self.span.address, self.span.layout.key

    def read(self, tools: Tools) -> Operand | None:
        if isinstance(self.memory, _BlockBytes):
            return self.memory.operand(tools)
        if operand := tools.revisit(self.memory):
            self.span = Span(operand.address, operand.layout)  # a resize moves the storage
        return operand


def of_operand(tools: Tools, operand: Operand, name: str, place: Place | None) -> Watched:
    region, span = Region.of(operand, tools.contents), Span(operand.address, operand.layout)
    return Watched(name, region, span, [place, tools.allocated(operand)])


def at_address(tools: Tools, address: int, length: int, name: str, place: Place | None) -> Watched:
    for value in instances((torch.Tensor,)):
        operand = tools.source.describe(value)
        if operand.storage and 0 <= address - operand.base <= operand.nbytes - length:
            span = byte_span(address, length, operand.layout.device)
            storage = tools.contents.storage(operand)
            region = Region(storage, address - operand.base, span.layout)
            return Watched(name, region, span, [place, tools.allocated(operand)])
    blocks = tools.session.engine.live_blocks() if tools.source.native else []
    for block in (Block(*fields) for fields in blocks):
        memory = _BlockBytes(block, address, length)
        inside = not block.device and 0 <= address - block.address <= block.size - length
        if inside and memory.operand(tools):
            places = [place, at_site("allocated", block.site)]
            return Watched(name, memory, byte_span(address, length, "cpu"), places)
    raise OpscopeError(
        f"{length} bytes at {address:#x} are not inside one live block: check the address and"
        " the length, or pass the tensor"
    )


class Dumps:
    def __init__(self, tools: Tools) -> None:
        self._tools, self._budget = tools, tools.session.settings.watch_dump
        self._numbers = itertools.count()

    def save(self, name: str, operand: Operand) -> str | None:
        """Gives its path within the recording. One too large leaves room for smaller ones."""
        size = operand.layout.numel * operand.layout.itemsize
        if size > self._budget:
            return None
        import numpy as np

        with self._tools.contents.quietly():
            values = self._tools.source.tensor(operand).cpu()
            try:
                array = values.clone().numpy()
            except TypeError:  # NumPy lacks bfloat16 and the 8-bit floats
                array = values.to(torch.cfloat if values.is_complex() else torch.float).numpy()
        if array.nbytes > self._budget:
            return None
        self._budget -= array.nbytes
        folder = self._tools.session.files.folder / "watch"
        stem = re.sub(r"[^\w.-]+", "_", name)[:100]
        file = folder / f"{next(self._numbers):06}-{stem}.npy"
        try:
            folder.mkdir(exist_ok=True)
            np.save(file, array)
        except OSError as error:
            self._budget = 0
            self._tools.journal.caveat(f"Watch dumps stopped: {error.strerror}.")
            return None
        return f"{folder.parent.name}/watch/{file.name}"
