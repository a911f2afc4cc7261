"""Saves the TorchScript module that main.cpp runs: python save_module.py module.pt"""

import sys

import torch
from torch import Tensor

import gpuops  # noqa: F401  # registers torch.ops.gpuops


class Step(torch.nn.Module):
    """Caches and quantizes hidden states, [batch, seq, 32], and scores them against labels."""

    cache: Tensor

    def __init__(self) -> None:
        super().__init__()
        self.head = torch.nn.Linear(32, 1000)
        self.register_buffer("cache", torch.zeros(2, 16, 4, 8))

    def forward(
        self, hidden: Tensor, labels: Tensor, position: int
    ) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        torch.ops.gpuops.kv_cache_update(self.cache, hidden.detach().unflatten(2, (4, 8)), position)
        codes, _, scale, offset = torch.ops.gpuops.quantize_pack_int8(hidden)
        loss = torch.ops.gpuops.fused_cross_entropy(self.head(hidden), labels)
        return loss, codes, scale, offset


if __name__ == "__main__":
    torch.manual_seed(0)
    torch.jit.script(Step()).save(sys.argv[1])
