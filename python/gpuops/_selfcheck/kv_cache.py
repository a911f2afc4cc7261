"""Writing a cache, and copying to and from resident memory."""

import torch
import torch.nn.functional as F
from torch import Tensor

import gpuops
from gpuops._selfcheck.case import BF16, F16, F32, FLOATS, Example, Op, Shape
from gpuops._selfcheck.comparison import Comparison


def update(
    shape: Shape, dtype: torch.dtype = F32, positions: str = "sequence", ring: bool = False
) -> Example:
    """`shape` is the tokens and the head's size. In a ring they wrap round."""
    (tokens, dim), starts = shape, torch.tensor([3, 3 if positions == "int" else 2])
    slots, each = tokens + (1 if ring else 3), starts[:, None] + torch.arange(tokens)
    before, new = (torch.randn(2, n, 1, dim).to(dtype) for n in (slots, tokens))
    given = {"int": {}, "sequence": {"input_pos": starts}, "token": {"input_pos": each.int()}}

    def call(cache: Tensor, value: Tensor, input_pos: Tensor | int = 3) -> list[Tensor]:
        gpuops.kv_cache_update(cache, value, input_pos, ring=ring)
        return [cache]

    def compare(cache: Tensor) -> list[Comparison]:
        expected = before.index_put((torch.arange(2)[:, None], each % slots), new)
        return [Comparison("the cache", cache, expected)]

    return Example({"cache": before, "value": new} | given[positions], call, compare, ("cache",))


def int8_update(shape: Shape, dtype: torch.dtype = F32) -> Example:
    new = torch.randn(1, shape[0], 2, shape[1]).to(dtype)
    stored = F.pad(new.double(), (0, 0, 0, 0, 1, 0))  # at position 1

    def call(cache: Tensor, value: Tensor, scales: Tensor) -> list[Tensor]:
        gpuops.kv_cache_update(cache, value, 1, scales=scales)
        return [cache, scales]

    def compare(cache: Tensor, scales: Tensor) -> list[Comparison]:
        exact = stored.abs().amax(-1) / 127
        return [
            Comparison("the scales", scales, exact, 2e-7 * exact),
            Comparison("the codes", cache, (stored / exact[..., None]).nan_to_num(), 1e-4),
        ]

    empty = {"cache": torch.zeros(stored.shape).char(), "scales": torch.zeros(stored.shape[:3])}
    return Example(empty | {"value": new}, call, compare, ("cache", "scales"))


def round_trip(shape: Shape, dtype: torch.dtype = F32, step: int = 1) -> Example:
    values = torch.randn(shape).to(dtype)
    return Example(
        {"tensor": values},
        lambda tensor: [gpuops.to_host(gpuops.resident(tensor)[:, ::step])],
        lambda copy: [Comparison("the copy", copy, values[:, ::step])],
    )


add = Op("kv_cache_update", update).add
add(dtype=F16, shape=[(1, 64), (5, 64)], positions=["int", "sequence", "token"], ring=[False, True])
add(dtype=[F32, BF16], shape=(5, 3), positions="int")
add = Op("kv_cache_update with scales", int8_update).add
add(dtype=FLOATS, shape=(3, 128))
add(dtype=FLOATS, shape=[(n, dim) for n in (1, 100) for dim in (64, 128, 256)], model_size=True)
Op("resident", round_trip).add(dtype=[F32, BF16], shape=(70, 300), step=[1, 3])
