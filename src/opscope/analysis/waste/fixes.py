"""The three fixes: free sooner, allocate later, and set aside. Each says what it would free."""

from __future__ import annotations

import re
from contextlib import suppress
from dataclasses import dataclass, field

import numpy as np

from opscope.analysis.flow import Source
from opscope.analysis.timeline import Timeline, in_detail, replay
from opscope.analysis.waste import edits
from opscope.analysis.waste.edits import Plan
from opscope.analysis.waste.holders import IDLE_STEPS, Contents
from opscope.analysis.waste.lifetimes import Lifetimes
from opscope.analysis.waste.program import Program, lines_in, on
from opscope.analysis.waste.variables import Unproven
from opscope.log.codes import Role
from opscope.trace.model import NEVER
from opscope.trace.sites import Frame
from opscope.trace.table import Column

_MOVED_STATEMENTS = 4
_RANDOM = re.compile(
    r"rand|normal|uniform|bernoulli|dropout|multinomial|binomial|poisson|exponential|geometric"
    r"|cauchy|standard_gamma|dirichlet|rrelu|attention|lstm|gru|rnn"
)


@dataclass(eq=False)
class Spans:
    """With a fix, `size[i]` bytes would not be in use from `begin_ns[i]` to `end_ns[i]`."""

    begin_ns: Column
    end_ns: Column
    size: Column

    def __add__(self, other: Spans) -> Spans:
        pairs = zip(vars(self).values(), vars(other).values(), strict=True)
        return Spans(*map(np.concatenate, pairs))

    def covers(self, time_ns: int) -> Column:
        return (self.begin_ns <= time_ns) & (time_ns < self.end_ns)

    def lowered_peak(self, timeline: Timeline) -> int:
        real = self.begin_ns < self.end_ns
        gone = replay(self.begin_ns[real], self.end_ns[real], self.size[real])
        return int((timeline.highest(np.append(gone.times, NEVER)) - gone.levels).max())


@dataclass(eq=False)
class Fix:
    kind: str
    cause: str  # which of its kind's wordings fits
    lifetimes: Lifetimes
    spans: Spans
    chosen: Column  # those of the lifetimes that it takes out of the peak
    plan: Plan | None = None  # None where the recording has no source
    floor: int = 0  # a level that moved code reaches in its new place
    last_use: Frame | None = None
    next_use: Frame | None = None
    freed: Frame | None = None
    ending: str = ""  # without `freed`: "collector", "return", "never", or unknown
    moved: list[Frame] = field(default_factory=list)  # the first and last line to move
    last_op: int = -1  # positions of the operators
    next_op: int = -1
    waited_ops: int = 0


def _has_source(source: Source, frame: Frame | None) -> bool:
    return bool(frame and source.module(frame.file))


# late_free


def free_sooner(life: Lifetimes, source: Source, peak_ns: int) -> Fix | None:
    """Free each block straight after the statement that last uses it."""
    program, holder = life.program, life.holder
    if life.is_trained_model():
        return None
    if holder.contents == Contents.GRADIENT:
        return _clear_gradients(life, source, peak_ns)
    if life.in_unused_graph(peak_ns) and (fix := _drop_graph(life, source, peak_ns)):
        return fix
    last = program.statements(life.last_use, holder.depth)[1].copy()
    superseded = np.zeros(0, int)
    if holder.contents == Contents.TENSOR:
        superseded, turn_ends = life.superseded()
        last[superseded] = np.minimum(last[superseded], turn_ends)
    checked = holder.depth >= 0 and _has_source(source, holder.line)
    fix = _free_after(life, last, peak_ns, trust_source=checked)
    if not fix or not checked:
        return fix

    one = _latest(life, fix.spans, peak_ns)
    usage = life.usage(fix.chosen if len(fix.chosen) else np.array([one]))
    made = program.sites.stack(life.site[one])[holder.depth :]
    if fix.ending == "never":
        edits.check_not_cached(source, usage, made[1:])
    freeing = program.sites.stack(life.free_site[life.ended_like(one)])[holder.depth :]
    freed = freeing[0] if freeing else None
    collected = fix.ending == "collector"
    fix.plan = plan = edits.release(source, usage, holder.line, fix.last_use, freed, collected)
    spans = fix.spans
    if plan.after:  # the memory goes once the program is past the lines that hold it
        past = program.next_statement(last, holder.depth, lambda at: not on(plan.holding, at[-1:]))
        if not on(plan.holding, made[:1]):
            past[superseded] = last[superseded] + 1
        spans.begin_ns = np.maximum(spans.begin_ns, program.end_ns(past - 1))
        if program.cut_short:
            spans.begin_ns[past == len(program)] = NEVER
    if not plan.after or plan.reading & program.opaque_lines:
        spans.end_ns = _without_doubt(life, spans.begin_ns)
    elif (plan.reading | lines_in([made])) & program.lines_with_compiled_backward:
        spans.begin_ns = np.maximum(spans.begin_ns, program.compiled_backward_end(life.free_ns))

    # A block that some other line uses has a reference that the source does not show.
    known = lines_in([(holder.line,)] if holder.line else []) | plan.reading
    elsewhere = ~program.sites.where(lambda stack: on(known, stack)) & ~program.sites.backward
    reached = ~np.isin(program.rows(life.maker), program.opaque_ops)  # not a wrapper's part
    reached[life.use_of[elsewhere[program.site(life.uses.position)]]] = False
    return _only(fix, reached, peak_ns)


def _clear_gradients(life: Lifetimes, source: Source, peak_ns: int) -> Fix | None:
    program, sites = life.program, life.program.sites
    last = program.statements(life.last_use, life.holder.depth)[1]
    if not (fix := _free_after(life, last, peak_ns)):
        return None
    on_line = sites.where(lambda stack: fix.last_use in stack)
    cleared = sites.where(lambda stack: not fix.freed or fix.freed in stack)[life.free_site]
    goes_on = on_line[program.site(life.uses.position)] & (life.use_last < last[life.use_of])
    if (goes_on & cleared[life.use_of]).any():
        return None  # they accumulate across that line
    if _has_source(source, fix.last_use):
        fix.plan = edits.clear_gradients(source, fix.last_use, fix.freed)
    cleared |= life.free_ns == NEVER
    return _only(fix, cleared & on_line[program.site(life.last_use)], peak_ns)


def _without_doubt(life: Lifetimes, begin_ns: Column) -> Column:
    """When each block was freed, or else `begin_ns` if it may have had a use that is not seen."""
    program = life.program
    end_ns = program.if_observed(begin_ns, life.free_ns)
    if not program.cut_short:
        return end_ns
    # A live block is done with only if others ended after the same use.
    way = life.site.astype(np.int64) << 32 | program.site(life.last_use)
    live = life.free_ns == NEVER
    return np.where(live & ~np.isin(way, way[~live]), begin_ns, end_ns)


def _only(fix: Fix, kept: Column, peak_ns: int) -> Fix:
    fix.spans.end_ns = np.where(kept, fix.spans.end_ns, fix.spans.begin_ns)
    fix.chosen = np.flatnonzero(fix.spans.covers(peak_ns))
    return fix


def _latest(life: Lifetimes, spans: Spans, peak_ns: int) -> int:
    """The block to tell of: the last of the larger ones to fall out of use before the peak."""
    dead = spans.covers(peak_ns)
    shown = life.major(np.flatnonzero(dead if dead.any() else spans.end_ns > spans.begin_ns))
    return int(shown[spans.begin_ns[shown].argmax()])


def _free_after(
    life: Lifetimes, last: Column, peak_ns: int, trust_source: bool = False
) -> Fix | None:
    """With `trust_source`, the caller rules out the uses that the recording could have missed."""
    program, sites, holder = life.program, life.program.sites, life.holder
    begin = np.maximum(program.end_ns(last), life.alloc_ns + 1)
    saved_at: dict[int, int] = {}
    for block, time_ns, site in life.saves:
        if time_ns >= begin[block]:
            begin[block], saved_at[block] = time_ns, site
    end = life.free_ns if trust_source else _without_doubt(life, begin)
    if not (end > begin).any():
        return None

    spans = Spans(begin, end, life.size)
    fix = Fix("late_free", "unused", life, spans, np.flatnonzero(spans.covers(peak_ns)))
    one = _latest(life, spans, peak_ns)
    if saving := sites.stack(saved_at.get(one, 0))[: holder.depth + 1]:
        fix.last_use = saving[-1]
    else:
        fix.last_op = min(int(life.last_use[one]), int(last[one]))
        fix.last_use = program.line(fix.last_op, holder.depth)
        if fix.last_op <= life.made_last[one]:
            fix.cause = "never used"
    one = life.ended_like(one)
    freeing = sites.stack(life.free_site[one])
    if life.free_ns[one] == NEVER:
        fix.ending = "never"
    elif sites.collector[life.free_site[one]]:
        fix.ending = "collector"
    elif len(freeing) > holder.depth or holder.contents == Contents.GRADIENT:
        fix.freed = freeing[-1] if freeing else None
    elif holder.line and holder.line.function != "__init__":
        fix.ending = "return"
    return fix


def _drop_graph(life: Lifetimes, source: Source, peak_ns: int) -> Fix | None:
    """Without the graph, a call's inner results would go as soon as they had been used."""
    program, holder = life.program, life.holder
    maker = program.trace.blocks.op[life.rows]
    touched = np.zeros(len(life.rows), np.int64)
    np.maximum.at(touched, np.searchsorted(life.rows, life.accesses.block), life.accesses.position)
    inner = (maker >= 0) & (life.maker < life.own_last_use) & (touched <= life.made_last)
    fix = _free_after(life, np.where(inner, life.own_last_use, len(program) - 1), peak_ns)
    if not fix or not len(_only(fix, inner, peak_ns).chosen):
        return None
    fix.cause, fix.last_use, fix.freed = "graph", None, None
    if _has_source(source, holder.line):
        calls = program.sites.stack(life.site[fix.chosen[0]])[: holder.depth + 1]
        fix.plan = edits.without_graph(source, calls)
    return fix


# early_alloc


def allocate_later(
    life: Lifetimes, source: Source, timeline: Timeline, late: Fix | None
) -> Fix | None:
    """Make each block just before the statement that first uses it."""
    program, depth, peak_ns = life.program, life.holder.depth, timeline.peak_ns
    used = life.first_use != NEVER
    first = np.where(used, life.first_use, 0)
    start = program.statements(first, depth)[0]
    used &= ~program.in_backward(first) & (start > life.ready + 1)
    used &= program.begin_ns[first] < life.free_ns
    for block, time_ns, _ in life.saves:
        used[block] &= time_ns > program.begin_ns[start[block]]
    if life.holder.contents == Contents.GRADIENT or not used.any():
        return None
    if late and (late.cause == "graph" or (late.plan and not late.plan.after)):
        late = None

    waiting = used & (life.alloc_ns <= peak_ns) & (peak_ns < program.begin_ns[start])
    if not waiting.any() and late and len(late.chosen):  # it may be early at a peak as high
        longest = np.where(used, program.begin_ns[start] - life.alloc_ns, 0).argmax()
        waiting = used & (life.made_first == life.made_first[longest])
    if len(np.unique(life.made_first[waiting])) != 1:
        return None  # nothing waits, or a loop is gathering results
    one = int(np.where(waiting, life.size, 0).argmax())
    moved, ready = _movable_from(life, one, int(start[one])), int(life.ready[one])
    lines = [program.line(at, depth) for at in (moved, ready)]
    next_use, plan = program.line(int(first[one]), depth), None
    if depth >= 0 and _has_source(source, life.holder.line):
        plan = edits.move(source, lines[0], lines[1], next_use)
        assert plan.target
        target = {(plan.target.scope.file, line) for line in plan.target.span}
        reached = program.next_statement(life.ready, depth, lambda at: on(target, at[-1:]))
        start = np.minimum(start, reached)

    end = np.where(used, program.begin_ns[start], life.alloc_ns)
    early = Spans(life.alloc_ns, program.if_observed(life.alloc_ns, end), life.size)
    both = early + late.spans if late else early
    lowered = both.lowered_peak(timeline)
    if lowered == (late.spans.lowered_peak(timeline) if late else timeline.peak):
        return None
    chosen = np.flatnonzero(both.covers(peak_ns)) % len(end)
    fix = Fix("early_alloc", "unused", life, both, chosen, plan, next_use=next_use)
    fix.moved, fix.next_op = list(filter(None, lines)), int(first[one])
    fix.waited_ops = int(start[one]) - ready - 1
    # A block that goes when its line runs again would go later too, were that line moved.
    rebound = life.rebound[life.major(np.arange(len(end)))].any()
    if late and (rebound or lowered < early.lowered_peak(timeline)):
        fix.last_use = late.last_use
        if plan and late.plan:
            plan.edits, plan.after = plan.edits + late.plan.edits, late.plan.after
    elif rebound:
        return None

    # The temporaries of the statements move with them.
    began = min(program.begin_ns[moved], life.alloc_ns[waiting].min()) - 1
    highest = timeline.highest(np.array([began, program.end_ns(ready) + 1]))[0]
    there = end[one] - 1
    level = timeline.at(there) - both.size[both.covers(there)].sum()
    fix.floor = int(level + highest - timeline.at(began))
    return fix


def _movable_from(life: Lifetimes, one: int, target: int) -> int:
    """The first operator of the code that must move for a block to be made at `target`.

    That code may change nothing else, and must give the same values there.
    """
    program, trace = life.program, life.program.trace
    first, last = int(life.made_first[one]), int(life.ready[one])
    for _ in range(_MOVED_STATEMENTS):
        ops = program.rows(np.arange(first, last + 1))
        bounds = np.searchsorted(trace.accesses.op, np.array([ops.min(), ops.max() + 1], np.int32))
        part = trace.accesses.take(slice(*bounds))
        part = part.take(np.isin(part.op, ops) & (part.block >= 0) & (part.role < Role.VIEW))
        older = trace.blocks.alloc_ns[part.block] < program.begin_ns[first]
        older &= ~np.isin(part.block, life.rows)
        if (older & (part.role != Role.READ)).any():
            break
        inputs = np.unique(part.block[older])
        gone_ns = trace.blocks.free_ns[inputs]
        gone_ns = gone_ns[gone_ns < program.begin_ns[target]]
        if not len(gone_ns):
            later = program.accesses(inputs)
            changes = (later.role == Role.WRITE) | (later.role == Role.UPDATE)
            changed = (changes & (last < later.position) & (later.position < target)).any()
            if changed or (_draws(program, first, last + 1) and _draws(program, last + 1, target)):
                break
            return first
        if not first or (gone_ns > program.begin_ns[last + 1]).any():
            break
        # It consumed what the statement before had made, as in `x = x.float()`.
        first = int(program.statements(first - 1, life.holder.depth)[0])
    raise Unproven


def _draws(program: Program, begin: int, end: int) -> bool:
    """Whether these operators may take random numbers, whose order a move would change."""
    names = np.unique(program.name(np.arange(begin, end)))
    return any(_RANDOM.search(program.trace.strings[name]) for name in names)


# idle


def set_aside(life: Lifetimes, source: Source, peak_ns: int, idle_ops: int) -> Fix | None:
    """Memory is idle only as a whole: a data set is not, though each of its batches is."""
    program, holder = life.program, life.holder
    if holder.contents == Contents.GRADIENT:
        return _zeroed_gradients(life, source, peak_ns)
    if not len(life.use_first) or life.is_trained_model():
        return None
    # Gap i follows the i-th statement that makes or uses any of the blocks.
    starts, which = np.unique(np.concatenate([life.made_first, life.use_first]), return_index=True)
    ends = np.concatenate([life.made_last, life.use_last])[which]
    made = which < len(life.made_first)
    begin_ns, end_ns = program.end_ns(ends), np.append(program.begin_ns[starts[1:]], NEVER)
    use = np.maximum(which[1:] - len(life.made_first), 0)  # the one that ends each gap

    waited = starts[1:] - ends[:-1] - 1
    long = program.whole_steps(begin_ns[:-1], end_ns[:-1]) >= IDLE_STEPS
    if holder.contents == Contents.TENSOR or not len(program.step_ends):
        long |= waited >= idle_ops  # no one moves a model within each step
    held = replay(life.alloc_ns, life.free_ns, life.size)
    overwritten = (waited > 0) & _overwrites(life, use, held.at(begin_ns[:-1]))
    for_backward = program.in_backward(life.uses.position[use])
    real = _reach_detail(program, begin_ns[:-1], end_ns[:-1])
    idle = ~made[1:] & ~for_backward & (long | overwritten) & real
    if not idle.any():
        return None
    # The waits before the first use and after the last go with the same fix.
    also = made[1:] | (made[:-1] & ~for_backward) | ~real
    chosen = np.append(idle | also, not program.cut_short)
    end_ns = program.if_observed(begin_ns, np.where(chosen, end_ns, begin_ns))
    for _, time_ns, _ in life.saves:
        if (cut := np.searchsorted(begin_ns, time_ns) - 1) >= 0:
            end_ns[cut] = min(end_ns[cut], time_ns)

    edges = np.union1d(held.times, np.concatenate([begin_ns, end_ns]))
    gap = np.searchsorted(begin_ns, edges[:-1], "right") - 1
    inside = (gap >= 0) & (edges[:-1] < end_ns[gap])
    spans = Spans(edges[:-1][inside], edges[1:][inside], held.at(edges[:-1][inside]))
    live = np.flatnonzero(life.live_at(peak_ns))
    if not spans.covers(peak_ns).any() or not len(live):
        return None
    between_uses = idle & ~made[:-1]
    gaps = np.flatnonzero(between_uses if between_uses.any() else idle)
    shown = gaps[abs(gaps - np.searchsorted(begin_ns, peak_ns) + 1).argmin()]
    fix = Fix("idle", "overwritten" if overwritten[shown] else "unused", life, spans, live)
    fix.last_op, fix.next_op = int(ends[shown]), int(life.uses.position[use[shown]])
    fix.last_use = program.line(fix.last_op, holder.depth)
    fix.next_use = program.line(fix.next_op, holder.depth)
    fix.waited_ops = int(waited[shown])
    if holder.depth >= 0 and _has_source(source, holder.line):
        usage = life.usage(live)
        fix.plan = edits.set_aside(source, usage, holder.line)
        if overwritten[shown]:
            fix.cause = "unused"
            with suppress(Unproven):
                if not _draws(program, life.made_first[live[0]], life.made_last[live[0]] + 1):
                    fix.plan = edits.allocate_when_needed(source, usage, holder.line, fix.next_use)
                    fix.cause = "overwritten"
    return fix if long[shown] or fix.cause == "overwritten" else None


def _reach_detail(program: Program, begin_ns: Column, end_ns: Column) -> Column:
    """Within one folded stretch of a long log, a block's uses are missing but for a few."""
    trace, process = program.trace, program.process
    edges = np.array(trace.processes[process].folded if trace.processes else [], np.int64).ravel()
    crosses = np.searchsorted(edges, begin_ns, "right") != np.searchsorted(edges, end_ns, "right")
    return crosses | in_detail(trace, process, begin_ns)


def _overwrites(life: Lifetimes, use: Column, size: Column) -> Column:
    """Whether each of these uses replaces `size` bytes without reading them."""
    layouts, layout = life.program.trace.layouts, life.uses.layout[use]
    covered = np.zeros(len(layouts), np.int64)
    for number in np.flatnonzero(np.bincount(layout)):
        covered[number] = np.prod(layouts[number].shape) * layouts[number].itemsize
    return (life.uses.role[use] == Role.WRITE) & (covered[layout] >= size)


def _zeroed_gradients(life: Lifetimes, source: Source, peak_ns: int) -> Fix | None:
    """Gradients that are kept as zeros until backward adds to them."""
    program = life.program
    zeroing = np.array([name.endswith("zero_") for name in program.trace.strings])
    zeroing = zeroing[program.name(life.uses.position)]
    zeroed = zeroing & _in_zero_grad(program)[program.site(life.uses.position)]
    if not zeroed.any():
        return None
    order = np.argsort(life.use_of, kind="stable")
    block, position = life.use_of[order], life.uses.position[order]
    rows = np.flatnonzero(zeroed[order])
    following = np.minimum(rows + 1, len(block) - 1)
    again = (block[following] == block[rows]) & (following > rows)
    if (again & ~program.in_backward(position[following])).any():
        return None  # an optimizer that is given zeros moves the weights, and given None does not
    begin = program.end_ns(position[rows])
    end = np.where(again, program.end_ns(position[following]), life.free_ns[block[rows]])
    spans = Spans(begin, program.if_observed(begin, end), life.size[block[rows]])
    if not len(now := rows[spans.covers(peak_ns)]):
        return None
    fix = Fix("idle", "zeros", life, spans, block[now], last_op=int(position[now[0]]))
    fix.last_use = next(reversed(program.stack(fix.last_op)), None)
    if _has_source(source, fix.last_use):
        edits.clear_gradients(source, fix.last_use, None)  # only to check that none is read
    return fix


def _in_zero_grad(program: Program) -> Column:
    stacks = (site.stack for site in program.trace.sites)
    return np.array([not at or any(f.function == "zero_grad" for f in at) for at in stacks])
