"""Every argument of every op as a kind of tensor that torch allows: it works, or is refused."""

import functools
import itertools

import numpy as np
import pytest
import torch
from every_op import OPS
from loss_reference import assert_gradient, assert_loss, problem, reference
from placement import PLACEMENTS, host, same_bits
from torch.testing._internal.two_tensor import TwoTensor

import gpuops

pytestmark = pytest.mark.filterwarnings(
    "ignore:.*(torch's own copy|not writable|prototype|beta state|nested tensors|deprecated)"
)
each_op = pytest.mark.parametrize("op", OPS)
either_mode = pytest.mark.parametrize("inference", [False, True])
PLAIN = PLACEMENTS["plain"]


@functools.cache
def case_of(op, *size):
    return OPS[op](*size)


def assert_refused(op, place, name, tensor, reason):
    """The error names the op and the argument, and the other arguments keep their values."""
    case = case_of(op)
    inputs = case.placed(place)
    with pytest.raises(
        RuntimeError, match=f"{op.split()[0].rstrip('_')}.*: expected {name} .*{reason}"
    ):
        case.call(**inputs | {name: tensor})
    assert all(same_bits(inputs[name], case.inputs[name]) for name in inputs)


def as_array(tensor):
    """NumPy has no bfloat16."""
    return (tensor.view(torch.int16) if tensor.dtype == torch.bfloat16 else tensor).numpy()


def mapped(tensor, path, mode):
    np.save(path, as_array(tensor))
    return torch.from_numpy(np.load(path, mmap_mode=mode)).view(tensor.dtype)


def misaligned(tensor, _):
    lent = torch.frombuffer(bytearray(tensor.nbytes + 1), dtype=tensor.dtype, offset=1)
    return lent.view_as(tensor).copy_(tensor)


OWNERS = {
    "numpy": lambda tensor, _: torch.from_numpy(as_array(tensor).copy()).view(tensor.dtype),
    "file": lambda tensor, path: mapped(tensor, path, "r+"),
    "private mapping": lambda tensor, path: mapped(tensor, path, "c"),
    "shared": lambda tensor, _: tensor.clone().share_memory_(),
    "misaligned": misaligned,
    "copy on write": lambda tensor, _: tensor.clone()._lazy_clone(),
}


@pytest.mark.kernel
@each_op
@pytest.mark.parametrize("owner", OWNERS)
def test_memory_that_torch_did_not_allocate(op, owner, tmp_path):
    case = case_of(op, 9, 2000)  # large enough to be imported
    paths = (tmp_path / f"{i}.npy" for i in itertools.count())
    case.run(lambda tensor: OWNERS[owner](tensor, next(paths)))


@each_op
@pytest.mark.parametrize("width", [50, 2000])
def test_read_only_memory_is_read_and_never_written(op, width, tmp_path):
    case = case_of(op, 9, width)
    protected = {n: mapped(t, tmp_path / f"{n}.npy", "r") for n, t in case.inputs.items()}
    case.run(PLAIN, **{n: t for n, t in protected.items() if n not in case.written})
    for name in case.written:
        with pytest.raises(RuntimeError, match="to be writable, got read-only memory"):
            case.run(PLAIN, **{name: protected[name]})


@pytest.mark.kernel
@each_op
def test_a_reused_address_is_never_stale(op):
    cases = [OPS[op](9, 2000) for _ in range(2)]
    memory = cases[0].placed(PLAIN)
    for case in cases:
        case.run(PLAIN, **{name: memory[name].copy_(case.inputs[name]) for name in memory})
        case.run(PLAIN)


def negated(tensor):
    return torch._neg_view(tensor.neg_())


@each_op
@either_mode
def test_negated_views_are_read_by_value_and_not_written(op, place, inference):
    case = case_of(op)
    # Gradients cannot be checked in inference mode.
    layers = "fused_cross_entropy", "rms_norm", "gated_activation", "rope", "gated_delta_rule"
    with torch.inference_mode(
        inference and op.split()[0] not in layers and not op.startswith("linear_")
    ):
        views = {name: negated(tensor) for name, tensor in case.placed(place).items()}
        case.run(place, **{n: t for n, t in views.items() if n not in case.written})
        for name in case.written:
            # The memory itself, since negating twice on CUDA changes a NaN's bits.
            memory = torch._neg_view(views[name])
            before = memory.clone()
            assert_refused(op, place, name, views[name], "negated view")
            assert same_bits(memory, before)


def test_conjugate_views(place, fallback):
    value = torch.randn(1, 2, 1, 3, dtype=torch.complex64)
    caches = [place(torch.zeros_like(value)) for _ in range(2)]
    gpuops.kv_cache_update(caches, [place(value).conj(), place(value)], 0)
    assert same_bits(caches[0], value.conj_physical()) and same_bits(caches[1], value)
    with pytest.raises(RuntimeError, match=r"expected cache .*conjugated view"):
        gpuops.kv_cache_update(caches[0].conj(), place(value), 0)
    assert gpuops.is_resident(caches[0].conj()) == place.resident


@pytest.mark.parametrize("flagged", ["logits", "weight", "upstream"])
def test_backward_in_place_minds_the_flags(place, flagged):
    values, target = problem((9, 50))
    leaf, weight, upstream = values.clone().requires_grad_(), torch.rand(50), torch.tensor(1.0)
    expected = reference(
        values, target, weight, label_smoothing=0.5, upstream=flagged != "upstream"
    )
    loss = gpuops.fused_cross_entropy(
        torch._neg_view(place(-leaf)) if flagged == "logits" else place(leaf),
        place(target),
        negated(place(weight)) if flagged == "weight" else place(weight),
        label_smoothing=0.5,
    )
    loss.backward(zero_tensor(loss) if flagged == "upstream" else place(upstream))
    assert_loss(loss, expected)
    assert_gradient(leaf.grad, expected)


def zero_tensor(like):
    return torch._efficientzerotensor(like.shape, dtype=like.dtype, device=like.device)


@each_op
def test_zero_tensors_are_read_as_zeros_and_not_written(op, place):
    case = case_of(op)
    for name, tensor in case.placed(place).items():
        if name in case.written:
            assert_refused(op, place, name, zero_tensor(tensor), "zero tensor")
            continue
        flagged, plain = (
            case.call(**case.placed(place) | {name: zeros})
            for zeros in (zero_tensor(tensor), torch.zeros_like(tensor))
        )
        for actual, expected in zip(flagged, plain, strict=True):
            torch.testing.assert_close(host(actual), host(expected), equal_nan=True)


def freed(tensor):
    tensor.untyped_storage().resize_(0)
    return tensor


def shortened(tensor):
    tensor.untyped_storage().resize_(tensor.nbytes - 1)
    return tensor


UNSUPPORTED = {
    "sparse": (torch.Tensor.to_sparse, "got a Sparse tensor"),
    "nested": (lambda t: torch.nested.as_nested_tensor([t, t]), "got a nested tensor"),
    "freed": (freed, "over 0 bytes; was the storage freed"),
    "shortened": (shortened, "was the storage freed or resized"),
    "absurd": (lambda t: t.expand(2**41, *t.shape), r"at most 2\^40 elements"),
}


@each_op
@pytest.mark.parametrize(
    "kind",
    [
        pytest.param(kind, marks=pytest.mark.cpu_or_cuda) if kind in ("sparse", "nested") else kind
        for kind in UNSUPPORTED
    ],
)
def test_unsupported_tensors_are_refused_by_name(op, place, kind):
    make, reason = UNSUPPORTED[kind]
    for name, tensor in case_of(op).placed(place).items():
        assert_refused(op, place, name, make(tensor), reason)


@pytest.mark.parametrize("op", [op for op in OPS if op != "resident"])
def test_float64_is_refused_by_name(op, place, fallback):
    for name, tensor in case_of(op).placed(place).items():
        if name != "cache":  # which may have any type
            assert_refused(op, place, name, tensor.double(), "got float64")


def test_other_layouts_are_refused_by_name():
    x = torch.ones(4, 8)
    for tensor, reason in [
        (x.to_sparse_csr(), "SparseCsr"),
        (torch.quantize_per_tensor(x, 1.0, 0, torch.qint8), "quantized type qint8"),
        (torch.nested.as_nested_tensor([x, x[:2]], layout=torch.jagged), ""),
    ]:
        with pytest.raises(RuntimeError, match=f"quantize_pack_int8.*{reason}"):
            gpuops.quantize_pack_int8(tensor)


@pytest.mark.parametrize("op", ["fused_cross_entropy", "int8_linear"])
def test_storage_freed_between_forward_and_backward(op, place):
    inputs = case_of(op).placed(place)
    if op == "int8_linear":
        inputs["x"].requires_grad_()
        loss, saved = case_of(op).call(**inputs)[0].sum(), inputs["data"]
    else:
        saved = inputs["logits"].requires_grad_()
        loss = gpuops.fused_cross_entropy(**inputs)
    freed(saved)
    with pytest.raises(RuntimeError, match="was the storage freed"):
        loss.backward()


def test_a_freed_head_under_autocast_and_once_it_is_gathered_again(place):
    case = case_of("linear_cross_entropy")
    weight = freed(place(case.inputs["linear_weight"]))
    with torch.autocast(place.device, torch.bfloat16):
        assert_refused("linear_cross_entropy", place, "linear_weight", weight, "storage freed")
    weight.untyped_storage().resize_(weight.nbytes)
    case.run(place, linear_weight=weight.copy_(case.inputs["linear_weight"]))


class Tagged(torch.Tensor):
    pass


@each_op
def test_subclasses(op, device):
    case = case_of(op)
    case.run(lambda t: t.to(device, copy=True).as_subclass(Tagged))
    case.run(lambda t: torch.nn.Parameter(t.to(device, copy=True), requires_grad=False))


def test_a_wrapper_subclass_gets_the_op_on_each_tensor_inside():
    values, target = problem((9, 50))
    loss = gpuops.fused_cross_entropy(TwoTensor(values, 2 * values), target)
    assert_loss(loss.a, reference(values, target))
    assert_loss(loss.b, reference(2 * values, target))


def test_sizes_that_kernels_cannot_index_are_refused(device):
    def huge(*shape, dtype=torch.float32):
        return torch.zeros((), dtype=dtype, device=device).expand(shape)

    one, many = huge(1, dtype=torch.long), huge(2**35, dtype=torch.long)
    cache = huge(1, 2**35, 1, 4)
    for call, what in [
        (lambda: gpuops.fused_cross_entropy(huge(1, 2**35), one), "classes"),
        (lambda: gpuops.fused_cross_entropy(huge(2**35, 2), many), "rows"),
        (lambda: gpuops.linear_cross_entropy(huge(1, 2), huge(2**35, 2), one), "classes"),
        (lambda: gpuops.linear_cross_entropy(huge(2**35, 2), huge(2, 2), many), "rows"),
        (lambda: gpuops.cached_attention(huge(1, 1, 1, 4), cache, cache, 0), "cache positions"),
        (lambda: gpuops.quantize_pack_int8(huge(2**35, 0)), "rows"),
        (lambda: gpuops.quantize_pack_int8(huge(1, 2**35)), "columns"),
    ]:
        with pytest.raises(RuntimeError, match=rf"expected at most \d+ {what}, got {2**35}"):
            call()
