"""Drops an attention mask that depends on no input, and that hides nothing or only the future.

While it is traced, transformers makes such a mask where it would otherwise pass none.
"""

from typing import Any

import torch
from torch import Tensor
from torch._ops import OpOverload
from torch.fx import Graph, Node, map_arg
from torch.utils._python_dispatch import _disable_current_modes

aten = torch.ops.aten

FORWARD = aten._scaled_dot_product_fused_attention_overrideable.default
BACKWARD = aten._scaled_dot_product_fused_attention_overrideable_backward.default
MOST_ELEMENTS = 2**26  # of a tensor that is computed here


def constant_nodes(graph: Graph) -> set[Node]:
    found: set[Node] = set()
    for node in graph.nodes:
        op, value = node.target, node.meta.get("val")
        if (
            isinstance(op, OpOverload)
            and op.namespace in ("aten", "prims")
            and found.issuperset(node.all_input_nodes)
            and not op._schema.is_mutable
            and torch.Tag.nondeterministic_seeded not in op.tags
            and "empty" not in op._opname
            and isinstance(value, Tensor)
            and type(value.numel()) is int
            and value.numel() <= MOST_ELEMENTS
        ):
            found.add(node)
    return found


def value_on_the_cpu(node: Node, known: dict[Node, Tensor]) -> Tensor:
    if node not in known:
        args, options = map_arg(
            (node.args, node.kwargs), lambda each: value_on_the_cpu(each, known)
        )
        on_cpu = {"device": "cpu"} if "device" in options else {}
        known[node] = node.target(*args, **dict(options) | on_cpu)  # type: ignore[operator]
    return known[node]


def is_causal(mask: Tensor, queries: Any, keys: Any) -> bool | None:
    """False if it hides nothing, and None if it is needed."""
    if not mask.any():
        return False
    if not (
        type(queries) is type(keys) is int and mask.shape[-2:] == (queries, keys) == (keys, keys)
    ):
        return None
    future = torch.full((keys, keys), -torch.inf, dtype=mask.dtype, device="cpu").triu(1)
    return torch.equal(mask, future.expand_as(mask)) or None


def drop_plain_masks(graph: Graph) -> None:
    calls = [node for node in graph.nodes if node.target in (FORWARD, BACKWARD)]
    constants = constant_nodes(graph) if calls else set()
    verdicts: dict[Node, bool | None] = {}
    known: dict[Node, Tensor] = {}
    for call in calls:
        normalized: Any = call.normalized_arguments(
            graph.owning_module, normalize_to_only_use_kwargs=True
        )
        given = normalized.kwargs
        mask = given["attn_bias"]
        if mask not in constants or given["is_causal"]:
            continue
        if mask not in verdicts:
            sides = [given[name].meta["val"].shape[-2] for name in ("query", "key")]
            with _disable_current_modes():
                verdicts[mask] = is_causal(value_on_the_cpu(mask, known), *sides)
            del known[mask]  # each layer has its own, made from one that they share
        if verdicts[mask] is not None:
            given |= {"attn_bias": None, "is_causal": verdicts[mask]}
            call.kwargs = {"scale": given.pop("scale")}
            call.args = tuple(given.values())
    graph.eliminate_dead_code()
