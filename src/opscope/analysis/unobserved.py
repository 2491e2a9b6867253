"""Uses of memory that no operator shows: by a pointer that left torch, a wrapper or a save.

The log has the first 16 escapes of each pair of an allocating and an escaping site, and then one
at each doubling of their number. So the mask goes by site, and the list is a sample.
"""

from __future__ import annotations

from itertools import takewhile
from typing import NamedTuple

import numpy as np

from opscope.common.paths import Owner, owner
from opscope.log.notes.uses import Escaped, Saved
from opscope.trace.columns import find
from opscope.trace.model import NEVER, Trace
from opscope.trace.notes import notes_of
from opscope.trace.sites import Site
from opscope.trace.table import Column

_BARE = ("data_ptr", "const_data_ptr", "untyped_storage")  # which torch also calls for itself
_HANDING_ON = ("storage", "__cuda_array_interface__", "reduce_tensor")  # functions of torch


class Escape(NamedTuple):
    time_ns: int
    process: int
    site: int
    allocation_site: int
    block: int  # a row, or -1 if the trace no longer has it
    through: str  # torch's function: "data_ptr", "numpy", "_to_dlpack" and so on
    number: int  # how many escapes the two sites have had, with this one


def escapes(trace: Trace) -> list[Escape]:
    """Those on record in which the program or a library got the pointer."""
    notes = notes_of(trace, Escaped)
    notes = [note for note in notes if _left_torch(trace.sites[note.site], note.data.through)]
    if not notes:
        return []
    blocks = trace.blocks
    rows = np.flatnonzero(np.isin(blocks.serial, [note.data.serial for note in notes]))
    row_of = {(int(blocks.process[row]), int(blocks.serial[row])): int(row) for row in rows}
    return [
        Escape(
            note.time_ns,
            note.process,
            note.site,
            trace.sites.add(note.data.allocation_site),
            row_of.get((note.process, note.data.serial), -1),
            note.data.through,
            note.data.count,
        )
        for note in notes
    ]


def escaped_blocks(trace: Trace) -> Column:
    """A mask of the blocks that escaped, and of all others from the same sites."""
    found = escapes(trace)
    sites = np.zeros(len(trace.sites), bool)
    sites[[escape.allocation_site for escape in found]] = True
    sites[0] = False  # blocks of unknown origin have nothing in common
    mask = sites[trace.blocks.site]
    mask[[escape.block for escape in found if escape.block >= 0]] = True
    return mask


def _left_torch(site: Site, through: str) -> bool:
    if through not in _BARE:
        return True
    if any("/torchinductor_" in frame.file or "/_inductor/" in frame.file for frame in site.stack):
        return False  # a compiled kernel's arguments
    in_torch = list(takewhile(lambda frame: owner(frame.file) == Owner.RUNTIME, site.stack))
    return not in_torch or any(frame.function in _HANDING_ON for frame in in_torch)


def opaque_ops(trace: Trace) -> Column:
    """The rows of the operators with a sparse, nested or wrapper tensor, which names no block."""
    opaque = np.array(
        [
            one.strides is None and 0 not in one.shape and one.device != "meta"
            for one in trace.layouts
        ]
    )
    opaque[0] = False  # the unknown layout
    if not trace.is_recording or not opaque.any():
        return np.zeros(0, np.int32)
    return trace.accesses.op[opaque[trace.accesses.layout]]


def saves(trace: Trace, process: int, rows: Column) -> list[tuple[int, int, int]]:
    """Each use of these blocks by `torch.save` or pickle: its position in `rows`, time and site."""
    notes = notes_of(trace, Saved, process)
    serials = np.array(
        [note.data.serial if abs(note.data.serial) < NEVER else -1 for note in notes]
    )
    positions = find(trace.blocks.serial[rows], serials).tolist() if notes else []
    pairs = zip(positions, notes, strict=True)
    return [(position, note.time_ns, note.site) for position, note in pairs if position >= 0]
