"""Keeps a scripted or traced `Int8Linear`'s rotation in step with its `format`."""

from typing import Any

import torch
from torch import Tensor

from gpuops.nn._formats import FORMATS
from gpuops.nn._int8.rotation import block_size_of


def script_stamp_of(format_: Tensor, packed: list[Tensor]) -> list[int]:
    """Changes when a tensor is written to. TorchScript cannot ask for an address."""
    stamp = [int(format_[2]) if format_.is_cpu else -1]
    for tensor in [format_] + packed:  # noqa: RUF005  # TorchScript has no unpacking here
        stamp.append(0 if tensor.is_inference() else torch.ops.aten._version(tensor))
    return stamp


def rotation_when_compiled(rows: int, columns: int, *fields: Any) -> int:
    """Dynamo runs this once, on the real tensors."""
    form = FORMATS["int8"]
    return form.checked_setting(
        dict(zip(form.weight_fields, fields, strict=True)), rows, columns, 0
    )


# What torch.compiler.assume_constant_result does, without the seconds it takes to import Dynamo.
rotation_when_compiled._dynamo_marked_constant = True  # type: ignore[attr-defined]


def assert_rotation(format_: Tensor, hadamard: Tensor | None) -> None:
    """A traced graph has its rotation built in. This checks it on the device, with no wait."""
    if not torch.compiler.is_compiling():
        format_ = torch.func.debug_unwrap(format_)  # vmap has no rule for an assertion
    check = torch.ops.gpuops._assert_async if torch.jit.is_tracing() else torch._assert_async
    check(
        (format_[..., 2] == block_size_of(hadamard)).all(),
        "Int8Linear: format names another rotation than the layer had when it was traced; "
        "set the tensors with load_state_dict, or trace the layer again",
    )
