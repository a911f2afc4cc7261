"""The ops' schemas, fake kernels and gradients, under torch's opcheck."""

import pytest
import torch
from loss_reference import problem

import gpuops

pytestmark = pytest.mark.filterwarnings("ignore:.*torch's own copy")

OPTIONS = {"label_smoothing": 0.1, "z_loss": 1e-3, "softcap": 8.0, "logit_scale": 0.5}


def opcheck_cases(device):
    ops = torch.ops.gpuops
    logits, target = (t.to(device) for t in problem((2, 3, 20)))
    cache, value = torch.zeros(2, 6, 2, 4, device=device), torch.randn(2, 3, 2, 4, device=device)
    starts = torch.tensor([0, 2], device=device)
    leaf, weight = logits.clone().requires_grad_(), torch.rand(20, device=device)
    square = torch.randn(20, 20, device=device, requires_grad=True)
    codes, scales = cache.to(torch.int8), cache[..., 0].clone()
    heads = value.transpose(1, 2).detach().requires_grad_()
    fresh = {"key": -value, "value": value + 1}
    packed, bias = gpuops.quantize_pack_int8(square), weight.clone().requires_grad_()
    nibbles = gpuops.quantize_pack_int4(square)
    return {
        "loss": (ops.fused_cross_entropy.default, (leaf, target, weight), OPTIONS),
        "row losses": (ops.fused_cross_entropy.default, (leaf, target), {"reduction": "none"}),
        "single pass": (ops.fused_cross_entropy_.default, (logits, target), {"grad_scale": 2.0}),
        "images": (
            ops.fused_cross_entropy.default,
            (leaf, target.new_ones(2, 20)),
            {"class_dim": 1},
        ),
        "probabilities": (
            ops.fused_cross_entropy.default,
            (leaf, leaf.detach().exp().requires_grad_()),
            {"class_dim": 2},
        ),
        "soft single pass": (
            ops.fused_cross_entropy_.default,
            (logits, logits.exp()),
            {"class_dim": 1},
        ),
        "c4": (ops.quantize_pack_int8.default, (value[0],), {"layout": "c4", "columns": 11}),
        "linear": (ops.linear_cross_entropy.default, (leaf, square, target), OPTIONS),
        "cache": (ops.kv_cache_update.default, (cache, value, 1), {}),
        "cache by tensor": (ops.kv_cache_update.tensor, (cache, value, starts), {"ring": True}),
        "caches": (ops.kv_cache_update.list, ([cache, cache + 1], [value, -value], 1), {}),
        "caches by tensor": (ops.kv_cache_update.list_tensor, ([cache], [value], starts), {}),
        "int8 cache": (ops.kv_cache_update.default, (codes, value, 1), {"scales": scales}),
        "int8 caches": (ops.kv_cache_update.list, ([codes], [value], 1), {"scales": [scales]}),
        "attention": (ops.cached_attention.default, (value, cache, cache + 1, 1), {"window": 2}),
        "writing attention": (
            ops.cached_attention.tensor,
            (value, cache, cache + 1, starts),
            fresh,
        ),
        "quantize": (ops.quantize_pack_int8.default, (leaf,), {"coop_m": 4}),
        "given scale": (ops.quantize_pack_int8.default, (logits, weight[:6], weight[:1]), {}),
        "dequantize": (ops.dequantize_int8.default, tuple(gpuops.quantize_pack_int8(logits)), {}),
        "int8 linear": (ops.int8_linear.default, (leaf, *packed, bias), {}),
        "packed linear": (ops.int8_linear.packed, (*packed, *packed, bias), {}),
        "quantize int4": (ops.quantize_pack_int4.default, (square,), {"group_size": 16}),
        "dequantize int4": (ops.dequantize_int4.default, tuple(nibbles), {}),
        "int4 linear": (ops.int4_linear.default, (leaf, *nibbles, bias), {}),
        "log probs": (ops.linear_log_probs.default, (leaf, square, target), {"softcap": 8.0}),
        "distillation": (
            ops.linear_distillation_loss.default,
            (leaf, square, logits + 1, -square.detach()),
            {"beta": 0.5, "mask": target >= 0},
        ),
        "rms norm": (ops.rms_norm.default, (leaf, bias), {"weight_offset": 1.0}),
        "gated": (ops.gated_activation.default, (leaf, logits, "gelu_tanh"), {}),
        "rope": (ops.rope.default, (heads, heads[:, :1], logits[..., :4], -logits[..., :4]), {}),
        "sinks": (ops.cached_attention.default, (value, cache, cache, 1), {"sinks": weight[:2]}),
        "pages": (
            ops.cached_attention.tensor,
            (value, cache, cache + 1, starts),
            fresh | {"block_table": starts.new_tensor([[1], [0]])},
        ),
        "delta rule": (
            ops.gated_delta_rule.default,
            (
                value.clone().requires_grad_(),
                value,
                -value,
                -logits[..., :2].abs(),
                logits[..., :2],
            ),
            {"initial_state": cache.new_ones(2, 2, 4, 4).requires_grad_(), "normalize_qk": True},
        ),
        "resident": (ops.resident.default, (leaf,), {}),
    }


@pytest.mark.parametrize("name", list(opcheck_cases("meta")))
def test_opcheck(device, name):
    results = torch.library.opcheck(*opcheck_cases(device)[name])
    assert set(results.values()) == {"SUCCESS"}
