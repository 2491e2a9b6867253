"""One process's values in order of time, and how they flow from operator to operator."""

from __future__ import annotations

import math
import re
from collections.abc import Callable, Iterator
from functools import cached_property

import numpy as np

from opscope.analysis.divergence.results import Statistics
from opscope.log.codes import Role
from opscope.log.notes.uses import Escaped
from opscope.trace.lookup import at_rows, step_numbers
from opscope.trace.model import NEVER, Layout, Trace
from opscope.trace.notes import notes_of
from opscope.trace.sites import Frame, Site
from opscope.trace.table import Column

# The spacing of each type's numbers near 1. Fingerprints hold float32, so none can be finer.
_FINEST = 2.0**-23
_SPACING = {"bfloat16": 2.0**-7, "float16": 2.0**-10}
# How many of a type's spacings one operator may be off by, when it sums in another order.
_FLOAT32_SPACINGS, _HALF_SPACINGS = 128, 4
FLOAT32_ROUNDING = _FLOAT32_SPACINGS * _FINEST
_CANCELLED, _NEARLY_CANCELLED = 1 / 8, 8  # of its inputs' rounding, which is then all of a result
_COLLECTIVES = ("c10d::", "_c10d_functional")
_CUDNN = re.compile(r"aten::_?(conv(\dd|_transpose|olution)|cudnn_(conv|rnn)|lstm|gru|rnn_)")
_NEAREST_SOURCES = 32
RANDOM_STATE = "random state"


class Run:
    """A value is a row of `values`. An entry is one that no operator was seen to write."""

    def __init__(
        self,
        trace: Trace,
        process: int,
        begin_ns: int = 0,
        end_ns: int = NEVER,
        continues: bool = False,
        is_last: bool = True,
    ) -> None:
        """If it `continues` an earlier window, what that left in memory is among its results."""
        self.begin_ns, self.continues, self.is_last = begin_ns, continues, is_last
        self.trace, self.process = trace, process
        values, ops = trace.values, trace.ops
        rows = np.flatnonzero((values.process == process) & (values.op >= 0))
        rows = rows[ops.begin_ns[values.op[rows]] < end_ns]
        # The threads of a backward pass are logged apart. An operator's inputs come first.
        keys = values.role[rows] != Role.READ, ops.begin_ns[values.op[rows]]
        self.values = values = values.take(rows[np.lexsort(keys)])
        self.time_ns = ops.begin_ns[values.op]
        self.is_entry = values.role == Role.READ
        is_held = self.time_ns >= begin_ns
        if continues:
            earlier = np.flatnonzero(
                ~is_held & (at_rows(trace.blocks.free_ns, values.block) > begin_ns)
            )[::-1]
            is_held[earlier[np.unique(values.block[earlier], return_index=True)[1]]] = True
        self.results = np.flatnonzero(~self.is_entry & is_held)
        self.step = steps_at(trace, process, self.time_ns)
        self.projections = np.stack([getattr(values, f"projection_{k}") for k in range(4)], axis=1)
        layouts = trace.layouts
        self._bytes_of_layout = np.array([math.prod(x.shape) * x.itemsize for x in layouts], float)
        self.elements = np.array([math.prod(x.shape) for x in layouts], float)[values.layout]
        shapes = [hash(tuple(size for size in x.shape if size > 1)) for x in layouts]
        self.shape = np.array(shapes)[values.layout]
        self.spacing = np.array([_SPACING.get(x.dtype, _FINEST) for x in layouts])[values.layout]
        self.spacing[self._may_be_tf32()] = _SPACING["float16"]
        self.is_integer = np.array([_is_integer(x.dtype) for x in layouts])[values.layout]
        self._find_reads()
        self.scale = scale = self._loss_scales()
        self.norm, self.projections = values.norm / scale, self.projections / scale[:, None]

    def _loss_scales(self) -> Column:
        """For each value, what GradScaler has multiplied it by: a gradient is compared without."""
        trace, scale = self.trace, np.ones(len(self.values), np.float32)
        scales = np.array([bool(site.stack) and _is_scaler(site.stack[0]) for site in trace.sites])
        ops = trace.ops.site[self.reads.op]
        is_product = trace.ops.name[self.reads.op] == trace.strings.find("aten::mul.Tensor")
        factors = self.read_value[scales[ops] & is_product][1::2]
        if not len(factors):
            return scale
        times = trace.ops.begin_ns[self.reads.op[scales[ops] & is_product][1::2]]
        is_gradient = np.array([bool(site.node) and not _recomputes(site) for site in trace.sites])
        rows = np.flatnonzero(is_gradient[trace.ops.site[self.values.op]] & ~self.is_integer)
        rows = rows[~self.is_entry[rows] & (self.time_ns[rows] > times[0])]
        scale[rows] = at_rows(self.values.mean, factors, 1)[
            times.searchsorted(self.time_ns[rows]) - 1
        ]
        return np.where(scale > 0, scale, 1)

    def _may_be_tf32(self) -> Column:
        """By default cuDNN rounds float32 to TF32, which has the spacing of float16."""
        trace, values = self.trace, self.values
        is_single = [x.dtype == "float32" and x.device.startswith("cuda") for x in trace.layouts]
        is_cudnn = [bool(_CUDNN.match(name)) for name in trace.strings]
        return np.array(is_single)[values.layout] & np.array(is_cudnn)[trace.ops.name[values.op]]

    def _find_reads(self) -> None:
        """The tensors that operators read, with the value and the operator that each came from."""
        trace, values = self.trace, self.values
        accesses, blocks = trace.accesses, trace.blocks
        has_values = np.zeros(len(trace.ops), bool)
        has_values[values.op[self.results]] = True
        reads = (accesses.role == Role.READ) | (accesses.role == Role.UPDATE)
        rows = np.flatnonzero(reads & has_values[accesses.op] & (accesses.block >= 0))
        block, op = accesses.block[rows], accesses.op[rows]

        # Writes and reads in one order: by block, then by time, with an entry just before its read.
        times = np.append(2 * self.time_ns - self.is_entry * 2 + 1, 2 * trace.ops.begin_ns[op])
        owners = np.append(values.block, block)
        order = np.lexsort((times, owners))
        is_read = order >= len(values)
        latest = np.maximum.accumulate(np.where(is_read, -1, np.arange(len(order))))[is_read]
        found = (latest >= 0) & (owners[order[latest]] == owners[order[is_read]])
        value = np.empty(len(rows), np.int64)
        value[order[is_read] - len(values)] = np.where(found, order[latest], -1)

        # The number in `x * 2` is passed as a tensor, and logged as an argument.
        scalars = np.array([not layout.shape for layout in trace.layouts])
        kept = ~((value < 0) & (blocks.op[block] < 0) & scalars[accesses.layout[rows]])
        self.reads = accesses.take(rows[kept])
        self.read_value = value = value[kept]
        block = block[kept]
        self.reads_as_written = at_rows(values.layout, value, -1) == self.reads.layout
        self.reads_as_written &= self._bytes_of_layout[self.reads.layout] >= blocks.size[block]
        self.reads_unwritten = self._unwritten()[block]
        # Backward also reads what an operator made for itself and did not return.
        inner = (value < 0) & ~self._made_empty[block]
        writer = np.where(at_rows(self.is_entry, value, 1), -1, at_rows(values.op, value, -1))
        self.read_writer = np.where(inner, blocks.op[block], writer)

    @cached_property
    def _made_empty(self) -> Column:
        accesses = self.trace.accesses
        mask = np.zeros(len(self.trace.blocks) + 1, bool)
        mask[accesses.block[accesses.role == Role.EMPTY]] = True
        return mask[:-1]

    def _unwritten(self) -> Column:
        """A mask of the blocks that may have parts which nothing has ever written."""
        trace, values = self.trace, self.values
        fills = (values.role != Role.UPDATE) & (values.block >= 0)
        sizes = self._bytes_of_layout[values.layout[fills]]
        largest = np.zeros(len(trace.blocks))
        np.maximum.at(largest, values.block[fills], sizes)
        return self._made_empty & (largest < trace.blocks.size) & ~self._escaped

    @cached_property
    def _escaped(self) -> Column:
        """A mask of the blocks that code outside torch may write."""
        trace = self.trace
        sites = {trace.sites.find(note.data.allocation_site) for note in notes_of(trace, Escaped)}
        return np.isin(trace.blocks.site, list(sites))

    def reads_escaped(self, op: int) -> bool:
        return bool(self._escaped[self.reads.block[self.reads_of(op)]].any())

    def layout(self, value: int) -> Layout:
        layout: Layout = self.trace.layouts[self.values.layout[value]]
        return layout

    def is_index(self, value: int) -> bool:
        return bool(self.is_integer[value]) and self.layout(value).dtype != "bool"

    def category(self, block: int) -> str:
        return str(self.trace.strings[self.trace.blocks.category[block]]) if block >= 0 else ""

    def made_at(self, value: int) -> Site:
        """Where its block was allocated, or first seen."""
        site: Site = self.trace.sites[self.trace.blocks.site[self.values.block[value]]]
        return site

    def is_freed(self, value: int) -> bool:
        block = self.values.block[value]
        return bool(block >= 0 and self.trace.blocks.free_ns[block] <= self.time_ns[-1])

    def first_value(self, block: int) -> int:
        return int(np.argmax(self.values.block == block))

    def reads_of(self, op: int) -> range:
        return range(*np.searchsorted(self.reads.op, np.array([op, op + 1], self.reads.op.dtype)))

    def site(self, op: int) -> Site:
        site: Site = self.trace.sites[self.trace.ops.site[op]]
        return site

    def name(self, op: int) -> str:
        return str(self.trace.strings[self.trace.ops.name[op]])

    def step_of(self, op: int) -> int | None:
        (step,) = step_numbers(self.trace, self.trace.ops.begin_ns[[op]], np.array([self.process]))
        return int(step) if step >= 0 else None

    @cached_property
    def _by_block(self) -> tuple[Column, Column]:
        accesses = self.trace.accesses
        order = np.lexsort((self.trace.ops.begin_ns[accesses.op], accesses.block))
        return order, accesses.block[order]

    def accesses_to(self, block: int) -> Column:
        """Rows of the trace's accesses, in order of time."""
        order, blocks = self._by_block
        return order[slice(*np.searchsorted(blocks, np.array([block, block + 1], blocks.dtype)))]

    def readers(self, value: int) -> tuple[list[int], bool]:
        """The operators that read a value, and whether it was then overwritten."""
        trace, block = self.trace, self.values.block[value]
        if block < 0:
            return [], False
        accesses, rows = trace.accesses, self.accesses_to(block)
        own = rows[accesses.op[rows] == self.values.op[value]]
        rows = rows[trace.ops.begin_ns[accesses.op[rows]] > self.time_ns[value]]
        role, layout = accesses.role[rows], accesses.layout[rows]
        same_view = layout == self.values.layout[value]
        same_view &= np.isin(accesses.offset[rows], accesses.offset[own])
        covers = same_view | (self._bytes_of_layout[layout] >= trace.blocks.size[block])
        ends = np.flatnonzero(covers & ((role == Role.WRITE) | (role == Role.UPDATE)))
        reads = ((role == Role.READ) | (role == Role.UPDATE))[: ends[0] + 1 if len(ends) else None]
        return list(dict.fromkeys(accesses.op[rows[: len(reads)][reads]].tolist())), bool(len(ends))

    def sources(
        self, value: int, is_end: Callable[[int], bool] = lambda _: False, alike: bool = False
    ) -> list[int]:
        """It and the nearest values that it was made from, but none behind one that `is_end`.

        With `alike`, only those of its size.
        """
        found = [int(value)]
        for source in found:
            is_last = self.is_entry[source] or (source != value and is_end(source))
            if len(found) < _NEAREST_SOURCES and not is_last:
                inputs = self.read_value[self.reads_of(self.values.op[source])]
                inputs = inputs[self.elements[inputs] == self.elements[value]] if alike else inputs
                found += [each for each in inputs.tolist() if each >= 0 and each not in found]
        return found

    def has_cancelled(self, value: int, nearly: bool = False) -> bool:
        """Whether it is zero but for rounding, as a bias's gradient can be."""
        if value < 0 or self.is_entry[value] or self.is_integer[value] or not self.norm[value]:
            return False
        inputs = self.read_value[self.reads_of(self.values.op[value])]
        inputs = inputs[(inputs >= 0) & ~self.is_integer[inputs]]
        limit = (
            self.norm[inputs]
            * rounding(self.spacing[inputs])
            * (_NEARLY_CANCELLED if nearly else _CANCELLED)
        )
        return bool(self.norm[value] <= limit.max(initial=0))

    def is_written_in_parts(self, read: int) -> bool:
        """Its value is then only that of the last part."""
        sizes, value = self._bytes_of_layout, self.read_value[read]
        stored = min(sizes[self.reads.layout[read]], self.trace.blocks.size[self.reads.block[read]])
        return bool(value >= 0 and sizes[self.values.layout[value]] < stored)

    def results_of(self, op: int) -> Iterator[int]:
        begin_ns = self.trace.ops.begin_ns[op]
        rows = range(*np.searchsorted(self.time_ns, [begin_ns, begin_ns + 1]))
        return (row for row in rows if self.values.op[row] == op and not self.is_entry[row])

    def collective_before(self, entry: int) -> int | None:
        """The collective that last wrote an entry's block, if one did."""
        accesses, rows = self.trace.accesses, self.accesses_to(self.values.block[entry])
        rows = rows[self.trace.ops.begin_ns[accesses.op[rows]] < self.time_ns[entry]]
        writes = rows[np.isin(accesses.role[rows], (Role.WRITE, Role.UPDATE, Role.OUTPUT))]
        last = int(accesses.op[writes[-1]]) if len(writes) else None
        return last if last is not None and self.name(last).startswith(_COLLECTIVES) else None

    @cached_property
    def _argument_order(self) -> tuple[Column, Column]:
        order = np.argsort(self.trace.arguments.op, kind="stable")
        return order, self.trace.arguments.op[order]

    def arguments(self, op: int) -> dict[str, tuple[int, float, str]]:
        """The hash, the number and the text of each, by name."""
        table, strings = self.trace.arguments, self.trace.strings
        order, ops = self._argument_order
        rows = order[slice(*np.searchsorted(ops, np.array([op, op + 1], ops.dtype)))]
        return {
            strings[table.name[row]]: (
                int(table.hash[row]),
                float(table.number[row]),
                strings[table.text[row]],
            )
            for row in rows
        }

    @cached_property
    def argument_hashes(self) -> Column:
        """One for each operator."""
        table, hashes = self.trace.arguments, np.zeros(len(self.trace.ops) + 1, np.int64)
        position = np.arange(len(table))
        starts = np.append(True, table.op[1:] != table.op[:-1])[: len(table)]
        position -= np.maximum.accumulate(position * starts)
        np.add.at(hashes, table.op, table.hash * (2 * position + 1))
        return hashes

    def statistics(self, value: int) -> Statistics:
        values, layout = self.values, self.layout(value)
        norm, mean = (float(f"{column[value]:.7g}") for column in (values.norm, values.mean))
        return Statistics(
            dtype=layout.dtype or "number",
            shape=list(layout.shape),
            norm=norm if math.isfinite(norm) else None,
            mean=mean if math.isfinite(mean) else None,
            nonfinite=int(values.nonfinite[value]),
        )


def rounding(spacing: Column) -> Column:
    return spacing * np.where(spacing > 1e-6, _HALF_SPACINGS, _FLOAT32_SPACINGS)


def steps_at(trace: Trace, process: int, times: Column) -> Column:
    """What follows the last step counts as one more."""
    steps = trace.steps.take(trace.steps.process == process)
    numbers = np.append(steps.number, steps.number.max(initial=-1) + 1)
    return numbers[np.searchsorted(steps.end_ns, times)]


def _is_scaler(frame: Frame) -> bool:
    return frame.function in ("scale", "apply_scale") and frame.file.endswith("grad_scaler.py")


def _recomputes(site: Site) -> bool:
    return any(frame.file.endswith("utils/checkpoint.py") for frame in site.run_by_node)


def _is_integer(dtype: str) -> bool:
    return dtype.startswith(("int", "uint", "bool"))
