import json
import random
from collections import Counter

import numpy as np
import pytest
from support import SHARED, needs_shared

from opscope.formats.msprof import batch_ids

TASK = ("device", "stream", "task_id", "timestamp")
FLIP = (*TASK, "flip_num")


def batches(tasks, flips):
    def columns(rows, names):
        return {name: np.array([row[i] for row in rows], "u8") for i, name in enumerate(names)}

    return batch_ids(columns(tasks, TASK), columns(flips, FLIP)).tolist()


def one_stream(*events):
    """Numbers are task ids, and pairs are flips: (task id, flip_num)."""
    tasks = [(0, 1, e, time) for time, e in enumerate(events) if isinstance(e, int)]
    flips = [(0, 1, e[0], time, e[1]) for time, e in enumerate(events) if isinstance(e, tuple)]
    return batches(tasks, flips)


@pytest.mark.parametrize(
    ("events", "expected"),
    [
        ((65534, 0, 1, (2, 1), 3), [0, 1, 1, 1]),
        ((0, 1, (3, 65535), 0), [0, 0, 1]),
        ((65533, 0, 65534, 1, (2, 1), 3), [0, 1, 0, 1, 1]),
        ((65534, 0, 1, (2, 1)), [0, 1, 1]),
        ((65534, (0, 1), 1, 2, 0, (5, 2), 6), [0, 1, 1, 2, 2]),
        ((65533, (0, 1), 65534, 1), [0, 0, 1]),
        ((7, 8, (65535, 1), 1), [0, 0, 1]),
        ((), []),
    ],
)
def test_documented_cases(events, expected):
    assert one_stream(*events) == expected


def test_a_task_at_the_time_of_a_flip_stays_and_times_are_exact():
    now = 2**63 + 1
    assert batches([(0, 1, 9, now), (0, 1, 9, now + 1)], [(0, 1, 0, now, 1)]) == [0, 1]


def test_plain_lists_are_columns_too():
    tasks = {"device": [0, 0], "stream": [1, 1], "task_id": [9, 1], "timestamp": [1, 3]}
    flips = {"device": [0], "stream": [1], "task_id": [0], "timestamp": [2], "flip_num": [1]}
    assert batch_ids(tasks, flips).tolist() == [0, 1]


def test_recovers_the_true_batches_of_racing_threads():
    """Ids are handed out in order, then logged a little out of order."""
    rng = random.Random(0)
    tasks, flips, truth = [], [], []
    for device, stream in [(0, 1), (0, 2), (1, 1)]:
        next_id, batch, racers = 65000, 0, None
        for serial in range(140_000):
            time = 1000 + serial * 10 + rng.randrange(45)
            if next_id == 65535:
                next_id, batch, racers = 0, batch + 1, rng.randrange(6)
            if racers == 0:
                flips.append((device, stream, next_id, 1025 + serial * 10, batch))
            # A task that took its id after the flip did is logged after the flip.
            elif 600 < next_id < 65000 and serial % 50:
                pass
            else:
                late = racers is None and next_id < 20
                tasks.append((device, stream, next_id, time + 30 * late))
                truth.append(batch)
            racers = racers - 1 if racers else None
            next_id += 1
    order = rng.sample(range(len(tasks)), len(tasks))
    assert set(truth) == {0, 1, 2, 3}
    assert batches([tasks[i] for i in order], flips[::-1]) == [truth[i] for i in order]


def vendor_rule(tasks, flips):
    result, seen = [0] * len(tasks), Counter()
    for *where, flip_id, time, flip_num in sorted(flips, key=lambda flip: flip[3]):
        seen[tuple(where)] += 1
        rows = sorted((t[3], i) for i, t in enumerate(tasks) if list(t[:2]) == where)
        start = sum(stamp <= time for stamp, _ in rows)
        while flip_num != 65535 and start and tasks[rows[start - 1][1]][2] < flip_id:
            start -= 1
        for _, row in rows[start:]:
            result[row] = seen[tuple(where)]
    return result


def test_agrees_with_the_vendors_rule_on_orderly_streams():
    rng = random.Random(1)
    for _ in range(200):
        tasks, flips = [], []
        for where in rng.sample([(d, s) for d in range(3) for s in (0, 2047)], 3):
            events = []
            for number in range(1, rng.randrange(5)):
                racers = rng.randrange(4)
                events += [65531, 65534]
                if rng.random() < 0.3:
                    events += [(65535, 65535), 0]
                else:
                    events += [*rng.sample(range(racers), racers), (racers, number), racers + 1]
            for time, event in enumerate(events):
                if isinstance(event, tuple):
                    flips.append((*where, event[0], time, event[1]))
                else:
                    tasks.append((*where, event, time))
        rng.shuffle(tasks)
        rng.shuffle(flips)
        assert batches(tasks, flips) == vendor_rule(tasks, flips)


@needs_shared
def test_vendor_vectors():
    cases = json.loads((SHARED / "corpus/msprof-raw/flip_vectors.json").read_text())
    sound = [case for case in cases if not case.get("note", "").startswith("looks wrong")]
    assert sound
    for case in sound:
        tasks = [[task[name] for name in TASK] for task in case["tasks"]]
        flips = [[flip[name] for name in FLIP] for flip in case["flips"]]
        assert batches(tasks, flips) == case["batch_ids"], case["name"]
