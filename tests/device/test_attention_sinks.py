"""Attention with sinks in training, against float64 on the CPU."""

import copy
from functools import partial

import every_model
import pytest
import torch
from torch.testing import assert_close

import gpuops
from gpuops._selfcheck.attention import attention_weights, causal, grouped
from gpuops._selfcheck.layers import results_and_gradients
from gpuops.hf import optimize


def fused(q, k, v, sinks, mask):
    return torch.ops.gpuops._attention_with_sinks([q, k, v, sinks], mask, False, 0.2)[0]


def exact(q, k, v, sinks, mask):
    bias = 0 if mask is None else mask
    return grouped(attention_weights(q, k, bias, 0.2, sinks=sinks), v).transpose(1, 2)


def sinks_gradient_from(result, q, k, v, sinks, mask):
    """Its sum cancels, so it depends on how the result was rounded."""

    def rescaled(sinks):
        kept = exact(q, k, torch.ones_like(v), sinks, mask)
        return result.detach().cpu() * (kept + 1e-300).log()

    return results_and_gradients(rescaled, [sinks], 1)[1]


def masks(name, queries, dtype):
    """Padding hides all of the first queries' keys."""
    if name == "none":
        return None
    mask = causal(queries, 150).expand(2, 1, -1, -1).clone()
    mask[1, ..., : 150 - queries + 70] = -torch.inf
    return (mask.clamp(min=torch.finfo(dtype).min) if name == "lowest" else mask).to(dtype)


@pytest.mark.parametrize("extensions", [0, 1, 2])
@pytest.mark.parametrize("mask", ["none", "infinite", "lowest"])
@pytest.mark.parametrize("queries", [1, 130])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_the_result_and_all_gradients(tune, extensions, mask, queries, dtype):
    tune({"attention.extensions": extensions})
    shapes = (2, 4, queries, 32), (2, 2, 150, 32), (2, 2, 150, 24)
    tensors = [torch.randn(shape).to(dtype) for shape in shapes]
    # The last outweighs every key by more than float32 can hold.
    tensors += [torch.tensor([-30.0, 1.0, 5.0, 200.0]).to(dtype), masks(mask, queries, dtype)]
    on_device, wide = (
        [each if each is None else each.to(to) for each in tensors]
        for to in ("vulkan", torch.float64)
    )
    found, expected = (
        results_and_gradients(fused, on_device, 4),
        results_and_gradients(exact, wide, 4),
    )
    if dtype == torch.bfloat16:
        expected[-1] = sinks_gradient_from(found[0], *wide)
    for ours, theirs in zip(found, expected, strict=True):
        allowed = 2 * max(torch.finfo(dtype).eps, 4e-6) * float(theirs.detach().abs().max())
        assert_close(ours.cpu().double(), theirs, rtol=0, atol=allowed)


def test_memory_is_linear_in_the_sequence():
    peaks = []
    for length in 512, 1024:
        tensors = [torch.randn(1, 2, length, 32, device="vulkan") for _ in "qkv"]
        torch.vulkan.reset_peak_memory_stats()
        before = torch.vulkan.memory_allocated()
        results_and_gradients(fused, [*tensors, torch.ones(2, device="vulkan"), None], 4)
        peaks.append(torch.vulkan.max_memory_allocated() - before)
    assert peaks[1] <= 2.1 * peaks[0]


def test_it_compiles():
    tensors = [torch.randn(1, 2, 9, 32, device="vulkan") for _ in "qkv"]
    tensors += [torch.ones(2, device="vulkan"), None]
    compiled = torch.compile(fused, backend="aot_eager", fullgraph=True, dynamic=True)
    found, expected = (results_and_gradients(each, tensors, 4) for each in (compiled, fused))
    assert_close(found, expected, rtol=0, atol=0)


def kernels_of(call):
    with gpuops.profile() as profile:
        output = call()
    return output, {each.name.removesuffix("_bfloat16") for each in profile.kernels}


def test_gpt_oss_takes_the_kernel_unless_its_weights_are_wanted():
    reference, ids = every_model.tiny_model("gpt_oss"), torch.arange(2, 14).view(2, 6)
    model = optimize(copy.deepcopy(reference)).to("vulkan")
    call = partial(model, ids.to("vulkan"))
    weights = call(output_attentions=True).attentions
    assert_close(weights, reference(ids, output_attentions=True).attentions, check_device=False)
    assert "attention_tiles" in kernels_of(call)[1]
    with torch.autocast("vulkan", torch.float16):
        assert any(name.startswith("attention_tiles") for name in kernels_of(call)[1])

    seen = []
    model.model.layers[0].self_attn.register_forward_hook(lambda *given: seen.append(given[2][1]))
    call()
    assert_close(seen[0], weights[0])
