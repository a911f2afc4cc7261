"""int8_linear, on each kernel that the device can run."""

import pytest
import torch
from int8_reference import assert_linear, codes_of, packed_on_host
from placement import FLOATS, Counted, host, same_bits

import gpuops
from gpuops import int8_linear, quantize_pack_int8

FEATURES = gpuops.current_device().features
# The shader's name, the feature that it needs, and the overrides that choose it.
KERNELS = {
    "rows": ("rows", None, {"extensions": 0, "few_rows": 1000, "fused_rows": 0}),
    "rows_dot": ("rows_dot", "integer_dot", {"extensions": 1, "few_rows": 1000, "fused_rows": 0}),
    "quantizing": ("rows", None, {"extensions": 0, "few_rows": 1000, "fused_rows": 1000}),
    "tiles": ("tiles", None, {"extensions": 0, "few_rows": 0}),
    "tiles_dot": ("tiles_dot", "integer_dot", {"extensions": 1, "few_rows": 0, "span": 8}),
    "khr": ("khr", "cooperative_matrix", {"extensions": 2, "few_rows": 0}),
}


@pytest.fixture(
    params=[name for name, (_, need, _) in KERNELS.items() if need in (None, *FEATURES)]
)
def kernel(request, tune):
    shader, _, settings = KERNELS[request.param]
    tune({f"int8.{name}": value for name, value in settings.items()})
    return f"int8_linear_{shader}"


def layer(place, features, columns):
    weight = quantize_pack_int8(place(torch.randn(features, columns) + 0.3))
    return weight, place(torch.randn(features))


def raw_codes(codes):
    return quantize_pack_int8(gpuops.resident(codes.float()), torch.ones(1))


@pytest.mark.kernel
def test_every_kernel_gives_the_exact_sums(kernel):
    names = set()
    for m, k, n in [(7, 1, 1), (5, 300, 67), (130, 777, 300), (3, 512, 64), (128, 256, 256)]:
        x, weight = torch.randint(-128, 128, (m, k)), torch.randint(-128, 128, (n, k))
        with gpuops.profile() as profile:
            result = int8_linear(raw_codes(x), raw_codes(weight))
        assert torch.equal(host(result).double(), x.double() @ weight.double().t())
        names |= {k.name for k in profile.kernels}
    assert kernel in names


def test_matrix_steps_as_long_as_a_gpu_takes(tune):
    tune({"int8.extensions": 2, "int8.few_rows": 0, "int8.k": 128})
    for k in (33, 128, 129, 240, 256, 300):
        x, weight = torch.randint(-128, 128, (5, k)), torch.randint(-128, 128, (131, k))
        result = int8_linear(raw_codes(x), raw_codes(weight))
        assert torch.equal(host(result).double(), x.double() @ weight.double().t())


def test_the_longest_rows_do_not_overflow(kernel):
    k = 131071
    codes = torch.tensor([[-128], [127], [-128], [1], [0]]).expand(5, k)
    expected = (codes.double() @ codes.double().t()).float()
    assert torch.equal(host(int8_linear(raw_codes(codes), raw_codes(codes))), expected)


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_a_row_has_the_same_bits_from_every_kernel_and_in_any_company(kernel, dtype, tune):
    weight, bias = layer(gpuops.resident, 70, 333)
    x = (torch.randn(67, 333) * torch.logspace(-3, 1, 67)[:, None] + 0.1).to(dtype)
    results = [int8_linear(x[:rows], weight, bias) for rows in (67, 7)]
    tune({"int8.few_rows": 1, "int8.fused_rows": 1})
    alone = torch.stack([int8_linear(row, weight, bias) for row in x])
    assert same_bits(results[0], alone) and same_bits(results[1], alone[:7])
    assert_linear(alone, quantize_pack_int8(x), weight, bias)


@pytest.mark.kernel
@pytest.mark.parametrize("rows", [1, 2, 16, 40, 256])
def test_usual_shapes_take_one_submission(place, rows):
    weight, bias = layer(place, 512, 1056)
    x = place(torch.randn(rows, 1056).bfloat16())
    with Counted() as counted:
        result = int8_linear(x, weight, bias)
    assert counted["submissions"] == 1
    assert result.dtype == x.dtype and gpuops.is_resident(result) == place.resident
    assert_linear(result, quantize_pack_int8(x), weight, bias)


def test_it_is_close_to_the_float_product(place):
    x, weight = torch.randn(3, 4, 500), torch.randn(90, 500)
    result = host(int8_linear(place(x), quantize_pack_int8(place(weight), symmetric=True)))
    exact = x.double() @ weight.double().t()
    assert result.shape == exact.shape and (result - exact).norm() < 0.015 * exact.norm()


@pytest.mark.parametrize("fused_rows", [0, 8])
def test_strided_operands(place, tune, fused_rows):
    tune({"int8.fused_rows": fused_rows})
    weight, _ = layer(place, 9, 41)
    bias = place(torch.randn(18).half())[::2]
    shifted = torch.cat([weight.data.new_zeros(1), weight.data.flatten()])[1:]
    odd = weight._replace(
        data=shifted.view_as(weight.data), partial_sums=weight.partial_sums.t().contiguous().t()
    )
    base = place(torch.randn(40, 3, 42).half())
    for x in (base[:, :2, 1:], base[:2, :1, 1:], base.flatten()[:82].view(41, 2).t()):
        assert_linear(int8_linear(x, odd, bias), quantize_pack_int8(x), weight, bias)


@pytest.mark.parametrize("fused_rows", [0, 8])
def test_special_rows_stay_in_their_row(place, tune, fused_rows):
    tune({"int8.fused_rows": fused_rows, "int8.few_rows": 8})
    weight, bias = layer(place, 5, 40)
    x = torch.randn(6, 40)
    x[0, 3], x[1, 39], x[2], x[3], x[4] = torch.nan, torch.inf, 0, 2.5, x[4] * 1e-33
    result = host(int8_linear(place(x), weight, bias))
    assert result[:2].isnan().all() and torch.equal(result[2], host(bias))
    assert_linear(result[2:], quantize_pack_int8(x[2:]), weight, bias)


def test_empty_operands(place):
    for m, k, n in [(0, 8, 3), (3, 8, 0), (3, 0, 5), (70, 0, 5)]:
        weight, bias = layer(place, n, k)
        x = place(torch.ones(m, k)).requires_grad_()
        result = int8_linear(x, weight, bias)
        assert torch.equal(host(result), host(bias).expand(m, n))
        assert torch.equal(host(torch.autograd.grad(result.sum(), x)[0]), torch.zeros(m, k))


@pytest.mark.parametrize("packed", [False, True])
def test_work_split_by_rows_and_by_features(place, tune, packed):
    weight, bias = layer(place, 200, 256)
    x = place(torch.randn(195, 256))
    operand = quantize_pack_int8(x) if packed else x
    whole = int8_linear(operand, weight, bias)
    tune({"submission_bytes": 30_000, "int8.weight_bytes": 128 * 256, "max_groups_per_axis": 3})
    with Counted() as counted:
        assert same_bits(int8_linear(operand, weight, bias), whole)
    assert counted["submissions"] > 4


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_gradients_pass_straight_through(place, dtype):
    weight, bias = layer(place, 37, 45)
    x = place(torch.randn(2, 5, 45).to(dtype)).requires_grad_()
    upstream = torch.randn(2, 5, 37).to(dtype)
    result = int8_linear(x, weight, bias.requires_grad_())
    of_x, of_bias = torch.autograd.grad(result, [x, bias], place(upstream))
    stored = packed_on_host(weight)
    exact = codes_of(stored) * stored.scale[:, None] + stored.offset[:, None]
    allowed = (torch.finfo(dtype).eps + 1e-6) * (upstream.double().abs() @ exact.abs())
    assert ((host(of_x) - upstream.double() @ exact).abs() <= allowed).all()
    torch.testing.assert_close(host(of_bias), upstream.double().sum((0, 1)).float())


def test_a_packed_input_trains_the_bias(place):
    weight, bias = layer(place, 4, 8)
    result = int8_linear(quantize_pack_int8(place(torch.ones(3, 8))), weight, bias.requires_grad_())
    assert torch.equal(host(torch.autograd.grad(result.sum(), bias)[0]), torch.full((4,), 3.0))


def test_a_second_derivative_raises():
    x = torch.randn(2, 8, requires_grad=True)
    result = int8_linear(x, quantize_pack_int8(torch.randn(4, 8)))
    (gradient,) = torch.autograd.grad(result.square().sum(), x, create_graph=True)
    with pytest.raises(RuntimeError, match="no second derivative"):
        gradient.sum().backward()


def test_bad_operands_are_refused():
    x, weight = torch.ones(2, 8), quantize_pack_int8(torch.ones(4, 8))
    long_row = torch.ones(1, 131072)
    trained = weight._replace(scale=weight.scale.clone().requires_grad_())
    for arguments, message in [
        ((x, torch.ones(4, 8)), "weight to be a PackedInt8"),
        ((x.double(), weight), "x to be float32.*got float64"),
        ((x[0, 0], weight), "x to have shape"),
        ((x[:, :7], weight), "x to have the weight's 8 columns, got 7"),
        ((x, weight, torch.ones(3)), r"bias to have shape \[4\], got \[3\]"),
        ((x, quantize_pack_int8(x, coop_m=16)), "weight to be packed with the default.*16 x 32"),
        ((quantize_pack_int8(x, coop_k=8), weight), "x to be packed with the default"),
        ((x, weight._replace(columns=40)), "data to have shape"),
        ((long_row, quantize_pack_int8(long_row)), "at most 131071 columns"),
        ((x, trained), "scale or offset requires grad"),
    ]:
        with pytest.raises((RuntimeError, TypeError), match=f"int8_linear.*{message}"):
            int8_linear(*arguments)


@pytest.mark.kernel
def test_the_gradient_of_a_weight_larger_than_one_allocation_goes_in_pieces(tune):
    tune({"max_allocation_bytes": 64 * 64 * 4})
    weight = gpuops.quantize_pack_int8(torch.randn(203, 40))
    x, upstream = torch.randn(5, 40, requires_grad=True), torch.randn(5, 203)
    result = gpuops.int8_linear(x, weight)
    with gpuops.profile() as profile:
        result.backward(upstream)
    assert sum(kernel.name == "matmul" for kernel in profile.kernels) == 4
    expected = upstream.double() @ gpuops.dequantize_int8(weight).double()
    torch.testing.assert_close(x.grad, expected.float())
