"""Keeps a cheap tensor out of what backward saves, by computing it again."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext

import torch
from torch import Tensor


def recomputed(tensor: Tensor, compute: Callable[[], Tensor]) -> AbstractContextManager[None]:
    """Within it, an op that saves `tensor` or a view of it calls `compute` in backward instead."""
    # Only one pair of hooks is in force at a time, and checkpointing's must be that one.
    if torch._C._autograd._top_saved_tensors_default_hooks(True) is not None:
        return nullcontext()
    address, dtype = tensor.untyped_storage().data_ptr(), tensor.dtype

    def pack(saved: Tensor) -> Callable[[], Tensor]:
        is_ours = type(saved) is Tensor and saved.untyped_storage().data_ptr() == address
        if is_ours and saved.dtype == dtype and saved._version == 0:
            layout = saved.size(), saved.stride(), saved.storage_offset()
            return lambda: compute().as_strided(*layout)
        return unless_changed(saved)

    return torch.autograd.graph.saved_tensors_hooks(pack, lambda unpack: unpack())


def unless_changed(tensor: Tensor) -> Callable[[], Tensor]:
    """Autograd's own check of a saved tensor, which hooks switch off."""
    alias, version = tensor.detach(), tensor._version

    def unpack() -> Tensor:
        if alias._version != version:
            raise RuntimeError(
                "one of the variables needed for gradient computation has been modified by an "
                f"inplace operation: a tensor of shape {list(alias.shape)} is at version "
                f"{alias._version}; expected version {version} instead"
            )
        return alias

    return unpack
