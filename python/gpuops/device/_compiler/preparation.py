"""The last pass over a graph, before Inductor lowers it."""

from typing import Any

import torch
from torch import Tensor
from torch._inductor.ir import ExternKernel, TensorBox
from torch._ops import OpOverload
from torch.fx import Graph, Node
from torch.fx.experimental.symbolic_shapes import statically_known_true

from gpuops.device._compiler.arithmetic import TYPES
from gpuops.device._compiler.eager_ops import (
    as_lowering,
    eager,
    eager_for,
    is_generated,
    is_host_scalar,
    values_of,
)
from gpuops.device._compiler.program import HALVES

aten = torch.ops.aten

COSTLY = {"sin", "cos", "tan", "atan2", "log", "erf"}


def move_scalars(graph: Graph, node: Node, moved: dict[Node, Node]) -> None:
    """Eager ops take a CPU tensor without dimensions for a number, and Inductor's would not."""
    for given in node.all_input_nodes:
        value: Any = given.meta.get("val")
        if is_host_scalar(value):
            if given not in moved:
                options = {"device": node.meta["val"].device}
                options["dtype"] = value.dtype if value.dtype in TYPES else torch.float32
                with graph.inserting_before(node):
                    moved[given] = graph.call_function(
                        eager(aten._to_copy.default), (given,), options
                    )
                with value.fake_mode:
                    moved[given].meta["val"] = aten._to_copy.default(value, **options)
            node.replace_input_with(given, moved[given])


def stored(tensor: Any) -> Any:
    return TensorBox(ExternKernel.realize_input(ExternKernel.require_contiguous(tensor)))


def store_if_broadcast(graph: Graph, node: Node, costly: set[Node]) -> None:
    """Inductor would compute a rotary table anew for each head of each layer."""
    for given in node.all_input_nodes:
        while getattr(given.target, "is_view", False):
            given = given.all_input_nodes[0]
        if given not in costly:
            continue
        result, value = values_of([node])[0], given.meta["val"]
        if statically_known_true(result.numel() <= 2 * value.numel()):
            costly.add(node)
            continue
        costly.remove(given)
        with graph.inserting_after(given):
            kept = graph.call_function(as_lowering(stored, torch.clone), (given,))
        kept.meta["val"] = value
        given.replace_all_uses_with(kept, lambda user, kept=kept: user is not kept)  # type: ignore[misc]


def prepare(graph: Graph) -> None:
    moved: dict[Node, Node] = {}
    costly: set[Node] = set()
    for node in list(graph.nodes):
        op = node.target
        if not isinstance(op, OpOverload) or op.namespace not in ("aten", "prims"):
            continue
        gives_tensors = any(isinstance(each, Tensor) for each in values_of([node]))
        if not gives_tensors and "assert_async" not in op._opname:
            continue
        if not is_generated(node, op):
            node.target = eager_for(node, op)
        elif torch.Tag.pointwise in op.tags:
            move_scalars(graph, node, moved)
            store_if_broadcast(graph, node, costly)
            if op._opname in COSTLY:
                costly.add(node)
            # The program's own casts round. Those within an op that was taken apart need not.
            if str(node.meta.get("original_aten")) == "aten._to_copy.default":
                node.meta["low_precision_pointwise_barrier"] = node.meta["val"].dtype in HALVES
