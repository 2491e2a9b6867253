"""Name each card once across a job.

`cuda:0` is relative to a host, and to the cards that a process may see. So two processes can mean
different cards by one name, or one card by two names.
"""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from opscope.trace.model import Hardware, Trace


class DeviceUser(NamedTuple):
    """A process or a rank."""

    host: str  # "" if the source does not say
    rank: int | None
    devices: Collection[str]  # those that it used
    hardware: Mapping[str, Hardware] = {}  # of all that it could see, where known


@dataclass(eq=False)
class _Card:
    name: str
    uuid: str
    ranks: set[int | None] = field(default_factory=set)


def job_device_names(users: Sequence[DeviceUser], exclusive: bool = False) -> list[dict[str, str]]:
    """For each user, the job's name for each of its devices, such as `cuda:0 (rank 1)`.

    Names change only where they clash. `exclusive` says that ranks cannot share an accelerator,
    which tells unnamed hosts apart.
    """
    suffixes = _host_suffixes(users, exclusive)
    cards: dict[str, _Card] = {}
    used: list[dict[str, _Card]] = [{} for _ in users]
    # Whoever sees the most cards has the names that are least likely to clash.
    for number in sorted(range(len(users)), key=lambda number: -len(users[number].hardware)):
        user = users[number]
        for device in user.devices:
            name, uuid = device + suffixes[number], user.hardware.get(device, Hardware()).uuid
            card = cards.setdefault(uuid or name, _Card(name, uuid))
            card.ranks.add(user.rank)
            used[number][device] = card

    namesakes = defaultdict(list)
    for card in cards.values():
        if card.uuid:
            namesakes[card.name].append(card)
    for clashing in namesakes.values():
        if len(clashing) > 1:
            _tell_apart(clashing)
    return [{device: card.name for device, card in own.items()} for own in used]


def _tell_apart(cards: list[_Card]) -> None:
    """By rank where each card has one of its own, and otherwise by UUID."""
    ranks = [rank for card in cards for rank in card.ranks]
    by_rank = None not in ranks and len(set(ranks)) == len(ranks) == len(cards)
    shortened = {card.uuid: card.uuid.rsplit("-", 4)[0] for card in cards}
    distinct = len(set(shortened.values())) == len(cards)
    for card in cards:
        if by_rank:
            label = f"rank {next(iter(card.ranks))}"
        else:
            label = shortened[card.uuid] if distinct else card.uuid
        card.name = f"{card.name[:-1]}, {label})" if "(" in card.name else f"{card.name} ({label})"


def _host_suffixes(users: Sequence[DeviceUser], exclusive: bool) -> list[str]:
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


def hardware_of(trace: Trace) -> dict[str, Hardware]:
    """By device. Separated traces agree on names, so their processes can be taken together."""
    return {name: card for process in trace.processes for name, card in process.hardware.items()}


def device_user(trace: Trace) -> DeviceUser:
    """`trace` is that of one host."""
    used = np.zeros(len(trace.strings), bool)
    for table in trace.tables().values():
        used[table.columns().get("device", [])] = True
    devices = [trace.strings[index] for index in np.flatnonzero(used)]
    main = trace.processes[0]
    return DeviceUser(main.host, main.rank, devices, hardware_of(trace))


def separate_hosts(traces: Sequence[Trace], exclusive: bool = False) -> None:
    """Give the job's names to the devices of traces that are about to be merged."""
    one_host = len({trace.processes[0].host for trace in traces}) < 2
    if len(traces) < 2 or (one_host and not exclusive and not any(map(hardware_of, traces))):
        return
    users = [device_user(trace) for trace in traces]
    for trace, names in zip(traces, job_device_names(users, exclusive), strict=True):
        _rename(trace, names)


def _rename(trace: Trace, names: dict[str, str]) -> None:
    for process in trace.processes:  # an unused card's name may now be another's
        process.hardware = {names[d]: card for d, card in process.hardware.items() if d in names}
    if all(old == new for old, new in names.items()):
        return
    renamed = np.arange(len(trace.strings), dtype=np.int32)
    for old, new in names.items():
        renamed[trace.strings.find(old)] = trace.strings.add(new)
    for name, table in trace.tables().items():
        if (devices := table.columns().get("device")) is not None:
            setattr(trace, name, type(table)(**table.columns() | {"device": renamed[devices]}))


def unnamed_hosts_caveat(devices: Sequence[str]) -> str:
    return (
        f"The traces do not name their hosts, so the memory of all ranks on {', '.join(devices)}"
        " is added up: give one rank's file to see its own."
    )
