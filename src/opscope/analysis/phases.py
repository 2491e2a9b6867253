"""Give each operator and block a phase of the job, such as data, forward or eval.

A phase belongs to a site. It comes from torch's and libraries' own frames, from autograd and from
what an operator reads, and never from the names in the user's code.
"""

from __future__ import annotations

import re
from collections import defaultdict
from dataclasses import replace
from functools import cache

import numpy as np

from opscope.common.paths import Owner, owner
from opscope.log.codes import Role
from opscope.trace.lookup import backward_sites, step_numbers
from opscope.trace.model import BEFORE, Trace
from opscope.trace.sites import Frame
from opscope.trace.table import Column

RUNS_MODEL = ("forward", "eval", "generate")

# Each is matched against `file:function`, in frames that are not the user's.
_FRAMES = {
    "save": r":(save(_file|_model|_pretrained|_state)?|_?save_checkpoint|state_dict)$",
    "load": r":(load|load_file|from_pretrained|from_config|_?load_from_checkpoint|load_state_dict"
    r"|load_state|prepare_model)$|torch/nn/.*:(__init__|_apply|__deepcopy__)$|torch/nn/init\.py",
    "generate": r":generate$",
    "eval": r":(evaluate|evaluation_loop|predict|prediction_step)$"
    r"|/loops/(evaluation|prediction)_loop\.py",
    "data": r"torch/utils/data/|/(datasets|torchdata|torchvision/transforms)/|/loops/fetchers\.py"
    r"|/accelerate/data_loader\.py|:(_prepare_inputs|get_batch_samples|batch_to_device)$",
    "optimizer": r"torch/optim/|/clip_grad\.py|/grad_scaler\.py:(step|unscale_|update)$"
    r"|:zero_grad$",
    "backward": r"torch/(_tensor|autograd/__init__)\.py:(backward|grad)$",
    "forward": r"torch/nn/modules/module\.py:(_wrapped)?_call_impl$|:(training_step|compute_loss)$",
}
# A model's own frames do not end these, as a checkpoint's or a sample's transforms may be modules.
_AROUND_MODEL = ("save", "load", "generate", "eval", "data")
_MOST_ROUNDS = 20  # of lines that use each other's results


def assign_phases(trace: Trace) -> None:
    """It uses the blocks' categories, where there are any."""
    phases = np.array([phase_of_stack(site.call_path) for site in trace.sites], object)
    phases[backward_sites(trace)] = "backward"
    phases[(phases == "") & [bool(site.module) for site in trace.sites]] = "forward"
    in_graph = _sites_in_a_graph(trace)
    # An optimizer's closure computes the loss inside its step.
    phases[in_graph & np.isin(phases, ("", "optimizer"))] = "forward"
    _mark_evaluation(trace, phases, in_graph)
    _mark_plain_code(trace, phases)
    phases[0] = ""  # the site of whatever has no stack

    numbers = np.array([trace.strings.add(phase) for phase in phases], np.int32)
    blocks = trace.blocks
    earlier = (blocks.alloc_ns == BEFORE) & (blocks.site == 0)
    of_blocks = np.where(earlier, trace.strings.add("load"), numbers[blocks.site])
    trace.blocks = replace(blocks, phase=of_blocks)
    trace.ops = replace(trace.ops, phase=numbers[trace.ops.site])


def with_phases_of(whole: Trace, piece: Trace) -> Trace:
    """Give a piece of a long log the phases that its sites have in the summary of the whole."""
    numbers = np.zeros(len(whole.sites), np.int32)
    numbers[whole.blocks.site] = whole.blocks.phase
    numbers[whole.ops.site] = whole.ops.phase
    blocks = replace(piece.blocks, phase=numbers[piece.blocks.site])
    return replace(piece, blocks=blocks, ops=replace(piece.ops, phase=numbers[piece.ops.site]))


@cache
def _of_frame(file: str, function: str) -> str:
    if owner(file) == Owner.USER:
        return ""
    place = f"{file}:{function}".replace("\\", "/")
    return next((phase for phase, pattern in _FRAMES.items() if re.search(pattern, place)), "")


def phase_of_stack(stack: tuple[Frame, ...]) -> str:
    found = [phase for frame in stack if (phase := _of_frame(frame.file, frame.function))]
    around = [phase for phase in found if phase in _AROUND_MODEL]
    if around[:1] == ["load"] and len(found) > found.count("load"):
        around = [phase for phase in around if phase != "load"]  # a sample's file, or a cast
    return (around or [phase for phase in found if phase != "load"] or [""])[0]


def _sites_in_a_graph(trace: Trace) -> Column:
    """Those whose operators built autograd's graph, or whose nodes backward ran."""
    reached = {site.forward for site in trace.sites if site.forward}
    in_graph = np.array([site.call_path in reached for site in trace.sites])
    in_graph[trace.ops.site[trace.ops.builds_graph]] = True
    return in_graph


def _mark_evaluation(trace: Trace, phases: Column, in_graph: Column) -> None:
    """A call of a model that builds no graph is evaluation, unless it is part of most steps."""
    calls = defaultdict(list)  # sites, by the frames that called the outermost module
    for number in np.flatnonzero(phases == "forward").tolist():
        stack = trace.sites[number].call_path
        inside = (n for n, f in enumerate(stack) if _of_frame(f.file, f.function) == "forward")
        calls[stack[max(inside, default=-1) + 1 :]].append(number)
    trains = (phases == "backward").any()
    if not trains and "accesses" not in trace.features:
        return  # nothing says whether a graph was built
    steps_run = _steps_of_each_site(trace) if trains else np.zeros(len(phases))
    for sites in calls.values():
        if not in_graph[sites].any() and 2 * steps_run[sites].max() <= steps_run.max():
            phases[sites] = "eval"


def _steps_of_each_site(trace: Trace) -> Column:
    """In how many steps each site allocated memory."""
    blocks = trace.blocks
    steps = step_numbers(trace, blocks.alloc_ns, blocks.process)
    pairs = np.unique((steps * len(trace.sites) + blocks.site)[steps >= 0])
    return np.bincount(pairs % len(trace.sites), minlength=len(trace.sites))


def _mark_plain_code(trace: Trace, phases: Column) -> None:
    """Outside the model, a line follows what it reads. One that reads none of that is data."""
    plain = phases == ""
    blocks, ops = trace.blocks, trace.ops
    last_ns = np.full(len(phases), BEFORE)
    np.maximum.at(last_ns, blocks.site, blocks.alloc_ns)
    last_ns[ops.site] = ops.begin_ns
    began_ns = blocks.alloc_ns[np.isin(phases, RUNS_MODEL)[blocks.site]]
    if len(began_ns):
        early = plain & (last_ns < began_ns.min())
        phases[early] = "load"
        inputs = blocks.site[blocks.category == trace.strings.find("input")]
        phases[inputs[early[inputs]]] = "data"
    elif len(trace.steps):
        phases[plain & (last_ns < trace.steps.begin_ns.min())] = "load"

    reads = _reads(trace, phases == "")
    for _ in range(_MOST_ROUNDS):
        found = {}
        for site, source, category in reads:
            if phases[site]:
                continue
            if category in ("gradient", "optimizer_state") or phases[source] == "optimizer":
                found[site] = "optimizer"
            elif phases[source] in RUNS_MODEL:
                found.setdefault(site, phases[source])
            elif category == "parameter":  # an average of the weights, or a step written by hand
                found.setdefault(site, "optimizer" if "backward" in phases else "eval")
        if not found:
            break
        phases[list(found)] = list(found.values())
    # With no model, or no record of what is read, the lines that are left are the work itself.
    phases[phases == ""] = "data" if len(began_ns) and len(trace.accesses) else "forward"


def _reads(trace: Trace, wanted: Column) -> list[tuple[int, int, str]]:
    """For the wanted sites: each, the site of a block that it reads, and that block's category."""
    accesses, blocks = trace.accesses, trace.blocks
    reading = np.isin(accesses.role, (Role.READ, Role.UPDATE)) & (accesses.block >= 0)
    rows = np.flatnonzero(reading & wanted[trace.ops.site][accesses.op])
    sites, read = trace.ops.site[accesses.op[rows]], accesses.block[rows]
    _, firsts = np.unique(sites * np.int64(len(wanted)) + blocks.site[read], return_index=True)
    return [
        (int(site), int(blocks.site[block]), trace.strings[blocks.category[block]])
        for site, block in zip(sites[firsts], read[firsts], strict=True)
    ]
