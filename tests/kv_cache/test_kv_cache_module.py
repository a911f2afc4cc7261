"""nn.KVCache."""

import copy

import pytest
import torch
from attention_reference import assert_attention, attention_reference
from kv_caches import (
    COPIES,
    KINDS,
    Tokens,
    assert_resident,
    assert_same_state,
    filled,
    loaded_into,
    make,
)
from module_copies import ResidentReads, reloaded
from placement import Counted, host, same_bits

import gpuops

each_kind = pytest.mark.parametrize("kind", KINDS)
EXACT_IN_HALF = ["float", "int8", "ring"]


@each_kind
def test_prompt_then_steps_then_reuse(place, kind):
    cache = make(kind, place.device)
    assert_resident(cache)
    for batch in (3, 2):
        tokens = Tokens(place, batch)
        assert (cache.length, cache.batch) == (0, 0)
        assert gpuops.is_resident(tokens.check(cache, 0, 13)) == place.resident
        cache.update(*tokens[13:22][1:])
        tokens.check(cache, 22, 22)
        tokens.check(cache, 22, 23, attend=cache)
        assert cache.batch == batch
        cache.reset()


@pytest.mark.parametrize("kind", ["float", "ring"])
def test_options_reach_the_op(device, kind):
    cache, tokens = make(kind, device, v_dim=4), Tokens(lambda t: t.to(device), v_dim=4)
    first_pos = torch.tensor([0, 7, 2], device=device)
    tokens.check(cache, 0, 12, scale=0.7, softcap=1.5, first_pos=first_pos)
    tokens.check(cache, 12, 13, first_pos=11)


def test_a_step_is_one_submission_and_a_ring_takes_several_tokens_at_a_time():
    cache, tokens = make("ring"), Tokens()
    with Counted() as prompt:
        cache.attend(*tokens[:20])
    with Counted() as step:
        cache.attend(*tokens[20:21])
    assert (prompt["submissions"], step["submissions"]) == (4, 1)


def test_keys_are_cast_to_the_cache(place):
    cache, tokens = make(device=place.device, dtype=torch.float16), Tokens(place)
    tokens.check(cache, 0, 1)
    assert same_bits(cache.state_dict()["keys"], tokens.k[:, :1].half())


@each_kind
def test_crop(device, kind):
    cache, tokens = filled(kind, device, 6)
    cache.update(*(torch.randn(3, 5, 1, 8, device=device) for _ in "kv"))
    cache.crop(6)
    tokens.check(cache, 6, 9)
    cache.crop(0)
    tokens.select([1])
    tokens.check(cache, 0, 2)


def test_a_ring_is_not_cropped_past_what_it_holds():
    cache, tokens = filled("ring", "cpu", 20)
    cache.crop(17)
    with pytest.raises(ValueError, match="at least 15, got 14"):
        cache.crop(14)
    cache.crop(15)
    tokens.check(cache, 15, 16)


@each_kind
@pytest.mark.parametrize("index", [[0, 1, 2], [1, 2, 0], [2, 1, 0, 1], [0, 0, 1], [2]], ids=str)
def test_reorder(device, kind, index):
    cache, tokens = filled(kind, device)
    cache.reorder(torch.tensor(index, device=device, dtype=torch.int32))
    tokens.select(index)
    tokens.check(cache, 11, 12)


def test_reorder_touches_only_the_filled_part():
    cache = make(max_seq=1 << 16)
    cache.update(*Tokens()[:11][1:])
    cache.k_cache[:, 11:] = torch.arange(4.0).view(4, 1, 1, 1)
    with Counted() as counted:
        cache.reorder(torch.tensor([2, 0, 1]))
    assert host(cache.k_cache[:, 11:]).mean((1, 2, 3)).tolist() == [0, 1, 2, 3]
    assert counted["bytes_staged"] == 0


def attending(change):
    return lambda cache, tokens: cache.attend(*change(*tokens[11:22]))


MISTAKES = {
    "seq of value": (attending(lambda q, k, v: (q, k, v[:, :-1])), "one batch and seq"),
    "seq of query": (attending(lambda q, k, v: (q[:, :-1], k, v)), "batch and seq of key"),
    "batch": (attending(lambda *qkv: [t[:2] for t in qkv]), "batch of 3, as the cache holds"),
    "head size": (attending(lambda q, k, v: (q, k, v[..., :4])), "expected value"),
    "dtype": (attending(lambda q, k, v: (q, k, v.long())), "expected value"),
    "grad": (attending(lambda q, k, v: (q.requires_grad_(), k, v)), "grad"),
    "softcap": (lambda cache, tokens: cache.attend(*tokens[11:22], softcap=-1.0), "softcap"),
    "update": (lambda cache, tokens: cache.update(tokens.k[0], tokens.v[0]), "batch, seq, heads"),
    "long crop": (lambda cache, _: cache.crop(12), "from 0 to 11, got 12"),
    "negative crop": (lambda cache, _: cache.crop(-1), "from 0 to 11, got -1"),
    "fractional crop": (lambda cache, _: cache.crop(9.5), "an int"),
    "index": (lambda cache, _: cache.reorder(torch.tensor([1, 3])), "from 0 to 2"),
    "long index": (lambda cache, _: cache.reorder(torch.ones(5).long()), r"to \[4\]"),
    "float index": (lambda cache, _: cache.reorder(torch.ones(3)), "int64 or int32"),
}


@each_kind
@pytest.mark.parametrize("mistake", MISTAKES)
def test_a_mistake_loses_nothing(kind, mistake):
    cache, tokens = filled(kind, "cpu")
    before = cache.state_dict()
    call, message = MISTAKES[mistake]
    with pytest.raises((ValueError, TypeError, IndexError, RuntimeError), match=message):
        call(cache, tokens)
    assert_same_state(cache.state_dict(), before)


def test_a_full_cache_keeps_its_contents(device):
    cache, tokens = filled("float", device, 23)
    for call in (lambda: cache.attend(*tokens[:2]), lambda: cache.update(*tokens[:2][1:])):
        with pytest.raises(IndexError, match="full: it holds 23 of its 24 positions, and got 2"):
            call()
    tokens.check(cache, 23, 24)


@pytest.mark.parametrize(
    "changes",
    [{"max_batch": 0}, {"max_seq": 2.0}, {"dim": 513}, {"window": 25}, {"dtype": torch.float64}],
    ids=str,
)
def test_bad_arguments(changes):
    with pytest.raises((ValueError, TypeError), match=f"KVCache: expected {next(iter(changes))}"):
        make(**changes)


@each_kind
@pytest.mark.parametrize("route", COPIES)
def test_a_copy_is_resident_and_independent(device, kind, route):
    cache, tokens = filled(kind, device)
    duplicate = COPIES[route](cache, kind)
    cache.reset()
    cache.update(*tokens[12:][1:])
    assert_resident(duplicate)
    duplicate.reorder(torch.tensor([2, 0, 1]))
    duplicate.crop(10)
    tokens.select([2, 0, 1])
    duplicate.update(*tokens[10:11][1:])
    expected = attention_reference(tokens.q[:, 11:], tokens.k, tokens.v, 11, window=cache.window)
    assert_attention(duplicate.attend(*tokens[11:]), expected)


def test_the_stored_form_is_as_documented():
    cache, tokens = filled("ring", "cpu")
    expected = {"format": torch.tensor([1, 11]), "keys": tokens.k[:, 3:11]}
    expected["values"] = tokens.v[:, 3:11]
    assert_same_state(cache.state_dict(), expected)
    tokens.check(loaded_into(make("ring"), expected), 11, 12)

    cache, tokens = filled("int8", "cpu")
    state = cache.state_dict()
    assert list(state) == ["format", "keys", "values", "key_scales", "value_scales"]
    assert torch.equal(state["values"] * state["value_scales"][..., None], tokens.v[:, :11])
    assert loaded_into(cache, make("int8").state_dict()).length == 0


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"format": torch.tensor([3, 11, 0])}, "format version 1 or 2, got 3"),
        ({"format": torch.tensor([2, 11])}, "got no key_offsets"),
        ({"key_offsets": torch.zeros(3, 1, 8)}, "version 2 with key_offsets"),
        ({"format": torch.tensor([2, 11]), "key_offsets": torch.zeros(1, 1, 8)}, r"\[3, 1, 8\]"),
        ({"format": torch.tensor([1, 25])}, "at most 24 positions, got 25"),
        ({"format": torch.tensor([1, 12])}, "tokens of 12, got 11"),
        ({"format": None}, "got no format"),
        ({"values": None}, "got no values"),
        ({"values": torch.zeros(3, 11, 1, 4)}, r"values to be torch.float32 \[3, 11, 1, 8\]"),
        ({"keys": torch.zeros(3, 11, 1, 8, dtype=torch.int8)}, "got torch.int8"),
        ({name: torch.zeros(5, 11, 1, 8) for name in ("keys", "values")}, "at most 4 sequences"),
    ],
)
def test_a_bad_state_dict_changes_nothing(changes, message):
    cache, _ = filled("float", "cpu", 5)
    before = cache.state_dict()
    state = filled("float", "cpu")[0].state_dict() | changes
    with pytest.raises(RuntimeError, match=f"KVCache: expected.*{message}"):
        cache.load_state_dict({k: v for k, v in state.items() if v is not None}, strict=False)
    assert_same_state(cache.state_dict(), before)


@pytest.mark.parametrize("kind", EXACT_IN_HALF)
def test_casting_and_moving(device, kind):
    cache, tokens = filled(kind, "cpu")
    cache.half().to(device)
    assert_resident(cache)
    assert cache.k_cache.dtype == (torch.int8 if kind == "int8" else torch.float16)
    tokens.place = lambda tensor: tensor.to(device)
    tokens.check(cache.float(), 11, 12)
    tokens.check(cache.to("meta").to_empty(device=device), 0, 1)


@pytest.mark.kernel  # so that it also takes the routes of a discrete GPU
@pytest.mark.parametrize("kind", EXACT_IN_HALF)
def test_torch_never_reads_the_resident_memory(kind):
    cache, tokens = make(kind), Tokens(gpuops.resident)
    halves = [gpuops.resident(tensor[:, 13:14].half()) for tensor in (tokens.k, tokens.v)]
    prompt = tokens[:13]
    with ResidentReads() as reads:
        cache.attend(*prompt)
        cache.update(*halves)
        cache.reorder(torch.tensor([2, 0, 0]))
        cache.crop(13)
        cache = loaded_into(make(kind), copy.deepcopy(reloaded(cache)).half().state_dict())
    assert reads.names == []
    tokens.select([2, 0, 0])
    tokens.check(cache, 13, 14)
