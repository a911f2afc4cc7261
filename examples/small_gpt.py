"""A small GPT that can generate from a gpuops cache, with int8 layers."""

import copy

import torch.nn.functional as F
from torch import Tensor, nn

from gpuops.nn import Int8Linear, KVCache


class Block(nn.Module):
    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.heads = heads
        self.attention_input = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 3 * width))
        self.attention_output = nn.Linear(width, width)
        self.mlp = nn.Sequential(
            nn.LayerNorm(width), nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)
        )

    def forward(self, x: Tensor, cache: KVCache | None) -> Tensor:
        q, k, v = self.attention_input(x).unflatten(-1, (3, self.heads, -1)).unbind(2)
        if cache is None:
            q, k, v = (tensor.transpose(1, 2) for tensor in (q, k, v))
            attended = F.scaled_dot_product_attention(q, k, v, is_causal=True).transpose(1, 2)
        else:
            attended = cache.attend(q, k, v)
        x = x + self.attention_output(attended.flatten(2))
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

    def hidden(self, tokens: Tensor, caches: list[KVCache] | None = None) -> Tensor:
        start = 0 if caches is None else caches[0].length
        x = self.tokens(tokens) + self.positions.weight[start : start + tokens.shape[1]]
        for i, block in enumerate(self.blocks):
            x = block(x, None if caches is None else caches[i])
        return self.norm(x)

    def forward(self, tokens: Tensor, caches: list[KVCache] | None = None) -> Tensor:
        return self.head(self.hidden(tokens, caches))

    def new_caches(self) -> list[KVCache]:
        like = self.tokens.weight
        return [
            KVCache(*self.cache_shape, dtype=like.dtype, device=like.device) for _ in self.blocks
        ]

    def quantized(self) -> "SmallGPT":
        """A copy whose linear layers are int8."""
        duplicate = copy.deepcopy(self)
        for name, module in self.named_modules():
            if isinstance(module, nn.Linear):
                duplicate.set_submodule(name, Int8Linear.from_float(module))
        return duplicate
