"""Attention over a cache, and scaled_dot_product_attention with its gradients."""

from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

import gpuops
from gpuops._selfcheck.case import BF16, F16, F32, FLOATS, Example, Op, Shape
from gpuops._selfcheck.comparison import Comparison

HEADS = 2


def grouped(left: Tensor, right: Tensor) -> Tensor:
    """The product of `[batch, heads, ...]` tensors, where `left` has several for each head."""
    stacked = left.unflatten(1, (right.size(1), -1)).flatten(2, 3)
    return (stacked @ right).view(len(stacked), *left.shape[1:3], right.size(3))


def attention_weights(
    query: Tensor,
    key: Tensor,
    bias: Any,
    scale: float | None = None,
    softcap: float | None = None,
    sinks: Tensor | None = None,
) -> Tensor:
    """Of `[batch, heads, rows, dim]` tensors. A query that sees no key gets zeros."""
    scores = grouped(query, key.mT) * (query.size(3) ** -0.5 if scale is None else scale)
    scores = (softcap * torch.tanh(scores / softcap) if softcap else scores) + bias
    if sinks is not None:
        column = sinks.to(scores)[:, None, None].expand(*scores.shape[:3], 1)
        return torch.cat([scores, column], 3).softmax(3)[..., :-1]
    blind = scores.isneginf().all(-1, keepdim=True)
    return scores.masked_fill(blind, 0).softmax(-1) * ~blind


def causal(queries: int, keys: int) -> Tensor:
    return torch.full((queries, keys), -torch.inf).triu(keys - queries + 1)


def noise_of(dtype: torch.dtype) -> float:
    """Matrix kernels round the weights to the query's type."""
    return 1e-5 + (dtype != F32) * torch.finfo(dtype).eps


def cached(
    shape: Shape,
    dtype: torch.dtype = F32,
    dim: int = 16,
    tokens: int = 1,
    cache: str = "float",
    group: int = 2,
    softcap: float | None = None,
    holes: bool = False,
    sinks: bool = False,
) -> Example:
    """`shape` is the sequences and their keys. All but an int8 cache are given the new tokens."""
    (batch, keys), start = shape, shape[1] - tokens
    # Every type holds these exactly. Values keep a sign in each column, so that sums do not cancel.
    codes = 25 * torch.randn(2, batch, keys, HEADS, dim)
    codes[1] += 64 * torch.randn(dim).sign()
    codes, scales = codes.clamp(-127, 127).char(), 2.0 ** torch.randint(-5, -3, codes.shape[:-1])
    floats = (codes * scales[..., None]).to(dtype)
    if cache == "int8":
        names, pairs = ["k_cache", "v_cache", "k_scales", "v_scales"], [*codes, *scales]
    else:
        before = floats.index_fill(2, torch.arange(start, keys), torch.nan)
        names, pairs = ["k_cache", "v_cache", "key", "value"], [*before, *floats[:, :, start:]]
    inputs = {"query": torch.randn(batch, tokens, HEADS * group, dim).to(dtype)}
    inputs |= {name: tensor.clone() for name, tensor in zip(names, pairs, strict=True)}
    shown = (torch.rand(batch, keys) < 0.7) | (torch.arange(keys) == 0) | (not holes)
    inputs |= {"key_mask": shown} if holes else {}
    inputs |= {"sinks": (4 * torch.randn(HEADS * group)).to(dtype)} if sinks else {}

    def call(query: Tensor, k_cache: Tensor, v_cache: Tensor, **rest: Any) -> list[Tensor]:
        if cache != "texture":
            result = gpuops.cached_attention(
                query, k_cache, v_cache, start, softcap=softcap, **rest
            )
            return [result, k_cache, v_cache]
        store = gpuops.nn.KVCache(*k_cache.shape, dtype=dtype, device=query.device, storage=cache)
        store.update(k_cache[:, :start], v_cache[:, :start])
        return [store.attend(query, rest["key"], rest["value"]), store.k_cache, store.v_cache]

    def compare(result: Tensor, *caches: Tensor) -> list[Comparison]:
        q, k, v = (each.double().transpose(1, 2) for each in (inputs["query"], *floats))
        bias = causal(tokens, keys) + shown.double().log()[:, None, None]
        weights, stored = (
            attention_weights(q, k, bias, None, softcap, inputs.get("sinks")),
            codes if cache == "int8" else floats,
        )
        exact, terms = (grouped(weights, values).transpose(1, 2) for values in (v, v.abs()))
        noise = noise_of(F32 if cache == "texture" and tokens == 1 else dtype) * terms
        found = [Comparison("a cache", *pair) for pair in zip(caches, stored, strict=True)]
        return [Comparison("the result", result, exact, noise), *found]

    return Example(inputs, call, compare, ("k_cache", "v_cache"))


def paged(shape: Shape, dtype: torch.dtype = F32, dim: int = 16, tokens: int = 1) -> Example:
    """A float cache's example, in shuffled blocks of 16."""
    batch, keys = shape[0], -(-shape[1] // 16) * 16
    whole = cached((batch, keys), dtype, dim, tokens, group=4)
    table = torch.randperm(batch * keys // 16).view(batch, -1)
    inputs = whole.inputs | {"block_table": table.int(), "input_pos": torch.tensor(keys - tokens)}
    for name in "k_cache", "v_cache":
        inputs[name] = inputs[name].view(-1, 16, HEADS, dim)[table.flatten().argsort()]

    def call(k_cache: Tensor, v_cache: Tensor, **rest: Any) -> list[Tensor]:
        return [gpuops.cached_attention(k_cache=k_cache, v_cache=v_cache, **rest), k_cache, v_cache]

    def compare(result: Tensor, *caches: Tensor) -> list[Comparison]:
        return whole.compare(result, *(each[table].flatten(1, 2) for each in caches))

    return Example(inputs, call, compare, ("k_cache", "v_cache"))


def dense(
    shape: tuple[int, int, int],
    dtype: torch.dtype,
    dim: int,
    biased: bool = False,
    dropout: float = 0,
    sinks: bool = False,
) -> Example:
    """`shape` is the sequences, their queries and their keys."""
    (batch, queries, keys), training = shape, shape[1] > 1
    # Some keep a sign in each column, so that sums do not cancel.
    query, key, value, upstream = (
        (torch.randn(batch, heads, length, dim) + offset * torch.randn(dim).sign()).to(dtype)
        for heads, length, offset in [(8, queries, 0), (2, keys, 0), (2, keys, 1), (8, queries, 1)]
    )
    bias = (torch.randn(queries, keys) * biased + causal(queries, keys)).to(dtype)
    sunk = 4 * torch.randn(8) if sinks else None

    def call(bias: Tensor, **given: Tensor) -> list[Tensor]:
        q, k, v = leaves = [each.requires_grad_(training) for each in given.values()]
        mask = bias.requires_grad_(dropout > 0) if biased else None
        is_causal = training and not biased  # torch takes either that or a mask
        if sunk is None:
            result = F.scaled_dot_product_attention(
                q, k, v, mask, dropout, is_causal, enable_gqa=True
            )
        else:
            tensors, op = [q, k, v, sunk.to(q.device)], torch.ops.gpuops._attention_with_sinks
            result = op(tensors, mask, is_causal, dim**-0.5)[0].transpose(1, 2)
        return [result, *(torch.autograd.grad(result, leaves, upstream.to(q)) if training else ())]

    def compare(result: Tensor, *gradients: Tensor) -> list[Comparison]:
        q, k, v, do = (each.double() for each in (query, key, value, upstream))
        weights, noise = attention_weights(q, k, bias, sinks=sunk), noise_of(dtype)
        exact, terms = grouped(weights, v), grouped(weights, v.abs())
        found = [Comparison("the result", result, exact, noise * terms)]
        slopes = weights * (grouped(do, v.mT) - (do * exact).sum(-1, keepdim=True))
        slope_terms = slopes.abs() + weights * (do.abs() * terms).sum(-1, keepdim=True)
        products = {
            "query": (slopes, slope_terms, k.repeat_interleave(4, 1) * dim**-0.5),
            "key": (slopes.mT, slope_terms.mT, q * dim**-0.5),
            "value": (weights.mT, weights.mT, do),
        }
        for (name, (left, bound, right)), ours in zip(products.items(), gradients, strict=False):
            total, most = (
                t.unflatten(1, (ours.shape[1], -1)).sum(2)
                for t in (left @ right, bound @ right.abs())
            )
            found.append(Comparison(f"the {name}'s gradient", ours, total, noise * most))
        return found

    return Example({"query": query, "key": key, "value": value, "bias": bias}, call, compare)


add = partial(Op("cached_attention", cached).add, dtype=FLOATS, dim=[64, 128], group=4)
CACHES = ["float", "int8"]
for shape, tokens in ((2, 50), 1), ((2, 1100), 1), ((2, 100), 70):
    step = partial(add, shape=shape, tokens=tokens)
    step(cache=CACHES)
    step(dtype=BF16, dim=128, holes=True)
    step(dtype=BF16, dim=64, sinks=True)
    step(dim=[256, 512], cache=CACHES, model_size=True)
    step(dtype=BF16, cache=CACHES, group=[1, 8], model_size=True)
    step(dtype=BF16, dim=256, softcap=50.0, model_size=True)
add(dtype=F16, dim=20, shape=(2, 100), tokens=70, group=1, softcap=5.0)
add(dtype=BF16, dim=128, shape=(2, 8200))

add = partial(Op("cached_attention in pages", paged).add, dtype=BF16, dim=[64, 128])
add(shape=[(2, 48), (3, 1104)], tokens=1)
add(shape=(2, 112), tokens=70)

add = partial(Op("KVCache texture", partial(cached, cache="texture", group=4)).add, shape=(2, 290))
add(dtype=[F32, F16], dim=[22, 128])
add(dtype=[F32, F16], dim=64, tokens=40)

add = partial(Op("aten.scaled_dot_product_attention", dense).add, dtype=FLOATS, dim=64)
PROMPT, DECODE, SPLIT, BATCH = (1, 150, 150), (1, 1, 300), (1, 1, 5000), (32, 1, 40)
add(shape=[PROMPT, DECODE])
add(dtype=BF16, shape=[PROMPT, DECODE, SPLIT, BATCH], biased=True)
add(dim=[96, 128, 256, 512], shape=[PROMPT, BATCH], model_size=True)
add(dim=[64, 128], shape=PROMPT, biased=[False, True], dropout=0.1, model_size=True)
Op("_attention_with_sinks", partial(dense, sinks=True)).add(
    dtype=[F32, BF16], dim=64, shape=PROMPT, biased=[False, True]
)
