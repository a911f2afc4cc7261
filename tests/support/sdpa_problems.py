"""Drawn problems for F.scaled_dot_product_attention, solved on the device and in float64."""

import torch
from sdpa_reference import exact_attention, grouped_attention

import gpuops


def problem(queries, keys, dtype=torch.float32, heads=(4, 2), dims=(32, 32), batch=2):
    """Query, key, value and the result's gradient, laid out as transformers has them."""
    shapes = [
        (queries, heads[0], dims[0]),
        (keys, heads[1], dims[0]),
        (keys, heads[1], dims[1]),
        (queries, heads[0], dims[1]),
    ]
    return [torch.randn(batch, *shape).to(dtype).transpose(1, 2) for shape in shapes]


def with_gradients(attend, tensors, convert):
    """The last of `tensors` is the result's gradient."""
    *inputs, gradient = (convert(t) for t in tensors)
    result = attend(*(t.requires_grad_() for t in inputs))
    return [result.detach(), *torch.autograd.grad(result, inputs, gradient)]


def on_device(tensor):
    return tensor.to("vulkan") if isinstance(tensor, torch.Tensor) else tensor


def fused(tensors, convert=on_device, **options):
    options = {name: on_device(value) for name, value in options.items()}
    return with_gradients(lambda *t: grouped_attention(*t, **options), tensors, convert)


def exact(tensors, **options):
    return with_gradients(lambda *t: exact_attention(*t, **options), tensors, torch.Tensor.double)


def kernels_of(call):
    with gpuops.profile() as profile:
        call()
    return [kernel.name for kernel in profile.kernels if kernel.name.startswith("attention")]
