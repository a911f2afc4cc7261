"""Keeps `F.cross_entropy` the fused loss, which tracing would take apart."""

import inspect
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.fx import Graph, Node
from torch.fx.experimental.symbolic_shapes import statically_known_true

from gpuops._native import ops
from gpuops.device._compiler.program import HALVES
from gpuops.device._placement import is_vulkan

RESHAPES = {"view", "reshape", "flatten", "contiguous", "transpose", "permute"}


def example(node: Any) -> Any:
    return node.meta.get("example_value") if isinstance(node, Node) else node


def fits(given: dict[str, Any]) -> bool:
    """What is left keeps torch's own formula, and its errors."""
    logits, target, weight = (example(given[name]) for name in ("input", "target", "weight"))
    tensors = [logits, target] if weight is None else [logits, target, weight]
    if not all(type(each).__name__ == "FakeTensor" and is_vulkan(each.device) for each in tensors):
        return False
    return (
        logits.dtype in (torch.float32, *HALVES)
        and logits.dim() > 1
        and not statically_known_true(logits.numel() == 0)
        and target.dtype == torch.int64
        and target.dim() == logits.dim() - 1
        and not (weight is not None and weight.requires_grad)
        and given["size_average"] is given["reduce"] is None
        and given["reduction"] in ("mean", "sum", "none")
        and type(given["ignore_index"]) is int
        and type(given["label_smoothing"]) in (int, float)
    )


def skip_widening(logits: Node) -> None:
    """The loss computes in float32 anyway, so it needs no such copy of the logits."""
    while logits.op == "call_method" and len(logits.users) == 1:
        source = logits.all_input_nodes[0]
        if logits.target == "float" and example(source).dtype in HALVES:
            logits.target = "clone"  # which has the same strides, and which Inductor drops
        if logits.target not in RESHAPES or any(isinstance(a, torch.dtype) for a in logits.args):
            return
        logits = source


def keep_loss_fused(graph: Graph) -> None:
    for node in graph.find_nodes(op="call_function", target=F.cross_entropy):
        bound = inspect.signature(F.cross_entropy).bind(*node.args, **node.kwargs)
        bound.apply_defaults()
        given, result = bound.arguments, example(node)
        if not isinstance(result, Tensor) or not fits(given):
            continue
        skip_widening(given["input"])
        tensors = given["input"], given["target"], given["weight"]
        options = {name: given[name] for name in ("ignore_index", "reduction", "label_smoothing")}
        with graph.inserting_before(node):
            loss = graph.call_function(ops.fused_cross_entropy, tensors, options | {"class_dim": 1})
        loss.meta.update(node.meta)
        node.op, node.target, node.args, node.kwargs = "call_method", "to", (loss, result.dtype), {}
