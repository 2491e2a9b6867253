"""Each card has one name in a job, whatever its processes call it."""

import random

import numpy as np

from opscope.trace.hosts import DeviceUser, hardware_of, job_device_names, separate_hosts
from opscope.trace.merge import merge
from opscope.trace.model import Blocks, Hardware, Process, Trace

A, B = (f"GPU-{letter * 8}-0000-0000-0000-000000000000" for letter in "ab")


def user(rank, *visible, uses=(0,), host="node"):
    hardware = {f"cuda:{index}": Hardware(uuid, 2**32) for index, uuid in enumerate(visible)}
    return DeviceUser(host, rank, ["cpu", *(f"cuda:{index}" for index in uses)], hardware)


def cards(*users):
    named = job_device_names(users)
    return [name for own in named for device, name in own.items() if device != "cpu"]


def test_names_that_do_not_clash_are_kept():
    assert cards(user(0, A, B), user(1, A, B, uses=[1])) == ["cuda:0", "cuda:1"]
    assert cards(user(0, A), user(1, A)) == ["cuda:0", "cuda:0"]


def test_two_cards_of_one_name_are_told_apart():
    assert cards(user(0, A), user(1, B)) == ["cuda:0 (rank 0)", "cuda:0 (rank 1)"]
    assert cards(user(None, A), user(None, B)) == ["cuda:0 (GPU-aaaaaaaa)", "cuda:0 (GPU-bbbbbbbb)"]
    assert cards(user(0, A), user(1, B, host="far")) == ["cuda:0 (node)", "cuda:0 (far)"]


def test_two_names_of_one_card_are_joined():
    assert cards(user(1, B), user(0, A, B, uses=[0, 1])) == ["cuda:1", "cuda:0", "cuda:1"]


def test_names_and_cards_correspond_in_any_job():
    chance = random.Random(0)
    for _ in range(300):
        users = []
        for rank in range(chance.randint(1, 6)):
            host = chance.choice("xy")
            installed = [f"GPU-{host}{n // 2}-0-0-0-{n}" for n in range(4)]
            visible = chance.sample(installed, chance.randint(1, 4))
            uses = chance.sample(range(len(visible)), chance.randint(1, len(visible)))
            users.append(user(chance.choice([rank, None]), *visible, uses=uses, host=host))
        pairs = {
            (own.hardware[device].uuid, name)
            for own, names in zip(users, job_device_names(users), strict=True)
            for device, name in names.items()
            if device != "cpu"
        }
        assert len(pairs) == len(dict(pairs)) == len({name for _, name in pairs})


def test_merged_traces_keep_each_cards_blocks_and_capacity():
    traces = []
    for rank, card in enumerate([Hardware(A, 100), Hardware(B, 200)]):
        trace = Trace("opscope", processes=[Process(rank=rank, hardware={"cuda:0": card})])
        trace.blocks = Blocks(np.array([rank + 1]), np.array([trace.strings.add("cuda:0")]))
        traces.append(trace)
    separate_hosts(traces)
    job = merge(traces)
    names = [job.strings[device] for device in job.blocks.device]
    assert names == ["cuda:0 (rank 0)", "cuda:0 (rank 1)"]
    assert [hardware_of(job)[name].capacity for name in names] == [100, 200]
