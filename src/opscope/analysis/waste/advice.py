"""Put a fix into words."""

from __future__ import annotations

from opscope.analysis.results import MAX_FINDING_BLOCKS, Finding, place, related
from opscope.analysis.waste.fixes import Fact, Fix
from opscope.analysis.waste.holders import Sort
from opscope.common.units import counted, format_bytes
from opscope.trace.model import Trace
from opscope.trace.sites import Frame
from opscope.trace.table import Column

_NEXT_USE = {"late_free": "only viewed", "early_alloc": "first used", "idle": "next used"}


def advise(trace: Trace, fix: Fix, blocks: Column, saving: int, device: str, peak: int) -> Finding:
    blocks = blocks[(-trace.blocks.size[blocks]).argsort(kind="stable")]
    location = fix.holder.line
    allocated = trace.sites[trace.blocks.site[blocks[0]]].location
    if fix.holder.sort == Sort.GRADIENT:  # the line to edit is the one that clears them
        location, allocated = fix.freed or fix.last_use, None
    message, remedy = getattr(_Words(trace, fix, blocks, location), fix.kind)()
    uses = [("last used", fix.last_use), (_NEXT_USE[fix.kind], fix.next_use)]
    lines = [
        *(uses[::-1] if fix.kind == "early_alloc" else uses),
        ("allocated", allocated),
        ("freed", fix.freed),
    ]
    op = fix.last_op if fix.next_op < 0 else fix.next_op
    gain = f"The peak could fall by {format_bytes(saving)} ({saving / peak:.0%})"
    if 2 * saving < trace.blocks.size[blocks].sum():
        gain += ", to the next-highest one"
    return Finding(
        kind=fix.kind,
        severity="advice",
        message=f"{message} {gain}.",
        location=place(location),
        related=related(*((role, at) for role, at in lines if place(at) != place(location))),
        op=trace.strings[trace.ops.name[op]] if op >= 0 else None,
        bytes=saving,
        remedy=remedy,
        device=device,
        blocks=blocks[:MAX_FINDING_BLOCKS].tolist(),
    )


class _Words:
    """Each public method gives the message and the remedy for its kind."""

    def __init__(self, trace: Trace, fix: Fix, blocks: Column, location: Frame | None) -> None:
        self.trace, self.fix, self.location = trace, fix, location
        self.facts, self.sort = fix.facts, fix.holder.sort
        self.on_host = trace.strings[trace.blocks.device[blocks[0]]] == "cpu"
        self.source = self._at(location, trace.blocks.op[blocks[0]])
        self.last = self._at(fix.last_use, fix.last_op, Fact.LAST_USE_IN_LOOP)
        self.next = self._at(fix.next_use, fix.next_op, Fact.NEXT_USE_IN_LOOP)

        sizes = trace.blocks.size[blocks]
        size, layout = format_bytes(int(sizes.sum())), trace.layouts[fix.layout]
        if self.sort == Sort.GRADIENT:
            self.subject = f"{size} of gradients"
        elif self.sort == Sort.MODEL:
            self.subject = f"The {size} model from {self.source}"
        elif sizes[0] < 0.99 * sizes.sum():
            mostly = f" (mostly one of {list(layout.shape)})" * int(2 * sizes[0] > sizes.sum())
            self.subject = f"{size} in {len(blocks):,} tensors{mostly * bool(layout.shape)}"
            self.subject += f" from {self.source}"
        else:
            shape = f" {list(layout.shape)}" if layout.shape else ""
            self.subject = f"The {size} tensor{shape} from {self.source}"

    def _at(self, frame: Frame | None, op: int = -1, loop: Fact = Fact.NONE) -> str:
        if not frame:
            return self.trace.strings[self.trace.ops.name[op]] if op >= 0 else "an unknown line"
        name = f"line {frame.line}"
        if not self.location or frame.file != self.location.file:
            name = frame.file.replace("\\", "/").rpartition("/")[2] + f":{frame.line}"
        return f"the loop around {name}" if loop & self.facts else name

    def _until(self) -> str:
        if freed := self.fix.freed:
            if self.sort == Sort.GRADIENT:
                return f"until {self._at(freed)} clears it"
            again = place(freed) == place(self.fix.holder.line)
            return f"until {self._at(freed)}{' runs again' * again}"
        if Fact.FREED_ON_RETURN in self.facts:
            return "until the function returns"
        return "to the end" if Fact.LIVE_AT_END in self.facts else "through the peak"

    def late_free(self) -> tuple[str, str]:
        fix = self.fix
        if Fact.UNUSED_GRAPH in self.facts:
            return (
                f"{self.subject} is kept {self._until()}, in an autograd graph that backward never"
                " runs.",
                f"Run {self.source} under `torch.no_grad()`, and `del` its result once it is used.",
            )
        message = f"{self.subject} is not used after {self.last}, but is kept {self._until()}."
        if self.last == self.source and Fact.ONLY_MADE in self.facts:
            message = f"{self.subject} is used by no later line, but is kept {self._until()}."
        if self.sort == Sort.GRADIENT:
            verb = "Move `zero_grad()` to" if fix.freed else "Call `zero_grad()`"
            return message, f"{verb} just after {self.last}."
        what = "the model" if self.sort == Sort.MODEL else f"the result of {self.source}"
        if Fact.PILED_UP in self.facts and self.sort == Sort.TENSOR:
            if Fact.ONLY_MADE in self.facts:  # what holds them may hold others that are used
                return message, f"Keep only those results of {self.source} that later lines need."
            what = f"what holds the results of {self.source}"
        elif Fact.ONLY_MADE in self.facts and self.sort == Sort.TENSOR:
            what = "the result that is not needed, or whatever the line stored it in"
        elif Fact.LOADED in self.facts and self.sort == Sort.TENSOR:
            what += " and any name for a part of it, keeping only what later lines read"
        remedy = f"After {self.last}, `del` {what}"
        if fix.freed and place(fix.freed) != place(fix.holder.line):
            remedy += f", and the reference that {self._at(fix.freed)} replaces"
        if fix.next_use:
            remedy += f"; {self.next} takes a view of it but reads none of its data"
        return message, f"{remedy}."

    def early_alloc(self) -> tuple[str, str]:
        fix, moved = self.fix, self.source
        if len(set(fix.moved)) > 1:
            moved = " to ".join(map(self._at, fix.moved))
            moved = moved.replace("line ", "lines ", 1).replace(" line ", " ")
        drop = f", and `del` its result after {self.last}" if fix.last_use else ""
        waited = counted(fix.waited_ops, "operator")
        return (
            f"{self.subject} is not used until {self.next}, {waited} later.",
            f"Move {moved} to just before {self.next}{drop}.",
        )

    def idle(self) -> tuple[str, str]:
        if self.sort == Sort.GRADIENT:
            return (
                f"{self.subject} is kept as zeros from {self.last} until backward.",
                f"Clear them with `zero_grad(set_to_none=True)` on {self.last}.",
            )
        between = f"{self.last} and {self.next}"
        if self.last == self.next:
            between = f"one use by {self.next} and the next"
        waited = counted(self.fix.waited_ops, "operator")
        message = f"{self.subject} lies idle for {waited} between {between}."
        if Fact.OVERWRITTEN in self.facts:
            return message, (
                f"Allocate it just before {self.next}, which overwrites it anyway, and `del` it"
                f" after {self.last}."
            )
        if self.on_host:
            return message, f"Load or rebuild it just before {self.next}, and drop it after use."
        return message, f"Keep it on the CPU, and move it to the device just before {self.next}."
