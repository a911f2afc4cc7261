"""torch's matrix products on the device."""

import opinfo
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from placement import FLOATS
from strategies import fuzzed

import gpuops

# The shapes of the two operands, and of an addend that does not broadcast.
FORMS = {
    "mm": [(37, 70), (70, 45)],
    "bmm": [(3, 37, 70), (3, 70, 45)],
    "mv": [(37, 70), (70,)],
    "dot": [(700,), (700,)],
    "vdot": [(700,), (700,)],
    "addmm": [(37, 45), (37, 70), (70, 45)],
    "baddbmm": [(3, 37, 45), (3, 37, 70), (3, 70, 45)],
    "addbmm": [(37, 45), (3, 37, 70), (3, 70, 45)],
    "addmv": [(37,), (37, 70), (70,)],
    "addr": [(37, 45), (37,), (45,)],
}
ADDING = [name for name, shapes in FORMS.items() if len(shapes) == 3]
LAYOUTS = ["contiguous", "transposed", "offset", "gaps"]


def laid_out(tensor, layout="contiguous"):
    """The values on the device, with NaN in whatever memory lies between them."""
    if layout == "contiguous" or tensor.dim() == 0:
        return tensor.to("vulkan")
    if layout == "transposed":
        return tensor.transpose(0, -1).contiguous().to("vulkan").transpose(0, -1)
    size = tensor.shape[-1]
    own = slice(1, size + 1) if layout == "offset" else slice(0, 2 * size, 2)
    block = torch.full((*tensor.shape[:-1], 2 * size + 1), torch.nan, dtype=tensor.dtype)
    block[..., own] = tensor
    return block.to("vulkan")[..., own]


def assert_rounded(result, op, inputs, **scalars):
    """The result is `op` in float64, but for float32 sums and one rounding."""
    exact = op(*(x.double() for x in inputs), **scalars)
    terms = op(*(x.double().abs() for x in inputs), **{k: abs(v) for k, v in scalars.items()})
    allowed = torch.finfo(result.dtype).eps / 2 * exact.abs() + 1e-6 * terms + 1e-7
    assert result.shape == exact.shape and ((result.cpu() - exact).abs() <= allowed).all()


def inputs_of(name, dtype=torch.float32):
    return [torch.randn(shape).to(dtype) for shape in FORMS[name]]


@pytest.mark.kernel
@pytest.mark.parametrize("dtype", FLOATS, ids=str)
@pytest.mark.parametrize("name", FORMS)
def test_each_op_is_the_rounded_product(name, dtype):
    op, inputs = getattr(torch, name), inputs_of(name, dtype)
    scalars = {"beta": -0.5, "alpha": 3} if name in ADDING else {}
    result = op(*map(laid_out, inputs), **scalars)
    assert result.dtype == dtype and result.is_contiguous()
    assert_rounded(result, op, inputs, **scalars)


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
@pytest.mark.parametrize("name", [*FORMS, "matmul", "nn.functional.linear"])
def test_torchs_own_samples_and_their_gradients_match_the_cpu(name, dtype):
    assert opinfo.check(name, dtype, most_samples=12) > 0


def test_integer_products_run_on_the_cpu(fallback):
    a = torch.arange(12).view(3, 4)
    assert torch.equal((a.to("vulkan") @ a.to("vulkan").t()).cpu(), a @ a.t())


@pytest.mark.parametrize("layout", LAYOUTS[1:])
@pytest.mark.parametrize("name", FORMS)
def test_inputs_and_out_may_have_any_strides(name, layout):
    op, inputs = getattr(torch, name), inputs_of(name)
    out = laid_out(torch.zeros_like(op(*inputs)), layout)
    strides = out.stride()
    assert op(*(laid_out(x, layout) for x in inputs), out=out) is out and out.stride() == strides
    assert_rounded(out, op, inputs)
    if out._base is not None:
        assert (~out._base.cpu().isnan()).sum() == out.numel()


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("name", ADDING)
def test_in_place_forms_accumulate(name, layout):
    inputs = inputs_of(name)
    total = laid_out(inputs[0], layout)
    getattr(total, name + "_")(*map(laid_out, inputs[1:]), beta=2)
    assert_rounded(total, getattr(torch, name), inputs, beta=2)


@pytest.mark.parametrize("name", ADDING)
def test_a_beta_of_zero_ignores_nan_in_the_addend(name):
    op, (addend, a, b) = getattr(torch, name), inputs_of(name)
    result = op(laid_out(addend * torch.nan), laid_out(a), laid_out(b), beta=0)
    assert_rounded(result, op, [addend, a, b], beta=0)


@pytest.mark.kernel
@pytest.mark.parametrize("dtype", FLOATS, ids=str)
@pytest.mark.parametrize("splits", [1, 2])
@pytest.mark.parametrize("shape", [(), (48,), (37, 1), (2, 1, 48), (2, 37, 48)], ids=str)
def test_the_addend_broadcasts_with_no_pass_of_its_own(shape, splits, dtype, tune):
    tune({"matmul.splits": splits})
    inputs = [torch.randn(s).to(dtype) for s in (shape, (2, 37, 200), (2, 200, 48))]
    on_device = [laid_out(x) for x in inputs]
    with gpuops.profile() as profile:
        result = torch.baddbmm(*on_device, alpha=0.25)
    assert len([each for each in profile.kernels if each.name != "matmul_ranges"]) == splits
    assert_rounded(result, torch.baddbmm, inputs, alpha=0.25)


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_an_odd_width_needs_no_copy_in_either_direction(dtype):
    x, w, upstream = (torch.randn(s).to(dtype) for s in [(40, 64), (257, 64), (40, 257)])
    on_device = [laid_out(t) for t in (x, w, upstream)]

    def products(x, w, upstream):
        return [(x, w.t()), (upstream, w), (upstream.t(), x)]

    with gpuops.profile() as profile:
        results = [torch.mm(*pair) for pair in products(*on_device)]
    assert all(kernel.name.startswith("matmul") for kernel in profile.kernels)
    for result, pair in zip(results, products(x, w, upstream), strict=True):
        assert_rounded(result, torch.mm, pair)


@pytest.mark.parametrize("dtype", FLOATS[1:], ids=str)
@pytest.mark.parametrize("name", ["mm", "bmm", "addmm", "baddbmm"])
def test_16_bit_operands_may_give_a_float32_result(name, dtype):
    op, inputs = getattr(torch, name), inputs_of(name, dtype)
    result = op(*map(laid_out, inputs), out_dtype=torch.float32)
    assert result.dtype == torch.float32
    assert_rounded(result, op, inputs)
    if name in ADDING:
        inputs[0] = torch.randn(inputs[0].shape)
        assert_rounded(op(*map(laid_out, inputs), out_dtype=torch.float32), op, inputs)


@pytest.mark.parametrize("rows", [1, 11])
@pytest.mark.parametrize("expanded", [0, 1])
def test_an_operand_may_be_shared_by_the_batch(expanded, rows):
    inputs = [
        torch.randn(1 if i == expanded else 4, *s) for i, s in enumerate([(rows, 9), (9, 40)])
    ]
    result = torch.bmm(*(laid_out(x).expand(4, -1, -1) for x in inputs))
    assert_rounded(result, torch.matmul, inputs)


def test_the_gradient_of_a_sum_has_strides_of_zero():
    leaves = [torch.randn(shape, requires_grad=True) for shape in [(45,), (37, 70), (70, 45)]]
    copies = [leaf.detach().to("vulkan").requires_grad_() for leaf in leaves]
    for own in leaves, copies:
        product = torch.addmm(own[0].detach(), *own[1:])
        product.backward(torch.ones(()).to(product.device).expand_as(product))
    for leaf, copy in zip(leaves[1:], copies[1:], strict=True):
        torch.testing.assert_close(copy.grad.cpu(), leaf.grad)


def test_the_result_may_overwrite_an_operand():
    a, b = torch.randn(130, 130), torch.randn(130, 130)
    own = laid_out(a)
    own.addmm_(own, laid_out(b))
    assert_rounded(own, torch.addmm, [a, a, b])
    own = laid_out(a)
    torch.addmm(own[0], laid_out(b), laid_out(b), out=own)
    assert_rounded(own, torch.addmm, [a[0], b, b])


def test_a_product_cut_into_submissions_has_the_same_bits(tune):
    inputs = [laid_out(torch.randn(s)) for s in [(3, 1, 300), (3, 290, 70), (3, 70, 300)]]
    whole = torch.baddbmm(*inputs).cpu()
    tune({"submission_flops": 500_000})
    with gpuops.profile() as profile:
        cut = torch.baddbmm(*inputs).cpu()
    assert len(profile.kernels) > 9 and torch.equal(cut, whole)


@fuzzed
@given(
    sizes=st.tuples(st.integers(0, 3), *[st.sampled_from([0, 1, 2, 8, 9, 33, 64, 67])] * 3),
    layouts=st.tuples(*[st.sampled_from(LAYOUTS)] * 4),
    batched=st.booleans(),
)
def test_drawn_sizes_and_layouts(sizes, layouts, batched):
    batch, m, k, n = sizes
    op = torch.baddbmm if batched else torch.addmm
    inputs = [torch.randn((batch,) * batched + s) for s in [(m, n), (m, k), (k, n)]]
    *on_device, out = map(laid_out, [*inputs, inputs[0] * torch.nan], layouts)
    assert_rounded(op(*on_device, beta=0.5, alpha=-2, out=out), op, inputs, beta=0.5, alpha=-2)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x: torch.mm(x[0], x), "expected a 2-D and a 2-D tensor"),
        (lambda x: torch.mm(x, x[:3]), r"cannot be multiplied \(4x4 and 3x4\)"),
        (lambda x: torch.bmm(x[None], x.expand(2, 4, 4)), "cannot be multiplied"),
        (lambda x: torch.mm(x, x.cpu().half().to("vulkan")), "same dtype"),
        (lambda x: torch.mm(x, x.cpu()), "same device"),
        (lambda x: torch.mm(x, x, out_dtype=torch.float16), "out_dtype must be"),
        (lambda x: torch.mm(x, x, out=x.new_empty(4, 4, dtype=torch.half)), "out tensor"),
        (lambda x: torch.mm(x, x, out=x.new_empty(4).expand(4, 4)), "single memory location"),
        (lambda x: torch.addmm(x[0, :3], x, x), "does not broadcast"),
        (lambda x: x[0].addmm_(x, x), "Bad in-place call"),
    ],
)
def test_bad_arguments_raise_before_anything_is_written(call, message):
    x = laid_out(torch.ones(4, 4))
    with pytest.raises(RuntimeError, match=message):
        call(x)
    assert (x.cpu() == 1).all()


# Groups that are empty, shorter than a tile and longer, and that start between vectors.
OFFSETS = [0, 3, 3, 150, 201, 208]
GROUPED = {
    "rows": [(208, 40), (6, 40, 72)],
    "columns": [(6, 24, 40), (40, 208)],
    "depth": [(24, 208), (208, 72)],
    "batch": [(6, 24, 40), (6, 40, 72)],
}


def grouped_by_torch(a, b, offsets=OFFSETS):
    if a.dim() == b.dim() == 3:
        return a @ b
    parts = [slice(*ends) for ends in zip([0, *offsets[:-1]], offsets, strict=True)]
    if a.dim() == b.dim():
        return torch.stack([a[:, part] @ b[part] for part in parts])
    if a.dim() == 2:
        return torch.cat([a[part] @ own for part, own in zip(parts, b, strict=True)])
    return torch.cat([own @ b[:, part] for part, own in zip(parts, a, strict=True)], 1)


def offsets_on_device(offsets):
    return torch.tensor(offsets, dtype=torch.int32).to("vulkan")


@pytest.mark.kernel
@pytest.mark.parametrize(
    ("cut", "dtype"),
    [*((cut, torch.float32) for cut in GROUPED), ("rows", torch.half), ("depth", torch.half)],
    ids=str,
)
def test_a_grouped_product_is_a_product_for_each_group(cut, dtype):
    inputs = [torch.randn(shape).to(dtype) for shape in GROUPED[cut]]
    offsets = None if cut == "batch" else offsets_on_device(OFFSETS)
    assert_rounded(torch._grouped_mm(*map(laid_out, inputs), offsets), grouped_by_torch, inputs)


@pytest.mark.parametrize("tokens", [4, 208])
def test_experts_get_the_gradients_that_the_cpu_gives(tokens):
    offsets = torch.tensor([offset * tokens // 208 for offset in OFFSETS], dtype=torch.int32)
    x, weights, upstream = torch.randn(tokens, 40), torch.randn(6, 72, 40), torch.randn(tokens, 72)
    found = []
    for device in "cpu", "vulkan":
        leaves = [t.to(device, copy=True).requires_grad_() for t in (x, weights)]
        y = torch._grouped_mm(leaves[0], leaves[1].transpose(1, 2), offsets.to(device))
        found.append([t.cpu() for t in (y, *torch.autograd.grad(y, leaves, upstream.to(device)))])
    torch.testing.assert_close(found[1], found[0], rtol=1e-5, atol=1e-4)


def test_rows_after_the_last_offset_are_zero_and_never_read():
    a, b = torch.randn(208, 40), torch.randn(2, 40, 72)
    a[70:] = torch.nan
    result = torch._grouped_mm(laid_out(a), laid_out(b), offsets_on_device([5, 70]))
    assert_rounded(result[:70], lambda a, b: grouped_by_torch(a, b, [5, 70]), [a, b])
    assert (result[70:].cpu() == 0).all()


@pytest.mark.parametrize(("offsets", "bad"), [([9, 5], 5), ([-3, 7], -3), ([7, 209], 209)])
@pytest.mark.parametrize("b_shape", [(2, 208, 72), (208, 72)], ids=["rows", "depth"])
def test_a_bad_offset_is_raised_when_the_host_next_reads(offsets, bad, b_shape):
    a, b = laid_out(torch.ones(208, 208)), laid_out(torch.ones(b_shape))
    result = torch._grouped_mm(a, b, offsets_on_device(offsets))
    with pytest.raises(IndexError, match=f"offset {bad} "):
        result.cpu()
