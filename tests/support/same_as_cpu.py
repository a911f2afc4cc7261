"""Runs one call on the `vulkan` device and on the CPU, and compares the two."""

from functools import partial

import torch
from hypothesis import strategies as st
from torch.utils._pytree import tree_leaves, tree_map_only

from gpuops._selfcheck.layers import results_and_gradients

DTYPES = [
    *(torch.float32, torch.float16, torch.bfloat16),
    *(torch.bool, torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64),
]
ONE_OF_EACH_SIZE = [torch.uint8, torch.bfloat16, torch.float32, torch.int64]


def small_integers(*shape, dtype=torch.float32, most=4):
    """Their sums are exact in any order."""
    least = 0 if dtype in (torch.bool, torch.uint8) else -most
    return torch.randint(least, 2 if dtype == torch.bool else most + 1, shape).to(dtype)


def copy_on(device, tensor):
    """With the same strides and offset."""
    whole = torch.empty(0, dtype=tensor.dtype).set_(tensor.untyped_storage())
    copy = whole.to(device, copy=True)
    return copy.as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())


def whole_storage(tensor):
    count = tensor.untyped_storage().nbytes() // tensor.element_size()
    return tensor.as_strided([count], [1], 0)


def assert_same(call, *arguments, rtol=0.0, atol=0.0):
    """Compares the results, and all that the arguments' storages hold afterwards."""
    outcomes = []
    for device in ("vulkan", "cpu"):
        own = tree_map_only(torch.Tensor, lambda t, device=device: copy_on(device, t), arguments)
        results = tree_leaves(call(*own))
        assert {result.device.type for result in results} == {device}
        storages = [whole_storage(t) for t in tree_leaves(own) if isinstance(t, torch.Tensor)]
        outcomes.append([tensor.cpu() for tensor in results + storages])
    torch.testing.assert_close(*outcomes, rtol=rtol, atol=atol, equal_nan=True)


def assert_near_float64(function, tensors):
    """The result and all gradients are float64's, rounded once. Returns the device's."""
    # With some strides on a dimension of size 1, the CPU's batch norm has a wrong gradient.
    widen = partial(torch.Tensor.to, dtype=torch.float64, memory_format=torch.contiguous_format)
    found, expected = (
        results_and_gradients(function, [*map(move, tensors)], len(tensors))
        for move in (partial(copy_on, "vulkan"), widen)
    )
    for ours, exact, given in zip(found, expected, [tensors[0], *tensors], strict=True):
        assert (ours.dtype, ours.shape) == (given.dtype, exact.shape)
        rounding = torch.finfo(ours.dtype).eps / 2 * exact.abs()
        allowed = rounding + 3e-6 * exact.abs().max().clamp(min=10)
        assert ((ours.cpu().double() - exact).abs() <= allowed).all()
    return found


def channels_last(tensor):
    formats = {4: torch.channels_last, 5: torch.channels_last_3d}
    return tensor.contiguous(memory_format=formats.get(tensor.dim(), torch.contiguous_format))


LAYOUTS = {"contiguous": torch.Tensor.contiguous, "channels last": channels_last}


def shapes(most_dims=5, most_size=5, least_size=1):
    return st.lists(st.integers(least_size, most_size), min_size=1, max_size=most_dims)


def laid_out(draw, values):
    """The values in a permuted tensor that may have gaps and an offset."""
    order = draw(st.permutations(range(values.dim())))
    permuted = values.permute(order)
    steps = [draw(st.sampled_from([1, 1, 2])) for _ in order]
    starts = [draw(st.sampled_from([0, 0, 1])) for _ in order]
    parts = [slice(a, a + n * s, s) for a, n, s in zip(starts, permuted.shape, steps, strict=True)]
    view = small_integers(*(part.stop for part in parts), dtype=values.dtype)[tuple(parts)]
    return view.copy_(permuted).permute([order.index(d) for d in range(values.dim())])
