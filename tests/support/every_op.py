"""One call of each op with its float64 check, for the tests that must hold for all of them."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import int4_reference
import torch
from attention_reference import assert_attention, attention_reference
from int8_reference import assert_linear, check_computed_scales, check_packed, codes_of
from layer_reference import assert_rounded, layer_reference, layer_results
from linear_reference import assert_gradients, head, linear_reference
from loss_reference import assert_gradient, assert_loss, problem, reference
from placement import host, same_bits
from score_reference import assert_scores, distillation_reference, scores_reference

import gpuops

PACKED_FIELDS = gpuops.PackedInt8._fields[:4]


@dataclass
class Case:
    inputs: dict[str, torch.Tensor]  # under the names that the op's errors use
    call: Callable  # takes those by name, and returns all that the op made or wrote
    check: Callable  # takes what `call` returned
    written: tuple[str, ...] = ()

    def placed(self, place):
        return {name: place(tensor) for name, tensor in self.inputs.items()}

    def run(self, place, **replaced):
        results = self.call(**self.placed(place) | replaced)
        self.check(*results)
        return results


def loss(rows=9, width=50, *, single_pass):
    values, target = problem((rows, width))
    weight = torch.rand(width) + 0.5
    expected = reference(values, target, weight, label_smoothing=0.1)

    def call(logits, target, weight):
        if single_pass:
            return gpuops.fused_cross_entropy_(logits, target, weight, label_smoothing=0.1), logits
        leaf = logits.detach().requires_grad_()
        loss = gpuops.fused_cross_entropy(leaf, target, weight, label_smoothing=0.1)
        return loss, *torch.autograd.grad(loss, leaf)

    def check(loss, gradient):
        assert_loss(loss, expected)
        assert_gradient(gradient, expected)

    inputs = {"logits": values, "target": target, "weight": weight}
    return Case(inputs, call, check, ("logits",) if single_pass else ())


def soft_loss(rows=9, width=50):
    values, target = torch.randn(rows, width), torch.rand(rows, width)
    leaves = [each.double().requires_grad_() for each in (values, target)]
    exact = torch.nn.functional.cross_entropy(*leaves)
    expected = [each.float() for each in (exact.detach(), *torch.autograd.grad(exact, leaves))]

    def call(logits, target):
        leaves = [each.detach().requires_grad_() for each in (logits, target)]
        loss = gpuops.fused_cross_entropy(*leaves)
        return loss, *torch.autograd.grad(loss, leaves)

    def check(*results):
        torch.testing.assert_close(list(map(host, results)), expected, rtol=1e-5, atol=1e-5)

    return Case({"logits": values, "target": target}, call, check)


def linear_loss(rows=9, width=50):
    given = head((rows,), 16, width)
    expected, exact, terms = linear_reference(given)

    def call(input, linear_weight, linear_bias, target):
        x, w, b = leaves = [
            t.detach().requires_grad_() for t in (input, linear_weight, linear_bias)
        ]
        loss = gpuops.linear_cross_entropy(x, w, target, linear_bias=b, chunk_rows=256)
        return loss, *torch.autograd.grad(loss, leaves)

    def check(loss, *gradients):
        assert_loss(loss, expected)
        assert_gradients(gradients, exact, terms, torch.float32)

    names = "input", "linear_weight", "linear_bias", "target"
    return Case(dict(zip(names, (*given.tensors, given.target), strict=True)), call, check)


def log_probs(rows=9, width=50):
    given = head((rows,), 16, width)
    expected, exact, terms = scores_reference(given)

    def call(input, linear_weight, linear_bias, target):
        x, w, b = leaves = [
            t.detach().requires_grad_() for t in (input, linear_weight, linear_bias)
        ]
        scores = gpuops.linear_log_probs(x, w, target, linear_bias=b, chunk_rows=256)
        total = (scores.log_probs + scores.entropy).sum()
        return *vars(scores).values(), *torch.autograd.grad(total, leaves)

    def check(*results):
        assert_scores(gpuops.TokenScores(*results[:5]), expected)
        assert_gradients(results[5:], exact, terms, torch.float32)

    names = "input", "linear_weight", "linear_bias", "target"
    return Case(dict(zip(names, (*given.tensors, given.target), strict=True)), call, check)


def distillation(rows=9, width=50):
    tensors = [t for _ in range(2) for t in head((rows,), 16, width).tensors[:2]]
    expected, exact, terms = distillation_reference(*tensors, beta=0.5)

    def call(input, linear_weight, **teacher):
        leaves = [t.detach().requires_grad_() for t in (input, linear_weight)]
        loss = gpuops.linear_distillation_loss(*leaves, **teacher, beta=0.5, chunk_rows=256)
        return loss, *torch.autograd.grad(loss, leaves)

    def check(loss, *gradients):
        torch.testing.assert_close(host(loss), expected)
        assert_gradients(gradients, exact, terms, torch.float32)

    names = "input", "linear_weight", "teacher_input", "teacher_weight"
    return Case(dict(zip(names, tensors, strict=True)), call, check)


def cache_update(rows=9, width=50):
    before, value = torch.randn(2, rows + 3, 1, width), torch.randn(2, rows, 1, width)
    expected = before.clone()
    expected[0, 3:], expected[1, 1:-2] = value

    def call(cache, value, input_pos):
        gpuops.kv_cache_update(cache, value, input_pos)
        return (cache,)

    def check(cache):
        assert same_bits(cache, expected)

    inputs = {"cache": before, "value": value, "input_pos": torch.tensor([3, 1])}
    return Case(inputs, call, check, ("cache",))


def int8_cache_update(rows=9, width=50):
    value = torch.randn(1, rows, 2, width)

    def call(cache, value, scales):
        gpuops.kv_cache_update(cache, value, 1, scales=scales)
        return cache, scales

    def check(cache, scales):
        cache, scales = host(cache), host(scales).double()
        assert not cache[:, 0].any() and not scales[:, 0].any()
        exact = value.double().abs().amax(-1) / 127
        torch.testing.assert_close(scales[:, 1:], exact, rtol=2e-7, atol=0)
        assert ((cache[:, 1:] - value / scales[:, 1:, :, None]).abs() <= 0.5001).all()

    cache = torch.zeros(1, rows + 1, 2, width, dtype=torch.int8)
    inputs = {"cache": cache, "value": value, "scales": torch.zeros(1, rows + 1, 2)}
    return Case(inputs, call, check, ("cache", "scales"))


def attention(rows=9, width=50):
    """`rows` sequences each add a token to `width` / 16 others."""
    start = width // 16
    query = torch.randn(rows, 1, 4, 16)
    k, v = torch.randn(2, rows, start + 1, 2, 16).unbind()
    expected = attention_reference(query, k, v, start)

    def call(query, k_cache, v_cache, key, value):
        result = gpuops.cached_attention(query, k_cache, v_cache, start, key=key, value=value)
        return result, k_cache, v_cache

    def check(result, k_cache, v_cache):
        assert_attention(result, expected)
        assert same_bits(k_cache, k) and same_bits(v_cache, v)

    k_cache, v_cache = (t.index_fill(1, torch.tensor(start), torch.nan) for t in (k, v))
    inputs = {"query": query, "k_cache": k_cache, "v_cache": v_cache}
    inputs |= {"key": k[:, start:].clone(), "value": v[:, start:].clone()}
    return Case(inputs, call, check, ("k_cache", "v_cache"))


def quantize(rows=9, width=50):
    x = torch.randn(rows, width)

    def check(*fields):
        check_packed(gpuops.PackedInt8(*fields, width), x)
        check_computed_scales(gpuops.PackedInt8(*fields, width), x, symmetric=False)

    return Case({"x": x}, lambda x: gpuops.quantize_pack_int8(x)[:4], check)


def dequantize(rows=9, width=50):
    packed = gpuops.quantize_pack_int8(torch.randn(rows, width))
    expected = codes_of(packed) * packed.scale[:, None] + packed.offset[:, None]

    def call(**fields):
        return (gpuops.dequantize_int8(gpuops.PackedInt8(**fields, columns=width)),)

    def check(result):
        torch.testing.assert_close(host(result).double(), expected, rtol=2e-7, atol=1e-6)

    return Case(dict(zip(PACKED_FIELDS, packed, strict=False)), call, check)


def int8_linear(rows=9, width=50):
    x, bias = torch.randn(rows, width), torch.randn(20)
    packed_x, weight = (gpuops.quantize_pack_int8(t) for t in (x, torch.randn(20, width)))

    def call(x, bias, **fields):
        return (gpuops.int8_linear(x, gpuops.PackedInt8(**fields, columns=width), bias),)

    inputs = {"x": x, "bias": bias} | dict(zip(PACKED_FIELDS, weight, strict=False))
    return Case(inputs, call, lambda result: assert_linear(result, packed_x, weight, bias))


def quantize_int4(rows=9, width=50):
    weight = torch.randn(rows, width)

    def check(*fields):
        int4_reference.check_packed(gpuops.PackedInt4(*fields, width), weight)

    return Case({"weight": weight}, lambda weight: gpuops.quantize_pack_int4(weight)[:2], check)


def dequantize_int4(rows=9, width=50):
    packed = gpuops.quantize_pack_int4(torch.randn(rows, width))

    def call(data, scale):
        return (gpuops.dequantize_int4(gpuops.PackedInt4(data, scale, width)),)

    def check(result):
        assert torch.equal(host(result).double(), int4_reference.documented_weight(*packed))

    return Case({"data": packed.data, "scale": packed.scale}, call, check)


def int4_linear(rows=9, width=50):
    x, bias = torch.randn(rows, width), torch.randn(20)
    weight = gpuops.quantize_pack_int4(torch.randn(20, width))

    def call(x, bias, data, scale):
        return (gpuops.int4_linear(x, gpuops.PackedInt4(data, scale, width), bias),)

    def check(result):
        int4_reference.assert_product(
            result, x, int4_reference.documented_weight(*weight).t(), bias
        )

    return Case({"x": x, "bias": bias, "data": weight.data, "scale": weight.scale}, call, check)


def layer(name, inputs):
    expected = layer_reference(name, inputs.values())

    def call(**given):
        return layer_results(name, [given[key] for key in inputs])

    return Case(inputs, call, lambda *results: assert_rounded(results, expected))


def rms_norm(rows=9, width=50):
    return layer("rms_norm", {"x": torch.randn(rows, width), "weight": torch.randn(width)})


def gated_activation(rows=9, width=50):
    return layer("gated_activation", {name: torch.randn(rows, width) for name in ("gate", "up")})


def rope(rows=9, width=50):
    heads = {name: torch.randn(1, 2, rows, width) for name in "qk"}
    return layer("rope", heads | {name: torch.randn(1, rows, width) for name in ("cos", "sin")})


def round_trip(rows=9, width=50):
    values = torch.randn(rows, width)

    def check(result):
        assert same_bits(result, values)

    return Case(
        {"tensor": values}, lambda tensor: (gpuops.to_host(gpuops.resident(tensor)),), check
    )


# Each takes a number of rows and a width, and makes a Case.
OPS = {
    "fused_cross_entropy": partial(loss, single_pass=False),
    "fused_cross_entropy_": partial(loss, single_pass=True),
    "fused_cross_entropy with probabilities": soft_loss,
    "linear_cross_entropy": linear_loss,
    "linear_log_probs": log_probs,
    "linear_distillation_loss": distillation,
    "kv_cache_update": cache_update,
    "kv_cache_update with scales": int8_cache_update,
    "cached_attention": attention,
    "quantize_pack_int8": quantize,
    "dequantize_int8": dequantize,
    "int8_linear": int8_linear,
    "quantize_pack_int4": quantize_int4,
    "dequantize_int4": dequantize_int4,
    "int4_linear": int4_linear,
    "rms_norm": rms_norm,
    "gated_activation": gated_activation,
    "rope": rope,
    "resident": round_trip,
}


def every_case(*size):
    return [make(*size) for make in OPS.values()]
