"""The gated delta rule, with its gradients."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

import gpuops
from gpuops._selfcheck.case import BF16, F32, FLOATS, Example, Op, Shape, against_float64
from gpuops._selfcheck.layers import results_and_gradients
from gpuops.ops.delta_rule import plain_gated_delta_rule


def delta_rule(shape: Shape, dtype: torch.dtype = F32, k_dim: int = 16) -> Example:
    """`shape` is the tokens, and the size of a value."""
    tokens, v_dim = shape
    inputs = {name: torch.randn(2, tokens, 1, k_dim).to(dtype) for name in "qk"}
    inputs["v"] = torch.randn(2, tokens, 2, v_dim).to(dtype)
    inputs |= {"g": -torch.rand(2, tokens, 2) / 4, "beta": torch.rand(2, tokens, 2).to(dtype)}
    inputs["initial_state"] = torch.randn(2, 2, k_dim, v_dim)

    def run(rule: Callable[..., Any], **given: Tensor) -> Any:
        def with_state(*tensors: Tensor) -> Any:
            return rule(*tensors[:5], initial_state=tensors[5], normalize_qk=True)

        return results_and_gradients(with_state, [given[name] for name in inputs], 6)

    ours, plain = partial(run, gpuops.gated_delta_rule), partial(run, plain_gated_delta_rule)
    return against_float64(inputs, ours, lambda exact: 1e-5 * exact.abs().max(), plain)


add = Op("gated_delta_rule", delta_rule).add
add(dtype=FLOATS, shape=(150, 64), k_dim=64)
add(dtype=BF16, shape=(70, 22), k_dim=10)
add(dtype=[F32, BF16], shape=[(70, 128), (70, 256)], k_dim=128, model_size=True)
