"""The kernels for a few rows times a weight, against float64."""

import pytest
import torch
from int4_reference import assert_product
from placement import FLOATS, host

import gpuops
from gpuops._selfcheck.decoding import decoded, drawn_weight
from gpuops.nn._formats.planes import PLANE_FORMATS

ops = torch.ops.gpuops
FIXED = ["q4_0", "q4_1", "q5_0", "q5_1", "q8_0", "q2_k", "q3_k", "q4_k", "q5_k", "q6_k"]


def multiplied(name, x, fields, place, may_quantize=False):
    weight = [*map(place, fields)], name, x.size(1)
    with gpuops.profile() as profile:
        result = host(ops._packed_linear(place(x), *weight, None, may_quantize))
    return result, {each.name for each in profile.kernels}


@pytest.mark.kernel
@pytest.mark.parametrize("name", ["int4", "int8", *PLANE_FORMATS])
def test_every_format_in_several_stages_and_turns(name, place, tune):
    tune({"linear_rows.most": 8})
    seed = sum(map(ord, name))
    rows, columns = [1, 2, 1, 7][seed % 4], 256 * [5, 35][seed % 2]
    dtype = FLOATS[seed % 3]
    fields, x = drawn_weight(name, 203, columns, dtype), torch.randn(rows, columns).to(dtype)
    result, kernels = multiplied(name, x, fields, place)
    assert_product(result, x, decoded(name, fields, columns).t())
    assert "linear_rows" in kernels


@pytest.mark.kernel
@pytest.mark.parametrize("name", FIXED)
def test_a_fixed_point_input_is_off_by_2_to_the_minus_14_of_its_units_largest(name, place, tune):
    tune({"matmul.dots": 1})
    rows, dtype = [(1, torch.bfloat16), (3, torch.float16)][FIXED.index(name) % 2]
    fields = drawn_weight(name, 75, 1280, dtype)
    x = (torch.randn(rows, 1280) * 4.0 ** torch.randint(-4, 3, (1280,))).to(dtype)
    result, kernels = multiplied(name, x, fields, place, True)
    weight = decoded(name, fields, 1280).t()
    largest = x.double().abs().view(rows, -1, 16).amax(2).repeat_interleave(16, 1)
    exact = x.double() @ weight
    bound = 2**-14 * largest @ weight.abs() + torch.finfo(dtype).eps / 2 * exact.abs()
    assert ((result - exact).abs() <= bound).all()
    assert (result - exact).norm() < torch.finfo(dtype).eps / 2 * exact.norm()
    assert ("linear_rows_fixed" in kernels) == ("integer_dot" in gpuops.current_device().features)


@pytest.mark.parametrize("may_quantize", [False, True])
def test_what_is_not_finite_reaches_its_own_row_alone(may_quantize, place, tune):
    tune({"matmul.dots": 1})
    x = (torch.randn(4, 256) * torch.tensor([[1], [1e-25], [1], [1e25]])).bfloat16()
    x[0, 5], x[2, 255] = torch.nan, -torch.inf
    fields = drawn_weight("q4_k", 40, 256, x.dtype)
    result, _ = multiplied("q4_k", x, fields, place, may_quantize)
    exact = x[1::2].double() @ decoded("q4_k", fields, 256).t()
    assert not result[::2].isfinite().any()
    assert ((result[1::2] - exact).norm(dim=1) < 2**-8 * exact.norm(dim=1)).all()


@pytest.mark.kernel
@pytest.mark.parametrize("name", ["", "int8", "int4", "q6_k"])
@pytest.mark.parametrize("summed", [False, True])
def test_each_token_meets_its_own_experts(name, summed, place):
    fields, x = drawn_weight(name, 4 * 37, 768, torch.float32), torch.randn(6 if summed else 2, 768)
    choices, shares = torch.tensor([[3, 0, 1], [2, 4, 2]]), torch.rand(2, 3)
    matrices = decoded(name, fields, 768).view(4, 37, 768)[choices.clamp(max=3)].mT
    given = place(x), [*map(place, fields)], name, 4, place(choices)
    found = host(ops._chosen_linear(*given, place(shares) if summed else None))
    for token, own in enumerate(matrices):
        if summed:
            weight = (own * shares[token, :, None, None]).flatten(0, 1)
            assert_product(found[token, None], x.view(2, -1)[token, None], weight)
        else:
            assert_product(found.view(2, -1)[token, None], x[token, None], torch.cat([*own], 1))


@pytest.mark.kernel
@pytest.mark.parametrize(("experts", "count"), [(1, 1), (5, 5), (128, 8), (1024, 3)])
@pytest.mark.parametrize("normalized", [False, True])
def test_routing_breaks_ties_as_topk_does(experts, count, normalized, place):
    logits = (torch.randn(9, experts) * 4).round().bfloat16()
    shares, choices = map(host, ops._route(place(logits), count, normalized, True))
    expected = logits.sort(descending=True, stable=True).indices[:, :count]
    exact = logits.double().softmax(1).gather(1, expected)
    assert choices.equal(expected)
    torch.testing.assert_close(shares, (exact / exact.sum(1, True) ** normalized).float())
