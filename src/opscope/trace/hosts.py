"""Each host has its own `cuda:0`: keep devices of one name apart where traces are joined."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Collection, Sequence
from typing import NamedTuple

import numpy as np

from opscope.trace.model import Trace


class DeviceUser(NamedTuple):
    host: str  # "" if the source does not say
    rank: int | None
    devices: Collection[str]


def device_suffixes(users: Sequence[DeviceUser], exclusive: bool = False) -> list[str]:
    """What to add to each user's device names, as in `cuda:0 (host)`; nothing unless they clash.

    `exclusive` says that ranks cannot share an accelerator, which tells unnamed hosts apart.
    """
    hosts: dict[str, set[str]] = defaultdict(set)
    for user in users:
        for device in user.devices:
            hosts[device].add(user.host)
    if any(len(named) > 1 and "" not in named for named in hosts.values()):
        return [f" ({user.host})" if user.host else "" for user in users]
    ranked = Counter(device for user in users if user.rank is not None for device in user.devices)
    if exclusive and any(count > 1 and device != "cpu" for device, count in ranked.items()):
        return ["" if user.rank is None else f" (rank {user.rank})" for user in users]
    return [""] * len(users)


def device_user(trace: Trace) -> DeviceUser:
    """`trace` is that of one host."""
    used = np.zeros(len(trace.strings), bool)
    for table in trace.tables().values():
        used[table.columns().get("device", [])] = True
    devices = [trace.strings[index] for index in np.flatnonzero(used)]
    return DeviceUser(trace.processes[0].host, trace.processes[0].rank, devices)


def separate_hosts(traces: Sequence[Trace], exclusive: bool = False) -> None:
    """Rename the devices of traces that are about to be merged."""
    if not exclusive and len({trace.processes[0].host for trace in traces}) < 2:
        return
    users = [device_user(trace) for trace in traces]
    for trace, user, suffix in zip(traces, users, device_suffixes(users, exclusive), strict=True):
        if not suffix:
            continue
        renamed = np.arange(len(trace.strings), dtype=np.int32)
        for device in user.devices:
            renamed[trace.strings.find(device)] = trace.strings.add(device + suffix)
        for name, table in trace.tables().items():
            if (devices := table.columns().get("device")) is not None:
                setattr(trace, name, type(table)(**table.columns() | {"device": renamed[devices]}))


def unnamed_hosts_caveat(devices: Sequence[str]) -> str:
    return (
        f"The traces do not name their hosts, so the memory of all ranks on {', '.join(devices)}"
        " is added up: give one rank's file to see its own."
    )
