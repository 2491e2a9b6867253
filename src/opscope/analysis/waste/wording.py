"""Put a fix into words."""

from __future__ import annotations

import ast

from opscope.analysis.results import MAX_FINDING_BLOCKS, Edit, Finding, place, related
from opscope.analysis.waste.fixes import Fix
from opscope.analysis.waste.flow import Statement
from opscope.analysis.waste.holders import Contents
from opscope.analysis.waste.source import Source
from opscope.common.paths import file_name
from opscope.common.units import counted, format_bytes
from opscope.trace.sites import Frame
from opscope.trace.table import Column

_ENDINGS = {
    "collector": "in a reference cycle until the garbage collector runs",
    "return": "until the function returns",
    "never": "to the end",
    "": "through the peak",
}
_BLOCKS = {ast.For: "loop", ast.While: "loop", ast.If: "`if`", ast.With: "`with`", ast.Try: "`try`"}


def describe(fix: Fix, source: Source, blocks: Column, saving: int, peak: int) -> Finding:
    program, holder = fix.lifetimes.program, fix.lifetimes.holder
    trace = program.trace
    blocks = blocks[(-trace.blocks.size[blocks]).argsort(kind="stable")]
    location, allocated = holder.line, trace.sites[trace.blocks.site[blocks[0]]].location
    if holder.contents == Contents.GRADIENT:  # the line to edit is the one that clears them
        location, allocated = fix.freed or fix.last_use, None
    elif not fix.plan and place(fix.freed) != place(location):
        fix.freed = None  # it may have been the collector's doing, which the source would tell
    message, remedy = getattr(_Words(fix, blocks, location), fix.kind)()
    edits = fix.plan.edits if fix.plan else []
    if edits and source.files[edits[0].file].cell:
        remedy += " Check that no other cell needs it."
    uses = [("last used", fix.last_use), ("next used", fix.next_use)]
    if fix.kind == "early_alloc":
        uses = [("first used", fix.next_use), uses[0]]
    lines = [*uses, ("allocated", allocated), ("freed", fix.freed)]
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
        op=trace.strings[program.name(op)] if op >= 0 else None,
        bytes=saving,
        remedy=remedy,
        edits=edits,
        device=trace.strings[trace.blocks.device[blocks[0]]],
        blocks=blocks[:MAX_FINDING_BLOCKS].tolist(),
    )


class _Words:
    """Each public method gives the message and the remedy for its kind."""

    def __init__(self, fix: Fix, blocks: Column, location: Frame | None) -> None:
        life = fix.lifetimes
        self.fix, self.location, self.program = fix, location, life.program
        self.contents, trace = life.holder.contents, life.program.trace
        self.on_host = trace.strings[trace.blocks.device[blocks[0]]] == "cpu"
        largest = fix.chosen[life.size[fix.chosen].argmax()]
        self.made = self._at(location, life.maker[largest])
        self.last = self._at(fix.last_use, fix.last_op)
        self.next = self._at(fix.next_use, fix.next_op)

        sizes = trace.blocks.size[blocks]
        size = format_bytes(int(sizes.sum()))
        layouts = life.accesses.layout[life.accesses.block == life.rows[largest]]
        shape = list(trace.layouts[layouts[0]].shape) if len(layouts) else []
        if self.contents == Contents.GRADIENT:
            self.subject = f"{size} of gradients"
        elif self.contents == Contents.MODEL:
            self.subject = f"The {size} model from {self.made}"
        elif sizes[0] < 0.99 * sizes.sum():
            mostly = f" (mostly one of {shape})" if shape and 2 * sizes[0] > sizes.sum() else ""
            self.subject = f"{size} in {len(blocks):,} tensors{mostly} from {self.made}"
        else:
            self.subject = f"The {size} tensor{f' {shape}' if shape else ''} from {self.made}"

    def _lines(self, file: str, first: int, last: int) -> str:
        numbers = f"{first}" if first == last else f"{first} to {last}"
        if self.location and file == self.location.file:
            return f"line {numbers}" if first == last else f"lines {numbers}"
        return f"{file_name(file)}:{numbers}"

    def _at(self, frame: Frame | None, op: int = -1) -> str:
        if frame:
            return self._lines(frame.file, frame.line, frame.line)
        return self.program.trace.strings[self.program.name(op)] if op >= 0 else "an unknown line"

    def _after(self, statement: Statement) -> str:
        file, span = statement.scope.file, statement.span
        if block := _BLOCKS.get(type(statement.node)):
            return f"the {block} on {self._lines(file, span[0], span[-1])}"
        return self._lines(file, span[-1], span[-1])

    def _edit(self, edit: Edit) -> str:
        lines = self._lines(edit.file, edit.first_line, edit.last_line)
        if edit.action == "add":
            assert self.fix.plan and self.fix.plan.after
            return f"After {self._after(self.fix.plan.after)}, add `{edit.code}`."
        if edit.action == "wrap":
            return f"Run {lines} under `torch.no_grad()`."
        if edit.action == "remove":
            return f"Remove {lines}: nothing reads what it stores."
        before = edit.before_line or 0
        return f"Move {lines} to just before {self._lines(edit.file, before, before)}."

    def _remedy(self, unproven: str) -> str:
        """The edits. Without them, words that leave the reader to check the code."""
        plan = self.fix.plan
        return " ".join(map(self._edit, plan.edits)) if plan and plan.edits else unproven

    def _until(self) -> str:
        if not (freed := self.fix.freed):
            return _ENDINGS[self.fix.ending]
        if self.contents == Contents.GRADIENT:
            return f"until {self._at(freed)} clears it"
        return f"until {self._at(freed)}{' runs again' if freed == self.location else ''}"

    def late_free(self) -> tuple[str, str]:
        fix, until = self.fix, self._until()
        if fix.cause == "graph":
            return (
                f"{self.subject} is kept in an autograd graph that backward never runs.",
                self._remedy(f"If it needs no gradient, run {self.made} under `torch.no_grad()`."),
            )
        message = f"{self.subject} is not used after {self.last}, but is kept {until}."
        if fix.cause == "never used" and self.contents != Contents.GRADIENT:
            message = f"{self.subject} is used by no later line, but is kept {until}."
        if self.contents == Contents.GRADIENT:
            unproven = f"Call `zero_grad()` as soon as {self.last} has used all of them."
            return message, self._remedy(unproven)
        if fix.plan and fix.plan.to_trim:
            return message, f"Keep in `{fix.plan.to_trim}` only the entries that later lines read."
        return message, self._remedy(
            f"If no other code needs it, `del` what holds it after {self.last}, or after the loop"
            " that uses it there. The recording has no source to check this against."
        )

    def early_alloc(self) -> tuple[str, str]:
        fix, moved = self.fix, self.made
        if fix.moved:
            moved = self._lines(fix.moved[0].file, fix.moved[0].line, fix.moved[-1].line)
        drop = f", and `del` its result after {self.last}" if fix.last_use else ""
        return (
            f"{self.subject} is not used until {self.next}, {self._waited()} later.",
            self._remedy(f"If nothing between needs it, move {moved} to before {self.next}{drop}."),
        )

    def _waited(self) -> str:
        folded = self.program.trace.processes[self.program.process].folded
        return f"{'at least ' if folded else ''}{counted(self.fix.waited_ops, 'operator')}"

    def idle(self) -> tuple[str, str]:
        if self.fix.cause == "zeros":
            return (
                f"{self.subject} is kept as zeros from {self.last} until backward.",
                f"Clear them with `zero_grad(set_to_none=True)` on {self.last}.",
            )
        between = f"{self.last} and {self.next}"
        if self.last == self.next:
            between = f"one use by {self.next} and the next"
        message = f"{self.subject} lies idle for {self._waited()} between {between}."
        if self.fix.cause == "overwritten":
            return message, self._remedy(
                f"If no other code needs it, allocate it just before {self.next}, which overwrites"
                f" it anyway, and `del` it after {self.last}."
            )
        if self.on_host:
            return message, f"Keep it on disk between uses, and load it just before {self.next}."
        return message, f"Keep it on the CPU, and move it to the device just before {self.next}."
