"""KVCache(storage="texture"), against float64 and against a buffer cache."""

import gc

import pytest
import torch
from attention_reference import assert_attention, attention_reference
from hypothesis import given, settings
from hypothesis import strategies as st
from kv_caches import COPIES, Tokens, assert_same_state, loaded_into, make
from placement import FLOATS, Counted, host, same_bits

import gpuops
from gpuops.nn import KVCache

each_kind = pytest.mark.parametrize("kind", ["float", "ring", "centered"])


def texture(kind="float", device="cpu", **changes):
    return make(kind, device, storage="texture", **changes)


@pytest.mark.kernel
@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize(("dim", "v_dim"), [(64, 64), (22, 5)])
def test_texels_keep_every_bit_and_attention_reads_them(place, tune, dtype, dim, v_dim):
    tune({"texture_side": 64})  # so that a head takes several pages, and pages lie side by side
    cache = KVCache(
        3, 450, 3, dim, v_dim=v_dim, dtype=dtype, device=place.device, storage="texture"
    )
    q, k, v = (torch.randn(2, 140, h, d).to(dtype) for h, d in [(6, dim), (3, dim), (3, v_dim)])
    v[0, 0, 0, 0] = torch.finfo(dtype).tiny / 4
    cache.update(place(k[:, :130]), place(v[:, :130]))
    for start, end in [(130, 139), (139, 140)]:
        tokens = [place(each[:, start:end]) for each in (q, k, v)]
        with gpuops.profile() as profile:
            result = cache.attend(*tokens)
        assert_attention(result, attention_reference(q[:, start:end], k, v, start))
        names = {kernel.name.rstrip("1236") for kernel in profile.kernels}
        padding = {"strided_copy"} if dim % 4 else set()  # of the query and the result
        assert names == {"texture_copy_texture", "attention_decode_texture", *padding}
    assert same_bits(cache.k_cache[:2, :140], k) and same_bits(cache.v_cache[:2, :140], v)
    assert not host(cache.k_cache)[2].any() and not host(cache.v_cache)[:, 140:].any()


def test_a_cache_longer_than_any_image(device):
    cache = KVCache(1, 70000, 1, 4, dtype=torch.float16, device=device, storage="texture")
    q, k, v = torch.randn(3, 1, 70000, 1, 4).half()
    cache.update(k[:, :-1].to(device), v[:, :-1].to(device))
    result = cache.attend(*(each[:, -1:].to(device) for each in (q, k, v)))
    assert_attention(result, attention_reference(q[:, -1:], k, v, 69999))


@each_kind
def test_prompt_steps_crop_and_reorder(place, kind):
    cache, tokens = texture(kind, place.device), Tokens(place)
    assert isinstance(cache, KVCache)
    assert gpuops.is_resident(tokens.check(cache, 0, 13)) == place.resident
    cache.update(*tokens[13:22][1:])
    tokens.check(cache, 22, 22)
    cache.crop(20)
    index = torch.tensor([2, 0, 0, 1])
    cache.reorder(index)
    tokens.select(index)
    mask = place(torch.rand(4, 21) > 0.3)
    tokens.check(cache, 20, 21, attend=cache, scale=0.7, first_pos=2, key_mask=mask)
    cache.reset()
    Tokens(place, 2).check(cache, 0, 3)


@settings(max_examples=15, derandomize=True, deadline=None)
@given(st.sampled_from(["float", "ring"]), st.lists(st.integers(0, 11), max_size=2), st.booleans())
def test_the_two_kinds_store_the_same_and_load_each_other(kind, counts, attends):
    caches, tokens, length = [make(kind), texture(kind)], Tokens(), 0
    for count in counts:
        for cache in caches:
            q, k, v = tokens[length : length + count]
            cache.attend(q, k, v) if attends else cache.update(k, v)
        length += count
    assert_same_state(*(cache.state_dict() for cache in caches))
    for empty, source in zip([texture(kind), make(kind)], caches, strict=True):
        tokens.check(loaded_into(empty, source.state_dict()), length, length + 2)


@each_kind
@pytest.mark.parametrize("route", ["torch.load", "pickle", "deepcopy", "inference_mode", "script"])
def test_a_copy_is_a_texture_of_its_own(device, kind, route):
    cache, tokens = texture(kind, device), Tokens(lambda tensor: tensor.to(device))
    tokens.check(cache, 0, 11)
    before = cache.state_dict()
    twin = COPIES[route](cache, kind)
    twin.reorder(torch.tensor([1, 2, 0]))
    tokens.select([1, 2, 0])
    tokens.check(twin, 11, 13)
    assert hasattr(twin, "textures")
    assert_same_state(cache.state_dict(), before)


def test_casting_and_loading_onto_the_meta_device(device):
    cache, tokens = texture("float", device), Tokens(lambda tensor: tensor.to(device))
    cache.update(*tokens[:5][1:])
    assigned = loaded_into(texture("float", "meta"), cache.half().state_dict(), assign=True)
    assert cache.k_cache.dtype == torch.float16 and "storage=texture" in repr(assigned)
    tokens.check(cache, 5, 6)
    tokens.check(assigned, 5, 6)


def test_it_holds_no_buffer_and_frees_its_images():
    gc.collect()
    with Counted() as made:
        cache = KVCache(2, 1024, 4, 64, dtype=torch.float16, storage="texture")
        gpuops.synchronize()
    assert 2**21 <= made["bytes_allocated"] < 2**22
    assert sum(each.nbytes for each in cache.buffers()) < 100
    cache.k_cache.fill_(1)
    assert not host(cache.k_cache).any()
    with Counted() as freed:
        del cache
    assert freed["bytes_allocated"] == -made["bytes_allocated"]


def test_compile_runs_it_eagerly_and_export_is_refused():
    cache, tokens = texture(), Tokens()
    torch.compiler.reset()
    compiled = torch.compile(cache, backend="aot_eager")
    for start in range(3):
        tokens.check(cache, start, start + 1, attend=compiled)
    with pytest.raises(RuntimeError, match="a graph cannot hold a texture"):
        torch.export.export(cache, tuple(tokens[3:4]))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda q, k, v: (q, k[..., :4], v), "key to have shape"),
        (lambda q, k, v: (q[..., :4], k, v), "query to have shape"),
        (lambda q, k, v: (q, k, v.requires_grad_()), "value requires grad"),
        (lambda q, k, v: [each.repeat(1, 30, 1, 1) for each in (q, k, v)], "the cache is full"),
    ],
)
def test_a_mistake_loses_nothing(change, message):
    cache, tokens = texture(), Tokens()
    tokens.check(cache, 0, 5)
    with pytest.raises((RuntimeError, IndexError), match=message):
        cache.attend(*change(*tokens[5:6]))
    tokens.check(cache, 5, 6)


def test_what_cannot_be_a_texture_is_refused_by_name(tune):
    with pytest.raises(TypeError, match="storage='texture', got int8"):
        texture("int8")
    with pytest.raises(ValueError, match=r"storage to be 'buffer' or.*got 'image'"):
        make(storage="image")
    tune({"texture_side": 2})
    with pytest.raises(RuntimeError, match="fits a texture of 2 texels a side"):
        texture()
    tune({"texture_side": 0})
    with pytest.raises(RuntimeError, match="lacks 3-D storage images with four 32-bit channels"):
        texture()
