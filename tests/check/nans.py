"""NaNs that are rejected, and NaNs from outside torch, marked as in faulty.py."""

import contextlib
import copy
import io
import math
import random

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, Dataset, TensorDataset


def _energy(x):
    return (x - 2 * x.log() + x.sqrt()).sum(-1)


def _force(x):
    x = x.detach().requires_grad_()
    return -torch.autograd.grad(_energy(x).sum(), x)[0]


def _table(*missing):
    table = np.random.default_rng(0).normal(size=(24, 3)).astype(np.float32)
    for index in missing:
        table[index] = np.nan
    return table


def _fit(batches, loss_of=lambda output, y: F.mse_loss(output, y), model=None):
    model = model or nn.Linear(3, 1)
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    for x, y in batches:
        optimizer.zero_grad()
        loss = loss_of(model(x), y)
        loss.backward()
        optimizer.step()
        print(loss.item())


def chains_reject_by_where():
    x = torch.ones(6, 2)
    for _ in range(5):
        moved = x + 2 * torch.randn_like(x)
        moved = moved + _force(moved)
        moved = moved + _force(moved)
        change = _energy(x) - _energy(moved)
        x = torch.where((torch.rand(6).log() < change)[:, None], moved, x)
    print(x.mean().item())


def a_chain_rejects_in_python():
    def score(x):
        return -_energy(x).item()

    x, kept = torch.ones(1), []
    current = score(x)
    for jump in (-3, 0.5, -4, 0.2, -5):
        proposed = score(x + jump)
        ratio = proposed - current
        accept = math.log(random.random()) < ratio
        if accept:
            x, current = x + jump, proposed
        kept.append(current)
    print(kept)


def a_chain_moves_its_weights_in_place_and_goes_back():
    weight = nn.Parameter(torch.ones(2))
    for jump in (-3, 0.1, -4):
        start = weight.detach().clone()
        with torch.no_grad():
            weight += jump
        (gradient,) = torch.autograd.grad(_energy(weight), weight)
        with torch.no_grad():
            weight -= 0.1 * gradient
            if not _energy(weight) < _energy(start) + 1:
                weight.copy_(start)
        print(weight.sum().item())


def _accepts(change):
    return math.log(random.random()) < change


def a_helper_rejects_one_of_two_results():
    def score(x):
        return _energy(x).item(), _force(x)

    x = torch.ones(1)
    energy, _ = score(x)
    for jump in (0.5, -4):
        proposed, _ = score(x + jump)
        if _accepts(energy - proposed):
            x, energy = x + jump, proposed
    print(energy)


def chains_move_in_place():
    x = torch.ones(16, 2)
    for _ in range(3):
        moved = x.clone().requires_grad_()
        for _ in range(2):
            (gradient,) = torch.autograd.grad(_energy(moved).sum(), moved)
            with torch.no_grad():
                moved += 2 * torch.randn_like(x) - gradient
        x = torch.where((_energy(moved) < _energy(x) + 1)[:, None], moved.detach(), x)
    print(x.mean().item())


def a_bare_leaf_is_spoiled():
    weight = torch.zeros(2, requires_grad=True)
    optimizer = torch.optim.Adam([weight])
    weight.sqrt().sum().backward()  # fault: nonfinite
    optimizer.step()


def a_line_search_backs_off():
    x = torch.full((2,), 5.0)
    for size in (64, 16, 1):
        value = float(_energy(x + size * _force(x)))
        if not value < 10:
            continue
        print(value)


def bad_batches_are_skipped():
    weight = nn.Parameter(torch.ones(2))
    optimizer = torch.optim.SGD([weight], 0.01)
    for sign in (1, -1, 1, -1):
        loss = (sign * weight).log().sum()
        if not torch.isfinite(loss):
            print(f"skipping a loss of {loss.item()}")
            continue
        loss.backward()
        optimizer.step()
    for sign in (1, -1, 1):
        value = (sign * weight).sqrt().sum().item()
        if math.isnan(value):
            continue
        print(value)


def a_test_is_known_by_what_it_is_and_not_by_its_name():
    isnan = print
    value = torch.tensor(-1.0).log().item()  # fault: nonfinite
    isnan(value)


def absent_classes_are_left_out_in_numpy():
    hits, counts = torch.tensor([1.0, 0.0]), torch.tensor([2.0, 0.0])
    recall = (hits / counts).cpu().numpy()
    print(np.nanmean(recall))
    print([score for score in (hits / counts).tolist() if not math.isnan(score)])


def a_compared_loss_is_also_printed():
    best = math.inf
    for x in (1.0, -1.0, 2.0):
        loss = torch.tensor(x).log().item()  # fault: nonfinite
        if loss < best:
            best = loss
        print(loss)


def training_stops_at_a_nan():
    weight = nn.Parameter(torch.ones(2))
    for shift in (0, 1, -5, 0):
        loss = (weight + shift).log().sum()  # fault: nonfinite
        if torch.isnan(loss):
            break
        loss.backward()


def only_the_last_batch_is_skipped():
    weight = nn.Parameter(torch.ones(4))
    for size in (4, 4, 1):
        loss = ((weight[:size] - 1 / size) / (size - 1) * 0).sum()
        if loss.isnan():
            continue
        loss.backward()


def every_batch_is_skipped():
    weight = nn.Parameter(-torch.ones(2))
    for _ in range(8):
        loss = weight.sqrt().sum()  # fault: nonfinite
        if loss.isfinite():
            loss.backward()


def a_distribution_refuses_a_nan():
    mean = torch.tensor([-1.0]).sqrt()  # fault: nonfinite
    with contextlib.suppress(ValueError):
        torch.distributions.Normal(mean, 1.0)


def a_test_drops_its_result():
    torch.zeros(3).sub(1).log()  # fault: nonfinite


def a_value_is_needed_only_for_its_gradient():
    x = torch.tensor([-1.0], requires_grad=True)
    print(torch.autograd.grad(x.log().sum(), x)[0].item())


def nans_are_saved():
    unit = torch.zeros(2, 3) / torch.zeros(2, 1)  # fault: nonfinite
    torch.save({"embeddings": unit}, io.BytesIO())


def nans_are_ranked():
    scores = torch.tensor([[1.0, -1.0]]).log()  # fault: nonfinite
    print(scores.max(1).indices.tolist())


def a_feature_is_missing():
    x = torch.from_numpy(_table((13, 2)))  # fault: nonfinite
    _fit(DataLoader(TensorDataset(x, torch.zeros(24, 1)), 4))


def cross_entropy_saves_a_nan_unseen():
    x = torch.tensor([[1.0, -1.0, 2.0]]).sqrt()  # fault: nonfinite
    _fit([(x, torch.tensor([1]))] * 2, F.cross_entropy, nn.Linear(3, 2))


def a_parsed_label_is_missing():
    labels = [[float(text)] for text in ("1", "2", "nan", "4")]
    y = torch.tensor(labels)  # fault: nonfinite
    with torch.no_grad():
        print(F.mse_loss(nn.Linear(3, 1)(torch.ones(4, 3)), y).item())


def a_converted_table_gives_nan_predictions():
    x = torch.tensor(_table((5, 0)).astype(np.float64), dtype=torch.float32)  # fault: nonfinite
    with torch.no_grad():
        print(nn.Linear(3, 2)(x * 2).numpy())


def the_logarithm_of_a_count_is_infinite():
    with np.errstate(divide="ignore"):
        logs = np.log(np.arange(12, dtype=np.float32).reshape(4, 3))
    x = torch.as_tensor(logs)  # fault: nonfinite
    _fit([(x, torch.zeros(4, 1))] * 2)


def a_mask_after_the_loss_leaves_the_gradient():
    y = torch.from_numpy(_table((3, 0))[:, :1])  # fault: nonfinite
    _fit([(torch.ones(24, 3), y)], lambda out, y: (out - y).square().where(y == y, 0).mean())


def padding_reaches_the_loss():
    y = torch.full((4, 1), math.nan)  # fault: nonfinite
    y[:3] = 1
    _fit([(torch.ones(4, 3), y)], lambda out, y: ((out - y).square() * ~y.isnan()).mean())


def _spoiled_checkpoint():
    state, stream = nn.Linear(3, 1).state_dict(), io.BytesIO()
    state["weight"].numpy()[0, 1] = np.nan
    torch.save(state, stream)
    return io.BytesIO(stream.getvalue())


def a_checkpoint_is_spoiled():
    state = torch.load(_spoiled_checkpoint())  # fault: nonfinite
    nn.Linear(3, 1).load_state_dict(state)


def a_spoiled_checkpoint_is_assigned():
    model = nn.Linear(3, 1)
    model.load_state_dict(torch.load(_spoiled_checkpoint()), assign=True)  # fault: nonfinite
    copy.deepcopy(model)(torch.ones(2, 3))


def missing_values_are_imputed_or_masked():
    x, y = torch.from_numpy(_table((1, 1), (7, 2))), torch.from_numpy(_table((4, 0))[:, :1])
    scaled = (x - x.nanmean(0)) / 2
    print(scaled, scaled[1].tolist(), x[1, 1].item(), x.mean(0).numpy())
    torch.save(scaled, io.BytesIO())
    filled = torch.where(scaled.isnan(), 0, scaled)
    loader = DataLoader(TensorDataset(filled, y), 8)
    _fit(loader, lambda out, y: F.mse_loss(out[~y.isnan()], y[~y.isnan()]))
    _fit(loader, lambda out, y: (out - y).nan_to_num().square().mean())
    x[x.isnan()] = 0
    _fit([(x, y.nan_to_num())])


def a_real_nan_is_told_from_missing_labels():
    y = torch.from_numpy(_table((4, 0))[:, :1])
    predicted = torch.full((24, 1), -1.0).sqrt()  # fault: nonfinite
    print((y - predicted)[~y.isnan()].mean().item())


def loss_scaling_skips_a_nan_in_the_data():
    model, scaler = nn.Linear(3, 1), torch.amp.GradScaler("cpu")
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    x = torch.from_numpy(_table((2, 2)))  # fault: nonfinite
    scaler.scale(model(x).mean()).backward()
    scaler.step(optimizer)


def a_worker_loads_a_nan():
    class Rows(Dataset):
        table = _table((13, 2))

        def __len__(self):
            return 24

        def __getitem__(self, index):
            row = torch.from_numpy(self.table[index])  # fault: nonfinite
            return row * 2, torch.zeros(1)

    _fit(DataLoader(Rows(), 4, num_workers=1))


def a_worker_makes_a_nan():
    def collate(rows):
        x = torch.stack(rows)
        return (x - x.mean(0)) / x.std(0), x[:, :1]  # fault: nonfinite

    _fit(DataLoader(list(torch.ones(8, 3)), 4, collate_fn=collate, num_workers=1))


def a_worker_inherits_a_nan():
    x = torch.from_numpy(_table((13, 2)))  # fault: nonfinite
    _fit(DataLoader(TensorDataset(x / 2, torch.zeros(24, 1)), 4, num_workers=1))


def the_receiver_masks_a_workers_nans():
    def collate(rows):
        x = torch.stack(rows)
        return x.nan_to_num(), x[:, :1].log()

    loader = DataLoader(
        list(torch.from_numpy(_table((2, 0)))), 12, collate_fn=collate, num_workers=1
    )
    _fit(loader, lambda out, y: F.mse_loss(out[y.isfinite()], y[y.isfinite()]))
