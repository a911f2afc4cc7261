"""A checkpoint's packed weights, described before any is read."""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from gpuops.nn._formats.planes import PLANE_FORMATS

# The weights that pass through the host and the device's scratch memory at a time.
CHUNK_WEIGHTS = 2**24


class CheckpointError(ValueError):
    def __init__(self, problem: str) -> None:
        super().__init__(f"load: {problem}")


@dataclass
class Stored:
    """A matrix of a file. `read` gives its codes and terms on a device, some rows at a time."""

    name: str
    format_name: str
    rows: int
    columns: int
    block: int
    read: Callable[[torch.device], Iterable[tuple[Tensor, Tensor]]]
    input_order: Tensor | None = None  # the feature that each column multiplies


@dataclass
class Weight:
    """Row `i` is row `row_order[i]` of the pieces, which stand one below another."""

    pieces: list[Stored]
    row_order: Tensor | None = None

    def __post_init__(self) -> None:
        first = self.first = self.pieces[0]
        self.rows = sum(piece.rows for piece in self.pieces)
        if first.block % 32 or first.columns % first.block:
            raise CheckpointError(
                f"{first.name} has {first.columns} columns in groups of {first.block}, and gpuops "
                "takes whole groups of a multiple of 32; use another checkpoint of this model"
            )
        if len({(each.format_name, each.columns, each.block) for each in self.pieces}) > 1:
            raise CheckpointError(f"the experts beside {first.name} are not all stored alike")

    def input_orders(self, device: torch.device) -> Tensor | None:
        """A row for each piece, if any has an order."""
        orders, usual = [each.input_order for each in self.pieces], torch.arange(self.first.columns)
        if all(each is None for each in orders):
            return None
        return torch.stack([usual if each is None else each for each in orders]).to(device)

    def empty_fields(self, device: torch.device | str) -> list[Tensor]:
        form = PLANE_FORMATS[self.first.format_name]
        layout = form.layout(self.rows, self.first.columns, form.number + self.first.block)
        return [torch.empty(shape, dtype=dtype, device=device) for dtype, shape in layout.values()]

    def count_bytes(self) -> int:
        return sum(each.nbytes for each in self.empty_fields("meta"))

    def read_fields(self, device: torch.device) -> list[Tensor]:
        fields, first_row = self.empty_fields(device), 0
        places = torch.arange(self.rows) if self.row_order is None else self.row_order.argsort()
        for piece in self.pieces:
            for codes, terms in piece.read(device):
                own = places[first_row : first_row + len(codes)].to(device)
                packed = PLANE_FORMATS[piece.format_name].packed(codes, terms)
                for whole, part in zip(fields, packed, strict=True):
                    whole.index_copy_(0, own, part)
                first_row += len(codes)
        return fields


@dataclass
class Contents:
    """By the model's names. Only experts' gate and up may be two weights."""

    packed: dict[str, list[Weight]] = field(default_factory=dict)
    floats: dict[str, Callable[[], Tensor]] = field(default_factory=dict)


def check_complete(blank: Any, given: set[str]) -> None:
    """A task's head may be new, as in `from_pretrained`."""
    head, parameters = (
        blank.get_output_embeddings(),
        dict(blank.named_parameters(remove_duplicate=False)),
    )
    needed = {*blank.base_model.parameters(), *(() if head is None else head.parameters())}
    needed -= {parameters.get(key) for key in given}
    if lacking := [key for key, each in parameters.items() if each in needed]:
        raise CheckpointError(
            f"the checkpoint lacks {len(lacking)} of the model's weights, such as {lacking[0]}; "
            "download it again"
        )


def row_chunks(rows: int, columns: int) -> list[slice]:
    step = math.ceil(CHUNK_WEIGHTS / columns)
    return [slice(first, first + step) for first in range(0, rows, step)]
