"""gated_delta_rule and its gradients, against float64."""

import inspect

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from placement import FLOATS, Counted, host, same_bits
from same_as_cpu import laid_out
from strategies import fuzzed, seed_torch, sizes, specializing
from transformers.models.qwen3_next.modeling_qwen3_next import torch_recurrent_gated_delta_rule

import gpuops
from gpuops._selfcheck.layers import results_and_gradients
from gpuops.ops.delta_rule import plain_gated_delta_rule

NAMES = ["q", "k", "v", "g", "beta", "initial_state"]


def problem(tokens, dims=(16, 16), heads=(2, 4), batch=2, dtype=torch.float32):
    q, k = (torch.randn(batch, tokens, heads[0], dims[0]) / dims[0] ** 0.5 for _ in "qk")
    v, beta = torch.randn(batch, tokens, heads[1], dims[1]), torch.rand(batch, tokens, heads[1])
    g, state = -torch.rand_like(beta) / 8, torch.randn(batch, heads[1], *dims)
    return [q.to(dtype), k.to(dtype), v.to(dtype), g, beta.to(dtype), state]


def run(rule, tensors, **options):
    def call(*own):
        return rule(*own[:5], initial_state=own[5] if own[5:] else None, **options)

    return results_and_gradients(call, tensors, len(tensors))


def assert_right(place, tensors, **options):
    found = run(gpuops.gated_delta_rule, [place(each) for each in tensors], **options)
    expected = run(plain_gated_delta_rule, [each.double() for each in tensors], **options)
    types = [tensors[2].dtype, torch.float32, *(each.dtype for each in tensors)]
    for ours, exact, dtype in zip(found, expected, types, strict=True):
        assert (ours.dtype, ours.shape) == (dtype, exact.shape)
        allowed = torch.finfo(dtype).eps / 2 * exact.abs() + 1e-5 * exact.abs().max().clamp(min=1)
        assert ((host(ours).double() - exact).abs() <= allowed).all()
    return found


@pytest.mark.parametrize("normalizes", [False, True])
def test_it_is_transformers_rule(normalizes):
    def theirs(q, k, v, g, beta, initial_state):
        q, k = (each.repeat_interleave(2, 2) for each in (q, k))
        options = {"output_final_state": True, "use_qk_l2norm_in_kernel": normalizes}
        rule = inspect.unwrap(torch_recurrent_gated_delta_rule)
        return rule(q, k, v, g, beta, initial_state=initial_state, **options)

    tensors = problem(70)
    found = run(gpuops.gated_delta_rule, tensors, normalize_qk=normalizes)
    torch.testing.assert_close(found, run(theirs, tensors), rtol=1e-4, atol=1e-4)


@pytest.mark.kernel
@pytest.mark.parametrize("dtype", FLOATS, ids=str)
@pytest.mark.parametrize("tokens", [1, 64, 203])
def test_results_and_gradients(place, dtype, tokens):
    assert_right(place, problem(tokens, dtype=dtype), normalize_qk=True)


@pytest.mark.kernel
@pytest.mark.parametrize("dims", [(1, 1), (7, 45), (128, 128), (96, 192), (512, 20)], ids=str)
def test_head_sizes_without_a_first_state(place, dims):
    assert_right(place, problem(67, dims, (1, 3), 1)[:5], scale=0.7)


def test_each_gate_has_a_dtype_of_its_own(place):
    q, k, v, g, beta, state = problem(20, dtype=torch.bfloat16)
    assert_right(place, [q, k, v, g.half(), beta.float(), state])


def test_a_decay_of_zero_forgets_all(place):
    tensors = problem(150)
    tensors[3][:, [0, 70, 128]] = -torch.inf
    tensors[3][:, 90:100] = -300
    whole = assert_right(place, tensors)[0]
    rest = gpuops.gated_delta_rule(*(place(each[:, 70:]) for each in tensors[:5]))[0]
    assert torch.equal(host(whole)[:, 70:], host(rest))


def test_a_long_text_that_never_decays_stays_accurate(place):
    tensors = problem(3000, heads=(1, 1), batch=1)
    tensors[3].zero_()
    assert_right(place, tensors, normalize_qk=True)


def test_decoding_goes_on_from_a_prompt_with_the_same_bits(place):
    *inputs, state = map(place, problem(80, dtype=torch.bfloat16))
    whole = gpuops.gated_delta_rule(*inputs, initial_state=state, normalize_qk=True)
    outputs = []
    for part in slice(77), slice(77, 78), slice(78, 79), slice(79, 80):
        output, state = gpuops.gated_delta_rule(
            *(each[:, part] for each in inputs), initial_state=state, normalize_qk=True
        )
        outputs.append(host(output))
    assert same_bits(torch.cat(outputs, 1), whole[0]) and same_bits(state, whole[1])


@pytest.mark.kernel
@pytest.mark.parametrize("limit", ["delta_rule.workspace_bytes", "submission_flops"])
def test_work_that_is_cut_gives_the_same_bits_with_the_same_pipelines(place, tune, limit):
    tensors = problem(200, batch=3)
    with Counted() as uncut:
        whole = assert_right(place, tensors)
    tune({limit: 1000})
    with Counted() as cut:
        assert all(map(same_bits, assert_right(place, tensors), whole))
    assert cut["dispatches"] > uncut["dispatches"] and cut["pipelines"] == 0


@pytest.mark.parametrize("used", [0, 1])
def test_one_result_alone_may_be_used(place, used):
    tensors, gradients = problem(9), []
    for rule, move in (gpuops.gated_delta_rule, place), (plain_gated_delta_rule, torch.clone):
        leaves = [move(each).detach().requires_grad_() for each in tensors]
        total = rule(*leaves[:5], initial_state=leaves[5])[used].sum()
        gradients.append([*map(host, torch.autograd.grad(total, leaves, materialize_grads=True))])
    torch.testing.assert_close(*gradients, rtol=1e-4, atol=1e-5)


def test_a_nan_spoils_only_its_head_and_what_follows(place):
    tensors = problem(100)[:5]
    tensors[2][1, 40, 3, 5] = torch.nan
    spoiled = host(gpuops.gated_delta_rule(*map(place, tensors))[0]).isnan()
    assert spoiled[1, 40:, 3, 5].all() and spoiled.sum() == 60


def test_backward_keeps_only_the_inputs():
    leaves, saved = [each.requires_grad_() for each in problem(300)[:5]], []
    with torch.autograd.graph.saved_tensors_hooks(saved.append, lambda _: None):
        gpuops.gated_delta_rule(*leaves)
    assert [each.data_ptr() for each in saved] == [each.data_ptr() for each in leaves]


@pytest.mark.parametrize("empty", [{"tokens": 0}, {"batch": 0}, {"dims": (16, 0)}], ids=str)
def test_nothing_to_do_passes_the_state_on(place, empty):
    tensors = problem(**{"tokens": 3} | empty)
    output, state, *gradients = run(gpuops.gated_delta_rule, [*map(place, tensors)])
    assert output.shape == tensors[2].shape and torch.equal(host(state), tensors[5])
    assert not any(host(each).any() for each in gradients[:5])
    assert host(gradients[5]).any() == (state.numel() > 0)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"q": torch.ones(2, 3, 32)}, r"q to have shape \[batch, tokens, heads, dim\]"),
        ({"k": torch.ones(2, 3, 2, 8)}, "k to have shape"),
        ({"k": torch.ones(2, 3, 2, 16).half()}, "k to be float32"),
        ({"v": torch.ones(2, 3, 3, 16)}, "a multiple of q's 2 heads, got 3"),
        ({"v": torch.ones(2, 3, 4, 513)}, "at most 512, got 513"),
        ({"g": torch.ones(2, 3, 2)}, "g to have shape"),
        ({"beta": torch.ones(2, 3, 4).long()}, "beta to be float32, float16 or bfloat16"),
        ({"initial_state": torch.ones(2, 4, 16, 16).half()}, "initial_state to be float32"),
        ({"initial_state": torch.ones(1, 4, 16, 16)}, "initial_state to have shape"),
        ({"scale": torch.nan}, "a finite scale"),
    ],
)
def test_bad_arguments_are_refused(changes, message):
    with pytest.raises(RuntimeError, match=f"gated_delta_rule: expected .*{message}"):
        gpuops.gated_delta_rule(**dict(zip(NAMES, problem(3), strict=True)) | changes)


@fuzzed
@given(data=st.data(), tokens=sizes(140, 1), batch=st.integers(1, 3), group=st.integers(1, 3))
def test_drawn_shapes_and_layouts(data, tokens, batch, group):
    seed_torch(data.draw)
    dims = data.draw(specializing([(7, 45), (16, 16)], st.tuples(sizes(130, 1), sizes(130, 1))))
    tensors = problem(tokens, dims, (2, 2 * group), batch)
    assert_right(lambda each: laid_out(data.draw, each), tensors, normalize_qk=True)


def test_inference_mode_gives_the_same_bits(place):
    tensors = [*torch.randn(3, 1, 5, 2, 8), -torch.rand(1, 5, 2), torch.rand(1, 5, 2)]
    expected = gpuops.gated_delta_rule(*map(place, tensors))
    with torch.inference_mode():
        assert all(map(same_bits, gpuops.gated_delta_rule(*map(place, tensors)), expected))
