"""Bad input raises, names the op and the argument, and writes nothing."""

import pytest
import torch
from loss_reference import FORMS
from placement import same_bits
from torch.autograd import forward_ad

import gpuops

LOSS_CASES = {
    "float64": ({"logits": torch.ones(3, 5).double()}, "logits to be float32.*got float64"),
    "scalar": ({"logits": torch.tensor(1.0)}, "logits to have shape"),
    "soft targets": ({"target": torch.ones(3)}, "target to be int64 or int32, got float32"),
    "target shape": ({"target": torch.zeros(5).long()}, r"target to have shape \[3\], got \[5\]"),
    "weight shape": ({"weight": torch.ones(4)}, r"weight to have shape \[5\], got \[4\]"),
    "weight type": ({"weight": torch.ones(5).long()}, "weight to be float32"),
    "reduction": ({"reduction": "avg"}, "reduction to be .*got 'avg'"),
    "smoothing": ({"label_smoothing": 1.5}, "label_smoothing between 0 and 1, got 1.5"),
    "z-loss": ({"z_loss": -1.0}, "z_loss"),
    "soft cap": ({"softcap": 0.0}, "softcap"),
    "scale": ({"logit_scale": float("nan")}, "logit_scale"),
    "normalizer with sum": ({"normalizer": 2, "reduction": "sum"}, "'mean' with a normalizer"),
    "normalizer shape": ({"normalizer": torch.ones(2)}, "normalizer to have one element"),
}

CACHE_CASES = {
    "dimensions": ({"cache": torch.zeros(4, 2, 3)}, "cache to have shape"),
    "type": ({"value": torch.ones(2, 2, 2, 3).half()}, "value to be float32, got float16"),
    "heads": ({"value": torch.ones(2, 2, 1, 3)}, r"value to have shape \[2, 2, 2, 3\]"),
    "batch": ({"value": torch.ones(3, 2, 2, 3)}, "batch of at most 2.*got 3"),
    "stray scales": ({"scales": torch.ones(2, 4, 2)}, "cache to be int8 with scales"),
    "position type": ({"input_pos": torch.zeros(2)}, "input_pos to be int64 or int32"),
    "position shape": ({"input_pos": torch.zeros(3).long()}, r"input_pos to have shape \[2\]"),
    "gradient": ({"value": torch.ones(2, 2, 2, 3, requires_grad=True)}, "value requires grad"),
}

INT8_CASES = {
    "type": ({"x": torch.ones(4, 8).long()}, "x to be float32.*got int64"),
    "scalar": ({"x": torch.tensor(1.0)}, "x to have shape"),
    "coop_k": ({"coop_k": 6}, "coop_k to be a multiple of 4.*got 6"),
    "large tile": ({"coop_m": 257}, "coop_m from 1 to 256, got 257"),
    "no tile": ({"coop_m": 0}, "coop_m"),
    "scale shape": ({"scale": torch.ones(3)}, r"scale to have shape \[4\], got \[3\]"),
    "offset alone": ({"offset": torch.ones(4)}, "a scale with the offset"),
    "symmetric offset": (
        {"scale": torch.ones(4), "offset": torch.ones(4), "symmetric": True},
        "no offset with symmetric",
    ),
}


def assert_refused(op, place, arguments, error, message):
    placed = {k: place(v) if isinstance(v, torch.Tensor) else v for k, v in arguments.items()}
    with pytest.raises(error, match=f"{op.__name__}.*{message}"):
        op(**placed)
    first = next(iter(arguments))
    assert same_bits(placed[first], arguments[first])
    assert placed[first]._version == place(arguments[first])._version


@pytest.mark.parametrize("op", FORMS.values(), ids=FORMS)
@pytest.mark.parametrize(("change", "message"), LOSS_CASES.values(), ids=LOSS_CASES)
def test_loss_arguments(place, op, change, message):
    arguments = {"logits": torch.randn(3, 5), "target": torch.arange(3)} | change
    assert_refused(op, place, arguments, RuntimeError, message)


@pytest.mark.parametrize("op", FORMS.values(), ids=FORMS)
@pytest.mark.parametrize("move", [torch.clone, gpuops.resident])
@pytest.mark.parametrize("bad", [5, -4, 2**32])
def test_target_out_of_range(move, op, bad):
    target = torch.zeros(100).long()
    target[-1] = bad
    arguments = {"logits": torch.randn(100, 5), "target": target}
    assert_refused(op, move, arguments, IndexError, rf"\[0, 5\).*got {bad}")


def test_single_pass_needs_logits_that_it_can_overwrite(place):
    target, logits = place(torch.arange(3)), place(torch.randn(3, 5))
    with pytest.raises(RuntimeError, match="logits to have its own memory"):
        gpuops.fused_cross_entropy_(logits[:1].expand(3, 5), target)
    with pytest.raises(RuntimeError, match="logits to have its own memory"):
        gpuops.fused_cross_entropy_(logits.as_strided((3, 5), (2, 1)), target)
    with pytest.raises(RuntimeError, match="weight not to overlap logits"):
        gpuops.fused_cross_entropy_(logits, target, logits[0])
    with pytest.raises(RuntimeError, match="grad_scale"):
        gpuops.fused_cross_entropy_(logits, target, grad_scale=0.0)


def test_sparse_logits():
    with pytest.raises(RuntimeError, match="logits to be dense, got a Sparse"):
        gpuops.fused_cross_entropy(torch.eye(3).to_sparse(), torch.arange(3))


def cache_arguments():
    return {"cache": torch.randn(2, 4, 2, 3), "value": torch.ones(2, 2, 2, 3), "input_pos": 0}


@pytest.mark.parametrize(("change", "message"), CACHE_CASES.values(), ids=CACHE_CASES)
def test_cache_arguments(place, change, message):
    assert_refused(gpuops.kv_cache_update, place, cache_arguments() | change, RuntimeError, message)


@pytest.mark.parametrize("move", [torch.clone, gpuops.resident])
@pytest.mark.parametrize(
    "position",
    [3, -1, 2**62, torch.tensor(3), torch.tensor([0, -2]), torch.tensor([[0, 1], [2, 4]])],
)
def test_position_out_of_range(move, position):
    arguments = cache_arguments() | {"input_pos": position}
    assert_refused(gpuops.kv_cache_update, move, arguments, IndexError, "cache of 4 positions")


def test_one_bad_pair_leaves_the_whole_list_unwritten(place):
    caches = [place(torch.zeros(1, length, 1, 2)) for length in (8, 4)]
    with pytest.raises(IndexError):
        gpuops.kv_cache_update(caches, [place(torch.ones(1, 2, 1, 2))] * 2, 3)
    assert same_bits(caches[0], torch.zeros(1, 8, 1, 2))


def test_cache_overlaps_and_list_mismatches(place):
    cache, value = place(torch.zeros(2, 4, 2, 3)), place(torch.ones(2, 2, 2, 3))
    with pytest.raises(RuntimeError, match="value not to overlap cache"):
        gpuops.kv_cache_update(cache, cache[:, :2], 1)
    with pytest.raises(RuntimeError, match="cache to have its own memory"):
        gpuops.kv_cache_update(cache[:1].expand(2, 4, 2, 3), value, 1)
    with pytest.raises(RuntimeError, match="another cache not to overlap"):
        gpuops.kv_cache_update([cache, cache], [value, value], 1)
    with pytest.raises(RuntimeError, match="1 caches and 2 values"):
        gpuops.kv_cache_update([cache], [value, value], 1)
    with pytest.raises(TypeError, match="both tensors or both lists"):
        gpuops.kv_cache_update([cache], value, 1)
    assert same_bits(cache, torch.zeros(2, 4, 2, 3))


def test_forward_mode_is_refused_where_there_is_no_derivative():
    cache = torch.zeros(1, 4, 1, 8)
    with forward_ad.dual_level(), pytest.raises(RuntimeError, match=r"attention.*forward-mode"):
        gpuops.cached_attention(forward_ad.make_dual(*torch.ones(2, 1, 1, 1, 8)), cache, cache, 0)


def test_inference_cache_outside_inference_mode():
    with torch.inference_mode():
        cache = torch.zeros(1, 4, 1, 1)
    with pytest.raises(RuntimeError, match="made under inference_mode"):
        gpuops.kv_cache_update(cache, torch.ones(1, 1, 1, 1), 0)
    assert not cache.any()


@pytest.mark.parametrize(("change", "message"), INT8_CASES.values(), ids=INT8_CASES)
def test_quantize_arguments(place, change, message):
    arguments = {"x": torch.randn(4, 8)} | change
    assert_refused(gpuops.quantize_pack_int8, place, arguments, RuntimeError, message)


def test_packed_fields_must_belong_together():
    packed = gpuops.quantize_pack_int8(torch.randn(4, 40))
    with pytest.raises(RuntimeError, match=r"data to have shape \[1, 3, 64, 32\]"):
        gpuops.dequantize_int8(packed._replace(columns=65))
    with pytest.raises(RuntimeError, match="offset to have shape"):
        gpuops.dequantize_int8(packed._replace(offset=packed.offset[:2]))
    with pytest.raises(RuntimeError, match="dtype to be float32"):
        gpuops.dequantize_int8(packed, torch.float64)
