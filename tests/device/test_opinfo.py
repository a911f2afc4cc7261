"""torch's own samples for the elementwise ops, reductions, norms and losses that have kernels."""

import opinfo
import pytest
import torch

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


@pytest.mark.parametrize("name", NAMES)
def test_an_op_matches_the_cpu_in_each_dtype(name):
    most = {torch.float32: 12, torch.int64: 8}
    # Its statistics are float32 for any input, as on CUDA and unlike on the CPU.
    dtypes = [torch.float32] if name == "native_layer_norm" else opinfo.DTYPES
    assert sum(opinfo.check(name, dtype, most.get(dtype, 3)) for dtype in dtypes) > 0
