"""Both forms of the loss against float64, over shapes, layouts, options and special values."""

import math

import pytest
import torch
import torch.nn.functional as F
from loss_reference import (
    EVERYTHING,
    FORMS,
    assert_gradient,
    assert_loss,
    check,
    problem,
    reference,
)
from placement import FLOATS, Counted, host, same_bits

import gpuops

pytestmark = pytest.mark.kernel
both_forms = pytest.mark.parametrize("form", FORMS)
all_floats = pytest.mark.parametrize("dtype", FLOATS, ids=str)

SHAPES = {
    "one class": (5, 1),
    "less than a vector": (7, 3),
    "rows at every alignment": (9, 37),
    "whole vectors": (6, 256),
    "several batches or parts": (5, 50257),
    "no leading dimension": (19,),
    "three leading dimensions": (2, 3, 2, 40),
}

OPTIONS = {
    "sum": {"reduction": "sum"},
    "smoothing": {"label_smoothing": 0.1},
    "all smoothing": {"label_smoothing": 1.0},
    "z-loss": {"z_loss": 1e-2},
    "soft cap": {"softcap": 4.0},
    "wide soft cap": {"softcap": 1e4},
    "scale": {"logit_scale": 0.3},
    "negative scale": {"logit_scale": -2.0},
    "normalizer": {"normalizer": 7},
    "ignored class": {"ignore_index": 5},
    "all": EVERYTHING,
}


def test_reference_agrees_with_torch():
    logits, target = problem((11, 23), torch.float64)
    weight = torch.rand(23, dtype=torch.float64)
    loss = F.cross_entropy(logits.requires_grad_(), target, weight, label_smoothing=0.2)
    expected = reference(logits, target, weight, label_smoothing=0.2)
    torch.testing.assert_close(expected.loss, loss)
    torch.testing.assert_close(expected.gradient, torch.autograd.grad(loss, logits)[0])


@both_forms
@all_floats
@pytest.mark.parametrize("shape", SHAPES.values(), ids=SHAPES)
def test_shapes(form, place, dtype, shape):
    check(form, place, *problem(shape, dtype))


@both_forms
@pytest.mark.parametrize("weighted", [False, True])
@pytest.mark.parametrize("options", OPTIONS.values(), ids=OPTIONS)
def test_options(form, place, options, weighted):
    logits, target = problem((12, 301))
    target[target == -100] = options.get("ignore_index", -100)
    check(form, place, logits, target, torch.rand(301) + 0.1 if weighted else None, **options)


@both_forms
@all_floats
def test_every_option_at_once_with_narrow_types(form, place, dtype):
    logits, target = problem((12, 301), dtype)
    weight = (torch.rand(301) + 0.1).to(dtype)
    check(form, place, logits, target.int(), weight, upstream=3.0, **OPTIONS["all"])


@both_forms
@all_floats
def test_each_row_is_scaled_by_its_own_upstream_gradient(form, place, dtype):
    logits, target = problem((2, 3, 50), dtype)
    upstream = torch.tensor([[0.0, 1.0, -2.5], [1.0, 1e-3, 64.0]])
    _, gradient = check(form, place, logits, target, upstream=upstream, reduction="none")
    assert not gradient[0, 0].any()
    check(form, place, logits, target, upstream=0.5, reduction="none")  # arrives with stride 0


LAYOUTS = {
    "last token dropped": lambda t: t.view(4, 6, 67)[:, :-1],
    "padded classes dropped": lambda t: t.view(24, 67)[:, :60],
    "transposed": lambda t: t.view(67, 24).t(),
    "odd start": lambda t: t[1 : 1 + 20 * 64].view(20, 64),
    "every other class": lambda t: t.view(12, 134)[:, ::2],
    "three levels of stride": lambda t: t.view(3, 4, 2, 67)[:, :3].transpose(0, 2),
}


@all_floats
@pytest.mark.parametrize("budget", [None, 1000], ids=["whole", "chunked"])
@pytest.mark.parametrize("layout", LAYOUTS.values(), ids=LAYOUTS)
def test_views(place, dtype, layout, budget, tune):
    tune({"submission_bytes": budget})
    base = torch.randn(24 * 67).to(dtype)
    target = torch.randint(layout(base).shape[-1], layout(base).shape[:-1])
    strided_target = place(torch.stack([target, target], -1))[..., 0]
    expected = reference(layout(base), target)

    placed = place(base)
    view = layout(placed).requires_grad_()
    loss = gpuops.fused_cross_entropy(view, strided_target)
    assert_loss(loss, expected)
    assert_gradient(torch.autograd.grad(loss, view)[0], expected)
    assert same_bits(placed, base)

    assert_loss(gpuops.fused_cross_entropy_(layout(placed), strided_target), expected)
    after = host(placed)
    assert_gradient(layout(after), expected)
    layout(after).copy_(layout(base))
    assert same_bits(after, base), "an element outside the view changed"


def test_expanded_logits_can_be_read(place):
    row, target = torch.randn(1, 30), torch.randint(30, (8,))
    loss = gpuops.fused_cross_entropy(place(row).expand(8, 30), place(target))
    assert_loss(loss, reference(row.expand(8, 30), target))


@both_forms
def test_more_rows_than_one_grid_axis(form, place):
    check(form, place, *problem((70_000, 5)), torch.rand(5) + 0.5)


@both_forms
@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
@pytest.mark.parametrize("shape", [(0, 10), (3, 0, 10)])
def test_no_rows(form, place, shape, reduction):
    check(form, place, torch.empty(shape), torch.empty(shape[:-1]).long(), reduction=reduction)


@both_forms
def test_no_classes(form, place):
    loss = FORMS[form](place(torch.empty(3, 0)), place(torch.full((3,), -100)), reduction="sum")
    assert loss.item() == 0


@both_forms
@pytest.mark.parametrize("patience", [0, 256], ids=["helping", "waiting"])
def test_rows_split_across_workgroups(form, place, tune, patience):
    tune({f"cross_entropy.{name}": value for name, value in {"split": 1, "threads": 32}.items()})
    tune({"cross_entropy.patience": patience})
    check(form, place, *problem((9, 3001), torch.bfloat16))
    check(form, place, *problem((3, 90_001)), torch.rand(90_001), label_smoothing=0.1)


def test_bits_do_not_depend_on_which_workgroup_summed_a_part(place, tune):
    logits, target = problem((64, 5003))
    runs = []
    for patience in (0, 1, 256):
        tune({"cross_entropy.split": 1, "cross_entropy.threads": 32})
        tune({"cross_entropy.patience": patience})
        placed = place(logits)
        loss, stats = gpuops.fused_cross_entropy_(placed, place(target), return_stats=True)
        runs.append((loss, placed, *stats))
    assert all(same_bits(a, b) for run in runs[1:] for a, b in zip(runs[0], run, strict=True))
    assert torch.equal(host(runs[0][3]), logits.argmax(-1).masked_fill(target == -100, -1))


@both_forms
@pytest.mark.parametrize("options", [{}, {"softcap": 2.0, "logit_scale": -3.0}])
def test_stats(form, place, options):
    logits, target = problem((3, 5, 1003), torch.bfloat16, spread=10)
    logits[0, 0] = 1
    logits[0, 2, [900, 17, 400]] = 99 * options.get("logit_scale", 1)
    leaf = logits.clone().requires_grad_()
    loss, stats = FORMS[form](place(leaf), place(target), return_stats=True, **options)
    expected = reference(logits, target, **options)
    assert_loss(loss, expected)
    torch.testing.assert_close(host(stats.lse), expected.lse.float())
    argmax = (logits.double() * options.get("logit_scale", 1)).argmax(-1)
    assert torch.equal(host(stats.prediction), argmax.masked_fill(target == -100, -1))
    assert stats.prediction[0, 0] == 0 and stats.prediction[0, 2] == 17
    assert not stats.lse.requires_grad
    assert gpuops.is_resident(stats.lse) == (place.device == "vulkan")
    loss.backward()
    assert_gradient(leaf.grad, expected)


@both_forms
@pytest.mark.parametrize("options", [{}, {"logit_scale": -1.0}, {"softcap": 3.0}])
def test_lse_of_rows_that_are_not_finite(form, place, options):
    logits, target = torch.randn(5, 1000), torch.zeros(5).long()
    logits[0, 7] = logits[1, [3, 999]] = logits[2, 5] = math.inf
    logits[2, 800] = logits[3, 1] = math.nan
    logits[4] = -math.inf
    _, stats = FORMS[form](place(logits), place(target), return_stats=True, **options)
    expected = reference(logits, target, **options).lse.float()
    torch.testing.assert_close(host(stats.lse), expected, equal_nan=True)


@both_forms
def test_target_logit_is_read_before_it_is_overwritten(form, place):
    logits = torch.zeros(1, 256)
    logits[0, 200] = 10
    loss, _ = check(form, place, logits, torch.tensor([200]))
    assert loss.item() == pytest.approx(0.01151, abs=1e-5)


@both_forms
@pytest.mark.parametrize("options", [{}, {"logit_scale": 0.3, "label_smoothing": 0.5}])
def test_huge_equal_logits(form, place, options):
    loss, _ = check(form, place, torch.full((1, 2), 1e8), torch.tensor([0]), **options)
    assert loss.item() == pytest.approx(math.log(2))


@both_forms
@all_floats
@pytest.mark.parametrize("classes", [3, 1000])
@pytest.mark.parametrize("special", [math.nan, math.inf])
def test_nan_or_infinity_poisons_only_its_row(form, place, dtype, classes, special):
    logits, target = torch.randn(3, classes).to(dtype), torch.tensor([1, 1, -100])
    logits[0, classes // 2 + 1] = logits[2, 0] = special
    loss, gradient = check(form, place, logits, target, reduction="none")
    assert loss[0].isnan() and gradient[0].isnan().all()
    assert loss[1].isfinite() and loss[2] == 0 and not gradient[2].any()


@both_forms
def test_masked_classes(form, place):
    logits, first = torch.tensor([[0, -math.inf, 1]]), torch.tensor([0])
    loss, gradient = check(form, place, logits, first)
    assert loss.item() == pytest.approx(1.3133, abs=1e-4) and gradient[0, 1] == 0
    loss, gradient = check(form, place, logits, first, label_smoothing=0.1)
    assert loss == math.inf and gradient.isfinite().all()
    assert check(form, place, logits, first, softcap=4.0)[1][0, 1] == 0
    assert check(form, place, logits, torch.tensor([1]))[0] == math.inf
    loss, gradient = check(form, place, logits, torch.tensor([1]), softcap=4.0)
    assert loss == math.inf and gradient[0, 1] == -1
    assert check(form, place, logits, first, softcap=4.0, label_smoothing=0.1)[1][0, 1] < 0
    assert check(form, place, torch.full((1, 3), -math.inf), first)[0].isnan()

    mostly_masked = torch.full((2, 9000), -math.inf)
    mostly_masked[:, -3:] = torch.randn(2, 3) - 1e4
    check(form, place, mostly_masked, torch.tensor([8999, 8997]))


@both_forms
@pytest.mark.parametrize(
    ("options", "expected"), [({}, math.nan), ({"reduction": "sum"}, 0), ({"normalizer": 1}, 0)]
)
def test_every_target_ignored(form, place, options, expected):
    loss, gradient = check(form, place, torch.randn(4, 9), torch.full((4,), -100), **options)
    assert loss.item() == pytest.approx(expected, nan_ok=True)
    assert not gradient.any()


@both_forms
def test_float16_gradients_survive_a_scaled_loss(form, place):
    # Dividing by the token count before the store would flush nearly all of them to zero.
    logits, target = problem((16, 32000), torch.float16, spread=1)
    _, gradient = check(form, place, logits, target, upstream=65536.0, normalizer=4096)
    assert (gradient[target != -100] != 0).all()


@both_forms
def test_micro_batches_add_up_with_a_normalizer(form, place):
    logits, target = torch.randn(6, 20), torch.tensor([3, -100, -100, 1, 2, 7])
    count = place(torch.tensor(4))
    leaf = logits.clone().requires_grad_()
    for rows in (slice(0, 3), slice(3, 6)):
        FORMS[form](place(leaf[rows]), place(target[rows]), normalizer=count).backward()
    assert_gradient(leaf.grad, reference(logits, target))


@all_floats
def test_stores_round_to_nearest_even(place, dtype):
    # 256 equal logits give the exact gradient 1/256 off the target, so the store alone rounds.
    info = torch.finfo(dtype)
    ties = [1 + info.eps / 2, 1 + 3 * info.eps / 2, 0.3, 65519.0, 65520.0, 2.0**-25, 3 * 2.0**-25]
    ties += [2 - info.eps / 2, -1 - info.eps / 2, *torch.randn(50).tolist()]
    scales = torch.tensor(ties)
    leaf = torch.zeros(len(ties), 256, dtype=dtype, requires_grad=True)
    target = place(torch.zeros(len(ties)).long())
    loss = gpuops.fused_cross_entropy(place(leaf), target, reduction="none")
    loss.backward(256 * scales.to(place.device))
    assert same_bits(leaf.grad[:, 1:], scales[:, None].expand(-1, 255).to(dtype))


def test_chunks_and_repeats_give_the_same_bits(place, tune):
    logits, target = problem((33, 1001), torch.bfloat16)
    whole, chunked = place(logits), place(logits)
    loss = gpuops.fused_cross_entropy_(whole, place(target))
    tune({"submission_bytes": 20_000})
    with Counted() as grown:
        chunked_loss = gpuops.fused_cross_entropy_(chunked, target.to(place.device))
    assert grown["submissions"] >= 6
    assert same_bits(loss, chunked_loss) and same_bits(whole, chunked)
