"""class_dim, probability targets and uint8 indices."""

import pickle
import warnings

import pytest
import torch
import torch.nn.functional as F
import torchscript
from hypothesis import given, settings
from hypothesis import strategies as st
from loss_reference import (
    EVERYTHING,
    FORMS,
    Expected,
    assert_gradient,
    assert_loss,
    problem,
    reference,
)
from opinfo import all_ops
from placement import FLOATS, host, same_bits
from torch.testing import assert_close

import gpuops
from gpuops.ops.loss import warn_of_two_readings

each_form = pytest.mark.parametrize("form", FORMS)


def classes_second(tensor):
    return tensor.movedim(-1, 1).contiguous()


def check_indices(form, place, logits, target, weight=None, upstream=1.0, **options):
    """`logits` has its classes last, and is passed with them in dimension 1."""
    expected = reference(logits, target, weight, upstream=upstream, **options)
    leaf = classes_second(logits).requires_grad_()
    weight = None if weight is None else place(weight)
    loss, stats = FORMS[form](
        place(leaf), place(target), weight, class_dim=1, return_stats=True, **options
    )
    assert_loss(loss, expected)
    ignored = target.long() == options.get("ignore_index", -100)
    assert_close(host(stats.lse), expected.lse.float())
    scaled = logits.double() * options.get("logit_scale", 1)
    assert torch.equal(host(stats.prediction), scaled.argmax(-1).masked_fill(ignored, -1))
    loss.backward(torch.as_tensor(upstream, device=loss.device).expand_as(loss))
    assert_gradient(leaf.grad.movedim(1, -1), expected, roundings=2)


@pytest.mark.kernel
@each_form
@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize(("shape", "options"), [((2, 4, 6, 21), {}), ((3, 7, 300), EVERYTHING)])
def test_classes_in_dimension_1(place, form, dtype, shape, options):
    weight = torch.rand(shape[-1]) + 0.1 if options else None
    check_indices(form, place, *problem(shape, dtype), weight, 1.0 if options else 0.3, **options)


@pytest.mark.kernel
@each_form
def test_threads_share_the_classes_and_the_work_goes_in_pieces(place, tune, form):
    tune({"general_loss.ways": 16, "submission_bytes": 20000, "staging_bytes": 20000})
    logits, target = problem((3, 50, 70))
    logits[:, :, 20:60], target[(target >= 20) & (target < 60)] = -torch.inf, 3
    check_indices(form, place, logits, target, upstream=torch.randn(3, 50), reduction="none")


def check_probabilities(form, place, logits, target, weight=None, class_dim=-1, **options):
    z_loss, softcap = options.get("z_loss", 0), options.get("softcap")
    exact = [each.double().requires_grad_() for each in (logits, target)]
    x, y = (each.movedim(class_dim, -1) for each in exact)
    x = x * options.get("logit_scale", 1)
    x = softcap * torch.tanh(x / softcap) if softcap else x
    w = torch.ones(x.size(-1)).double() if weight is None else weight.double()
    smoothing = options.get("label_smoothing", 0.0)
    rows = F.cross_entropy(
        x.flatten(0, -2), y.flatten(0, -2), w, reduction="none", label_smoothing=smoothing
    ).view(x.shape[:-1])
    rows = rows + z_loss * (w * y).sum(-1) * x.logsumexp(-1) ** 2
    reduction = options.get("reduction", "mean")
    loss = rows if reduction == "none" else getattr(rows, reduction)()
    of_logits, of_target = torch.autograd.grad(2 * loss.sum(), exact)
    size = of_logits.abs() + of_logits.abs().amax(class_dim, keepdim=True) + 1e-2
    expected = Expected(loss.detach(), of_logits, size, None)

    weight = None if weight is None else place(weight)
    for to_target in (False, True):
        leaves = logits.clone().requires_grad_(), target.clone().requires_grad_(to_target)
        found = FORMS[form](*map(place, leaves), weight, class_dim=class_dim, **options)
        assert_loss(found, expected)
        (2 * found.sum()).backward()
        assert_gradient(leaves[0].grad, expected, roundings=2)
    assert_gradient(leaves[1].grad, Expected(None, of_target, of_target.abs() + 0.1, None))


@pytest.mark.kernel
@each_form
@pytest.mark.parametrize(
    ("dtype", "target_dtype", "shape", "class_dim", "options"),
    [
        (torch.float32, torch.float32, (5, 2051), -1, {}),
        (torch.bfloat16, torch.float32, (2, 3, 40), -1, EVERYTHING),
        (torch.float16, torch.float16, (2, 90, 8), 1, {"reduction": "none"}),
        (torch.bfloat16, torch.bfloat16, (2, 5, 3, 3), 1, {"reduction": "sum"}),
    ],
)
def test_probabilities(place, form, dtype, target_dtype, shape, class_dim, options):
    logits, target = 3 * torch.randn(shape), torch.rand(shape)
    target = (target / target.sum(class_dim, keepdim=True) * 1.2).to(target_dtype)
    weight = torch.rand(shape[class_dim]) + 0.1 if options else None
    check_probabilities(form, place, logits.to(dtype), target, weight, class_dim, **options)


@settings(max_examples=20, derandomize=True, deadline=None)
@given(st.data(), st.lists(st.sampled_from([1, 3, 4]), min_size=2, max_size=4), st.booleans())
def test_any_order_in_memory(data, shape, soft):
    def scrambled(tensor):
        order = data.draw(st.permutations(range(tensor.dim())))
        gap = data.draw(st.integers(0, 1))
        memory = F.pad(tensor.permute(order), (gap, 0))[..., gap:]
        return memory.permute(torch.tensor(order).argsort().tolist())

    logits = torch.randn(shape)
    target = torch.rand(shape) if soft else torch.randint(shape[1], (shape[0], *shape[2:]))
    exact = logits.double().requires_grad_()
    expected = F.cross_entropy(exact, target.double() if soft else target)
    consumed = scrambled(logits)
    loss = gpuops.fused_cross_entropy_(consumed, scrambled(target), class_dim=1)
    assert_close(loss, expected.float())
    assert_close(consumed, torch.autograd.grad(expected, exact)[0].float())


@pytest.mark.parametrize("transposed", [False, True], ids=["images", "the transpose habit"])
def test_the_gradient_is_written_in_place_with_no_copy(device, transposed):
    logits, target = problem((2, 64, 24))
    leaf = (logits if transposed else classes_second(logits)).to(device).requires_grad_()
    placed = gpuops.resident(leaf)
    address, edge = placed.data_ptr(), torch.autograd.graph.get_gradient_edge(placed)
    with gpuops.profile() as profile:
        loss = gpuops.fused_cross_entropy(
            placed.mT if transposed else placed, target.to(device), class_dim=1
        )
        del placed
        [gradient] = torch.autograd.grad(loss, [edge])
    assert gradient.data_ptr() == address
    assert "strided_copy" not in {kernel.name for kernel in profile.kernels}
    assert_gradient(host(gradient if transposed else gradient.mT), reference(logits, target))


@each_form
@pytest.mark.parametrize("images", [False, True])
def test_uint8_indices(place, form, images):
    logits, target = torch.randn(2, 6, 200), torch.randint(130, 200, (2, 6), dtype=torch.uint8)
    target[0, 1] = 255
    expected = reference(logits, target.long(), ignore_index=255)
    given = classes_second(logits) if images else logits.mT
    assert_loss(FORMS[form](place(given), place(target), ignore_index=255, class_dim=1), expected)


def test_the_linear_loss_takes_uint8_indices(place):
    x, w, target = torch.randn(4, 8), torch.randn(200, 8), torch.tensor([156, 199, 0, 128])
    losses = (gpuops.linear_cross_entropy(*map(place, (x, w, t))) for t in (target, target.byte()))
    assert same_bits(*losses)


def test_a_target_out_of_range_raises(place):
    with pytest.raises(IndexError, match="7"):
        target = place(torch.full((2, 8), 7))
        host(gpuops.fused_cross_entropy(place(torch.randn(2, 5, 8)), target, class_dim=1))
        gpuops.synchronize()


@each_form
def test_torchs_own_samples(device, form):
    samples = list(all_ops()["nn.functional.cross_entropy"].sample_inputs(device, torch.float32))
    for sample in samples:
        inputs = sample.input, *sample.args
        leaves = [t.detach().requires_grad_(t.is_floating_point()) for t in inputs]
        trained = [leaf for leaf in leaves if leaf.requires_grad]
        results = (
            FORMS[form](leaves[0] * 1, *leaves[1:], class_dim=1, **sample.kwargs),
            F.cross_entropy(*leaves, **sample.kwargs),
        )
        gradients = [torch.autograd.grad(result.sum(), trained) for result in results]
        assert_close(*zip(results, gradients, strict=True), equal_nan=True)
    assert len(samples) > 10


@pytest.mark.parametrize("shape", [(0, 3), (2, 0), (2, 3, 0)])
@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
def test_empty_probabilities(shape, reduction):
    logits, target = torch.randn(shape, requires_grad=True), torch.rand(shape)
    loss = gpuops.fused_cross_entropy(logits, target, class_dim=1, reduction=reduction)
    assert_close(loss, F.cross_entropy(logits, target, reduction=reduction), equal_nan=True)
    assert torch.autograd.grad(loss.sum(), logits)[0].shape == shape


def test_shapes_that_fit_both_readings_get_one_warning():
    logits, target = problem((2, 5, 5))
    warn_of_two_readings.cache_clear()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        ours = gpuops.nn.CrossEntropyLoss(class_dim=1)(logits.mT, target)
        gpuops.fused_cross_entropy(logits, target, class_dim=-1)
        gpuops.fused_cross_entropy(*problem((2, 5, 6)))
        assert not caught
        for _ in range(2):
            assert_close(gpuops.fused_cross_entropy(logits, target), ours)
    assert ["pass class_dim=-1 or class_dim=1" in str(each.message) for each in caught] == [True]
    assert_close(ours, torch.nn.CrossEntropyLoss()(logits.mT, target))


@each_form
@pytest.mark.parametrize(
    ("target", "options", "message"),
    [
        (torch.zeros(2, 4).long(), {}, "pass class_dim=1 to read"),
        (torch.zeros(2, 4).long(), {"class_dim": 3}, "class_dim from -3 to 2, got 3"),
        (torch.zeros(2, 3).long(), {"class_dim": 1}, r"target to have shape \[2, 4\]"),
        (torch.zeros(2, 3, 5), {"class_dim": 1}, r"target to have shape \[2, 3, 4\]"),
        (torch.zeros(2, 3, 4), {"class_dim": 1, "ignore_index": 0}, "no ignore_index with prob"),
        (torch.zeros(2, 3), {}, "so do probabilities with the shape of logits"),
    ],
)
def test_mistakes_are_named(form, target, options, message):
    with pytest.raises((RuntimeError, IndexError), match=message):
        FORMS[form](torch.randn(2, 3, 4), target, **options)


@pytest.mark.parametrize("soft", [False, True])
@pytest.mark.parametrize("inplace", [False, True])
@pytest.mark.parametrize(
    "trace",
    [
        torchscript.script,
        lambda module: pickle.loads(pickle.dumps(module)),
        lambda module: torch.compile(module, backend="aot_eager", fullgraph=True, dynamic=True),
    ],
    ids=["script", "pickle", "compile"],
)
def test_the_module_is_traced(soft, inplace, trace):
    torch.compiler.reset()
    module = trace(gpuops.nn.CrossEntropyLoss(class_dim=1, inplace=inplace))
    for shape in [(2, 5, 8), (3, 7, 4)]:
        leaf = torch.randn(shape, requires_grad=True)
        target = torch.rand(shape) if soft else torch.randint(shape[1], shape[::2])
        losses = module(leaf * 2, target), F.cross_entropy(leaf * 2, target)
        assert_close(*((loss, torch.autograd.grad(loss, leaf)) for loss in losses))


def test_the_single_pass_on_images_refuses_a_second_backward():
    logits = torch.randn(2, 5, 3, 4, requires_grad=True).clone()
    loss = gpuops.fused_cross_entropy_(logits, torch.randint(5, (2, 3, 4)), class_dim=1)
    loss.backward(retain_graph=True)
    with pytest.raises(RuntimeError, match="one backward only"):
        loss.backward()


@each_form
@pytest.mark.parametrize("class_dim", [1, -1])
def test_a_kernel_checks_many_resident_targets_before_anything_is_written(tune, form, class_dim):
    tune({"cross_entropy.host_targets": 0})
    logits, target = problem((3, 40, 21))
    weight = torch.rand(21) + 0.1
    arranged = classes_second(logits) if class_dim == 1 else logits
    leaf = arranged.clone().requires_grad_()
    loss = FORMS[form](gpuops.resident(leaf), gpuops.resident(target), weight, class_dim=class_dim)
    loss.backward()
    assert_loss(loss, expected := reference(logits, target, weight))
    assert_gradient(leaf.grad.movedim(class_dim, -1), expected, roundings=2)

    target[2, 7], placed = 21, gpuops.resident(arranged)
    with pytest.raises(IndexError, match=r"expected each target in \[0, 21\).*got 21"):
        gpuops.fused_cross_entropy_(placed, gpuops.resident(target), class_dim=class_dim)
    assert same_bits(placed, arranged)


@pytest.mark.parametrize("prepare", [lambda module: module, torchscript.script])
def test_the_module_refuses_shapes_that_torch_reads_another_way(prepare):
    logits, target = torch.randn(2, 5, 5), torch.randint(5, (2, 5))
    for labels in target, logits.softmax(1):
        with pytest.raises((ValueError, torch.jit.Error), match="pass class_dim=-1 or class_dim=1"):
            prepare(gpuops.nn.CrossEntropyLoss())(logits, labels)
    loss = prepare(gpuops.nn.CrossEntropyLoss(class_dim=1))(logits, target)
    assert_close(loss, torch.nn.CrossEntropyLoss()(logits, target))
