import torch

import opscope
from opscope.capture import session

session.disk_budget = lambda *_: (2**20, 2**62)  # a nearly full disk: two volumes are kept
with opscope.record("rotated"):
    weights = torch.ones(1000)
    opscope.label(weights, "weights")
    kept = []
    for step in range(100):
        for _ in range(40):
            weights.neg()
        kept.append(torch.ones(16384))
        opscope.step()
