"""NaNs in compiled code, marked as in faulty.py. COMPILE_BACKEND=inductor takes minutes."""

import math
import os

import numpy as np
import torch
from torch import nn


def _train(loss_of, weights, *batches):
    compiled = torch.compile(loss_of, backend=os.environ.get("COMPILE_BACKEND", "aot_eager"))
    optimizer = torch.optim.SGD(weights, 0.01)
    for batch in batches:
        optimizer.zero_grad()
        loss = compiled(batch + 0)
        loss.backward()
        optimizer.step()
        print(loss.item())


def a_healthy_model():
    model = nn.Sequential(nn.Linear(8, 8), nn.BatchNorm1d(8), nn.ReLU(), nn.Linear(8, 2))
    _train(lambda x: model(x).square().mean(), model.parameters(), *torch.randn(2, 4, 8))


def a_nan_is_made_in_forward():
    model = nn.Sequential(nn.Linear(2, 2), nn.Dropout(0.1), nn.BatchNorm1d(2))

    def loss_of(x):
        masked = torch.where(x > 5, (x - 5).sqrt(), 0)
        logs = x.log()  # fault: nonfinite
        return model(x * logs + masked).sum()

    _train(loss_of, model.parameters(), torch.rand(4, 2) + 1, torch.zeros(4, 2), torch.ones(4, 2))


def a_nan_is_made_in_backward():
    weight = nn.Parameter(torch.ones(3))

    def loss_of(x):
        squares = (weight * x).square()
        lengths = squares.sqrt()  # fault: nonfinite
        return lengths.mean()

    _train(loss_of, [weight], torch.ones(3), torch.arange(3.0))


def a_nan_passes_through():
    weight = nn.Parameter(torch.ones(2))
    x = torch.from_numpy(np.array([1, np.nan], np.float32))  # fault: nonfinite
    _train(lambda x: (weight * x).sum(), [weight], x)


def masks_cross_a_graph_break():
    weight = nn.Parameter(torch.ones(3))

    def loss_of(x):
        scores = (weight * x.nan_to_num()).masked_fill(x.isnan(), -math.inf)
        roots = x.sqrt()
        torch._dynamo.graph_break()
        return scores.softmax(0).square().sum() + roots.nansum()

    _train(loss_of, [weight], *[torch.tensor([1, -1, math.nan])] * 6)
