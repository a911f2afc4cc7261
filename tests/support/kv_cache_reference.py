"""A cache write by torch's own indexing, bit for bit."""

import torch

BITS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


def random_bits(shape, dtype):
    """Any bit pattern, signalling NaNs included."""
    high = 2 if dtype == torch.bool else 256
    return torch.randint(high, (*shape, dtype.itemsize), dtype=torch.uint8).view(dtype)[..., 0]


def write_token_by_token(cache, value, input_pos, ring):
    cache, value = cache.view(BITS[cache.itemsize]), value.view(BITS[value.itemsize])
    batch, length = value.shape[:2]
    positions = torch.as_tensor(input_pos)
    for b in range(batch):
        for s in range(length):
            position = int(positions[(b, s)[: positions.dim()]])
            if position == -1 and isinstance(input_pos, torch.Tensor):
                continue
            slot = position if positions.dim() == 2 else position + s
            cache[b, slot % cache.shape[1] if ring else slot] = value[b, s]
