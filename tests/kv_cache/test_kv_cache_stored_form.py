"""Files that earlier releases wrote of nn.KVCache."""

import pytest
import torch
import torchscript
from attention_reference import assert_attention, attention_reference
from kv_cache_fixtures import FIXTURES, FORMS, HELD, KINDS, empty_cache, tokens

import gpuops


def load(kind, form, device):
    path = FIXTURES / f"kv_cache_{kind}_{form}"
    if form == "script.jit":
        return torchscript.load(path, map_location=device)
    if form == "module.pt":
        return torch.load(path, map_location=device)
    cache = empty_cache(kind).to(device)
    cache.load_state_dict(torch.load(path))
    return cache


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("kind", KINDS)
def test_a_stored_cache_loads_and_continues(device, kind, form):
    cache, (q, k, v) = load(kind, form, device), (tensor.flip(0) for tensor in tokens())
    keys = cache.textures.whole(0) if "texture" in kind else cache.k_cache
    assert gpuops.is_resident(keys) and keys.dtype == KINDS[kind]["dtype"]
    cache.reorder(torch.tensor([1, 0]))
    cache.crop(HELD - 1)
    cache.update(*(tensor[:, HELD - 1 : HELD].to(device) for tensor in (k, v)))
    result = cache.attend(*(tensor[:, HELD:].to(device) for tensor in (q, k, v)))
    window = KINDS[kind].get("window")
    assert_attention(result, attention_reference(q[:, HELD:], k, v, HELD, window=window))
