"""Why a caching allocator refused a request: gaps, private pools, a cap, or no memory at all."""

from __future__ import annotations

from dataclasses import dataclass

from opscope.analysis.allocator import segment_size
from opscope.analysis.fragmentation.cache import cache_at, defragmenting_remedy
from opscope.common.units import format_bytes
from opscope.trace.model import Trace

_FULL = 0.01  # with less than this share free, the cache is full however its gaps lie
_DRIVER_RESERVE = 64 * 2**20  # a driver may refuse a request although it counts this much more free
_POOL_REMEDIES = {  # by whether the request itself was made in a private pool
    False: "Delete the graphs and MemPools that are no longer needed, or let them share one pool.",
    True: "Call `torch.cuda.empty_cache()` before entering the pool, or let graphs share one pool.",
}


@dataclass(frozen=True)
class OomCause:
    """The allocator's state when a request failed. With none of the first three, it was full."""

    fragmented: bool
    in_other_pools: bool  # the request would have fitted in what other pools left idle
    capped: bool  # the device had room, but the process was not allowed it
    allocated: int
    reserved: int
    largest_gap: int  # in the request's pool, on its stream
    message: str
    remedy: str  # "" if only using less memory helps


def explain_oom(trace: Trace, row: int) -> OomCause | None:
    """Why a request failed. None if nothing is known of the allocator's state."""
    ooms = trace.ooms
    requested, device_free = int(ooms.size[row]), int(ooms.device_free[row])
    pool, limit = int(ooms.pool[row]), int(ooms.limit[row])
    cache = cache_at(trace, ooms.device[row], ooms.process[row], ooms.time_ns[row])
    reserved, allocated = int(cache.size.sum()), int(cache.used.sum())
    needed = segment_size(requested)
    if limit >= 0:
        capped = needed <= device_free and limit < reserved + device_free
        room = min(max(device_free, 0), max(limit - reserved, 0))
    else:
        capped = needed + _DRIVER_RESERVE <= device_free and "segments" in trace.features
        room = max(device_free, 0)
    if requested <= 0 or not (reserved or capped):
        return None
    room = room if room < requested else 0  # or else it was not to be had
    own_idle = cache.idle(pool)
    other_idle = reserved - allocated - own_idle
    fragmented = own_idle + room >= requested and own_idle >= _FULL * reserved > 0
    in_other_pools = own_idle + other_idle + room >= requested and other_idle > _FULL * reserved
    in_other_pools &= not fragmented
    usable = (cache.pool == pool) & (cache.stream == ooms.stream[row])
    gap = int(cache.largest_gap[usable].max(initial=0))

    figures = f"{format_bytes(allocated)} of {format_bytes(reserved)} reserved was allocated"
    if device_free >= 0:
        figures += f" and the driver had {format_bytes(device_free)} left"
    if fragmented:
        message = (
            f"Memory was fragmented, not exhausted: {figures}, but the largest free gap was"
            f" {format_bytes(gap)} and the request {format_bytes(requested)}."
        )
    elif capped or in_other_pools:
        message = f"The device was not full: {figures}."
    else:
        message = f"Memory was exhausted: {figures}, for a request of {format_bytes(requested)}."
    sentences, remedies = [message], []
    if fragmented:
        remedies.append(defragmenting_remedy(cache, trace.strings[ooms.device[row]]))
    if other_idle > _FULL * reserved:
        sentences.append(_describe_pools(other_idle, pool))
    if in_other_pools:
        remedies.append(_POOL_REMEDIES[bool(pool)])
    if capped:
        sentences.append(_describe_cap(limit))
        remedies.append(
            "Raise the cap, unless the rest of the device is meant for other processes."
        )
    message, remedy = " ".join(sentences), " ".join(remedies)
    return OomCause(fragmented, in_other_pools, capped, allocated, reserved, gap, message, remedy)


def _describe_pools(idle: int, pool: int) -> str:
    if pool:
        return (
            "The request was made in a private pool (a MemPool's or a CUDA graph's), which cannot"
            f" use the {format_bytes(idle)} that lay idle in other pools."
        )
    return (
        f"{format_bytes(idle)} lay idle in private pools (of MemPools or CUDA graphs), which serve"
        " no other request."
    )


def _describe_cap(limit: int) -> str:
    if limit >= 0:
        return f"A memory fraction capped the process at {format_bytes(limit)}."
    return "So a cap on the process, such as a memory fraction, was most likely in the way."
