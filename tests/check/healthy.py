"""Correct programs that look suspicious. None may get a warning or an error."""

import copy
import ctypes
import io
import math
import threading

import numpy as np
import torch
import torch.nn.functional as F
from programs import define, floats_at
from torch import nn
from torch.utils.checkpoint import checkpoint


def _train(model, make_loss, optimizer=None, steps=3):
    optimizer = optimizer or torch.optim.Adam(model.parameters())
    for _ in range(steps):
        optimizer.zero_grad()
        loss = make_loss()
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        loss.item()


def _mlp():
    return nn.Sequential(nn.Linear(8, 16), nn.GELU(), nn.Dropout(0.1), nn.Linear(16, 4))


def interleaved_views():
    x = torch.randn(6, 8)
    x[:, ::2] += x[:, 1::2]
    x[:3].mul_(x[3:])
    x[:, 0] = x[:, 7]
    x.add_(x).mul_(x.detach())
    torch.add(x, 1, out=x)
    x[:, :] = x[:, 2:3]
    torch._foreach_mul_(list(torch.randn(4, 200).unbind(1)), 2.0)


def outputs_cut_from_one_workspace():
    def halves(x):
        both = torch.stack([x.sin(), x.cos()], 1)
        return both[:, 0], both[:, 1]

    define("halves(Tensor x) -> (Tensor, Tensor)", halves)(torch.randn(8))


def honest_custom_operators():
    def scale_column(column, factor):
        for row in range(len(column)):
            floats_at(column, 1, row * column.stride(0))[0] *= factor

    def scratch(x):
        x.neg_()
        result = x.exp()
        x.neg_()
        return result

    x = torch.randn(5, 4)
    define("scale_column(Tensor(a!) column, float factor) -> ()", scale_column)(x[:, 1], 2.0)
    define("first(Tensor(a) x) -> Tensor(a)", lambda x: x[0])(x)
    define("scratch(Tensor x) -> Tensor", scratch)(x)
    through_numpy = define(
        "sine(Tensor x) -> Tensor", lambda x: torch.from_numpy(np.sin(x.numpy()))
    )
    for _ in range(40):
        through_numpy(x).add_(1)
    define("hide(Tensor x) -> Tensor", lambda x: x.masked_fill(x < 0, math.nan))(x).nansum().item()


def a_custom_operator_marks_missing_values():
    x, missing = torch.randn(9), torch.tensor(math.nan)
    for fill in (lambda: missing, lambda: torch.tensor(math.nan)):
        define("hide(Tensor x) -> Tensor", lambda x, fill=fill: x.where(x > 0, fill()))(x).tolist()


def a_custom_operator_with_a_gradient():
    @torch.library.custom_op("healthy::cube", mutates_args=())
    def cube(x: torch.Tensor) -> torch.Tensor:
        out = torch.empty_like(x)
        values = (x**3).contiguous()
        ctypes.memmove(out.data_ptr(), values.data_ptr(), values.nbytes)
        return out

    cube.register_autograd(
        lambda ctx, grad: 3 * ctx.saved_tensors[0] ** 2 * grad,
        setup_context=lambda ctx, inputs, output: ctx.save_for_backward(inputs[0]),
    )
    model = _mlp()
    _train(model, lambda: cube(model(torch.randn(4, 8))).mean())


def expanded_then_copied():
    base = torch.zeros(1, 6)
    for make in (torch.clone, torch.Tensor.contiguous, lambda x: x + 0, lambda x: x.reshape(-1)):
        make(base.expand(4, 6))[1].add_(1)
    base.expand(4, 6)[2].sum()
    base.data.add_(1)
    base[0].add_(1)
    base.expand(4, 6).zero_()
    base.expand(1, 6)[0].add_(1)
    torch.arange(12.0).unfold(0, 4, 4)[1].mul_(2)
    assert type(nn.Parameter(base.expand(4, 6).detach())) is nn.Parameter
    assert (
        type(torch.Tensor._make_subclass(nn.Parameter, base.expand(4, 6).detach())) is nn.Parameter
    )


def data_updates_after_backward():
    model, average = _mlp(), _mlp()
    for _ in range(3):
        loss = model(torch.randn(4, 8)).square().mean()
        loss.backward(retain_graph=True)
        for parameter, shadow in zip(model.parameters(), average.parameters(), strict=True):
            parameter.data.add_(parameter.data, alpha=-0.01)
            parameter.data.sub_(0.1 * parameter.grad).clamp_(-1, 1)
            shadow.data.mul_(0.9).add_(parameter.data, alpha=0.1)


def a_perturbation_is_undone():
    model = _mlp()
    loss = model(torch.randn(4, 8)).sum()
    kept = model[3].weight.data.clone()
    model[3].weight.data.add_(1)
    model[3].weight.data.copy_(kept)
    loss.backward()


def a_staging_buffer_is_refilled_in_time():
    model, staging = _mlp(), np.zeros((4, 8), np.float32)

    def loss():
        staging[:] = np.random.default_rng(0).random((4, 8)) + staging
        return model(torch.from_numpy(staging)).sum()

    _train(model, loss)


def norms_run_twice_before_backward():
    model = nn.Sequential(
        nn.utils.parametrizations.spectral_norm(nn.Conv1d(2, 4, 3)),
        nn.BatchNorm1d(4),
        nn.InstanceNorm1d(4, track_running_stats=True),
        nn.RReLU(),
    )
    _train(model, lambda: (model(torch.randn(3, 2, 9)) - model(torch.randn(3, 2, 9))).norm())


def recurrent_and_embedding_layers():
    table, bag = nn.Embedding(9, 4, max_norm=0.5), nn.EmbeddingBag(9, 4, max_norm=0.5)
    lstm, gru = nn.LSTM(4, 6, bidirectional=True), nn.GRU(12, 5)

    def loss():
        tokens = torch.randint(1, 5, (7, 2))
        packed = nn.utils.rnn.pack_padded_sequence(table(tokens), [7, 4])
        scores = nn.utils.rnn.pad_packed_sequence(gru(lstm(packed)[0])[0])[0].log_softmax(2)
        total = F.ctc_loss(scores, tokens[:2].T, [7, 4], [2, 2]) + bag(tokens).sum()
        total.backward(retain_graph=True)
        return total

    _train(nn.ModuleList([table, bag, lstm, gru]), loss, steps=2)


def empty_buffers_used_with_care():
    replay = torch.empty(64, 4)
    for row in range(10):
        replay[row] = torch.randn(4)
    replay[torch.randint(10, (6,))].mean()
    replay[:10].std()
    grown = torch.cat([replay, torch.empty(64, 4)]).double().clone()
    grown[:10].sum()
    torch.where(torch.arange(64)[:, None] < 10, replay, 0).sum()
    torch.baddbmm(torch.empty(2, 3, 3), torch.ones(2, 3, 4), torch.ones(2, 4, 3), beta=0).sum()
    shuffled = torch.empty(16, dtype=torch.long).scatter_(0, torch.randperm(16), torch.arange(16))
    shuffled.sum()
    replay[:10].tolist(), replay.numpy()[:10].sum()
    x = torch.randn(9)
    sign = torch.empty_like(x)
    sign[x > 0], sign[x <= 0] = 1, -1
    (sign + torch.zeros_like(torch.empty(9))).sum()


def narrow_types_hold_every_value():
    for dtype, count in ((torch.uint8, 256), (torch.int16, 65536)):
        buffer = torch.empty(count * 8, dtype=dtype)
        buffer.numpy()[:] = np.repeat(np.arange(count), 8) % 3000
        buffer.sum()
    flags = torch.empty(40, dtype=torch.bool)
    flags[:20], flags[20:] = True, False
    flags.sum()


def weights_arrive_after_construction():
    stream = io.BytesIO()
    torch.save(_mlp().state_dict(), stream)
    stream.seek(0)
    with torch.device("meta"):
        model = _mlp()
    model = copy.deepcopy(model.to_empty(device="cpu")).double()
    model.load_state_dict(torch.load(stream))
    head = nn.utils.skip_init(nn.Linear, 4, 3, dtype=torch.double)
    head.reset_parameters()
    for initialise in (nn.init.orthogonal_, nn.init.trunc_normal_, nn.init.eye_):
        initialise(torch.empty(4, 4)).sum()
    _train(model, lambda: head(model(torch.randn(2, 8).double())).sum())


def masks_of_every_kind():
    scores, keep = torch.randn(4, 6, requires_grad=True), torch.arange(6) < 4
    lowest = torch.finfo(torch.float32).min
    total = (scores + keep.float().log()).softmax(1).square().sum()
    total += (scores + ~keep * lowest + ~keep * lowest).logsumexp(1).sum()
    total += scores.masked_fill(~keep, -math.inf).amax(1).sum()
    total += scores.masked_fill(~keep, -math.inf).log_softmax(1)[:, :4].sum()
    total.backward()
    total.item()
    torch.distributions.Categorical(logits=scores.masked_fill(~keep, -math.inf)).entropy().tolist()
    distances = torch.cdist(scores.detach(), scores.detach()).fill_diagonal_(math.inf)
    distances.min(1).values.mean().item()
    torch.tensor(math.inf).item()
    prior = nn.Parameter(torch.zeros(6))
    with torch.no_grad():
        prior.copy_(keep.float().log())
    (scores + prior).softmax(1).square().sum().item()


def attention_with_padding():
    layer = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True)
    model = nn.TransformerEncoder(layer, 2)
    padding = torch.arange(5) >= torch.tensor([[5], [2]])
    causal = torch.ones(5, 5, dtype=torch.bool).triu(1)
    _train(model, lambda: model(torch.randn(2, 5, 8), causal, padding).square().mean(), steps=2)
    with torch.inference_mode():
        model.eval()(torch.randn(2, 5, 8), src_key_padding_mask=padding).sum().item()


def nans_that_are_dealt_with():
    hits, counts = torch.tensor([1.0, 0.0, 2.0]), torch.tensor([2.0, 0.0, 4.0])
    (hits / counts).nanmean().item()
    torch.where(counts > 0, hits / counts, 0).sum().item()
    (hits / counts).nan_to_num_().tolist()
    ratio = hits / counts
    ratio[ratio.isnan()] = 0
    scale = counts.pow(-0.5)
    scale[scale == math.inf] = 0
    (ratio * scale).sum().item()
    (1 / (1 + torch.tensor([200.0]).exp())).item()
    missing = torch.tensor([1.0, math.nan])
    ((missing * 2 + 1).tolist(), torch.full((2,), math.nan).sum().item())
    torch.full((1, 3), -math.inf).softmax(1).masked_fill(torch.tensor(True), 0).sum().item()


def nans_from_several_lines_are_masked_together():
    x = torch.tensor([-1.0, 4.0])
    roots = x.sqrt()
    logs = x.log()
    angles = x.mul(2).acos()
    (roots + (logs + angles)).nan_to_num().sum().item()
    weight = nn.Parameter(x)
    hidden = weight.relu()  # its backward masks the gradients at zero
    first = hidden.sqrt()
    second = hidden.pow(0.3)
    (first + second).mul(hidden.detach()).sum().backward()
    weight.grad.sum().item()


def a_wild_proposal_is_scored_and_rejected():
    scale = torch.tensor(48.0).exp()
    torch.distributions.Normal(0.0, scale).log_prob(torch.randn(20)).sum().item()


def gradients_at_singular_points():
    x = nn.Parameter(torch.zeros(3, 4))
    loss = x.norm(dim=1).sum() + x.abs().sum() + x.std() + torch.cdist(x, x).sum()
    loss = (
        loss
        + F.normalize(x).sum()
        + x.pow(torch.zeros(4)).sum()
        + torch.xlogy(x.detach(), x + 1).sum()
    )
    loss = (
        loss + x.prod() + F.cosine_similarity(x, x).sum() + F.kl_div(x, x.detach(), reduction="sum")
    )
    loss.backward()
    torch.optim.SGD([x], lr=0.1).step()
    x.sum().item()


def loss_scaling_overflows_on_purpose():
    model = _mlp()
    optimizer, scaler = (
        torch.optim.SGD(model.parameters(), 0.1),
        torch.amp.GradScaler("cpu", 2.0**22),
    )
    for _ in range(8):
        optimizer.zero_grad()
        with torch.autocast("cpu", torch.float16):
            loss = model(torch.randn(4, 8)).float().square().mean()
        scaler.scale(loss).backward()
        scaler.unscale_(optimizer)
        nn.utils.clip_grad_norm_(model.parameters(), 1.0).item()
        scaler.step(optimizer)
        scaler.update()
    assert scaler.get_scale() < 2.0**22


def checkpointing_and_offloading():
    model = _mlp()
    x = torch.randn(4, 8, requires_grad=True)
    for reentrant in (True, False):
        _train(model, lambda r=reentrant: checkpoint(model, x, use_reentrant=r).sum(), steps=2)
    with torch.autograd.graph.save_on_cpu(), torch.autocast("cpu", torch.bfloat16):
        _train(model, lambda: model(x).float().sum(), steps=1)


def every_optimizer():
    for name in ("SGD", "AdamW", "Adagrad", "RMSprop", "Adadelta", "NAdam", "Rprop", "Adafactor"):
        for foreach in (False, True):
            model = nn.Linear(3, 2)
            optimizer = getattr(torch.optim, name)(model.parameters(), lr=0.01, foreach=foreach)
            _train(model, lambda m=model: m(torch.randn(2, 3)).sum(), optimizer, steps=2)
    fused = torch.optim.Adam(model.parameters(), fused=True)
    _train(model, lambda: model(torch.randn(2, 3)).sum(), fused)


def unusual_tensors():
    class Tagged(torch.Tensor):
        pass

    from torch.testing._internal.two_tensor import TwoTensor

    table = nn.Embedding(9, 4, sparse=True)
    table(torch.tensor([1, 1, 3])).sum().backward()
    torch.optim.SparseAdam(table.parameters()).step()
    (torch.eye(3).to_sparse_csr() @ torch.ones(3, 2)).sum()
    torch.empty(3, device="meta").add_(1)
    pair = TwoTensor(torch.ones(3), torch.ones(3)).requires_grad_()
    (pair * pair).sum().backward()
    tagged = torch.ones(3).expand(2, 3).as_subclass(Tagged).clone().requires_grad_()
    (tagged * 2).sum().backward()
    torch.nested.nested_tensor([torch.ones(2), torch.ones(3)]).mul(2)
    torch.quantize_per_tensor(torch.rand(8), 0.1, 0, torch.quint8).dequantize()
    (torch.randn(4, dtype=torch.cdouble).conj() * 2).abs().sum()
    torch.ones(4).to(torch.float8_e4m3fn).float().to_mkldnn().to_dense()


def function_transforms():
    def loss(weight, x):
        return (x @ weight).tanh().sum()

    weight, x = torch.randn(3, 2), torch.randn(5, 3)
    torch.vmap(torch.func.grad(loss), (None, 0))(weight, x).sum().item()
    torch.func.hessian(loss)(weight, x)
    torch.autograd.gradgradcheck(loss, (weight.double().requires_grad_(), x.double()))


def jit_tracing():
    x = torch.randn(5, 3)
    torch.jit.trace(lambda y: torch.empty_like(y).copy_(y) * 2, x)(x)


def threads_share_a_tensor():
    shared, stop = torch.zeros(1 << 18), threading.Event()

    def write():
        while not stop.is_set():
            shared.add_(1)

    thread = threading.Thread(target=write)
    thread.start()
    for _ in range(30):
        shared.sum()
    stop.set()
    thread.join()


def loader_workers():
    data = torch.utils.data.TensorDataset(torch.randn(24, 8), torch.randint(4, (24,)))
    model = _mlp()
    for x, labels in torch.utils.data.DataLoader(data, 8, shuffle=True, num_workers=1):
        _train(model, lambda x=x, y=labels: F.cross_entropy(model(x), y), steps=1)
