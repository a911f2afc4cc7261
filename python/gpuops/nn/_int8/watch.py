"""Notices that an `Int8Linear`'s tensors were set behind its back.

accelerate and `functional_call` put tensors straight into a module's buffers, and anyone may write
to them in place. The layer keeps a stamp of the tensors that it last checked. While that holds, it
trusts the rotation that it read then, so no call waits for a GPU tensor.
"""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from gpuops.nn._int8.format import WEIGHT_FIELDS, check_stored, rotation_of
from gpuops.nn._int8.rotation import block_size_of


def stamp_of(buffers: Mapping[str, Any]) -> list[int]:
    """Changes when one of the weight's tensors is replaced or written to."""
    format_ = buffers["format"]
    # A write through `.data` moves no version, but on the CPU the values cost nothing to read.
    stamp = format_.tolist() if format_.is_cpu else []
    for name in WEIGHT_FIELDS:
        tensor = buffers[name]
        stamp += [tensor.data_ptr(), 0 if tensor.is_inference() else tensor._version]
    return stamp


def script_stamp_of(format_: Tensor, packed: list[Tensor]) -> list[int]:
    """`stamp_of` for TorchScript, which cannot ask for an address."""
    stamp = [int(format_[2]) if format_.is_cpu else -1]
    for tensor in [format_] + packed:  # noqa: RUF005  # TorchScript has no unpacking here
        stamp.append(0 if tensor.is_inference() else torch.ops.aten._version(tensor))
    return stamp


def is_traced(format_: Tensor) -> bool:
    """Whether a tracer or a function transform keeps Python from the tensors' values."""
    return (
        torch.compiler.is_compiling()
        or type(format_) is not Tensor
        or torch._C._is_tracing()
        or torch._C._are_functorch_transforms_active()
    )


def checked_rotation(buffers: Mapping[str, Any], rows: int, columns: int, if_meta: int) -> int:
    """Raises ValueError if the weight is damaged."""
    stored = {name: buffers[name] for name in WEIGHT_FIELDS if buffers.get(name) is not None}
    try:
        check_stored(stored, rows, columns)
    except ValueError as error:
        raise ValueError(f"Int8Linear: {error}") from None
    return if_meta if buffers["format"].is_meta else rotation_of(buffers["format"])


def rotation_when_compiled(rows: int, columns: int, *fields: Any) -> int:
    """Dynamo runs this once, on the real tensors."""
    return checked_rotation(dict(zip(WEIGHT_FIELDS, fields, strict=True)), rows, columns, if_meta=0)


# What torch.compiler.assume_constant_result does, without the seconds it takes to import Dynamo.
rotation_when_compiled._dynamo_marked_constant = True  # type: ignore[attr-defined]


def assert_rotation(format_: Tensor, hadamard: Tensor | None) -> None:
    """A traced graph has its rotation built in. This checks it on the device, with no wait."""
    if not torch.compiler.is_compiling():
        format_ = torch.func.debug_unwrap(format_)  # vmap has no rule for an assertion
    torch._assert_async(
        (format_[..., 2] == block_size_of(hadamard)).all(),
        "Int8Linear: format names another rotation than the layer had when it was traced; "
        "set the tensors with load_state_dict, or trace the layer again",
    )
