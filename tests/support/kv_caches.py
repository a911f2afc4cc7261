"""Small KVCaches, tokens for them, and the ways to copy one."""

import copy
import pickle

import safetensors.torch
import torch
from attention_reference import assert_attention, attention_reference
from module_copies import reloaded, scripted_and_reloaded
from placement import same_bits

import gpuops
from gpuops.nn import KVCache

KINDS = {
    "float": {},
    "int8": {"dtype": torch.int8},
    "ring": {"window": 4, "max_seq": 4},
    "centered": {"center_keys": True},
}


def make(kind="float", device="cpu", **changes):
    settings = {"max_batch": 4, "max_seq": 24, "heads": 1, "dim": 8, "dtype": torch.float32}
    return KVCache(**(settings | KINDS[kind] | changes), device=device)


class Tokens:
    """Queries, keys and values that every type of cache holds exactly."""

    def __init__(self, place=lambda tensor: tensor, batch=3, v_dim=8):
        self.place = place
        self.q = torch.randn(batch, 24, 2, 8)
        self.k, self.v = (torch.randint(-127, 128, (batch, 24, 1, n)) / 64 for n in (8, v_dim))
        self.k[..., 0] = self.v[..., 0] = 127 / 64

    def __getitem__(self, positions):
        return [self.place(tensor[:, positions]) for tensor in (self.q, self.k, self.v)]

    def select(self, index):
        self.q, self.k, self.v = self.q[index], self.k[index], self.v[index]

    def check(self, cache, start, end, attend=None, **options):
        """Attends with tokens [start, end), which must see all the earlier ones."""
        result = (cache.attend if attend is None else attend)(*self[start:end], **options)
        expected = attention_reference(
            self.q[:, start:end], self.k, self.v, start, window=cache.window, **options
        )
        assert_attention(result, expected)
        assert cache.cursor[-1] == end  # a cache from a TorchScript file has no `length`
        assert getattr(cache, "length", end) == end
        return result


def filled(kind, device, length=11):
    cache, tokens = make(kind, device), Tokens(lambda tensor: tensor.to(device))
    cache.update(*tokens[:length][1:])
    return cache, tokens


def assert_same_state(state, expected):
    assert state.keys() == expected.keys()
    assert all(same_bits(state[name], expected[name]) for name in expected)


def assert_resident(cache):
    held = [cache.k_cache, cache.v_cache, cache.k_scales, cache.v_scales]
    assert all(gpuops.is_resident(tensor) for tensor in held if tensor is not None)


def loaded_into(empty, state, **options):
    empty.load_state_dict(state, **options)
    return empty


def in_inference_mode(cache, kind):
    with torch.inference_mode():
        return copy.deepcopy(reloaded(cache))


COPIES = {
    "larger": lambda cache, kind: loaded_into(
        make(kind, cache.k_cache.device, max_batch=5, max_seq=30),
        safetensors.torch.load(safetensors.torch.save(cache.state_dict())),
    ),
    "assign": lambda cache, kind: loaded_into(make(kind, "meta"), cache.state_dict(), assign=True),
    "torch.load": lambda cache, _: reloaded(cache),
    "pickle": lambda cache, _: pickle.loads(pickle.dumps(cache)),
    "deepcopy": lambda cache, _: copy.deepcopy(cache),
    "inference_mode": in_inference_mode,
    "script": lambda cache, _: scripted_and_reloaded(cache),
}
