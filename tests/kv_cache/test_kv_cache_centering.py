"""nn.KVCache(center_keys=True), with keys whose bias would swamp int8."""

import pytest
import torch
from attention_reference import attention_reference
from kv_caches import COPIES, assert_same_state, loaded_into, make
from module_copies import ResidentReads
from placement import host
from torch.testing import assert_close

import gpuops


def centered(kind="int8", device="cpu"):
    return make(kind, device, dtype=torch.int8, center_keys=True)


class BiasedTokens:
    """Each sequence has a bias of its own, of some hundreds."""

    def __init__(self, place=lambda tensor: tensor):
        self.place = place
        self.q, self.k, self.v = (torch.randn(3, 24, heads, 8) for heads in (2, 1, 1))
        self.k[..., :2] += 300 * torch.randn(3, 1, 1, 2)

    def __getitem__(self, positions):
        return [self.place(tensor[:, positions]) for tensor in (self.q, self.k, self.v)]

    def error(self, cache, start, end, first_pos=None):
        first = None if first_pos is None else self.place(first_pos)
        result = host(cache.attend(*self[start:end], first_pos=first))
        seen = {"window": cache.window, "first_pos": 0 if first_pos is None else first_pos}
        expected, _ = attention_reference(self.q[:, start:end], self.k, self.v, start, **seen)
        return (result - expected).norm() / expected.norm()

    def check(self, *arguments):
        assert self.error(*arguments) < 0.02


@pytest.mark.parametrize("kind", ["int8", "ring"])
@pytest.mark.parametrize("first_call", [0, 1, 13])
def test_each_new_prompt_gets_its_own_offsets(place, kind, first_call):
    cache = centered(kind, place.device)
    for empty in (cache.reset, lambda: cache.crop(0), cache.reset):
        tokens = BiasedTokens(place)
        cache.update(*tokens[:first_call][1:])
        tokens.check(cache, first_call, 23)
        cache.crop(22)
        tokens.check(cache, 22, 23)
        empty()
    assert tokens.error(make(kind, place.device, dtype=torch.int8), 0, 23) > 0.1


@pytest.mark.parametrize("padding", [1e6, torch.nan])
def test_padding_stays_out_of_the_offsets(place, padding):
    cache, tokens, first_pos = (
        centered(device=place.device),
        BiasedTokens(place),
        torch.tensor([0, 9, 3]),
    )
    tokens.k[1, :9] = tokens.k[2, :3] = padding
    tokens.check(cache, 0, 12, first_pos)
    tokens.check(cache, 12, 13, first_pos)


def test_an_infinite_key_spares_the_tokens_before_it():
    cache, tokens = centered(), BiasedTokens()
    tokens.k[:, 12] = torch.inf
    cache.update(*tokens[:13][1:])
    cache.crop(11)
    tokens.check(cache, 11, 12)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_sixteen_bit_tokens(device, dtype):
    tokens = BiasedTokens(lambda tensor: tensor.to(device, dtype))
    tokens.k = tokens.k.to(dtype)
    cache = centered(device=device)
    tokens.check(cache, 0, 23)
    tokens.check(cache, 23, 24)


@pytest.mark.parametrize("route", [*COPIES, "moved"])
def test_the_offsets_follow_a_copy_and_a_reorder(device, route):
    cache, tokens = centered(device="cpu" if route == "moved" else device), BiasedTokens()
    cache.update(*(tensor.to(cache.k_cache.device) for tensor in tokens[:11][1:]))
    if route == "moved":
        duplicate = cache.half().to(device)
    elif route in ("larger", "assign"):
        empty = centered(device="meta" if route == "assign" else device)
        duplicate = loaded_into(empty, cache.state_dict(), assign=route == "assign")
    else:
        duplicate = COPIES[route](cache, "int8")
    if duplicate is not cache:
        cache.key_offsets.zero_()
    index = [2, 0, 1, 0]
    duplicate.reorder(torch.tensor(index))
    tokens.q, tokens.k, tokens.v = tokens.q[index], tokens.k[index], tokens.v[index]
    tokens.place = lambda tensor: tensor.to(device)
    tokens.check(duplicate, 11, 24)


def test_the_stored_form_is_version_2_and_a_copy():
    cache, tokens = centered(), BiasedTokens()
    cache.update(*tokens[:11][1:])
    state = cache.state_dict()
    cache.reset()
    cache.update(*BiasedTokens()[:2][1:])
    assert state["format"].tolist() == [2, 11]
    keys = state["keys"] * state["key_scales"][..., None] + state["key_offsets"][:, None]
    assert_close(keys, tokens.k[:, :11], rtol=0, atol=0.02)


@pytest.mark.parametrize("dtype", [torch.float32, torch.int8])
@pytest.mark.parametrize("saved_centered", [False, True])
def test_either_version_loads_into_either_cache(device, dtype, saved_centered):
    saved, cache = (
        make("ring", device, dtype=dtype, center_keys=on)
        for on in (saved_centered, not saved_centered)
    )
    tokens = BiasedTokens(lambda tensor: tensor.to(device))
    cache.update(*tokens[:2][1:])
    tokens.k = torch.randn_like(tokens.k) + 1
    saved.update(*tokens[:11][1:])
    tokens.check(loaded_into(cache, saved.state_dict()), 11, 13)


@pytest.mark.parametrize(
    ("change", "options", "message"),
    [
        (lambda k: k, {"softcap": 30.0}, "center_keys=False"),
        (lambda k: k[..., :1], {}, r"heads of \[1, 8\], got \[3, 2, 1, 1\]"),
        (lambda k: k.long(), {}, "float32, float16 or bfloat16"),
        (lambda k: k.to("meta"), {}, "on cpu"),
        (lambda k: k.clone().requires_grad_(), {}, "grad"),
        (lambda k: k, {"first_pos": torch.zeros(2).long()}, "first_pos"),
    ],
)
@pytest.mark.parametrize("length", [0, 5])
def test_a_mistake_loses_nothing(change, options, message, length):
    cache, tokens = centered(), BiasedTokens()
    cache.update(*tokens[:length][1:])
    before, (q, k, v) = cache.state_dict(), tokens[5:7]
    with pytest.raises((ValueError, TypeError, RuntimeError), match=message):
        cache.attend(q, change(k), v, **options)
    assert_same_state(cache.state_dict(), before)
    tokens.check(cache, length, 9)


def test_torch_never_reads_resident_keys():
    cache, prompt = centered(), BiasedTokens(gpuops.resident)[:5]
    first_pos = gpuops.resident(torch.tensor([0, 1, 2]))
    with ResidentReads() as reads:
        cache.attend(*prompt, first_pos=first_pos)
        cache.reorder(torch.tensor([2, 0, 0]))
        make("int8").load_state_dict(cache.state_dict())
    assert reads.names == []
