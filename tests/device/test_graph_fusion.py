"""The small kernels that a graph joins."""

import pytest
import torch
from graphs import replayed_dispatches
from placement import FLOATS

import gpuops

rotate = torch.ops.gpuops._rotate_rows


def sum_norm_rotation(a, b, weight):
    total = a + b
    normalized = gpuops.rms_norm(total, weight)
    return total, normalized, rotate(normalized, 64)


def gate_rotation(a, b, weight):
    product = gpuops.gated_activation(a, b)
    return product, rotate(product, 64)


def random(dtype, rows, width):
    return [torch.randn(shape).to("vulkan", dtype) for shape in [(rows, width)] * 2 + [width]]


@pytest.mark.parametrize("work", [sum_norm_rotation, gate_rotation])
@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize(("rows", "width"), [(1, 2048), (3, 128), (37, 576)])
def test_a_chain_is_one_dispatch(work, dtype, rows, width):
    assert replayed_dispatches(work, *random(dtype, rows, width)) == 1


@pytest.mark.parametrize(
    "work",
    [
        lambda a, b, w: [gpuops.rms_norm(torch.add(a, b, alpha=2), w)],
        lambda a, b, w: [gpuops.rms_norm(a - b, w)],
        lambda a, b, w: [gpuops.rms_norm(a + b[0], w)],
        lambda a, b, w: [total := a + b, gpuops.rms_norm(total[:2], w)],
        lambda a, b, w: [total := a + b, gpuops.rms_norm(total, total[1])],
        lambda a, b, w: [a + b, gpuops.rms_norm(b, w)],
        lambda a, b, w: [y := gpuops.rms_norm(a, w), rotate(y[:2], 64)],
        lambda a, b, w: [rotate(gpuops.rms_norm(a, w).view(-1), 256)],
        lambda a, b, w: [rotate(gpuops.gated_activation(a, b).view(-1), 256)],
    ],
)
def test_what_only_resembles_a_chain_stays_apart(work):
    assert replayed_dispatches(work, *random(torch.bfloat16, 4, 64)) == 2


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize(
    ("work", "dispatches"),
    [
        # The middle results die in the capture.
        (lambda a, b, w: [rotate(gpuops.rms_norm(a + b, w), 64)], 1),
        (lambda a, b, w: [rotate(gpuops.gated_activation(a, b), 64)], 1),
        # They die only after another op has read them.
        (lambda a, b, w: [rotate(y := gpuops.rms_norm(a + b, w), 64), y.sin()], 2),
        (lambda a, b, w: [rotate(y := gpuops.gated_activation(a, b), 64), y[1:].sin()], 2),
        # Unrelated work lies between the links.
        (
            lambda a, b, w: [
                t := a + b,
                a.sin(),
                y := gpuops.rms_norm(t, w),
                b.cos(),
                rotate(y, 64),
            ],
            3,
        ),
        # Work between them changes what the second reads.
        (lambda a, b, w: [t := a + b, v := w.sin(), gpuops.rms_norm(t, v)], 3),
        (lambda a, b, w: [t := (a + b).sin_(), gpuops.rms_norm(t, w)], 3),
    ],
)
def test_joins_follow_the_data(work, dispatches, dtype):
    assert replayed_dispatches(work, *random(dtype, 3, 128)) == dispatches


@pytest.mark.parametrize("seed", range(4))
def test_results_may_take_the_memory_of_earlier_inputs(seed, tune):
    rows = torch.randint(1, 40, (12,), generator=torch.manual_seed(seed)).tolist()

    def work(x, _, weight):
        results = []
        for count in rows:
            a, spacer, b = x[:count] * 2, x[: count // 2 + 1] * 3, x[:count].sin()
            del spacer
            total = a.add_(b) if count % 2 else a + b
            del a, b
            normalized = gpuops.rms_norm(total, weight)
            results.append(x[:count].cos())  # may overwrite what the sum reads
            results.append(rotate(gpuops.rms_norm(normalized + total, weight), 256))
        return results

    tensors = random(torch.float32, 40, 512)
    joined = replayed_dispatches(work, *tensors)
    tune({"graph.fuse": 0})
    assert replayed_dispatches(work, *tensors) - joined >= 2 * len(rows)
