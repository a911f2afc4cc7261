"""Where one batch's sequences lie in transformers' paged cache, and attention over them."""

from itertools import accumulate, groupby
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from gpuops.ops.attention import cached_attention
from gpuops.ops.kv_cache import kv_cache_update


class Sequence(NamedTuple):
    name: str
    past: int  # tokens in the cache
    new: int


class Run(NamedTuple):
    """What one call attends for: a prompt, or neighbours that have one new token each."""

    tokens: slice
    positions: Tensor
    table: Tensor
    earlier_slots: Tensor | None  # of a prompt, if the layer's cache is a ring


def window_of(allocator: Any) -> int | None:
    return getattr(allocator, "sliding_window", None)


def count_pages(allocator: Any, tokens: int) -> int:
    return -(-min(tokens, window_of(allocator) or tokens) // allocator.tokens_per_page)


def numbers_of(allocator: Any, sequences: list[Sequence], rows: int, reach: int) -> Tensor:
    """Each token's slot, each row's position, and the table. Rows past the sequences are idle."""
    tokens = sum(each.new for each in sequences) + rows - len(sequences)
    numbers = np.full(tokens + rows * (1 + count_pages(allocator, reach)), -1, np.int32)
    slots, positions, table = np.split(numbers, [tokens, tokens + rows])
    written = [slot for each in sequences for slot in allocator.get_write_indices(*each)]
    slots[: len(written)] = written
    window = window_of(allocator) or reach
    for row, (pages, each) in enumerate(zip(table.reshape(rows, -1), sequences, strict=False)):
        # One token sees all of a full ring, and a softmax does not mind the order.
        positions[row] = min(each.past, window - 1)
        blocks = allocator.block_table[each.name][: len(pages)]
        pages[: len(blocks)] = blocks
    table[table > 0] *= allocator.block_physical_stride // allocator.tokens_per_page
    return torch.from_numpy(numbers)


class Layout:
    """For the layers of one kind, which have the same pages. None is longer than `reach`."""

    def __init__(self, allocator: Any, sequences: list[Sequence], rows: int, reach: int) -> None:
        self.allocator, self.rows, self.reach = allocator, rows, reach
        device = allocator.cache_tensor.device
        self.numbers = numbers_of(allocator, sequences, rows, reach).to(device)
        counts = [each.new for each in sequences] + [1] * (rows - len(sequences))
        starts = [0, *accumulate(counts)]
        self.slots, positions, table = self.numbers.tensor_split([starts[-1], starts[-1] + rows])
        table = table.view(rows, -1)
        self.runs = []
        for _, group in groupby(range(rows), lambda row: -1 if counts[row] == 1 else row):
            members = list(group)
            first, end = members[0], members[-1] + 1
            pages, earlier = table[first:end], None
            if counts[first] > 1:
                name, past, new = sequences[first]
                pages = pages[:, : count_pages(allocator, past + new)]
                if window_of(allocator):
                    slots = allocator.get_read_indices(name, past, 0)
                    earlier = torch.tensor(slots, dtype=torch.int32, device=device)
            tokens = slice(starts[first], starts[end])
            self.runs.append(Run(tokens, positions[first:end], pages, earlier))

    def renew(self, sequences: list[Sequence]) -> None:
        """For another batch of single tokens, in the same memory."""
        self.numbers.copy_(numbers_of(self.allocator, sequences, self.rows, self.reach))


class Paged:
    """Stands in for a layer's keys and values, which it has written to their pages."""

    def __init__(self, layout: Layout, layer: int, key: Tensor, value: Tensor) -> None:
        self.layout = layout
        self.caches = layout.allocator._kv_page_views[layer]
        self.rings: dict[int, list[Tensor]] = {}
        for cache, given in zip(layout.allocator._kv_token_views[layer], (key, value), strict=True):
            new = given.transpose(1, 2).to(cache.dtype)
            # A prompt overwrites keys in a ring that its first tokens still see.
            for run in layout.runs:
                if run.earlier_slots is not None:
                    parts = cache.index_select(0, run.earlier_slots)[None], new[:, run.tokens]
                    self.rings.setdefault(run.tokens.start, []).append(torch.cat(parts, 1))
            kv_cache_update(cache[None], new, layout.slots[None])

    def to(self, device: Any) -> "Paged":
        """A layer that shares another's keys asks for them on its own device."""
        return self

    def attend(self, query: Tensor, **settings: Any) -> Tensor:
        """`query` is `[1, tokens, heads, dim]`."""
        results = []
        for run in self.layout.runs:
            own = query[0, run.tokens].unflatten(0, (len(run.positions), -1))
            if run.earlier_slots is None:
                keys, values = self.caches
                result = cached_attention(
                    own, keys, values, run.positions, block_table=run.table, **settings
                )
            else:
                keys, values = self.rings[run.tokens.start]
                start, window = len(run.earlier_slots), window_of(self.layout.allocator)
                result = cached_attention(own, keys, values, start, window=window, **settings)
            results.append(result.flatten(0, 1))
        return (torch.cat(results) if len(results) > 1 else results[0])[None]
