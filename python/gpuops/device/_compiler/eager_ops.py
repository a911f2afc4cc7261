"""Which ops the generator takes, and which run as they do in eager mode."""

import functools
import re
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch._inductor.decomposition import select_decomp_table
from torch._inductor.fx_passes.reinplace import InplaceableOp, inplaceable_ops
from torch._inductor.ir import ExternKernel, TensorBox
from torch._inductor.lowering import fallback_handler, lowerings
from torch._inductor.virtualized import V
from torch._ops import OpOverload
from torch.fx import Node
from torch.utils._pytree import tree_leaves

from gpuops.device._compiler.arithmetic import COMPARISONS, OF_BOOLS, OF_INTEGERS, OF_REALS, TYPES
from gpuops.device._placement import is_vulkan

aten = torch.ops.aten

SEARCHES = {aten.argmax.default, aten.argmin.default, aten.max.dim, aten.min.dim}
SCATTERS = {"index_put", "index_copy", "index_add", "scatter", "scatter_add"}
# Not gather, which torch 2.11's Inductor lets count a negative index from the end.
GENERATED = {
    *OF_REALS,
    *OF_INTEGERS,
    *OF_BOOLS,
    *COMPARISONS,
    *re.split(
        r"\s+",
        """addcdiv addcmul clamp_max clamp_min convert_element_type div glu lshift rshift where
        amax amin any argmax argmin max mean min prod sum var var_mean
        as_strided_scatter cat clone constant_pad_nd copy diagonal_scatter repeat rev
        select_scatter slice_scatter index unsafe_index unsafe_masked_index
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


def has_symbolic_one(value: Any) -> bool:
    """Inductor's ExpandView broadcasts only a literal 1, and reads past a size such as n // 2."""
    sizes: Any = value.shape if isinstance(value, Tensor) else ()
    return any(isinstance(size, torch.SymInt) and size.node.hint == 1 for size in sizes)


def is_easy_search(node: Node) -> bool:
    searched = node.all_input_nodes[0].meta["val"]
    dim = node.args[1] if len(node.args) > 1 else node.kwargs.get("dim")
    if dim is None and searched.dim() > 1:  # Inductor may count the places in memory's order
        return False
    length = searched.numel() if searched.dim() <= 1 else searched.shape[dim]
    return torch.fx.experimental.symbolic_shapes.guard_or_false(length <= LONGEST_SEARCH)


def is_generated(node: Node, op: OpOverload) -> bool:
    results, given = values_of([node]), values_of(node.all_input_nodes)
    if any(map(has_symbolic_one, given)) and (op is aten.expand.default or not op.is_view):
        return False
    if op.is_view and op is not aten.view.dtype and op is not aten._neg_view.default:
        return op in lowerings
    name = op._opname.strip("_").removeprefix("foreach_")
    if op not in lowerings or not (name in GENERATED or op.is_view):
        return False
    if not all(map(has_kernels, results)):
        return False
    if op in SEARCHES and not is_easy_search(node):
        return False
    if name == "any" and results[0].dtype != torch.bool:  # Inductor's has another dtype
        return False
    takes_scalars = torch.Tag.pointwise in op.tags and results[0].is_floating_point()
    return all(has_kernels(each) or (takes_scalars and is_host_scalar(each)) for each in given)


def may_overwrite_first(node: Node) -> bool:
    first, *others = values_of([each for each in tree_leaves(node.args) if isinstance(each, Node)])
    storages = (each.untyped_storage() for each in others if isinstance(each, Tensor))
    return first.is_contiguous() and first.untyped_storage() not in storages


def as_lowering(lower: Any, on_fake_tensors: Callable[..., Any]) -> Callable[..., Any]:
    """Inductor calls a node's target that is so marked, in place of a lowering of its own."""
    lower._inductor_lowering_function = True
    lower._inductor_lowering_output_metadata_fn = on_fake_tensors
    return lower


@functools.cache
def eager(op: OpOverload) -> Callable[..., Any]:
    def lower(*args: Any, **kwargs: Any) -> Any:
        call = fallback_handler(op, add_to_fallback_set=False)
        if not torch._library.utils.mutates_and_returns_first_arg(op):
            return call(*args, **kwargs)
        # Inductor would take the result for new memory, and reuse the old.
        changed = TensorBox(ExternKernel.realize_input(args[0]))
        V.graph.mark_buffer_mutated(changed.get_name())
        call(changed, *args[1:], **kwargs)
        return changed

    lower.__name__ = f"eager_{op._opname}"
    if op._schema.is_mutable or not op._schema.returns:
        torch.fx.node.has_side_effect(lower)
    if op._opname in SCATTERS:  # a cache is then not copied
        in_place = getattr(getattr(aten, f"{op._opname}_"), op._overloadname)
        inplaceable_ops[lower] = InplaceableOp(eager(in_place), 0, may_overwrite_first)
    return as_lowering(lower, op)


def eager_for(node: Node, op: OpOverload) -> Callable[..., Any]:
    if not node.meta.get("unbacked_bindings"):
        return eager(op)

    def lower(*args: Any, **kwargs: Any) -> Any:
        return eager(op)(*args, **kwargs)

    # Its result's sizes depend on the data, and tracing it again would give them other names.
    return as_lowering(lower, lambda *_, **__: node.meta["val"])
