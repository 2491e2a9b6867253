"""Each function is recorded twice, with `b` False and True. A comment marks the line to blame."""

import copy
import io
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn

import opscope


def network(dropout=0.0):
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(16, 64), nn.GELU(), nn.Dropout(dropout), nn.Linear(64, 4))


def batch(step):
    rng = np.random.default_rng(step)
    inputs = torch.from_numpy(rng.normal(size=(32, 16)).astype(np.float32))
    return inputs, torch.from_numpy(rng.integers(0, 4, 32))


def train(model, optimizer=None, steps=range(6), after=lambda step: None, batches=batch):
    optimizer = optimizer or torch.optim.Adam(model.parameters())
    for step in steps:
        inputs, targets = batches(step)
        loss = F.cross_entropy(model(inputs).float(), targets)  # forward
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()  # update
        loss.item()
        after(step)


def equal(b):
    train(network(0.1))


def learning_rate(b):
    model = network()
    train(model, torch.optim.Adam(model.parameters(), lr=1.1e-3 if b else 1e-3))


def late_schedule(b):
    model = network()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
    schedule = torch.optim.lr_scheduler.StepLR(optimizer, 3 if b else 4)
    train(model, optimizer, after=lambda step: schedule.step())


def seed(b):
    torch.manual_seed(int(b))
    train(nn.Linear(16, 4))  # seed


def one_more_draw(b):
    train(network(0.1), after=lambda step: b and step == 2 and torch.rand(1))


def one_wrong_label(b):
    def batches(step):
        inputs, targets = batch(step)
        labels = targets.tolist()
        labels[5] = (labels[5] + (b and step == 4)) % 4
        return inputs, torch.tensor(labels)  # one_wrong_label

    train(network(), batches=batches)


def swapped_columns(b):
    data = np.random.default_rng(0).normal(size=(32, 16)).astype(np.float32)
    data = torch.from_numpy(data[:, ::-1].copy() if b else data)  # swapped_columns
    network()(data).sum().item()


def other_checkpoint(b):
    model, state = network(), {}
    for name, weight in model.state_dict().items():
        array = weight.numpy() * (1.01 if b and "3" in name else 1)
        state[name] = torch.from_numpy(array)  # other_checkpoint
    model.load_state_dict(state)
    train(model)


def shifted_slice(b):
    torch.manual_seed(0)
    tokens = torch.randn(8, 33)
    window = tokens[:, 1:] if b else tokens[:, :-1]  # shifted_slice
    window.exp().sum().item()


def unrepeatable_operator(b):
    torch.manual_seed(0)
    library = torch.library.Library("test", "FRAGMENT")
    library.define("drift(Tensor x) -> Tensor")
    library.impl("drift", lambda x: x + 0.01 * b, "CPU")
    torch.ops.test.drift(torch.randn(100)).sum().item()  # unrepeatable_operator
    library._destroy()


def forgot_eval(b):
    model = network(0.2).train(b)
    with torch.no_grad():
        model(batch(0)[0]).argmax(1).sum().item()  # forgot_eval


def forgot_zero_grad(b):
    model = network()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for step in range(4):
        if not b:
            optimizer.zero_grad()
        model(batch(step)[0]).square().mean().backward()  # forgot_zero_grad
        optimizer.step()


def sum_for_mean(b):
    scores = network()(batch(0)[0])
    total = scores.sum() if b else scores.mean()  # sum_for_mean
    total.item()


def small_epsilon(b):
    hidden = network()(batch(0)[0])
    F.layer_norm(hidden * 30, [4], eps=1e-6 if b else 1e-5).sum().item()  # small_epsilon


def extra_evaluation(b):
    model = network()

    def evaluate(step):
        with torch.no_grad():
            model(batch(100 + step)[0]).abs().mean().item()

    train(model, after=evaluate if b else lambda step: None)


def reordered(b):
    torch.manual_seed(0)
    layers, inputs = [nn.Linear(16, 8) for _ in range(3)], batch(0)[0]
    outputs = {n: layers[n](inputs) for n in ([2, 0, 1] if b else range(3))}
    (outputs[0] * outputs[1] - outputs[2]).sum().item()


def overwritten_initialisation(b):
    state = network().state_dict()
    model = network()
    torch.manual_seed(int(b))
    for weight in model.parameters():
        nn.init.trunc_normal_(weight)
    model.load_state_dict(state)
    train(model)


def uninitialised(b):
    torch.empty(64, 64).numpy().fill(b)  # which the next block of this size will hold
    for _ in range(3):
        cache = torch.empty(64, 64)
        cache.index_copy_(0, torch.arange(4), torch.ones(4, 64))
        cache.clone()[:4].sum().item()


def _save(model, optimizer):
    stream = io.BytesIO()
    torch.save([model.state_dict(), optimizer.state_dict()], stream)
    return stream.getvalue()


def _restore(data, with_optimizer=True):
    model = network()
    optimizer = torch.optim.Adam(model.parameters())
    weights, state = torch.load(io.BytesIO(data))
    model.load_state_dict(weights)
    if with_optimizer:
        optimizer.load_state_dict(state)
    return model, optimizer


def reloads_half_way(b):
    model = network()
    optimizer = torch.optim.Adam(model.parameters())
    train(model, optimizer, range(3))
    if b:
        data = _save(model, optimizer)
        del model, optimizer
        model, optimizer = _restore(data)
    train(model, optimizer, range(3, 6))


CHECKPOINT = []


def resumed(b, with_optimizer=True, after=lambda step: None):
    if b:
        return train(*_restore(CHECKPOINT.pop(), with_optimizer), range(3, 6), after)
    model = network()
    optimizer = torch.optim.Adam(model.parameters())

    def save(step):
        after(step)
        if step == 2:
            CHECKPOINT.append(_save(model, optimizer))

    return train(model, optimizer, after=save)


def resumed_with_a_total(b):
    total = torch.zeros(())
    resumed(b, after=lambda step: total.add_(batch(step)[0].mean()).item())


def resumed_without_optimizer(b):
    resumed(b, with_optimizer=False)


class Attention(nn.Module):
    def __init__(self, fused=False, scale=0.25):
        super().__init__()
        self.fused, self.scale = fused, scale
        self.query, self.key, self.value = (nn.Linear(16, 16) for _ in range(3))
        self.out = nn.Linear(16, 16)

    def forward(self, x):
        q, k, v = (layer(x).view(2, 1, 16, 16) for layer in (self.query, self.key, self.value))
        if self.fused:
            mixed = F.scaled_dot_product_attention(q, k, v, scale=self.scale)  # wrong_scale
        else:
            mixed = (q @ k.mT * self.scale).softmax(-1) @ v
        return x + self.out(mixed.reshape(32, 16))


def fused_attention(b, scale=0.25):
    torch.manual_seed(0)
    layers = [Attention(b, scale if b else 0.25) for _ in range(3)]
    train(nn.Sequential(*layers, nn.Linear(16, 4)), steps=range(40))


def wrong_scale(b):
    fused_attention(b, 0.26)


def autocast(b, lr=1e-3):
    model = network()
    half = copy.copy(model)
    if b:
        half.forward = torch.autocast("cpu", torch.bfloat16)(model.forward)
    train(half, torch.optim.Adam(model.parameters(), lr), range(30))


def autocast_and_learning_rate(b):
    autocast(b, 2e-3 if b else 1e-3)


def rescaled_input_under_autocast(b):
    data = np.random.default_rng(0).normal(size=(32, 16)).astype(np.float32) * (1 + b / 100)
    inputs = torch.from_numpy(data)  # rescaled_input_under_autocast
    with torch.autocast("cpu", torch.bfloat16):
        network()(inputs).sum().item()


def through_bfloat16(b):
    table = torch.linspace(0, 3, 100).to(torch.bfloat16 if b else torch.float32)
    table.float().cos().mean().item()


def double_precision(b):
    kind = torch.float64 if b else torch.float32
    batches = lambda step: (batch(step)[0].to(kind), batch(step)[1])  # noqa: E731
    train(network().to(kind), batches=batches)


def threads(b):
    torch.set_num_threads(1 + b)
    torch.manual_seed(0)
    data, weight = torch.randn(200_000), torch.ones(1, requires_grad=True)
    for _ in range(5):
        (data * weight).square().mean().backward()
        with torch.no_grad():
            weight -= 0.01 * weight.grad.item()
        opscope.step()
    torch.set_num_threads(1)


def shuffled(b):
    data = torch.utils.data.TensorDataset(*batch(0))
    order = torch.Generator().manual_seed(int(b))
    for inputs, _ in torch.utils.data.DataLoader(data, 8, True, generator=order):  # shuffled
        inputs.exp().sum().item()


def unused_loader_seed(b):
    torch.manual_seed(int(b))
    for inputs, _ in torch.utils.data.DataLoader(torch.utils.data.TensorDataset(*batch(0)), 8):
        inputs.exp().sum().item()


def from_a_worker(b):
    rows = [np.full(4, number + b, np.float32) for number in range(4)]
    for inputs in torch.utils.data.DataLoader(rows, 4, num_workers=1):  # from_a_worker
        inputs.exp().sum().item()


def written_by_numpy(b):
    inputs = batch(0)[0].clone()
    inputs.numpy()[0] += b
    inputs.exp().sum().item()  # written_by_numpy


def view_for_transpose(b):
    hidden = network()(batch(0)[0])
    heads = hidden.view(4, 32) if b else hidden.T  # view_for_transpose
    heads.unflatten(1, (4, 8)).softmax(-1).max().item()


def broadcast_target(b):
    scores, targets = network()(batch(0)[0]).sum(1, keepdim=b), batch(0)[1]
    (scores - targets).square().mean().item()  # broadcast_target


def slight_weight_decay(b):
    model = network()
    train(model, torch.optim.AdamW(model.parameters(), weight_decay=0.001 * b))


def overflow(b):
    hidden = (batch(0)[0] * 150).to(torch.float16 if b else torch.float32)
    squares = hidden * hidden  # overflow
    (hidden / squares.mean(1, keepdim=True).sqrt()).abs().sum().item()


def narrow_positions(b):
    positions = torch.arange(2048).to(torch.bfloat16 if b else torch.float32)  # narrow_positions
    waves = (positions.float()[:, None] / torch.arange(1, 5)).cos()
    (waves * 2 + 0.1).tanh().exp().sum().item()


def deep_port(b):
    torch.manual_seed(0)
    layers, x = [nn.Linear(16, 16) for _ in range(200)], batch(0)[0]

    def port(layer, x):
        h = x / (x.square().mean(-1, keepdim=True) + 1e-6).sqrt() @ layer.weight.T + layer.bias
        return x + h * torch.sigmoid(h * (1.702 if layer is layers[150] else 1))  # deep_port

    for layer in layers:
        x = port(layer, x) if b else x + F.silu(layer(F.rms_norm(x, [16], eps=1e-6)))
    x.sum().item()


def micro_batches(b):
    model = network()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for step in range(3):
        optimizer.zero_grad()
        for inputs in batch(step)[0].chunk(1 + 3 * b):
            loss = model(inputs).square().mean() / (1 + 3 * b)
            loss.backward()
            loss.item()
        optimizer.step()


@torch.no_grad()
def merged_adapter(b):
    model, inputs = network(), batch(0)[0]
    down, up = torch.randn(4, 16), torch.randn(64, 4)
    if b:
        model[0].weight += up @ down
    hidden = model[0](inputs)
    model[1:](hidden if b else hidden + inputs @ down.T @ up.T).abs().sum().item()


def other_mask_value(b):
    scores = network()(batch(0)[0])
    scores = scores.masked_fill(torch.arange(4) > 1, -torch.inf if b else -1e4)
    scores.softmax(-1).max().item()


def channels_last(b):
    torch.manual_seed(0)
    layout = torch.channels_last if b else torch.contiguous_format
    layers = nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.ReLU(), nn.Conv2d(8, 4, 6), nn.Flatten()
    images = torch.randn(6, 32, 3, 8, 8)
    batches = lambda step: (images[step].contiguous(memory_format=layout), batch(step)[1])  # noqa: E731
    train(nn.Sequential(*layers).to(memory_format=layout), batches=batches)


def scaled_loss(b):
    model, scaler = network(), torch.amp.GradScaler("cpu", init_scale=1024, enabled=b)
    optimizer = torch.optim.Adam(model.parameters())
    for step in range(4):
        with torch.autocast("cpu", torch.float16, enabled=b):
            loss = F.cross_entropy(model(batch(step)[0]), batch(step)[1])
        optimizer.zero_grad()
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()


def bias_before_batch_norm(b):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(16, 32), nn.BatchNorm1d(32), nn.ReLU(), nn.Linear(32, 4))
    train(model, torch.optim.Adam(model.parameters(), 0.03, foreach=b))
    model.forward = torch.autocast("cpu", enabled=b)(model.forward)
    train(model, after=lambda step: nn.utils.clip_grad_norm_(model.parameters(), 0.5))


def other_row_of_a_table(b):
    table, x = torch.linspace(1, 2, 9), batch(0)[0]
    for row in range(2, 9):
        earlier = table[row - 1 - (b and row > 4)]  # other_row_of_a_table
        x = x.sin() * earlier.sqrt()
    x.sum().item()


def _accumulate(b, model, loss_of):
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for step in range(3):
        optimizer.zero_grad()
        inputs, targets = batch(step)
        targets[:6] = -100
        for part in zip(inputs.chunk(1 + 3 * b), targets.chunk(1 + 3 * b), strict=True):
            loss_of(*part).backward()
        optimizer.step()


def mean_of_unequal_parts(b):
    model = network()

    def loss_of(inputs, targets):
        loss = F.cross_entropy(model(inputs), targets)  # mean_of_unequal_parts
        return loss / (1 + 3 * b)

    _accumulate(b, model, loss_of)


def parts_not_scaled(b):
    model = network()

    def loss_of(inputs, _):
        scores = model(inputs)
        return scores.square().mean()  # parts_not_scaled

    _accumulate(b, model, loss_of)


def batch_norm_of_parts(b):
    model, norm = network(), nn.BatchNorm1d(4)

    def loss_of(inputs, _):
        scores = model(inputs)
        scores = norm(scores)  # batch_norm_of_parts
        return scores.relu().mean() / (1 + 3 * b)

    _accumulate(b, model, loss_of)


@torch.no_grad()
def same_prediction(b):
    model, inputs = network(), batch(0)[0]
    hidden = model[0](inputs)
    hidden = hidden * torch.sigmoid(1.702 * hidden) if b else F.gelu(hidden)  # same_prediction
    model[3](hidden)[:2].argmax(-1).tolist()


@torch.no_grad()
def reversed_channels(b):
    torch.manual_seed(0)
    model = nn.Conv2d(3, 2, 8)
    model.bias[0] = 100
    image = np.random.default_rng(0).integers(0, 255, (8, 8, 3), dtype=np.uint8)
    image = torch.from_numpy(image[..., ::-1].copy() if b else image)  # reversed_channels
    model(image.permute(2, 0, 1).float() / 255).argmax().item()


@torch.no_grad()
def nearest_by_another_distance(b):
    torch.manual_seed(0)
    centres, points = torch.randn(10, 16), batch(0)[0]
    apart = centres.square().sum(1) - 2 * points @ centres.T if b else torch.cdist(points, centres)
    (centres[apart.argmin(1)] - points).square().sum().item()


@torch.no_grad()
def heads_not_transposed(b):
    model = network()
    heads = model[0](batch(0)[0]).view(4, 8, 4, 16).tanh()
    merged = (heads if b else heads.transpose(1, 2)).reshape(32, 64)  # heads_not_transposed
    model[3](merged).sum().item()


@torch.no_grad()
def diluted_by_a_residual(b):
    model, stream = network(), 30 * batch(0)[0][:, :4]
    with torch.autocast("cpu", enabled=b):
        hidden = model[0](batch(1)[0]).relu()
        hidden = hidden.tanh() if b else hidden.sigmoid()  # diluted_by_a_residual
        stream = stream + model[3](hidden)
        scaled = stream * stream.square().mean(-1, True).rsqrt() if b else F.rms_norm(stream, (4,))
        scaled.exp().sum().item()


def half_checkpoint(b):
    model = network()
    train(model, steps=range(3))
    if b:
        model.load_state_dict({k: v.half() for k, v in model.state_dict().items()})  # loaded
    train(model, steps=range(3, 6))


def narrow_total(b):
    total = torch.zeros((), dtype=torch.bfloat16 if b else torch.float32)
    for term in torch.linspace(1, 1.4, 700):
        total += term  # narrow_total
    total.item()


def clipped_before_unscaling(b):
    model, scaler = network(), torch.amp.GradScaler("cpu", enabled=b)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for step in range(3):
        optimizer.zero_grad()
        scaler.scale(model(batch(step)[0]).square().mean()).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)  # clipped_before_unscaling
        scaler.step(optimizer)
        scaler.update()


@torch.no_grad()
def loaded_by_threads(b):
    arrays = np.random.default_rng(0).normal(size=(6, 16, 16)).astype(np.float16)
    with ThreadPoolExecutor(1) as pool:
        order = [3, 5, 0, 4, 2, 1] if b else range(6)
        loads = {n: pool.submit(lambda n: torch.from_numpy(arrays[n]).float(), n) for n in order}
    x = batch(0)[0]
    for n in range(6):
        x = (x @ loads[n].result()).tanh()
    x.sum().item()


def lowest_of_each_type(b):
    scores = batch(0)[0].to(torch.bfloat16 if b else torch.float32)
    mask = torch.zeros_like(scores).masked_fill(scores > 100, torch.finfo(scores.dtype).min)
    (scores + mask).softmax(1).float().std().item()


@torch.no_grad()
def bias_in_each_shard(b):
    torch.manual_seed(0)
    up, down, x = nn.Linear(16, 32), nn.Linear(32, 16), batch(0)[0]
    if b:
        shards = zip(up.weight.chunk(2), up.bias.chunk(2), down.weight.chunk(2, 1), strict=True)
        y = [F.linear(F.linear(x, w, c).relu(), v, down.bias) for w, c, v in shards]
    (x + (y[0] + y[1] if b else down(up(x).relu()))).sum().item()  # bias_in_each_shard


def frozen_layer(b):
    model = network()
    train(model, torch.optim.Adam((model[3] if b else model).parameters()))


if __name__ == "__main__":
    for name in sys.argv[1:]:
        for side in "ab":
            with opscope.record(f"{name}.{side}", engine="native", values=True):
                globals()[name](side == "b")
