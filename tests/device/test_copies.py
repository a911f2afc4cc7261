"""Copies in every direction and layout, saving, and the memory behind tensors."""

import copy
import io
import pickle

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from opinfo import DTYPES
from placement import Counted
from same_as_cpu import assert_same

import gpuops

STORED_ONLY = [torch.float64, torch.complex64, torch.complex128, torch.uint16, torch.float8_e4m3fn]
MIB = 2**20


@st.composite
def layouts(draw, shape):
    """A view of that shape in a larger buffer: permuted, offset and with gaps."""
    order = draw(st.permutations(range(len(shape))))
    steps = [draw(st.integers(1, 2)) for _ in shape]
    starts = [draw(st.integers(0, 2)) for _ in shape]
    sizes = [starts[d] + shape[d] * steps[d] for d in order]
    cuts = tuple(slice(start, None, step) for start, step in zip(starts, steps, strict=True))
    return sizes, lambda buffer: buffer.permute([order.index(d) for d in range(len(shape))])[cuts]


@pytest.mark.kernel
@settings(max_examples=150, deadline=None, derandomize=True, database=None)
@given(st.data())
def test_a_copy_writes_what_the_cpu_writes_and_nothing_else(data):
    shape = data.draw(st.lists(st.sampled_from([0, 1, 2, 3, 3, 8]), max_size=5))
    (to_sizes, to_view), (from_sizes, from_view) = (data.draw(layouts(shape)) for _ in range(2))
    to_dtype, from_dtype = (data.draw(st.sampled_from(DTYPES)) for _ in range(2))
    to_device, from_device = data.draw(
        st.sampled_from([("vulkan", "cpu"), ("cpu", "vulkan"), ("vulkan", "vulkan")])
    )
    source = (torch.rand(from_sizes) * 100).to(from_dtype)
    expected = torch.ones(to_sizes, dtype=to_dtype)
    target = expected.to(to_device, copy=True)
    to_view(target).copy_(from_view(source.to(from_device)))
    to_view(expected).copy_(from_view(source))
    assert torch.equal(target.cpu(), expected)


@pytest.mark.parametrize("dtype", [*DTYPES[:-1], *STORED_ONLY], ids=str)
def test_every_bit_pattern_survives_copies_on_the_device(dtype):
    bits = torch.randint(256, (9, 7, 16), dtype=torch.uint8)
    moved = bits.view(dtype).to("vulkan").transpose(0, 1).contiguous().transpose(0, 1)
    assert torch.equal(moved.cpu().contiguous().view(torch.uint8), bits)


def test_conjugated_and_negated_views_copy_their_values(fallback):
    x = torch.randn(3, 5, dtype=torch.complex64)
    on_device = x.to("vulkan")
    assert torch.equal(on_device.conj().cpu(), x.conj())
    assert torch.equal(x.conj().to("vulkan").resolve_conj().cpu(), x.conj())
    assert torch.equal((on_device.conj().imag + 1).cpu(), x.conj().imag + 1)


def test_a_source_broadcasts_and_one_that_cannot_is_refused():
    target = torch.zeros(3, 4, device="vulkan")
    assert target.copy_(torch.arange(4)).tolist() == [[0, 1, 2, 3]] * 3
    assert torch.zeros(2, 4).copy_(target[0]).tolist() == [[0, 1, 2, 3]] * 2
    with pytest.raises(RuntimeError, match="size"):
        target.copy_(torch.zeros(5))
    with pytest.raises(RuntimeError, match="single memory location"):
        target.view(-1)[1:].copy_(target.view(-1)[:-1])


@pytest.mark.parametrize("pinned", [False, True])
@pytest.mark.parametrize("non_blocking", [False, True])
def test_a_source_may_be_overwritten_as_soon_as_a_copy_returns(pinned, non_blocking):
    source = torch.empty(5 * MIB + 3, pin_memory=pinned)
    assert source.is_pinned() == pinned
    moved = [source.fill_(step).to("vulkan", non_blocking=non_blocking) for step in range(5)]
    for step, tensor in enumerate(moved):
        assert tensor.to("cpu", non_blocking=non_blocking).eq(step).all()


def test_uploads_hold_a_bounded_amount_of_staging_memory():
    gpuops.empty_cache()
    gpuops.reset_peak_stats()
    with Counted() as counted:
        torch.zeros(256 * MIB, dtype=torch.uint8).to("vulkan")
    assert counted["peak_bytes_allocated"] <= (256 + 96) * MIB


def test_saving_loading_and_copying_keep_values_devices_and_sharing():
    whole = torch.arange(12.0, device="vulkan").view(3, 4)
    saved = io.BytesIO()
    torch.save([whole, whole.t()[1:]], saved)

    def load(**options):
        return torch.load(io.BytesIO(saved.getvalue()), **options)

    for first, second in [load(), copy.deepcopy([whole, whole.t()[1:]])]:
        assert first.device == whole.device and torch.equal(second, whole.t()[1:])
        first.zero_()
        assert not second.any() and whole.any()
    assert torch.equal(load(map_location="cpu")[0], whole.cpu())
    assert torch.equal(pickle.loads(pickle.dumps(whole)), whole)


def test_a_file_of_cpu_tensors_loads_onto_the_device(tmp_path):
    torch.save(torch.arange(5), tmp_path / "numbers.pt")
    loaded = torch.load(tmp_path / "numbers.pt", map_location="vulkan")
    assert loaded.device.type == "vulkan" and loaded.tolist() == [0, 1, 2, 3, 4]


def test_resizing_keeps_the_values_and_a_freed_storage_is_refused():
    x = torch.arange(4.0, device="vulkan")
    assert x.resize_(1000)[:4].tolist() == [0, 1, 2, 3]
    x.untyped_storage().resize_(0)
    for use in (x.sum, x.cpu, x.clone, lambda: x + 1):
        with pytest.raises(RuntimeError, match="storage"):
            use()


def test_printing_needs_no_fallback():
    x = torch.tensor([0.5, 1e6], device="vulkan", requires_grad=True)
    assert repr(x) == "tensor([5.0000e-01, 1.0000e+06], device='vulkan:0', requires_grad=True)"


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
@pytest.mark.parametrize("sides", [(2, 700), (700, 3), (64, 32), (67, 131)])
def test_a_transposing_copy_moves_tiles(sides, dtype):
    source = torch.randn(3, 2, sides[1], sides[0] + 1).to(dtype)[..., 1:].mT
    target = torch.zeros(3, 3, sides[0], sides[1] + 3, dtype=dtype)[:, 1:, :, 2:-1]
    with gpuops.profile() as profile:
        assert_same(torch.Tensor.copy_, target, source)
    assert "transpose" in [each.name for each in profile.kernels]
