"""A small GPT whose attention can keep its keys and values in a gpuops cache."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import gpuops

Cache = list[Tensor]  # keys and values, each [batch, context, heads, head size]


class Block(nn.Module):
    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.heads = heads
        self.attention_input = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 3 * width))
        self.attention_output = nn.Linear(width, width)
        self.mlp = nn.Sequential(
            nn.LayerNorm(width), nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)
        )

    def forward(self, x: Tensor, cache: Cache | None, position: int) -> Tensor:
        length = x.shape[1]
        q, k, v = self.attention_input(x).unflatten(-1, (3, self.heads, -1)).unbind(2)
        if cache is not None:
            gpuops.kv_cache_update(cache, [k, v], position)
            k, v = (stored[:, : position + length] for stored in cache)
        # A call either starts at position 0 or brings one token, which sees all before it.
        attended = F.scaled_dot_product_attention(
            q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2), is_causal=position == 0
        )
        x = x + self.attention_output(attended.transpose(1, 2).flatten(2))
        return x + self.mlp(x)


class SmallGPT(nn.Module):
    def __init__(
        self, vocabulary: int, context: int, width: int = 128, heads: int = 4, layers: int = 2
    ) -> None:
        super().__init__()
        self.cache_shape = (1, context, heads, width // heads)
        self.tokens = nn.Embedding(vocabulary, width)
        self.positions = nn.Embedding(context, width)
        self.blocks = nn.ModuleList(Block(width, heads) for _ in range(layers))
        self.norm = nn.LayerNorm(width)
        self.head = nn.Linear(width, vocabulary)
        for embedding in (self.tokens, self.positions):
            nn.init.normal_(embedding.weight, std=0.1)

    def hidden(
        self, tokens: Tensor, caches: list[Cache] | None = None, position: int = 0
    ) -> Tensor:
        x = self.tokens(tokens) + self.positions.weight[position : position + tokens.shape[1]]
        for i, block in enumerate(self.blocks):
            x = block(x, None if caches is None else caches[i], position)
        return self.norm(x)

    def forward(
        self, tokens: Tensor, caches: list[Cache] | None = None, position: int = 0
    ) -> Tensor:
        return self.head(self.hidden(tokens, caches, position))

    def new_caches(self) -> list[Cache]:
        # torch's attention reads these, so on the CPU they stay in ordinary memory.
        device = self.head.weight.device
        place = gpuops.resident if device.type == "cuda" else torch.clone
        empty = torch.zeros(self.cache_shape, device=device)
        return [[place(empty), place(empty)] for _ in self.blocks]
