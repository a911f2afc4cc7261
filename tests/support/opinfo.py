"""Runs torch's own OpInfo samples on the device and on the CPU, and compares the results."""

import warnings
from functools import cache

import torch
from torch.utils._pytree import tree_leaves, tree_map

FLOATS = [torch.float32, torch.bfloat16, torch.float16]
INTEGERS = [torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8]
DTYPES = [*FLOATS, *INTEGERS, torch.bool]

# Relative to an element, and to the largest element of its tensor. torch's own 1e-5 is the least.
TOLERANCES = {
    torch.float32: (1e-5, 2e-6),
    torch.bfloat16: (1.6e-2, 4e-3),
    torch.float16: (2e-3, 5e-4),
}

# The elementwise ops, reductions, norms and losses that have kernels.
ELEMENTWISE = """
    add sub rsub mul div.no_rounding_mode div.trunc_rounding div.floor_rounding floor_divide
    remainder fmod pow __rpow__ addcmul addcdiv lerp neg abs sign sgn copysign floor ceil round
    trunc frac maximum minimum fmax fmin clamp clamp_min clamp_max where masked_fill fill zero_
    eq ne lt le gt ge signbit isnan isinf isfinite isposinf isneginf isclose nan_to_num
    logical_and logical_or logical_xor logical_not bitwise_and bitwise_or bitwise_xor bitwise_not
    bitwise_left_shift bitwise_right_shift reciprocal sqrt rsqrt square hypot exp exp2 expm1 log
    log2 log10 log1p logaddexp xlogy sin cos tan asin acos atan atan2 sinh cosh tanh asinh acosh
    atanh erf erfc erfinv sigmoid logit linalg.solve_triangular
"""
FUNCTIONAL = """
    relu relu6 threshold silu gelu leaky_relu elu selu celu softplus mish hardsigmoid hardswish
    hardtanh hardshrink softshrink logsigmoid softsign tanhshrink glu prelu normalize
    layer_norm rms_norm group_norm batch_norm instance_norm cross_entropy nll_loss mse_loss l1_loss
    smooth_l1_loss huber_loss binary_cross_entropy_with_logits kl_div
"""
REDUCTIONS = """
    sum nansum mean prod any all amax amin aminmax argmax argmin max.reduction_with_dim
    min.reduction_with_dim max.reduction_no_dim min.reduction_no_dim var std var_mean std_mean
    linalg.vector_norm count_nonzero logsumexp equal trace softmax log_softmax native_layer_norm
"""
LAYOUTS = "clone contiguous bool byte char short int long half bfloat16 float arange eye full ones"
NAMES = [
    *(ELEMENTWISE + REDUCTIONS + LAYOUTS).split(),
    *(f"nn.functional.{name}" for name in FUNCTIONAL.split()),
]


@cache
def all_ops():
    """By names such as "add" and "div.floor_rounding"."""
    from torch.testing._internal.common_methods_invocations import op_db

    return {op.full_name: op for op in op_db}


def moved(value, device, widen=False):
    """A copy with the same strides. Floating values widen to float64 if asked."""
    if isinstance(value, torch.device) or (isinstance(value, str) and value == "cpu"):
        return device
    if not isinstance(value, torch.Tensor):
        return value
    dtype = torch.float64 if widen and value.dtype in FLOATS else value.dtype
    whole = torch.empty(0, dtype=value.dtype).set_(value.untyped_storage())
    copy = whole.to(device, dtype, copy=True)
    copy = copy.as_strided(value.shape, value.stride(), value.storage_offset())
    return copy.detach().requires_grad_(value.requires_grad)


def run(function, sample, device, widen=False):
    """The results, and then the gradients of a fixed weighted sum of them."""
    first, args, kwargs = tree_map(
        lambda value: moved(value, device, widen), (sample.input, sample.args, sample.kwargs)
    )
    results = function(first, *args, **kwargs)
    tracked = [t for t in tree_leaves(sample.output_process_fn_grad(results)) if wants_grad(t)]
    leaves = [t for t in tree_leaves((first, args, kwargs)) if wants_grad(t)]
    if not (tracked and leaves):
        return tree_leaves(results)
    weights = [((torch.arange(t.numel()) * 7 % 13 - 5) / 4).view(t.shape).to(t) for t in tracked]
    return [
        *tree_leaves(results),
        *torch.autograd.grad(tracked, leaves, weights, allow_unused=True),
    ]


def wants_grad(value):
    return isinstance(value, torch.Tensor) and value.requires_grad


def mismatches(actual, expected, dtype):
    """Where two tensors differ by more than results that were computed from `dtype` may."""
    if not expected.is_floating_point():
        return actual != expected
    loosest = max(TOLERANCES.get(t, (0, 0)) for t in (dtype, actual.dtype, torch.float32))
    actual, expected = actual.double(), expected.to(actual.dtype).double()
    finite = expected[expected.isfinite()].abs()
    scale = finite.max().clamp(max=100) if finite.numel() else 0
    return ~torch.isclose(
        actual, expected, loosest[0], max(float(loosest[1] * scale), 1e-5), equal_nan=True
    )


def assert_matches(actual, expected, widened, dtype, what):
    """The CPU rounds between the steps of some ops, so its float64 result may stand in."""
    assert len(actual) == len(expected), what
    for index, (ours, theirs) in enumerate(zip(actual, expected, strict=True)):
        if not isinstance(theirs, torch.Tensor):
            assert ours == theirs or (ours != ours and theirs != theirs), what
            continue
        assert (ours.shape, ours.dtype) == (theirs.shape, theirs.dtype), f"result {index} of {what}"
        ours, theirs = ours.detach().cpu(), theirs.detach()
        wrong = mismatches(ours, theirs, dtype)
        if wrong.any() and dtype in FLOATS:
            exact = widened()[index].detach()
            wrong &= mismatches(ours, exact, dtype)
            # A sum that cancels can defeat float32 on the CPU too. Ours must then be as near.
            if dtype == torch.float32 and mismatches(theirs, exact, dtype).any():
                wrong &= ~((ours - exact).abs() <= (theirs - exact).abs().max())
        assert not wrong.any(), (
            f"result {index} of {what}: {ours[wrong][:4].tolist()} for {theirs[wrong][:4].tolist()}"
        )


def with_out(function):
    """The op through `out=`, into tensors with gaps."""

    def call(*args, **kwargs):
        shapes = function(*args, **kwargs)
        # The CPU's own gelu ignores the gaps.
        if not any(isinstance(t, torch.Tensor) and not t.is_cpu for t in tree_leaves(shapes)):
            return shapes
        outs = tree_map(lambda t: t.new_empty(*t.shape, 2)[..., 1], shapes)
        function(*args, **kwargs, out=outs)
        return outs

    return call


def in_place(function):
    def call(first, *args, **kwargs):
        function(first, *args, **kwargs)
        return first

    return call


def in_layout(sample, layout):
    def laid(value):
        if not isinstance(value, torch.Tensor):
            return value
        return layout(value.detach()).requires_grad_(value.requires_grad)

    return sample.transform(laid)


def first_result(function):
    return lambda *args, **kwargs: tree_leaves(function(*args, **kwargs))[0]


def check(name, dtype, most_samples=None, reference_inputs=False, values_only=False, layouts=None):
    """Checks an op's samples, contiguous or not, with gradients, and its other forms.

    A sample that the CPU refuses is left out. Returns how many were compared. `values_only` leaves
    out the indices and gradients, which may follow any of several equal values. `layouts` are more
    forms, each a function of a tensor.
    """
    op = all_ops()[name]
    if dtype not in op.supported_dtypes("cpu"):
        return 0
    grad = op.supports_autograd and dtype in FLOATS and dtype in op.supported_backward_dtypes("cpu")
    grad = grad and not values_only
    source = op.reference_inputs if reference_inputs else op.sample_inputs
    torch.manual_seed(0)
    samples = list(source("cpu", dtype, requires_grad=grad, set_seed=False))
    if most_samples:
        samples = samples[:: -(-len(samples) // most_samples) or 1]
    compared = 0
    for number, sample in enumerate(samples):
        plain = sample.transform(lambda t: t.detach() if isinstance(t, torch.Tensor) else t)
        forms = {"contiguous": (op, sample), "with gaps": (op, sample.noncontiguous())}
        for form, layout in (layouts or {}).items():
            forms[form] = (op, in_layout(sample, layout))
        if op.supports_out and number % 4 == 0:
            forms["out="] = (with_out(op), plain)
        if op.inplace_variant and not sample.broadcasts_input and number % 2 == 0:
            forms["in place"] = (in_place(op.inplace_variant), plain.noncontiguous())
        for form, (function, given) in forms.items():
            tested = first_result(function) if values_only else function
            compared += compare(tested, given, dtype, f"{name}, {form}, {given.summary()}")
    return compared


def compare(function, sample, dtype, what):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        try:
            expected = run(function, sample, "cpu")
        except (RuntimeError, TypeError, ValueError, IndexError):
            return False
        actual = run(function, sample, "vulkan")
        assert_matches(actual, expected, lambda: run(function, sample, "cpu", True), dtype, what)
    return True
