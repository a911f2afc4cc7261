"""Resident tensors, and the routes by which plain ones reach the device."""

import gc

import pytest
import torch
from loss_reference import assert_gradient, assert_loss, problem, reference
from placement import PLACEMENTS, Counted, host, same_bits

import gpuops

MIB = 2**20


def imports_host_memory():
    return {"unified_memory", "host_import"} <= set(gpuops.current_device().features)


@pytest.mark.kernel
@pytest.mark.parametrize("dtype", [torch.bool, torch.bfloat16, torch.int64, torch.complex128])
@pytest.mark.parametrize(
    "view",
    [
        lambda t: t,
        lambda t: t.permute(4, 0, 2, 1, 3),
        lambda t: t[::2, 1:, ::2, 1:, ::3],
        lambda t: t[0, 0, 0, 0, 0],
        lambda t: t[:0],
        lambda t: t[:1].expand(9, -1, -1, -1, -1),
    ],
)
def test_resident_copies_like_clone(place, dtype, view):
    base = (torch.randn(4, 3, 5, 6, 7) * 3).to(dtype)
    source = view(place(base))
    copy = gpuops.resident(source)
    assert gpuops.is_resident(copy) and gpuops.is_resident(copy.unsqueeze(0))
    assert gpuops.is_resident(source) == place.resident
    assert copy.device == source.device and copy.stride() == view(base).clone().stride()
    assert copy.untyped_storage().data_ptr() != source.untyped_storage().data_ptr()
    assert same_bits(copy, view(base)) and same_bits(source, view(base))
    assert not gpuops.is_resident(host(copy))


def test_resident_and_to_host_are_differentiable(place):
    leaf = torch.randn(300, requires_grad=True)
    gpuops.to_host(gpuops.resident(place(leaf))).square().sum().backward()
    assert torch.equal(leaf.grad, 2 * leaf)


def test_resident_memory_is_counted_reused_and_released():
    gc.collect()
    gpuops.empty_cache()
    start = gpuops.stats()
    tensors = [gpuops.resident(torch.full((size,), size)) for size in (10, 2 * MIB, 1000, 3 * MIB)]
    assert gpuops.stats()["bytes_allocated"] >= start["bytes_allocated"] + 40 * MIB
    assert all((host(t) == len(t)).all() for t in tensors)
    del tensors
    assert gpuops.stats()["bytes_allocated"] == start["bytes_allocated"]
    with Counted() as grown:
        gpuops.resident(torch.zeros(MIB))
    assert grown["bytes_reserved"] <= 0
    gpuops.empty_cache()
    assert gpuops.stats()["bytes_reserved"] == start["bytes_reserved"]


def test_absurd_size_is_an_error_and_the_next_call_works():
    with pytest.raises(RuntimeError, match="allocate"):
        gpuops.resident(torch.zeros(1).expand(2**45))
    assert gpuops.is_resident(gpuops.resident(torch.zeros(1)))


@pytest.mark.kernel
def test_resident_tensor_beyond_one_allocation(tune):
    tune({"max_allocation_bytes": 100_000})
    values, target = problem((64, 1001))
    logits = gpuops.resident(values)
    assert gpuops.is_resident(logits[-1])
    assert_loss(gpuops.fused_cross_entropy_(logits, target), reference(values, target))
    assert_gradient(logits, reference(values, target))


@pytest.mark.kernel
def test_logits_move_no_more_than_they_must(place):
    values, target = problem((256, 8192))
    logits = place(values)
    copied = not (place.in_place or (place.device == "cpu" and imports_host_memory()))
    for op, passes in [(gpuops.fused_cross_entropy, 1), (gpuops.fused_cross_entropy_, 2)]:
        with Counted() as grown:
            op(logits, place(target))
        assert 0 <= grown["bytes_staged"] - copied * passes * values.nbytes < 64 * len(target)


@pytest.mark.kernel
@pytest.mark.parametrize("through_import", [0, 1])
def test_staging_is_bounded(tune, through_import):
    tune({"staging_bytes": 2 * MIB, "import_for_transfer": through_import})
    values, target = problem((1000, 8191))
    logits = values.clone()
    gpuops.reset_peak_stats()
    with Counted() as grown:
        loss = gpuops.fused_cross_entropy_(logits, target)
    assert grown["peak_bytes_allocated"] < 13 * MIB < values.nbytes / 2
    expected = reference(values, target)
    assert_loss(loss, expected)
    assert_gradient(logits, expected)


@pytest.mark.kernel
def test_placement_does_not_change_the_bits(place, tune):
    values, target = problem((50, 4001), torch.bfloat16)
    there, here = place(values), PLACEMENTS["resident"](values)
    loss = gpuops.fused_cross_entropy_(here, target)
    tune({"staging_bytes": 30_000})
    assert same_bits(gpuops.fused_cross_entropy_(there, place(target)), loss)
    assert same_bits(there, here)
