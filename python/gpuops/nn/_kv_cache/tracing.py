"""Keeps a `KVCache`'s position, which the host reads, from becoming a constant of a graph."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.fx.experimental.proxy_tensor import get_proxy_mode

from gpuops import _C


def makes_graph(of_textures: bool) -> bool:
    """Whether calls are being recorded, so that the cursor must be read inside an opaque op."""
    if not torch.compiler.is_compiling():
        refuse_jit_trace()
        if _C.is_capturing():
            raise RuntimeError(
                "KVCache: a torch.vulkan.Graph would hold the position as a constant; call "
                "gpuops.cached_attention with a tensor for input_pos"
            )
        if get_proxy_mode() is None:
            return False
    if of_textures:  # a tracer would not see the images change
        raise RuntimeError(
            "KVCache: a graph cannot hold a texture; use storage='buffer', or torch.jit.script"
        )
    return True


@torch._disable_dynamo  # type: ignore[attr-defined]
def call_eagerly(function: Callable[..., Tensor], *arguments: Any) -> Tensor:
    return function(*arguments)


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
