"""Compiles a traced graph that has tensors on the device, or else runs it as it is."""

import copy
import functools
import gc
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch._dynamo.exc import RestartAnalysis, SkipFrame
from torch._functorch._aot_autograd.utils import make_boxed_func
from torch._inductor import config
from torch._inductor.compile_fx import compile_fx_inner
from torch._inductor.virtualized import V
from torch.fx import GraphModule

SETTINGS = {
    # Its patterns are for other devices' kernels, and torch 2.11's drop a cast that rounds.
    "pattern_matcher": False,
    # It takes any index with a modulus for a permutation, and then reads past a repeated tensor.
    "loop_index_inversion_in_fusion": False,
    "layout_optimization": False,
    "graph_partition": False,
    "cpp_wrapper": False,
    "online_softmax": False,
    "triton.coalesce_tiling_analysis": False,
    # A small constant would become code, even where it is float64 or on the CPU.
    "always_keep_tensor_constants": True,
    # Kernels look at each address as they are launched, and `lay_out` takes the other check.
    "alignment_asserts": False,
    "size_asserts": True,
}
FULL_COLLECTION_INTERVAL = 1000  # in collections of younger objects; Python's own is 10


def warn(reason: str) -> None:
    warnings.warn(f"gpuops: torch.compile runs the model uncompiled, {reason}", stacklevel=1)


@contextmanager
def fewer_full_collections() -> Iterator[None]:
    """Each walks every object of the growing graphs, and they take an eighth of a compilation."""
    youngest, middle, full = gc.get_threshold()
    gc.set_threshold(youngest, middle, max(full, FULL_COLLECTION_INTERVAL))
    try:
        yield
    finally:
        if full < FULL_COLLECTION_INTERVAL:  # else an outer call or another thread restores it
            gc.set_threshold(youngest, middle, full)


def or_uncompiled(make: Callable[[], Any], uncompiled: Any) -> Any:
    try:
        with fewer_full_collections():
            return make()
    except (RestartAnalysis, SkipFrame, Warning):
        raise
    except Exception as error:
        cause = f"{type(error).__name__}: {error}".strip().splitlines()[0]
        warn(f"as it cannot generate kernels for it on torch {torch.__version__} ({cause}).")
        return uncompiled


def copy_of(graph: GraphModule) -> GraphModule:
    copied = GraphModule(graph, copy.deepcopy(graph.graph))
    copied.meta.update(graph.meta)
    return copied


def compile_pass(graph: GraphModule, inputs: Any, **options: Any) -> Any:
    """Forward or backward. The second is compiled when it first runs."""
    from gpuops.device._compiler.backend import Splits

    options.pop("get_decomp_fn", None)  # its table would keep the graph out of the cache
    uncompiled = make_boxed_func(copy_of(graph).forward)
    with V.set_choices_handler(Splits()):
        return or_uncompiled(
            functools.partial(compile_fx_inner, graph, inputs, **options), uncompiled
        )


def compile_graph(stock: Any, graph: GraphModule, inputs: Any, **options: Any) -> Any:
    def generate() -> Any:
        # Only now, since they use much of Inductor that may change.
        from gpuops.device._compiler import backend, eager_ops, loading, loss

        if loading.find_glslc() is None:
            warn(
                "as it needs glslc. Run `apt install glslc` or `conda install -c conda-forge "
                "shaderc`, or install the Vulkan SDK and set VULKAN_SDK."
            )
            return graph.forward
        backend.register()
        loss.keep_loss_fused(graph.graph)
        graph.recompile()
        settings = (options.pop("config_patches", None) or {}) | SETTINGS
        if config.joint_custom_pre_pass is None:
            settings.setdefault("joint_custom_pre_pass", backend.DropPlainMasks())
        # Given them as an argument, it would call itself again, and so come back here.
        options["inner_compile"] = config.patch(settings)(compile_pass)
        with config.patch(settings):
            return stock(graph, inputs, **options | {"decompositions": eager_ops.decompositions()})

    return or_uncompiled(generate, graph.forward)
