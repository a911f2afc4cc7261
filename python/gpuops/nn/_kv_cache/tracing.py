"""Keeps a `KVCache`'s position, which the host reads, from becoming a constant of a graph."""

import torch
from torch import Tensor
from torch.fx.experimental.proxy_tensor import get_proxy_mode

from gpuops import _C


def makes_graph() -> bool:
    """Whether calls are being recorded, so that the cursor must be read inside an opaque op."""
    if torch.compiler.is_compiling():
        return True
    refuse_jit_trace()
    if _C.is_capturing():
        raise RuntimeError(
            "KVCache: a torch.vulkan.Graph would hold the position as a constant; call "
            "gpuops.cached_attention with a tensor for input_pos"
        )
    return get_proxy_mode() is not None


def check_readable(cursor: Tensor) -> None:
    """Dynamo, and a tracer that has made the cursor fake, follow the read themselves."""
    if torch.compiler.is_dynamo_compiling():
        return
    refuse_jit_trace()
    if type(cursor) is Tensor and get_proxy_mode() is not None:
        raise RuntimeError(
            "KVCache: the graph would hold the present length as a constant; only attend, update "
            "and reset can be traced, so use the other members outside the traced function"
        )


def refuse_jit_trace() -> None:
    if torch.jit.is_tracing():
        raise RuntimeError(
            "KVCache: torch.jit.trace would hold the position as a constant; use "
            "torch.jit.script(cache), which a traced model may contain, or torch.export"
        )
