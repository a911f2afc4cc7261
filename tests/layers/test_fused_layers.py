"""rms_norm, rope and gated_activation, against float64."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from layer_reference import assert_layer
from placement import FLOATS, host, same_bits
from same_as_cpu import laid_out, shapes
from transformers.models.llama.modeling_llama import apply_rotary_pos_emb

import gpuops

each_dtype = pytest.mark.parametrize("dtype", FLOATS, ids=str)
examples = settings(max_examples=20, deadline=None, derandomize=True, database=None)


def heads(batch, count, seq, dim, dtype=torch.float32):
    return torch.randn(batch, seq, count, dim).to(dtype).transpose(1, 2)


@pytest.mark.kernel
@each_dtype
@pytest.mark.parametrize("width", [1, 67, 576, 4096])
def test_rms_norm(place, dtype, width):
    x, weight = torch.randn(3, 7, width).to(dtype), torch.randn(width).to(dtype)
    assert_layer("rms_norm", place, [x, weight], eps=0.5)


@pytest.mark.parametrize(("of_x", "of_weight"), [FLOATS[::2], FLOATS[::-2], FLOATS[1:]], ids=str)
def test_rms_norm_with_an_offset_and_a_weight_of_another_dtype(place, of_x, of_weight):
    x, weight = torch.randn(5, 64).to(of_x), torch.randn(64).to(of_weight)
    results = assert_layer("rms_norm", place, [x, weight], weight_offset=1.0)
    assert [result.dtype for result in results] == [of_x, of_x, of_weight]


@pytest.mark.kernel
def test_rms_norm_of_rows_wider_than_a_workgroup_holds(place):
    assert_layer("rms_norm", place, [torch.randn(6, 40_000), torch.randn(40_000)])


@pytest.mark.kernel
def test_the_weights_gradient_over_many_rows_does_not_depend_on_chunks(place, tune):
    tune({"rms_norm.bundles": 16})
    tensors = [torch.randn(3001, 40), torch.randn(40)]
    whole = assert_layer("rms_norm", place, tensors)
    tune({"submission_bytes": 100_000})
    assert all(map(same_bits, assert_layer("rms_norm", place, tensors), whole))


def test_rms_norm_keeps_bad_rows_to_themselves():
    x = torch.tensor([[0.0, 0], [3, 4], [torch.nan, 1], [torch.inf, 1]])
    expected = torch.nn.functional.rms_norm(x, [2], eps=1e-6)
    torch.testing.assert_close(gpuops.rms_norm(x, torch.ones(2)), expected, equal_nan=True)


@pytest.mark.kernel
@each_dtype
@pytest.mark.parametrize("activation", ["silu", "gelu_tanh"])
@pytest.mark.parametrize("width", [67, 128])
def test_gated_activation(place, dtype, activation, width):
    tensors = (4 * torch.randn(2, 3, 5, width)).to(dtype).unbind()
    assert_layer("gated_activation", place, tensors, activation=activation)


@pytest.mark.parametrize("activation", ["silu", "gelu_tanh"])
def test_gates_far_from_zero(activation):
    gate = torch.tensor([-1e30, -200, -20, 0, 20, 200, 1e30], requires_grad=True)
    result = gpuops.gated_activation(gate, torch.ones(7), activation)
    torch.testing.assert_close(result, gate.relu())
    slopes = torch.autograd.grad(result.sum(), gate)[0]
    torch.testing.assert_close(slopes, torch.tensor([0, 0, 0, 0.5, 1, 1, 1]))


def test_the_halves_of_one_projection_are_read_where_they_lie(place):
    gate, up = place(torch.randn(4, 3, 64)).chunk(2, -1)
    with gpuops.profile() as profile:
        result = gpuops.gated_activation(gate, up)
    assert [kernel.name for kernel in profile.kernels] == ["gated_activation"]
    torch.testing.assert_close(host(result), torch.nn.functional.silu(host(gate)) * host(up))


@pytest.mark.kernel
@each_dtype
@pytest.mark.parametrize(("dim", "rotated"), [(64, 64), (80, 32), (7, 6)])
def test_rope(place, dtype, dim, rotated):
    angles = torch.randn(2, 2, 5, rotated).to(dtype)
    assert_layer("rope", place, [heads(2, 4, 5, dim, dtype), heads(2, 1, 5, dim, dtype), *angles])


@pytest.mark.parametrize(
    ("shape", "angles", "unsqueeze_dim"),
    [
        ((2, 3, 5, 16), (1, 5, 16), 1),
        ((2, 5, 3, 16), (2, 5, 16), 2),
        ((2, 5, 3, 16), (2, 5, 16), -2),
        ((2, 3, 5, 16), (5, 16), 0),
        ((5, 3, 16), (5, 16), 1),
    ],
)
def test_rope_is_transformers_rotation(place, shape, angles, unsqueeze_dim):
    tensors = [*torch.randn(2, *shape), *torch.randn(2, *angles)]
    results = assert_layer("rope", place, tensors, unsqueeze_dim=unsqueeze_dim)
    expected = apply_rotary_pos_emb(*tensors, unsqueeze_dim)
    torch.testing.assert_close(tuple(map(host, results[:2])), expected)


def test_rope_keeps_each_inputs_dtype_and_layout_in_any_chunks(place, tune):
    tune({"submission_bytes": 3000})
    q, k = heads(3, 4, 9, 16, torch.bfloat16), torch.randn(3, 2, 9, 16).half()
    results = assert_layer("rope", place, [q, k, *torch.randn(2, 1, 9, 16)])
    for result, x in zip(results, (q, k), strict=False):
        assert (result.dtype, result.stride()) == (x.dtype, x.stride())


def test_rope_has_a_second_derivative():
    q, k, cos, sin = heads(1, 2, 3, 8), heads(1, 2, 3, 8), *torch.randn(2, 1, 3, 8)

    def curvature(rotate):
        leaf = q.detach().requires_grad_()
        loss = rotate(leaf, k, cos, sin)[0].pow(3).sum()
        (gradient,) = torch.autograd.grad(loss, leaf, create_graph=True)
        return torch.autograd.grad(gradient.square().sum(), leaf)

    torch.testing.assert_close(curvature(gpuops.rope), curvature(apply_rotary_pos_emb))


@pytest.mark.parametrize("op", [gpuops.rms_norm, gpuops.gated_activation])
def test_a_second_derivative_of_the_others_is_refused(op):
    x = torch.randn(8, requires_grad=True)
    (gradient,) = torch.autograd.grad(op(x, torch.randn(8)).sum(), x, create_graph=True)
    with pytest.raises(RuntimeError, match="no second derivative"):
        (gradient.sum() + x.sum()).backward()


def test_backward_saves_only_the_inputs():
    x, weight, angles = (torch.randn(*shape) for shape in [(1, 2, 3, 8), (8,), (1, 3, 8)])
    x.requires_grad_()
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(saved.append, lambda _: None):
        gpuops.rms_norm(x, weight)
        gpuops.gated_activation(x, x)
        gpuops.rope(x, x, angles, angles)
    assert [t.data_ptr() for t in saved] == [
        t.data_ptr() for t in (x, weight, x, x, angles, angles)
    ]


@pytest.mark.parametrize("shape", [(0, 8), (3, 0), (2, 0, 8)])
def test_empty_tensors(place, shape):
    x = torch.zeros(shape)
    assert_layer("rms_norm", place, [x, torch.ones(shape[-1])])
    assert_layer("gated_activation", place, [x, x])
    assert_layer("rope", place, [x[None], x[None], *torch.ones(2, *shape[-2:])], unsqueeze_dim=0)


def test_a_gate_with_no_dimensions(place):
    assert_layer("gated_activation", place, torch.randn(2).unbind())


@examples
@given(st.data(), shapes(most_dims=4, most_size=9))
def test_any_layout(data, shape):
    def any_layout(*sizes):
        return laid_out(data.draw, torch.randn(sizes))

    def in_place(tensor):
        return tensor

    assert_layer("rms_norm", in_place, [any_layout(*shape), any_layout(shape[-1])], eps=0.1)
    assert_layer("gated_activation", in_place, [any_layout(*shape), any_layout(*shape)])
    q, k = any_layout(2, 3, shape[0], 10), any_layout(2, 1, shape[0], 8)
    assert_layer("rope", in_place, [q, k, any_layout(2, shape[0], 8), any_layout(2, shape[0], 8)])


X, ANGLES = torch.ones(2, 3, 4, 8), torch.ones(2, 4, 8)


@pytest.mark.parametrize(
    ("op", "arguments", "message"),
    [
        (gpuops.rms_norm, (X, torch.ones(4)), r"weight to have shape \[8\], got \[4\]"),
        (gpuops.rms_norm, (X[0, 0, 0, 0], torch.ones(1)), "got a scalar"),
        (gpuops.rms_norm, (X, torch.ones(8), -1.0), "eps of 0 or more, got -1"),
        (gpuops.rms_norm, (torch.ones(1).expand(2**21),) * 2, "at most 1048576 columns"),
        (gpuops.gated_activation, (X, X[0]), "up to have shape"),
        (gpuops.gated_activation, (X, X.half()), "up to be float32, got float16"),
        (gpuops.gated_activation, (X, X, "relu"), "'silu' or 'gelu_tanh', got 'relu'"),
        (gpuops.rope, (X, X, ANGLES, ANGLES[0]), "sin to have shape"),
        (gpuops.rope, (X, X, ANGLES[..., :7], ANGLES[..., :7]), "even last size"),
        (gpuops.rope, (X, X[..., :4], ANGLES, ANGLES), "to k and to be no wider"),
        (gpuops.rope, (X.transpose(1, 2), X, ANGLES, ANGLES), "to broadcast to q"),
        (gpuops.rope, (X[0], X, ANGLES, ANGLES), "q to have more dimensions than cos"),
        (gpuops.rope, (X, X, ANGLES.clone().requires_grad_(), ANGLES), "get no gradient"),
    ],
)
def test_bad_arguments_are_named(op, arguments, message):
    with pytest.raises(RuntimeError, match=f"{op.__name__}: .*{message}"):
        op(*arguments)
