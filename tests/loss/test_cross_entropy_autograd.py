"""When the logits' memory is reused, and that no graph ever gets a wrong gradient from it."""

import contextlib
import gc
import weakref

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from loss_reference import FORMS, assert_gradient, problem, reference
from placement import FLOATS, Counted, host, same_bits
from torch.autograd.graph import save_on_cpu
from torch.utils.checkpoint import checkpoint

import gpuops
from gpuops import fused_cross_entropy, fused_cross_entropy_

both_forms = pytest.mark.parametrize("form", FORMS)


def watch_gradient(logits):
    """The address of the logits, and a list that will get that of their gradient."""
    seen = []
    logits.register_hook(lambda gradient: seen.append(gradient.data_ptr()))
    return logits.untyped_storage().data_ptr(), seen


def assert_like_torch(model, loss_of, device, inputs=(2, 3, 11)):
    """`model(x, w, loss)` gives the gradients that it gives in float64 with torch's loss."""
    x, w, target = torch.randn(inputs), torch.randn(17, 11), torch.randint(17, inputs[:-1])

    def gradients(dtype, where, loss):
        leaves = [t.to(where, dtype, copy=True).requires_grad_() for t in (x, w)]
        model(*leaves, lambda logits: loss(logits, target.to(where))).backward()
        return [leaf.grad.float().cpu() for leaf in leaves]

    expected = gradients(torch.float64, "cpu", lambda a, b: F.cross_entropy(a.movedim(-1, 1), b))
    torch.testing.assert_close(gradients(torch.float32, device, loss_of), expected)


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_safe_form_reuses_logits_that_the_caller_dropped(place, dtype):
    values, target = problem((6, 50), dtype)
    leaf = values.clone().requires_grad_()
    logits = place(leaf)
    address, seen = watch_gradient(logits)
    loss = fused_cross_entropy(logits, place(target))
    del logits
    loss.backward()
    assert seen == [address]
    assert_gradient(leaf.grad, reference(values, target))


def test_safe_form_reuses_the_view_that_a_linear_layer_returns(place):
    layer = torch.nn.Linear(8, 30, device=place.device)
    logits = layer(torch.randn(2, 5, 8, device=place.device))
    address, seen = watch_gradient(logits)
    loss = fused_cross_entropy(logits, place(torch.randint(30, (2, 5))))
    del logits
    loss.backward()
    assert seen == [address]


@pytest.mark.parametrize(
    "keep",
    [lambda t: t, torch.Tensor.detach, lambda t: t[0], torch.Tensor.untyped_storage],
    ids=["variable", "alias", "view", "storage"],
)
def test_safe_form_spares_logits_that_anything_can_see(place, keep):
    values, target = problem((6, 50))
    logits = place(values.clone().requires_grad_())
    address, seen = watch_gradient(logits)
    loss, kept = fused_cross_entropy(logits, place(target)), keep(logits)
    del logits
    loss.backward()
    assert seen[0] != address
    storage = kept if isinstance(kept, torch.UntypedStorage) else kept.untyped_storage()
    assert same_bits(torch.empty(0, device=place.device).set_(storage).view(6, 50), values)


def test_safe_form_spares_memory_that_numpy_lent():
    array = np.zeros((4, 10), dtype=np.float32)
    leaf = torch.randn(4, 10, requires_grad=True)
    fused_cross_entropy(torch.from_numpy(array).add_(leaf), torch.arange(4)).backward()
    assert torch.equal(torch.from_numpy(array), leaf)


def test_safe_form_spares_a_leaf_and_gives_a_resident_gradient_for_a_resident_one(place):
    values, target = problem((6, 50))
    leaf = place(values).requires_grad_()
    (gradient,) = torch.autograd.grad(fused_cross_entropy(leaf, place(target)), leaf)
    assert same_bits(leaf, values)
    assert gpuops.is_resident(gradient) == place.resident


def test_safe_form_notices_logits_changed_before_backward(place):
    logits = place(torch.randn(3, 5, requires_grad=True))
    loss = fused_cross_entropy(logits, place(torch.arange(3)))
    logits.zero_()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_retained_graph_with_two_upstream_gradients(place):
    values, target = problem((6, 50))
    leaf = values.clone().requires_grad_()
    loss = fused_cross_entropy(place(leaf), place(target))
    (first,) = torch.autograd.grad(2 * loss, leaf, retain_graph=True)
    (second,) = torch.autograd.grad(-3 * loss, leaf)
    assert_gradient(first, reference(values, target, upstream=2.0))
    assert_gradient(second, reference(values, target, upstream=-3.0))


def plain_head(x, w, loss):
    return loss(F.linear(x, w))


def tanh_head(x, w, loss):
    return loss(F.linear(x, w).tanh())


def two_losses(x, w, loss):
    logits = F.linear(x, w)
    return loss(logits) + 2 * loss(logits) + logits.square().mean()


def checkpointed(x, w, loss):
    return checkpoint(tanh_head, x, w, loss, use_reentrant=False)


def reentrant_checkpoint(x, w, loss):
    return checkpoint(plain_head, x, w, loss, use_reentrant=True)


def offloaded(x, w, loss):
    with save_on_cpu():
        return tanh_head(x, w, loss)


def only_the_producer_offloaded(x, w, loss):
    with save_on_cpu():
        logits = F.linear(x, w).tanh()
    return loss(logits)


def loss_divided_in_place(x, w, loss):
    return plain_head(x, w, loss).div_(4)


GRAPHS = [
    plain_head,
    checkpointed,
    reentrant_checkpoint,
    offloaded,
    only_the_producer_offloaded,
    loss_divided_in_place,
]


@pytest.mark.parametrize("model", [*GRAPHS, tanh_head, two_losses])
def test_safe_form_in_any_graph(place, model):
    assert_like_torch(model, fused_cross_entropy, place.device)


@pytest.mark.parametrize("model", GRAPHS)
def test_single_pass_in_graphs_that_allow_it(place, model):
    assert_like_torch(model, fused_cross_entropy_, place.device)


@pytest.mark.parametrize("model", [tanh_head, two_losses])
def test_single_pass_raises_where_the_logits_were_still_needed(place, model):
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        assert_like_torch(model, fused_cross_entropy_, place.device)


@pytest.mark.parametrize("mode", [contextlib.nullcontext, torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("grad_scale", [None, 128.0])
def test_single_pass_leaves_the_gradient_in_the_logits(place, mode, grad_scale):
    values, target = problem((6, 50))
    with mode():
        logits = place(values.clone().requires_grad_())
        fused_cross_entropy_(logits, place(target), grad_scale=grad_scale)
    assert_gradient(logits, reference(values, target, upstream=grad_scale or 1.0))


def gradient_in_passes(loss, logits, upstream, passes):
    upstream = torch.full_like(loss, upstream)
    with Counted() as grown:
        (gradient,) = torch.autograd.grad(loss, logits, upstream)
    # The device does not wait to read `upstream`, so there the kernel finds that it has no work.
    assert grown["submissions"] == (1 if loss.device.type == "vulkan" else passes)
    return gradient


@pytest.mark.parametrize("reduction", ["mean", "none"])
@pytest.mark.parametrize(("upstream", "passes"), [(0.25, 0), (1.0, 1)])
def test_single_pass_backward_scales_in_place_and_only_if_it_must(
    place, reduction, upstream, passes
):
    values, target = problem((6, 50))
    logits = place(values.clone().requires_grad_())
    loss = fused_cross_entropy_(logits, place(target), reduction=reduction, grad_scale=0.25)
    gradient = gradient_in_passes(loss, logits, upstream, passes)
    assert gradient.data_ptr() == logits.data_ptr()
    assert_gradient(gradient, reference(values, target, upstream=upstream, reduction=reduction))


@pytest.mark.parametrize(
    ("grad_scale", "upstream", "reduction", "passes"),
    [
        (0.25, 16384.0, "mean", 1),
        (0.25, 0.25, "mean", 1),
        (-64.0, 16384.0, "mean", 1),
        (2.0**20, 8.0, "sum", 1),  # it would overflow
        (16384.0, 16384.0, "mean", 0),
        (65536.0, 65536.0, "mean", 0),
        (1024.0, 1024.0, "none", 0),
    ],
)
def test_float16_keeps_a_grad_scale_only_if_it_is_safe(
    place, grad_scale, upstream, reduction, passes
):
    values, target = problem((256, 4000), torch.float16)
    logits = place(values.clone().requires_grad_())
    loss = fused_cross_entropy_(logits, place(target), reduction=reduction, grad_scale=grad_scale)
    gradient = gradient_in_passes(loss, logits, upstream, passes)
    expected = reference(values, target, upstream=upstream, reduction=reduction)
    assert_gradient(gradient, expected, roundings=1 + passes)


@pytest.mark.parametrize("view", [lambda t: t, lambda t: t[1:]], ids=["leaf", "view"])
@pytest.mark.parametrize("mode", [contextlib.nullcontext, torch.no_grad])
def test_single_pass_refuses_a_leaf(place, view, mode):
    values = torch.randn(3, 5)
    leaf = place(values).requires_grad_()
    with mode(), pytest.raises(RuntimeError, match="leaf that requires grad"):
        fused_cross_entropy_(view(leaf), place(view(torch.arange(3))))
    assert same_bits(leaf, values)


def test_single_pass_refuses_a_second_backward(place):
    loss = fused_cross_entropy_(
        place(torch.randn(3, 5, requires_grad=True)), place(torch.arange(3))
    )
    loss.backward(retain_graph=True)
    with pytest.raises(RuntimeError, match="one backward only"):
        loss.backward()


def test_single_pass_bumps_the_version(place):
    logits = place(torch.randn(3, 5))
    before = logits._version
    fused_cross_entropy_(logits, place(torch.arange(3)))
    assert logits._version > before


@both_forms
def test_second_derivative_raises(form, place):
    x = torch.randn(3, 4, device=place.device, requires_grad=True)
    w = torch.randn(5, 4, device=place.device, requires_grad=True)
    loss = FORMS[form](F.linear(x, w), place(torch.arange(3)))
    (gradient,) = torch.autograd.grad(loss, x, create_graph=True)
    # `w` has a route to this penalty that bypasses the loss, and would get a partial answer.
    with pytest.raises(RuntimeError, match="no second derivative"):
        torch.autograd.grad(gradient.square().sum(), w)


@pytest.mark.parametrize(
    "loss_of",
    [lambda x, w, t: fused_cross_entropy(F.linear(x, w), t), gpuops.linear_cross_entropy],
    ids=["fused", "linear"],
)
def test_a_checkpointed_loss_frees_its_graph(loss_of):
    w = torch.randn(5, 4, requires_grad=True)
    checkpoint(loss_of, torch.randn(3, 4), w, torch.arange(3), use_reentrant=False).backward()
    alive = weakref.ref(w)
    del w
    gc.collect()
    assert alive() is None


@both_forms
def test_forward_mode_raises(form):
    with torch.autograd.forward_ad.dual_level():
        dual = torch.autograd.forward_ad.make_dual(torch.randn(3, 5), torch.randn(3, 5))
        with pytest.raises(RuntimeError, match="forward-mode"):
            FORMS[form](dual, torch.arange(3))


@both_forms
def test_weight_and_normalizer_get_no_gradient(form):
    weight, count = torch.rand(5, requires_grad=True), torch.tensor(2.0, requires_grad=True)
    leaf = torch.randn(3, 5, requires_grad=True)
    FORMS[form](leaf.clone(), torch.arange(3), weight, normalizer=count).backward()
    assert leaf.grad is not None and weight.grad is None and count.grad is None


@both_forms
def test_autocast_leaves_the_logits_uncopied(form, place):
    layer = torch.nn.Linear(8, 30, device=place.device)
    target = torch.randint(30, (6,))
    with torch.autocast(place.device, torch.bfloat16):
        logits = layer(torch.randn(6, 8, device=place.device))
        expected = reference(host(logits), target)
        address, seen = watch_gradient(logits)
        loss = FORMS[form](logits, place(target))
    del logits
    loss.backward()
    assert seen == [address]
    torch.testing.assert_close(host(loss), expected.loss.float())
