"""Seeded random histories, against answers kept while they were made."""

import itertools
import random

import pytest

from opscope.capture.devices.ledger import Ledger
from opscope.capture.devices.placing import Entry, Sighting, place


class Log:
    """Stands in for a session and its engine."""

    def __init__(self):
        self.engine = self
        self.live, self._serials = {}, itertools.count(1)

    def place_alloc(self, device, origin, address, size, stream, time, site):
        serial = next(self._serials)
        self.live[serial] = range(address, address + size)
        return serial

    def place_free(self, serial, time, site):
        del self.live[serial]


@pytest.mark.parametrize("seed", range(20))
def test_mapped_ranges_cover_just_what_is_mapped(seed):
    choose, log, pages = random.Random(seed), Log(), set()
    ledger = Ledger(log, 1)
    for time in range(200):
        action = choose.choice(["segment_map", "segment_unmap"])
        first, count = choose.randrange(1, 60), choose.randrange(12)
        ledger.apply(Entry(action, first, count, 0, 0, time))
        span = set(range(first, first + count))
        pages = pages | span if action == "segment_map" else pages - span
        assert sorted(itertools.chain(*log.live.values())) == sorted(pages)
        assert ledger.reserved == len(pages)


@pytest.mark.parametrize("seed", range(20))
def test_outputs_are_placed_in_their_operators_though_addresses_recur(seed):
    """All blocks have one size and no stack, and a freed address is the next to be used."""
    choose, fresh = random.Random(seed), itertools.count(1)
    entries, sightings, cached, held, truth = [], [], [], [], []

    def allocate():
        entries.append(Entry("alloc", cached.pop() if cached else next(fresh), 8, 0, 0))
        return entries[-1]

    def free(block):
        cached.append(block.address)
        entries.append(Entry("free_completed", block.address, 8, 0, 0))
        return entries[-1]

    for begin in range(1000, 300_000, 1000):
        outputs = [allocate() for _ in range(choose.randint(1, 2))]
        workspaces = [allocate() for _ in range(choose.randint(0, 2))]
        truth += [(entry, begin) for entry in (*outputs, *workspaces, *map(free, workspaces))]
        for number, output in enumerate(choose.sample(outputs, len(outputs))):
            sightings.append(Sighting(output.address, 8, begin + 800 + number, begin, begin))
        held += outputs
        while held and choose.random() < 0.55:
            free(held.pop(choose.randrange(len(held))))

    times = [entry.time for entry in place(entries, sightings, Ledger(Log(), 1), 10**6)]
    assert times == sorted(set(times))
    assert all(begin < entry.time < begin + 900 for entry, begin in truth)


@pytest.mark.parametrize("skew", [-300_000, 0, 2000])
def test_a_historys_own_times_place_a_free_that_nothing_follows(skew):
    ledger, times = Ledger(Log(), 1), {"alloc": 1_000_500, "free_completed": 2_000_000}
    entries = [Entry(action, 64, 8, 0, 0, own_ns=time + skew) for action, time in times.items()]
    made = Sighting(64, 8, 1_009_000, 7, allocated_after=1_000_000)
    allocated, freed = place(entries, [made], ledger, 10**9)
    assert 1_000_000 < allocated.time <= 1_009_000
    assert 2_000_000 <= freed.time < 2_010_000
