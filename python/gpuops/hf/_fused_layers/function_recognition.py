"""Finds the modules that call a function which functions.py can stand in for."""

import dis
import functools
import inspect
from collections.abc import Callable
from itertools import product
from typing import Any, Literal, NoReturn

import torch
from torch import nn

from gpuops.hf._fused_layers import functions
from gpuops.hf._fused_layers.functions import DELTA_RULES, EAGER, ROTATE, function_in
from gpuops.hf._fused_layers.samples import agrees, result_of, sample, sampling
from gpuops.hf._stock_code import layers_of
from gpuops.hf._subclass import Members, home_of
from gpuops.ops.delta_rule import plain_gated_delta_rule
from gpuops.ops.layers import plain_rope

ROTATE_PARAMETERS = ["q", "k", "cos", "sin", "unsqueeze_dim"]
EAGER_PARAMETERS = {"module", "query", "key", "value", "attention_mask", "scaling", "dropout"}
DELTA_RULE_PARAMETERS = {
    *("query", "key", "value", "g", "beta", "chunk_size"),
    *("initial_state", "output_final_state", "use_qk_l2norm_in_kernel"),
}


def stock_function(function: Any) -> Any:
    """transformers' own code, without the wrappers that choose another package's."""
    if isinstance(function, nn.Module):  # as the `kernels` package makes it
        held = layers_of(function)[1:]
        function = next(
            (each for each in held if each.__module__ == type(function).__module__), None
        )
    inner = function and inspect.unwrap(function)
    return inner if home_of(inner).startswith("transformers.") else None


def parameters_of(function: Callable[..., Any]) -> set[str]:
    """With its `**kwargs` only if it looks at them."""
    code = function.__code__
    used = {name for step in dis.get_instructions(code) for name in names_loaded_by(step)}
    parameters = inspect.signature(function).parameters.values()
    return {each.name for each in parameters if each.kind != each.VAR_KEYWORD or each.name in used}


def names_loaded_by(step: dis.Instruction) -> tuple[str, ...]:
    if "FAST" not in step.opname and "DEREF" not in step.opname:
        return ()
    return step.argval if isinstance(step.argval, tuple) else (step.argval,)


def recognize_rotation(module: Any) -> Members | None:
    rotate = stock_function(function_in(type(module), ROTATE))
    if rotate is None or list(inspect.signature(rotate).parameters) != ROTATE_PARAMETERS:
        return None
    heads = sample(2, 2, 3, 5, 8)

    def rotates_alike(copies: int, width: int, *dim: int) -> bool:
        """It may refuse tables that are narrower than the heads."""
        q, k = heads.transpose(2, 3) if dim else heads
        cos, sin = sample(2, 2, 5, width // copies).flip(-1)
        results = result_of(rotate, q, k, cos, sin, *dim)
        if results is None:
            return width < 8
        return all(map(agrees, results, plain_rope(q, k, cos.tile(copies), sin.tile(copies), *dim)))

    kinds = {1: functions.rotating_attention, 2: functions.attention_rotating_by_half_tables}
    for copies, members in kinds.items():
        if all(rotates_alike(copies, *case) for case in [(8,), (4,), (8, 2)]):
            return members
    return None


class BareAttention:
    """All that a usual attention function asks of its module."""

    num_key_value_groups, head_dim, training = 2, 8, False

    def __init__(self) -> None:
        self.sinks = sample(4)

    def __getattr__(self, name: str) -> NoReturn:
        raise ValueError(name)  # which no default of `getattr` hides


@functools.cache
def eager_attention_kind(function: Any) -> Literal["plain", "sinks"] | None:
    """What a model's own attention function computes, if our kernels do that too."""
    if stock_function(function) is not function or function is None:
        return None
    if not parameters_of(function) <= EAGER_PARAMETERS:
        return None
    with sampling():
        module, mask = BareAttention(), sample(2, 1, 3, 5)
        # The last query's scores are large enough for any cap to show.
        q = sample(2, 4, 3, 8) * torch.tensor([[0.1], [0.3], [30.0]]).float()
        k, v = sample(2, 2, 2, 5, 8).flip(-1)
        scores = q @ k.repeat_interleave(2, 1).mT * 0.25 + mask
        sunk = torch.cat([scores, module.sinks.view(4, 1, 1).expand(2, 4, 3, 1)], -1)
        values = v.repeat_interleave(2, 1)
        # Some models have a head of keys for each of the queries', and expect no groups.
        for keys in (k, v), (k.repeat_interleave(2, 1), values):
            if results := result_of(function, module, q, *keys, mask, scaling=0.25, dropout=0.0):
                break
        else:
            return None
        if agrees(results[0], (scores.softmax(-1) @ values).transpose(1, 2), 1e-4):
            return "plain"
        is_sunk = agrees(results[0], (sunk.softmax(-1)[..., :-1] @ values).transpose(1, 2), 1e-4)
        return "sinks" if is_sunk else None


def recognize_sinks(module: Any) -> Members | None:
    if not isinstance(getattr(module, "sinks", None), torch.Tensor) or module.sinks.dim() != 1:
        return None
    has_sinks = eager_attention_kind(function_in(type(module), EAGER)) == "sinks"
    return functions.attention_with_sinks if has_sinks else None


@functools.cache
def is_delta_rule(function: Any) -> bool:
    if function is None or not parameters_of(function) <= DELTA_RULE_PARAMETERS:
        return False
    q, k, v = sample(3, 1, 3, 2, 4) / 4
    gates = {"g": -sample(1, 3, 2).abs(), "beta": sample(1, 3, 2).sigmoid()}
    for state, normalizes in product([None, sample(1, 2, 4, 4)], [False, True]):
        options = {"output_final_state": True, "use_qk_l2norm_in_kernel": normalizes}
        results = result_of(function, q, k, v, **gates, initial_state=state, **options)
        expected = plain_gated_delta_rule(
            q, k, v, gates["g"], gates["beta"], initial_state=state, normalize_qk=normalizes
        )
        if not results or not all(map(agrees, results, expected, (1e-5, 1e-5))):
            return False
    return True


def recognize_delta_rule(module: Any) -> Members | None:
    called = (stock_function(function_in(type(module), name)) for name in DELTA_RULES)
    return functions.delta_rule_mixer if all(map(is_delta_rule, called)) else None
