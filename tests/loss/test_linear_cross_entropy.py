import pytest
import torch
import torch.nn.functional as F
from linear_reference import assert_gradients, head, linear_reference
from loss_reference import EVERYTHING, assert_loss
from placement import FLOATS, PLACEMENTS, Counted, host, same_bits
from torch.utils.checkpoint import checkpoint

import gpuops
from gpuops import linear_cross_entropy

all_floats = pytest.mark.parametrize("dtype", FLOATS, ids=str)
any_reduction = pytest.mark.parametrize("reduction", ["mean", "sum", "none"])


def loss_and_leaves(place, problem, **options):
    x, w, b = leaves = [place(t).requires_grad_() for t in problem.tensors]
    return linear_cross_entropy(x, w, place(problem.target), linear_bias=b, **options), leaves


def check(place, problem, weight=None, upstream=1.0, chunk_rows=None, **options):
    expected, exact, terms = linear_reference(problem, weight, upstream=upstream, **options)
    placed = None if weight is None else place(weight)
    loss, leaves = loss_and_leaves(place, problem, weight=placed, chunk_rows=chunk_rows, **options)
    assert_loss(loss, expected)
    upstream = torch.as_tensor(upstream, device=loss.device).expand_as(loss)
    gradients = torch.autograd.grad(loss, leaves, upstream)
    assert all(gradient.dtype == problem.input.dtype for gradient in gradients)
    assert_gradients(gradients, exact, terms, problem.input.dtype)
    return gradients


@pytest.mark.kernel
@all_floats
@any_reduction
@pytest.mark.parametrize("chunk_rows", [None, 7, 20])
def test_matches_float64(place, dtype, reduction, chunk_rows):
    upstream = torch.randn(3, 11) if reduction == "none" else 3.0
    check(place, head((3, 11), 21, 203, dtype), None, upstream, chunk_rows, reduction=reduction)


@pytest.mark.kernel
@all_floats
@pytest.mark.parametrize("extra", [{}, {"normalizer": 5}, {"reduction": "none"}])
def test_every_option(place, dtype, extra):
    problem = head((40,), 32, 136, dtype)
    problem.target[problem.target == -100] = 9
    problem.target = problem.target.int()
    weight = torch.rand(136) * 50
    check(place, problem, weight, chunk_rows=16, ignore_index=9, **EVERYTHING, **extra)


@pytest.mark.kernel
@all_floats
@pytest.mark.parametrize("splits", [1, 3])
def test_whole_tiles_and_split_sums(place, dtype, splits, tune):
    tune({"matmul.splits": splits})
    problem = head((700,), 264, 530, dtype)
    problem.weight[:, torch.arange(264) % 8 > 0] = 0  # keeps the logits small, and so exact
    check(place, problem, chunk_rows=260)


@pytest.mark.kernel
@all_floats
@pytest.mark.parametrize("transposed", [False, True])
def test_a_head_larger_than_one_allocation_goes_in_pieces(dtype, transposed, tune):
    # The least that is allowed: 64 padded rows of the head or of the logits, in float32.
    tune({"max_allocation_bytes": 64 * 256 * 4})
    problem = head((70,), 201, 203, dtype)
    if transposed:
        problem.weight = problem.weight.t().contiguous().t()
    with gpuops.profile() as profile:
        check(PLACEMENTS["plain"], problem, upstream=3.0, chunk_rows=1000)
    assert sum(kernel.name.startswith("matmul") for kernel in profile.kernels) >= 3 * 4


@pytest.mark.parametrize("shape", [((), 5, 7), ((0,), 5, 7), ((4,), 0, 7), ((4,), 1, 1)])
def test_degenerate_shapes(place, shape):
    problem = head(*shape)
    loss, leaves = loss_and_leaves(place, problem, reduction="sum")
    x, w, b = exact = [t.double().requires_grad_() for t in problem.tensors]
    expected = F.cross_entropy(F.linear(x, w, b), problem.target, reduction="sum")
    torch.testing.assert_close(host(loss), expected.float())
    gradients = [host(gradient) for gradient in torch.autograd.grad(loss, leaves)]
    torch.testing.assert_close(gradients, [g.float() for g in torch.autograd.grad(expected, exact)])


def test_strided_operands_without_bias(place):
    problem = head((3, 6), 24, 50)
    problem.bias.zero_()
    x = place(torch.cat([problem.input] * 2, 1))[:, :6].requires_grad_()
    w = place(problem.weight.t().contiguous()).t().requires_grad_()
    expected, exact, terms = linear_reference(problem)
    loss = linear_cross_entropy(x, w, place(problem.target))
    assert_loss(loss, expected)
    assert_gradients(torch.autograd.grad(loss, [x, w]), exact[:2], terms[:2], torch.float32)


@pytest.mark.parametrize("reduction", ["mean", "none"])
@pytest.mark.parametrize("trained", [0, 1, 2])
def test_only_what_requires_grad_is_computed(place, trained, reduction):
    problem = head((9,), 16, 40)
    x, w, b = tensors = [
        place(t).requires_grad_(i == trained) for i, t in enumerate(problem.tensors)
    ]
    with gpuops.profile() as profile:
        loss = linear_cross_entropy(x, w, place(problem.target), linear_bias=b, reduction=reduction)
        loss.sum().backward()
    _, exact, terms = linear_reference(problem, reduction=reduction)
    assert_gradients([tensors[trained].grad], [exact[trained]], [terms[trained]], torch.float32)
    products = sum(
        kernel.name in ("matmul", "matmul_rows", "linear_rows") for kernel in profile.kernels
    )
    assert products == (2 + (reduction == "none") if place.device != "cuda" else 0)


def test_tied_head(place):
    tokens, table = torch.randint(30, (12,)), torch.randn(30, 8)
    ours, exact = (
        table.to(place.device, copy=True).requires_grad_(),
        table.double().requires_grad_(),
    )
    linear_cross_entropy(ours[tokens], ours, place(tokens.roll(1))).backward()
    F.cross_entropy(exact[tokens] @ exact.t(), tokens.roll(1)).backward()
    torch.testing.assert_close(host(ours.grad), exact.grad.float())


@all_floats
def test_ignored_rows_may_hold_anything(place, dtype):
    problem = head((12,), 16, 40, dtype)
    clean = check(place, problem)
    problem.input[problem.target == -100] = torch.nan
    loss, leaves = loss_and_leaves(place, problem)
    assert all(map(same_bits, torch.autograd.grad(loss, leaves), clean))

    problem.target[:] = -100
    loss, leaves = loss_and_leaves(place, problem)
    assert loss.isnan() and not any(host(g).any() for g in torch.autograd.grad(loss, leaves))


def test_ignored_rows_cost_no_matrix_work():
    def workgroups(problem):
        with gpuops.profile() as profile:
            linear_cross_entropy(problem.input, problem.weight, problem.target)
        return sum(kernel.groups for kernel in profile.kernels if kernel.name == "matmul")

    problem = head((1024,), 8, 16)
    problem.target[:] = 1
    everything = workgroups(problem)
    problem.target[torch.arange(1024) % 4 > 0] = -100
    assert workgroups(problem) == everything / 4


def test_stats(place):
    problem = head((2, 9), 16, 40)
    (loss, stats), _ = loss_and_leaves(place, problem, return_stats=True, chunk_rows=5)
    expected = linear_reference(problem)[0]
    assert_loss(loss, expected)
    torch.testing.assert_close(host(stats.lse), expected.lse.float())
    argmax = F.linear(*problem.tensors).argmax(-1).masked_fill(problem.target == -100, -1)
    assert torch.equal(host(stats.prediction), argmax)


@any_reduction
def test_retained_graph_and_checkpoint(place, reduction):
    problem = head((9,), 16, 40)
    leaves = [place(t).requires_grad_() for t in problem.tensors]

    def loss_of(x, w, b):
        target = place(problem.target)
        return linear_cross_entropy(x, w, target, linear_bias=b, reduction=reduction).sum()

    for loss in (loss_of(*leaves), checkpoint(loss_of, *leaves, use_reentrant=False)):
        first = torch.autograd.grad(loss, leaves, retain_graph=True)
        second = torch.autograd.grad(-3 * loss, leaves)
        for gradients, upstream in ((first, 1.0), (second, -3.0)):
            _, exact, terms = linear_reference(problem, upstream=upstream, reduction=reduction)
            assert_gradients(gradients, exact, terms, torch.float32)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_autocast_with_a_grad_scaler(place, dtype):
    # With this normalizer, unscaled float16 gradients would all flush to zero.
    problem = head((16,), 16, 500)
    scaler = torch.amp.GradScaler(place.device, init_scale=2.0**24)
    with torch.autocast(place.device, dtype):
        loss, leaves = loss_and_leaves(place, problem, normalizer=2**22)
    gradients = torch.autograd.grad(scaler.scale(loss), leaves)
    _, exact, terms = linear_reference(problem, upstream=2.0**24, normalizer=2**22)
    assert all(gradient.dtype == torch.float32 for gradient in gradients)
    assert_gradients(gradients, exact, terms, dtype)


def test_float16_overflow_reaches_the_grad_scaler(place):
    loss, leaves = loss_and_leaves(place, head((4,), 16, 50, torch.float16))
    assert host(torch.autograd.grad(loss * 2.0**30, leaves)[1]).isinf().any()


@all_floats
def test_many_chunks_lose_no_accuracy(place, dtype):
    problem = head((256,), 16, 40, dtype)
    problem.target.clamp_(min=0)
    exact = linear_reference(problem)[1][1]
    one, many = (host(check(place, problem, chunk_rows=rows)[1]) - exact for rows in (256, 4))
    assert many.norm() <= 2 * one.norm()


def test_scratch_levels_off_as_rows_grow(tune):
    # On a GPU, the splits' scratch would outweigh so few logits.
    tune({"logits_bytes": 256 * 512 * 4, "matmul.splits": 1})
    peaks = []
    for rows in (512, 5120, 10240):
        problem = head((rows,), 8, 512)
        problem.target.clamp_(min=0)
        gpuops.reset_peak_stats()
        with Counted() as grown:
            loss_and_leaves(PLACEMENTS["plain"], problem)
        peaks.append(grown["peak_bytes_allocated"])
    assert peaks[0] == peaks[1] == peaks[2] < 2 * 256 * 512 * 4


@any_reduction
def test_second_derivative_raises(reduction):
    loss, leaves = loss_and_leaves(PLACEMENTS["plain"], head((4,), 8, 9), reduction=reduction)
    gradient = torch.autograd.grad(loss.sum(), leaves, create_graph=True)[0]
    with pytest.raises(RuntimeError, match="no second derivative"):
        torch.autograd.grad(gradient.square().sum(), leaves[1])


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        (
            {"linear_weight": torch.ones(9, 7)},
            RuntimeError,
            r"linear_weight to have shape \[9, 8\]",
        ),
        ({"linear_weight": torch.ones(9, 8).half()}, RuntimeError, "linear_weight to be float32"),
        ({"linear_bias": torch.ones(8)}, RuntimeError, r"linear_bias to have shape \[9\]"),
        ({"target": torch.zeros(5).long()}, RuntimeError, r"target to have shape \[4\]"),
        ({"chunk_rows": 0}, RuntimeError, "chunk_rows"),
        ({"target": torch.tensor([0, 1, 2, 9])}, IndexError, r"\[0, 9\).*got 9"),
    ],
)
def test_bad_input(change, error, message):
    arguments = {"linear_weight": torch.ones(9, 8), "target": torch.arange(4)} | change
    with pytest.raises(error, match=f"linear_cross_entropy.*{message}"):
        linear_cross_entropy(torch.ones(4, 8), **arguments)
