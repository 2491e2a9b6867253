"""Time `batch_ids` against a `numpy.lexsort` of the tasks' keys. The target is 3x or less."""

import argparse
import sys
import time

import numpy as np

from opscope.formats.msprof import batch_ids

TARGET = 3.0


def workload(count, streams, rng):
    """Tasks in order of time, whose streams wrap with up to three tasks ahead of each flip."""
    lane = rng.integers(0, streams, count)
    serial = np.empty(count, np.int64)
    for each in range(streams):
        rows = np.flatnonzero(lane == each)
        serial[rows] = np.arange(len(rows))
    batch, task_id = np.divmod(serial, 65535)
    columns = {
        "device": (lane % 8).astype(np.uint16),
        "stream": (lane // 8).astype(np.uint16),
        "task_id": task_id.astype(np.uint16),
        "timestamp": np.cumsum(rng.integers(1, 200, count)).astype(np.uint64),
    }
    is_flip = (batch > 0) & (task_id == batch % 4)
    tasks = {name: values[~is_flip] for name, values in columns.items()}
    flips = {name: values[is_flip] for name, values in columns.items()}
    return tasks, flips | {"flip_num": batch[is_flip].astype(np.uint16)}, batch[~is_flip]


def best_time(function, *args):
    times = []
    for _ in range(3):
        start = time.process_time()
        result = function(*args)
        times.append(time.process_time() - start)
    return min(times), result


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tasks", type=int, default=10_000_000)
    count, rng, worst = parser.parse_args().tasks, np.random.default_rng(0), 0.0
    for streams, shuffled in ((1, False), (32, False), (32, True)):
        tasks, flips, truth = workload(count, streams, rng)
        if shuffled:
            order = rng.permutation(len(truth))
            tasks, truth = {name: values[order] for name, values in tasks.items()}, truth[order]
        sort, _ = best_time(np.lexsort, [tasks[key] for key in ("timestamp", "stream", "device")])
        ours, result = best_time(batch_ids, tasks, flips)
        assert np.array_equal(result, truth)
        worst = max(worst, ours / sort)
        print(
            f"{streams:2} streams, {'shuffled' if shuffled else 'in order'}:"
            f" lexsort {sort:.2f} s, batch_ids {ours:.2f} s, {ours / sort:.2f}x"
        )
    return int(worst > TARGET)


if __name__ == "__main__":
    sys.exit(main())
