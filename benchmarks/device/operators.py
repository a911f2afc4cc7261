"""Single ATen ops: the host's cost of a small one, and the bandwidth of large ones."""

import statistics
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

import gpuops
from benchmarks.device.timing import Result, Timer
from gpuops._selfcheck.decoding import decoded, drawn_weight
from gpuops._selfcheck.layers import PLAIN

aten = torch.ops.aten
WIDTH = 4096

TAPS = 4


def convolve(x: Tensor, row: Tensor) -> Tensor:
    weight = row.view(-1, 1, TAPS)
    return F.conv1d(x.view(-1, len(weight), 1024), weight, padding=TAPS - 1, groups=len(weight))


def convolution_gradient(which: int, x: Tensor, y: Tensor, row: Tensor) -> Tensor:
    """That of the input, or of the weight."""
    weight = row.view(-1, 1, TAPS)
    upstream, length = y.view(-1, len(weight), 1024), 1024 - (TAPS - 1)
    x = x.flatten()[: y.numel() // 1024 * length].view(-1, len(weight), length)
    settings = [1], [TAPS - 1], [1], False, [0], len(weight), [i == which for i in range(3)]
    return aten.convolution_backward(upstream, x, weight, None, *settings)[which]


def images(x: Tensor, last: bool) -> Tensor:
    """A view as images of 256 channels, which may come last."""
    return x.view(-1, 32, 32, 256).permute(0, 3, 1, 2) if last else x.view(-1, 256, 32, 32)


def channel_norm(groups: int, last: bool, x: Tensor, y: Tensor, row: Tensor) -> Tensor:
    """A batch norm if there are no groups."""
    if groups:
        return F.group_norm(images(x, last), groups, row[:256], row[:256])
    return F.batch_norm(images(x, last), None, None, row[:256], row[:256], training=True)


# Each takes two matrices and a row, and moves so many matrices' worth of bytes.
LARGE: dict[str, tuple[Callable[[Tensor, Tensor, Tensor], Tensor], int]] = {
    "copy": (lambda x, y, row: x.clone(), 2),
    "add": (lambda x, y, row: x + y, 3),
    "multiply by a row": (lambda x, y, row: x * row, 2),
    "silu": (lambda x, y, row: F.silu(x), 2),
    "gelu": (lambda x, y, row: F.gelu(x), 2),
    "chain": (lambda x, y, row: F.silu(x) * y + row, 3),
    "sum": (lambda x, y, row: x.sum(), 1),
    "mean of rows": (lambda x, y, row: x.mean(-1), 1),
    "sum of columns": (lambda x, y, row: x.sum(0), 1),
    "maximum of rows": (lambda x, y, row: x.amax(-1), 1),
    "layer norm": (lambda x, y, row: F.layer_norm(x, [WIDTH], row, row), 2),
    "RMS norm": (lambda x, y, row: F.rms_norm(x, [WIDTH], row), 2),
    "softmax": (lambda x, y, row: x.softmax(-1), 2),
    "softmax backward": (lambda x, y, row: aten._softmax_backward_data(x, y, -1, x.dtype), 3),
    "transpose": (lambda x, y, row: images(x, True).contiguous(), 2),
    "batch norm": (partial(channel_norm, 0, False), 3),
    "batch norm, channels last": (partial(channel_norm, 0, True), 3),
    "group norm": (partial(channel_norm, 32, False), 3),
    "group norm, channels last": (partial(channel_norm, 32, True), 3),
    "conv1d": (lambda x, y, row: convolve(x, row), 2),
    "conv1d backward": (partial(convolution_gradient, 0), 2),
    "conv1d's weights": (partial(convolution_gradient, 1), 2),
}
COMPILED = {"add", "chain", "gelu", "sum", "sum of columns", "layer norm", "RMS norm"}
COMPILED |= {"softmax", "softmax backward"}
# The matrices' worth of bytes that each moves. On CUDA it is several of torch's ops.
FUSED = {
    "rms_norm": 2,
    "rms_norm backward": 3,
    "gated_activation": 3,
    "gated_activation backward": 5,
    "rope": 4,
    "rope backward": 4,
}


def fused(title: str, x: Tensor, y: Tensor, row: Tensor) -> Callable[[], Tensor]:
    name = title.removesuffix(" backward")
    op: Any = PLAIN[name] if x.is_cuda else getattr(gpuops, name)
    inputs, angles = [x, row if name == "rms_norm" else y], []
    if name == "rope":
        inputs = [matrix.view(-1, 128, WIDTH // 128, 128).transpose(1, 2) for matrix in inputs]
        angles = [x[None, :128, :128].cos(), x[None, :128, :128].sin()]
    if name == title:
        return lambda: op(*inputs, *angles)[0]
    leaves = [tensor.detach().requires_grad_() for tensor in inputs]
    results, upstream = op(*leaves, *angles), inputs[::-1] if angles else y.clone()
    return lambda: torch.autograd.grad(results, leaves, upstream, retain_graph=True)[0]


def sample(result: Tensor) -> list[float]:
    return result.flatten()[-256:].float().tolist()


def seconds_of_fifty(op: Callable[[], object], timer: Timer) -> float:
    """For each call, in the median of five runs."""

    def fifty() -> None:
        for _ in range(50):
            op()

    timer.warm_up(fifty)
    return statistics.median(timer.seconds(fifty) for _ in range(5)) / 50


def large(
    name: str, dtype: torch.dtype, matrix_bytes: int, timer: Timer, compiled: bool = False
) -> Result:
    """On matrices of `matrix_bytes` each."""
    block = (torch.randn(129, WIDTH, generator=torch.manual_seed(0)) + 0.1).to(timer.device, dtype)
    copies = matrix_bytes // block[1:].nbytes
    x, y, row = block[1:].repeat(copies, 1), block[:-1].repeat(copies, 1), block[0]

    if name in FUSED:
        op, matrices = fused(name, x, y, row), FUSED[name]
    else:
        function, matrices = LARGE[name]
        op = partial(torch.compile(function) if compiled else function, x, y, row)
    return Result(
        seconds_of_fifty(op, timer), sample(op()), 0.01, traffic_bytes=matrices * x.nbytes
    )


def packed_row(name: str, outputs: int, timer: Timer) -> Result:
    """Times a weight of 4096 columns as a layer of a decoded token has it. Its rows repeat."""
    block, x = drawn_weight(name, 256, 4096, torch.bfloat16), torch.randn(1, 4096).bfloat16()
    fields = [torch.cat([each.to(timer.device)] * (outputs // 256)) for each in block]
    op = partial(
        torch.ops.gpuops._packed_linear, x.to(timer.device), fields, name, 4096, None, True
    )
    exact = (x.double() @ decoded(name, block, 4096).t()).repeat(1, outputs // 256)
    assert (op().cpu() - exact).norm() < 2**-8 * exact.norm(), "the result is wrong"
    return Result(
        seconds_of_fifty(op, timer), [], 0, traffic_bytes=sum(each.nbytes for each in fields)
    )


def small(timer: Timer) -> Result:
    """The host's time for `x + x` of 64 elements: the median of 21 runs of 500 calls."""
    x = torch.arange(64.0, device=timer.device)

    def issue() -> None:
        for _ in range(500):
            x + x

    seconds = statistics.median(timer.seconds(issue, until_done=False) for _ in range(21)) / 500
    return Result(seconds, sample(x + x), 0)
