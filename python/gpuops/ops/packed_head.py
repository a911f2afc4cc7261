"""Hands a quantized layer's weight to the losses that include a head's product."""

from collections.abc import Callable
from typing import Any, NamedTuple

from torch import Tensor


class PackedHead(NamedTuple):
    fields: list[Tensor]
    format_name: str
    shape: tuple[int, int]
    prepare_input: Callable[[Tensor], Tensor]


def head_arguments(input: Tensor, weight: Any) -> dict[str, Any]:
    """Those of a packed head, which only the private ops take, include `packed_head`."""
    source = getattr(weight, "_source", None)  # a quantized layer's `weight` knows its layer
    head = weight if source is None or source() is None else source()._as_head()
    if not isinstance(head, PackedHead):
        return {"input": input, "linear_weight": weight}
    return {
        "input": head.prepare_input(input),
        "linear_weight": input.new_empty(()).expand(head.shape),
        "packed_head": head.fields,
        "head_format": head.format_name,
    }
