"""quantize_pack_int8(layout="c4"), against the same matrix in rows."""

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from int8_reference import check_packed
from placement import FLOATS, same_bits

import gpuops


def as_c4(matrix):
    padded = F.pad(matrix, (0, -matrix.size(1) % 4), value=torch.nan)
    return padded.view(len(matrix), padded.size(1) // 4, 4).transpose(0, 1).contiguous()


def assert_same_packed(found, expected):
    assert found.columns == expected.columns and all(map(same_bits, found[:4], expected[:4]))


@pytest.mark.kernel
@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize(
    ("shape", "options"),
    [((70, 1024), {}), ((5, 9001), {"symmetric": True}), ((130, 44), {"coop_m": 8, "coop_k": 12})],
)
def test_it_equals_the_rows_bit_for_bit_and_copies_nothing(place, dtype, shape, options):
    matrix = torch.randn(shape).to(dtype)
    x = place(as_c4(matrix))
    with gpuops.profile() as profile:
        packed = gpuops.quantize_pack_int8(x, layout="c4", columns=shape[1], **options)
    assert "strided_copy" not in {kernel.name for kernel in profile.kernels}
    assert_same_packed(packed, gpuops.quantize_pack_int8(place(matrix), **options))


def test_given_scales_in_pieces(place, tune):
    tune({"staging_bytes": 4096, "submission_bytes": 8192})
    matrix, scale, offset = torch.randn(200, 40), torch.rand(200) / 50, torch.randn(1)
    packed = gpuops.quantize_pack_int8(*map(place, (as_c4(matrix), scale, offset)), layout="c4")
    check_packed(packed, matrix)
    assert_same_packed(packed, gpuops.quantize_pack_int8(*map(place, (matrix, scale, offset))))


@settings(max_examples=25, derandomize=True, deadline=None)
@given(st.integers(0, 9), st.integers(0, 21), st.permutations([0, 1, 2]), st.integers(0, 4))
def test_any_size_offset_and_stride(rows, columns, order, gap):
    matrix = torch.randn(rows, columns).half()
    memory = as_c4(matrix).permute(order)
    memory = torch.cat([memory.new_zeros(*memory.shape[:2], gap), memory], 2)[..., gap:]
    x = memory.permute(torch.tensor(order).argsort().tolist())
    packed = gpuops.quantize_pack_int8(x, layout="c4", columns=columns)
    assert_same_packed(packed, gpuops.quantize_pack_int8(matrix))


@pytest.mark.parametrize(
    ("shape", "options", "message"),
    [
        ((3, 5, 4), {"layout": "nchw"}, "layout to be 'rows' or 'c4', got 'nchw'"),
        ((3, 5, 4), {"columns": 12}, "columns only with layout='c4'"),
        ((3, 5, 8), {"layout": "c4"}, r"x to have shape \[ceil"),
        ((3, 5, 4), {"layout": "c4", "columns": 13}, "last of x's 3 quads, got 13"),
        ((3, 5, 4), {"layout": "c4", "columns": 8}, "last of x's 3 quads, got 8"),
    ],
)
def test_mistakes_are_named(shape, options, message):
    with pytest.raises(RuntimeError, match=f"quantize_pack_int8: expected .*{message}"):
        gpuops.quantize_pack_int8(torch.randn(shape), **options)


@pytest.mark.parametrize("columns", [2052, 4096])
def test_the_plans_for_many_rows_give_the_same_bits(tune, columns):
    matrix = torch.randn(70, columns).bfloat16()
    expected = gpuops.quantize_pack_int8(matrix)
    tune({"quantize.most_held": 16, "quantize.rows": 16})
    assert_same_packed(gpuops.quantize_pack_int8(as_c4(matrix), layout="c4"), expected)
