"""Programs with one fault each. `# fault: KIND` marks the line that its finding must name."""

import ctypes
import threading

import numpy as np
import torch
import torch.nn.functional as F
from programs import define, floats_at
from torch import nn


def scratch_space_in_an_input():
    def top_margin(scores):
        best = scores.argmax(1, keepdim=True)
        top = scores.gather(1, best)
        scores.scatter_(1, best, -1e9)  # fault: undeclared_write
        return top[:, 0] - scores.amax(1)

    define("top_margin(Tensor scores) -> Tensor", top_margin)(torch.randn(8, 5))


def numpy_sorts_an_input():
    def median(x):
        values = x.numpy()
        values.sort()  # fault: undeclared_write
        return torch.tensor(values[len(values) // 2])

    define("median(Tensor x) -> Tensor", median)(torch.randn(31))


def one_tensor_of_a_list_is_written():
    def total(parts, scale):
        result = parts[0]
        for part in parts[1:]:
            result += part  # fault: undeclared_write
        return result * scale

    define("total(Tensor[] parts, float scale) -> Tensor", total)([*torch.randn(3, 4)], 2.0)


def an_input_is_reshaped():
    def row_sums(x):
        x.t_()
        return x.sum(0)

    define("row_sums(Tensor x) -> Tensor", row_sums)(torch.randn(3, 4))  # fault: undeclared_write


def a_write_on_another_thread():
    def bump(x):
        floats_at(x, 1)[0] += 1  # fault: undeclared_write
        return x * 2

    thread = threading.Thread(target=define("bump(Tensor x) -> Tensor", bump), args=[torch.ones(4)])
    thread.start()
    thread.join()


def the_input_itself_is_returned():
    def scaled(x, factor):
        if factor == 1:
            return x  # fault: undeclared_alias
        return x * factor

    op = define("scaled(Tensor x, float factor) -> Tensor", scaled)
    for factor in (2.0, 1.0):
        op(torch.randn(4), factor)


def a_new_storage_over_the_input():
    @torch.library.custom_op("faulty::head", mutates_args=())
    def head(x: torch.Tensor) -> torch.Tensor:
        return torch.from_numpy(x.numpy()[2:6])  # fault: undeclared_alias

    head(torch.randn(8))


def a_cached_workspace_is_returned():
    cache = {}

    def doubled(x):
        if x.shape not in cache:
            cache[x.shape] = torch.empty_like(x)
        torch.mul(x, 2, out=cache[x.shape])
        return cache[x.shape]  # fault: undeclared_alias

    op = define("doubled(Tensor x) -> Tensor", doubled)
    [op(torch.randn(6)) for _ in range(3)]


def a_numpy_buffer_is_returned_twice():
    buffer = np.zeros(6, np.float32)

    def halved(x):
        buffer[:] = x.numpy() / 2
        return torch.from_numpy(buffer)  # fault: undeclared_alias

    op = define("halved(Tensor x) -> Tensor", halved)
    [op(torch.randn(6)) for _ in range(2)]


def one_tensor_as_two_outputs():
    def states(x):
        hidden = cell = torch.zeros_like(x)
        return hidden, cell  # fault: overlap

    define("states(Tensor x) -> (Tensor, Tensor)", states)(torch.randn(4))


def columns_shift_in_place():
    history = torch.randn(6, 9)
    history[:, 1:] = history[:, :-1]  # fault: overlap


def rows_divide_by_their_own_first_column():
    prices = torch.rand(5, 7) + 1
    prices /= prices[:, :1]  # fault: overlap


def a_product_overwrites_its_factor():
    state, transition = torch.randn(2, 16, 16)
    torch.mm(state, transition, out=state)  # fault: overlap


def a_tied_weight_is_updated_twice():
    weights = [torch.randn(4) for _ in range(40)]
    torch._foreach_add_([*weights, weights[7]], 1.0)  # fault: overlap


def a_mask_is_filled_through_expand():
    keep = torch.ones(1, 8).expand(4, 8)  # fault: overlap
    for row, length in enumerate((8, 5, 3, 6)):
        keep[row, length:] = 0


def a_detached_row_of_a_broadcast_is_written():
    starts = torch.zeros(4, requires_grad=True).expand(3, 4)  # fault: overlap
    starts[1].detach().add_(1)


def scatter_into_a_broadcast():
    counts = torch.broadcast_to(torch.zeros(5), (3, 5))  # fault: overlap
    counts.transpose(0, 1)[2, 1].add_(1)


def windows_are_centred_in_place():
    windows = torch.randn(20).unfold(0, 4, 2)  # fault: overlap
    windows -= windows.mean(1, keepdim=True)


def an_average_aliases_its_model():
    weight = nn.Parameter(torch.randn(5))
    average = weight.detach()  # fault: overlap
    with torch.no_grad():
        average.mul_(0.9).add_(weight, alpha=0.1)


def weights_are_clipped_before_backward():
    model = nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 1))
    loss = model(torch.randn(6, 4)).mean()
    for parameter in model.parameters():
        parameter.data.clamp_(-0.01, 0.01)  # fault: saved_tensor_modified
    loss.backward()


def a_second_backward_follows_an_update():
    weight, x = torch.randn(4, requires_grad=True), torch.randn(4, requires_grad=True)
    hidden = weight * x
    hidden.sum().backward(retain_graph=True)
    weight.data -= 0.1 * weight.grad  # fault: saved_tensor_modified
    hidden.square().sum().backward()


def numpy_edits_an_activation():
    probabilities = torch.randn(4, 5, requires_grad=True).softmax(1)
    shown = probabilities.detach().numpy()
    shown[shown < 0.1] = 0  # fault: saved_tensor_modified
    (probabilities * torch.arange(5)).sum().backward()


def a_staging_buffer_is_refilled():
    layer, staging, loss = nn.Linear(3, 1), np.zeros((2, 3), np.float32), 0
    for number in range(3):
        staging[:] = number  # fault: saved_tensor_modified
        loss = loss + layer(torch.from_numpy(staging)).sum()
    loss.backward()


def a_raw_pointer_clears_an_input():
    layer = nn.Linear(8, 1)
    for _ in range(3):
        x = torch.randn(4, 8)
        loss = layer(x).sum()
        ctypes.memset(x.data_ptr(), 0, 16)  # fault: saved_tensor_modified
        loss.backward()


def a_declared_kernel_skips_the_version():
    def clear(x):
        floats_at(x, 2)[:] = [0, 0]  # fault: saved_tensor_modified

    x = torch.randn(4)
    loss = (torch.randn(4, requires_grad=True) * x).sum()
    define("clear(Tensor(a!) x) -> ()", clear)(x)
    loss.backward()


def what_a_function_saved_is_changed():
    class Cube(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.save_for_backward(x)
            return x**3

        @staticmethod
        def backward(ctx, grad):
            return 3 * ctx.saved_tensors[0] ** 2 * grad

    x = torch.randn(4, requires_grad=True)
    y = Cube.apply(x)
    x.data.zero_()  # fault: saved_tensor_modified
    y.sum().backward()


def a_fresh_output_is_overrun():
    def doubled(x):
        out = torch.empty_like(x)
        values = (x * 2).double()
        ctypes.memmove(out.data_ptr(), values.data_ptr(), 8 * len(x))  # fault: out_of_bounds
        return out

    define("doubled(Tensor x) -> Tensor", doubled)(torch.randn(500))


def a_copy_overruns_both_blocks():
    def copy(x, out):
        ctypes.memmove(out.data_ptr(), x.data_ptr(), 4 * len(x) + 4)  # fault: out_of_bounds

    define("copy(Tensor x, Tensor(a!) out) -> ()", copy)(torch.randn(9), torch.zeros(9))


def a_negative_bin_is_counted():
    def histogram(bins, counts):
        for number in bins.tolist():
            floats_at(counts, 1, number)[0] += 1  # fault: out_of_bounds

    op = define("histogram(Tensor bins, Tensor(a!) counts) -> ()", histogram)
    op(torch.tensor([0, 3, -1, 2]), torch.zeros(4))


def a_workspace_is_overrun_and_freed():
    def total(x):
        partial = torch.zeros(3)
        floats_at(partial, 4)[:] = x.view(4, -1).sum(1).tolist()  # fault: out_of_bounds
        return partial.sum()

    define("total(Tensor x) -> Tensor", total)(torch.randn(16))


def strides_are_ignored():
    def clear(x):
        ctypes.memset(x.data_ptr(), 0, 4 * x.numel())  # fault: out_of_bounds

    define("clear(Tensor(a!) x) -> ()", clear)(torch.ones(6, 8)[:, 2])


def a_row_spills_into_the_next():
    def pad_row(row):
        row.as_strided((8,), (1,)).fill_(2)  # fault: out_of_bounds

    define("pad_row(Tensor(a!) row) -> ()", pad_row)(torch.ones(4, 6)[1])


def plain_code_overruns_a_tensor():
    for _ in range(3):
        out = torch.zeros(10)
        ctypes.memset(out.data_ptr(), 1, 44)  # fault: out_of_bounds
        out.sum()


def a_case_is_never_assigned():
    x = torch.tensor([1.0, -2.0, 0.0, 3.0])
    sign = torch.empty_like(x)  # fault: uninitialized_read
    sign[x > 0] = 1
    sign[x < 0] = -1
    sign.dot(x)


def an_accumulator_starts_empty():
    total = torch.Tensor(4, 4)  # fault: uninitialized_read
    total.index_add_(0, torch.tensor([0, 2]), torch.ones(2, 4))


def a_loop_skips_the_first_column():
    table = torch.empty(5, 6)
    for column in range(1, 6):  # fault: uninitialized_read
        table[:, column] = column
    table.sum()


def unwritten_rows_are_sampled():
    replay = torch.empty(32, 4)  # fault: uninitialized_read
    replay[:8] = torch.randn(8, 4)
    replay[torch.tensor([1, 20])].mean()


def a_parameter_is_converted_unwritten():
    layer = nn.Linear(4, 4)
    layer.bias = nn.Parameter(torch.empty(4))  # fault: uninitialized_read
    layer.double()(torch.randn(2, 4).double())


def a_resized_tail_is_read():
    log = torch.ones(4, dtype=torch.bfloat16)
    log.resize_(16)  # fault: uninitialized_read
    log.sum()


def a_kernel_leaves_its_tail():
    def negate(x):
        out = torch.empty_like(x)
        for start in range(0, len(x) - 3, 4):  # fault: uninitialized_read
            floats_at(out, 4, start)[:] = (-x[start : start + 4]).tolist()
        return out

    define("negate(Tensor x) -> Tensor", negate)(torch.randn(10)).sum()


def entropy_of_a_zero():
    p = torch.tensor([0.5, 0.5, 0.0])
    logs = p.log()  # fault: nonfinite
    (p * logs).sum().item()


def a_constant_feature_is_standardised():
    x = torch.cat([torch.randn(8, 2), torch.ones(8, 1)], 1)
    x = (x - x.mean(0)) / x.std(0)  # fault: nonfinite
    (x @ torch.randn(3, 4)).argmax(1)


def where_does_not_shield_the_gradient():
    x = nn.Parameter(torch.tensor([4.0, -1.0]))
    roots = x.sqrt()  # fault: nonfinite
    torch.where(x > 0, roots, 0).sum().backward()
    torch.optim.SGD([x], lr=0.1).step()


def acos_at_its_edge():
    cosine = torch.tensor([0.5, 1.0], requires_grad=True)
    angle = cosine.acos()  # fault: nonfinite
    angle.sum().backward()
    cosine.grad.norm().item()


def a_softmax_overflows():
    weights = (200 * torch.rand(3, 8)).exp()  # fault: nonfinite
    (weights / weights.sum(1, keepdim=True)).tolist()


def a_half_norm_overflows_to_zero():
    x = torch.full((2, 8), 300.0).half()
    variance = x.pow(2)  # fault: nonfinite
    (x * variance.mean(1, keepdim=True).rsqrt()).sum().item()


def a_norm_overflows_and_divides():
    x = torch.full((2, 8), 1e20)
    squares = x * x  # fault: nonfinite
    (x / squares.sum(1, keepdim=True).sqrt()).sum().item()


def every_target_is_ignored():
    targets = torch.full((4,), -100)
    F.cross_entropy(torch.randn(4, 3), targets).item()  # fault: nonfinite


def a_nan_inside_a_custom_operator():
    def deviation(x):
        variance = (x * x).mean() - x.mean() ** 2 - 1
        root = variance.sqrt()  # fault: nonfinite
        return root + 1

    define("deviation(Tensor x) -> Tensor", deviation)(torch.ones(4)).item()


def an_update_divides_by_zero():
    weight, grad = nn.Parameter(torch.ones(3)), torch.tensor([1.0, 0.0, 2.0])
    with torch.no_grad():
        weight.addcdiv_(grad, grad.abs(), value=-0.1)  # fault: nonfinite


def a_half_gradient_reaches_the_weights_through_data():
    weight = nn.Parameter(torch.ones(2).half())
    for _ in range(2):
        hidden = weight * 300  # fault: nonfinite
        hidden.backward(torch.full((2,), 300.0).half())
        weight.data -= 0.001 * weight.grad


def training_diverges():
    weight = nn.Parameter(torch.full((2,), 1e20))
    loss = weight.square().sum()  # fault: nonfinite
    loss.item()


def one_row_of_many_is_nan():
    rows = torch.tensor([[1.0, 2.0], [0.0, 0.0]])
    unit = rows / rows.norm(dim=1, keepdim=True)  # fault: nonfinite
    [(row * 2).argmax().item() for row in unit]


def unwritten_results_become_a_list():
    labels = torch.empty(6, dtype=torch.long)  # fault: uninitialized_read
    labels[:4] = 1
    labels.tolist()


def an_unwritten_mask_selects():
    keep = torch.empty(64, dtype=torch.bool)  # fault: uninitialized_read
    torch.where(keep, 1.0, 0.0)


def data_is_assigned_before_backward():
    weight = nn.Parameter(torch.randn(4))
    loss = (weight * torch.randn(4, requires_grad=True)).sum()
    weight.data = weight.data * 0.5  # fault: saved_tensor_modified
    loss.backward()


def a_written_gradient_divides_by_zero():
    class Abs(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.save_for_backward(x)
            return x.abs()

        @staticmethod
        def backward(ctx, grad):
            (x,) = ctx.saved_tensors
            return grad * x / x.abs()  # fault: nonfinite

    weight = nn.Parameter(torch.zeros(2))
    Abs.apply(weight).sum().backward()
    torch.optim.SGD([weight]).step()
