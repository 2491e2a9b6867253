"""Programs that call the C++ operators of planted.cpp, marked as in faulty.py."""

import ctypes
import os

import torch

import opscope

torch.ops.load_library(os.environ["PLANTED_LIBRARY"])
ops = torch.ops.planted


def overrun():
    ops.doubled(torch.ones(10), 12)  # fault: out_of_bounds


def short_loop():
    out = ops.doubled(torch.ones(10), 8)  # fault: uninitialized_read
    out.sum()


def written_input():
    ops.normalised(torch.ones(10))  # fault: undeclared_write


def blob_over_the_input():
    ops.flattened(torch.ones(2, 5))  # fault: undeclared_alias


def shared_outputs():
    ops.halves(torch.ones(8))  # fault: overlap


def saved_input_is_filled():
    x = torch.ones(4)
    loss = (torch.ones(4, requires_grad=True) * x).sum()
    ops.fill(x, 4)  # fault: saved_tensor_modified
    loss.backward()


def negative_logarithm():
    logs = ops.logarithm(-torch.ones(4))  # fault: nonfinite
    (logs + 1).sum().item()


def trampled_neighbour():
    arena = torch.zeros(16)
    opscope.watch(arena[8:], name="neighbour")
    ops.fill(arena[:8], 8)
    ops.fill(arena[:8], 10)  # fault: out_of_bounds watch_changed


def watched_workspace():
    address = ops.workspace(torch.zeros(8), True).item()
    opscope.watch(address + 8, 4, name="cell")
    ctypes.memset(address, 1, 8)
    ctypes.memset(address + 8, 1, 1)  # fault: watch_changed
    ops.workspace(torch.zeros(8), False)
    torch.ones(8).add_(1)


def within_bounds():
    ops.doubled(torch.ones(10), 10).sum()
    ops.fill(torch.zeros(4, 4)[1], 4)
    ops.logarithm(torch.ones(4)).sum().item()
