"""Which ops the generator takes, and which run as they do in eager mode."""

import re
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch._inductor.decomposition import select_decomp_table
from torch._inductor.lowering import fallback_handler, lowerings
from torch._ops import OpOverload
from torch.fx import Graph, Node
from torch.utils._pytree import tree_leaves

from gpuops.device._compiler.arithmetic import COMPARISONS, OF_BOOLS, OF_INTEGERS, OF_REALS, TYPES
from gpuops.device._placement import is_vulkan

aten = torch.ops.aten

EXTREMES_PLACES = {"argmax", "argmin", "max", "min"}
GENERATED = {
    *OF_REALS,
    *OF_INTEGERS,
    *OF_BOOLS,
    *COMPARISONS,
    *EXTREMES_PLACES,
    *re.split(
        r"\s+",
        """addcdiv addcmul clamp_max clamp_min convert_element_type div glu lshift rshift where
        amax amin any mean prod sum var var_mean
        as_strided_scatter cat clone constant_pad_nd copy diagonal_scatter repeat rev select_scatter
        slice_scatter gather index unsafe_index unsafe_masked_index
        empty empty_strided full iota lift_fresh_copy scalar_tensor
        inductor_force_stride_order inductor_lookup_seed inductor_randint inductor_random
        inductor_seeds""",
    ),
}
# Their kernels beat what their parts would make. Taken apart, index_select and its kin would also
# count a negative index from the end.
WHOLE = re.compile(
    r"mm$|mv$|dot$|conv|pool|upsample|grid_sampler|(reflection|replication)_pad|im2col|col2im"
    r"|embedding|index_(add|copy|fill|reduce|select)|^(put|take|isin|bucketize|searchsorted)$"
    r"|masked_scatter|unfold_backward|repeat_interleave"
)
# Inductor does not split the search for an extreme's place among workgroups.
LONGEST_SEARCH = 2**17


def decompositions() -> dict[Any, Callable[..., Any]]:
    def is_whole(op: Any) -> bool:
        return isinstance(op, OpOverload) and bool(WHOLE.search(op._opname))

    return {op: parts for op, parts in select_decomp_table().items() if not is_whole(op)}


def values_of(nodes: list[Node]) -> list[Any]:
    return tree_leaves([node.meta.get("val") for node in nodes])


def is_host_scalar(value: Any) -> bool:
    return isinstance(value, Tensor) and value.is_cpu and value.dim() == 0


def has_kernels(value: Any) -> bool:
    if isinstance(value, Tensor):
        return is_vulkan(value.device) and value.dtype in TYPES
    return not isinstance(value, torch.SymFloat)


def is_easy_search(node: Node) -> bool:
    searched = node.all_input_nodes[0].meta["val"]
    dim = node.args[1] if len(node.args) > 1 else node.kwargs.get("dim")
    if dim is None and searched.dim() > 1:  # Inductor may count the places in memory's order
        return False
    length = searched.numel() if searched.dim() <= 1 else searched.shape[dim]
    return torch.fx.experimental.symbolic_shapes.guard_or_false(length <= LONGEST_SEARCH)


def is_generated(node: Node, op: OpOverload) -> bool:
    results, given = values_of([node]), values_of(node.all_input_nodes)
    if op.is_view and op is not aten.view.dtype and op is not aten._neg_view.default:
        return op in lowerings
    name = op._opname.strip("_").removeprefix("foreach_")
    if op not in lowerings or not (name in GENERATED or op.is_view):
        return False
    if not all(map(has_kernels, results)):
        return False
    if name in EXTREMES_PLACES and op._overloadname in ("dim", "default") and (
        name.startswith("arg") or op._overloadname == "dim"
    ) and not is_easy_search(node):
        return False
    takes_scalars = torch.Tag.pointwise in op.tags and results[0].is_floating_point()
    return all(has_kernels(each) or (takes_scalars and is_host_scalar(each)) for each in given)


def move_scalars(graph: Graph, node: Node, moved: dict[Node, Node]) -> None:
    """Eager ops take a CPU tensor without dimensions for a number, and Inductor's would not."""
    for given in node.all_input_nodes:
        if is_host_scalar(value := given.meta.get("val")):
            if given not in moved:
                options = {"device": node.meta["val"].device}
                options["dtype"] = value.dtype if value.dtype in TYPES else torch.float32
                with graph.inserting_before(node):
                    moved[given] = graph.call_function(aten._to_copy.default, (given,), options)
                with value.fake_mode:
                    moved[given].meta["val"] = aten._to_copy.default(value, **options)
                run_eagerly(moved[given], aten._to_copy.default)
            node.replace_input_with(given, moved[given])


def run_eagerly(node: Node, op: OpOverload) -> None:
    # Inductor's later passes must still know these, to keep them, or to run them in place.
    if op._schema.is_mutable or not op._schema.returns or "index_put" in op._opname:
        node.meta["should_fallback"] = True
        return

    def call(*args: Any, **kwargs: Any) -> Any:
        return fallback_handler(op, add_to_fallback_set=False)(*args, **kwargs)

    call._inductor_lowering_function = True  # type: ignore[attr-defined]
    call.__name__ = f"eager_{op._opname}"
    node.target = call


def mark_eager_ops(graph: Graph) -> None:
    moved: dict[Node, Node] = {}
    for node in list(graph.nodes):
        op = node.target
        if not isinstance(op, OpOverload) or op.namespace not in ("aten", "prims"):
            continue
        gives_tensors = any(isinstance(each, Tensor) for each in values_of([node]))
        if not gives_tensors and "assert_async" not in op._opname:
            continue
        if not is_generated(node, op):
            run_eagerly(node, op)
        elif not op.is_view:
            move_scalars(graph, node, moved)
