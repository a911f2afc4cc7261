"""F.scaled_dot_product_attention and its gradients, against float64 on the CPU."""

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from placement import FLOATS
from sdpa_problems import exact, fused, kernels_of, on_device, problem, with_gradients
from sdpa_reference import exact_attention
from strategies import fuzzed, sizes, specializing
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.checkpoint import checkpoint

import gpuops
import gpuops.device

sdpa = F.scaled_dot_product_attention
FEATURES = gpuops.current_device().features
# The feature that each needs, and the override that chooses it.
KERNELS = {
    "attention_tiles": (None, 0),
    "attention_tiles_khr_float16": ("cooperative_matrix", 1),
    "attention_tiles_khr_nv2_float16": ("cooperative_matrix2", 2),
}


@pytest.fixture(params=[name for name, (need, _) in KERNELS.items() if need in (None, *FEATURES)])
def kernel(request, tune):
    tune({"attention.extensions": KERNELS[request.param][1]})
    return request.param


def assert_close(found, expected):
    """The floors are for gradients that cancel to nothing, as they do with one key."""
    tolerance = max(torch.finfo(found[0].dtype).eps, 4e-6)
    for ours, theirs in zip(found, expected, strict=True):
        assert ours.shape == theirs.shape
        error = ours.cpu().double() - theirs
        assert error.abs().max() <= 2 * tolerance * theirs.abs().max().clamp(min=1)
        assert error.square().mean() <= tolerance**2 * theirs.square().mean().clamp(min=0.05)


def assert_same_bits(found, expected):
    assert all(torch.equal(a.cpu(), b.cpu()) for a, b in zip(found, expected, strict=True))


def check(tensors, **options):
    assert_close(fused(tensors, **options), exact(tensors, **options))


@pytest.mark.kernel
@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize(("queries", "keys"), [(128, 128), (150, 150), (70, 201), (131, 9)])
def test_every_kernel_gives_the_result_and_its_gradients(kernel, queries, keys, causal):
    tensors = problem(queries, keys, torch.half)
    assert kernels_of(lambda: check(tensors, is_causal=causal)) == [kernel] * 3


@pytest.mark.kernel
@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_each_dtype_on_the_kernel_that_the_device_prefers(dtype):
    check(problem(140, 140, dtype, (3, 1), (64, 64)), is_causal=True)


@pytest.mark.parametrize("dims", [(1, 3), (80, 44), (256, 256), (512, 512), (320, 64)], ids=str)
def test_head_sizes(dims):
    check(problem(40, 70, torch.bfloat16, (2, 1), dims, batch=1))


def test_results_are_cut_into_slices_of_columns(kernel, tune):
    tune({"attention.slice": 32, "attention.step": 32})
    check(problem(70, 70, torch.half, dims=(20, 40)), is_causal=True)


def test_wide_heads_are_taken_in_parts(kernel, tune):
    tune({"attention.part": 32, "attention.slice": 64, "attention.step": 32})
    tensors = problem(70, 70, torch.half, dims=(72, 40))
    assert kernels_of(lambda: check(tensors, is_causal=True)) == [kernel] * 3


def test_a_gpus_portable_steps_and_rows(tune):
    tune({"attention.tile": 32, "attention.step": 64, "attention.rows": 8})
    check(problem(130, 130, dims=(64, 64), batch=1), is_causal=True)


@pytest.mark.parametrize("scale", [-0.3, 0.0, 0.4])
def test_any_scale(kernel, scale):
    check(problem(50, 90, torch.half), scale=scale, is_causal=True)


@pytest.mark.kernel
def test_scores_that_keep_growing_rescale_the_result(kernel):
    query, key, value, _ = problem(40, 300, torch.half)
    query[..., 0] = torch.randn(40).sign() * 4
    key[..., 0] = torch.linspace(-60, 60, 300)
    result = sdpa(*map(on_device, (query, key, value)), enable_gqa=True)
    assert_close([result], [exact_attention(query.double(), key.double(), value.double())])


def test_huge_scores_pick_one_value(kernel):
    query, key, value, _ = problem(40, 70, torch.half)
    tensors = query * 1e4, key * 1e4, value
    result = sdpa(*map(on_device, tensors), enable_gqa=True)
    assert_close([result], [exact_attention(*(t.double() for t in tensors))])


def boolean_masks(queries, keys):
    distance = torch.arange(queries)[:, None] - torch.arange(keys)
    padding = (torch.arange(keys) >= torch.tensor([[0], [70]]))[:, None, None]
    return {
        "causal and padded": (distance >= 0) & padding,
        "padding": padding,
        "window": (distance >= 0) & (distance < 140),
        "two runs": (distance.abs() < 50) | (torch.arange(keys) < 64),
        "random by head": torch.rand(4, queries, keys) < 0.3,
        "whole rows": torch.rand(2, 4, queries, 1) < 0.5,
        "transposed": (torch.rand(keys, queries) < 0.5).T,
        "nothing": torch.zeros(1, 1, dtype=torch.bool),
    }


@pytest.mark.kernel
@pytest.mark.parametrize("name", boolean_masks(1, 1))
def test_boolean_masks_broadcast(kernel, name):
    check(problem(200, 230, torch.half), attn_mask=boolean_masks(200, 230)[name])


def test_a_row_that_sees_nothing_is_exactly_zero(kernel):
    mask = boolean_masks(100, 100)["causal and padded"]
    for tensor in fused(problem(100, 100, torch.half), attn_mask=mask):
        assert not tensor.cpu()[1, :, :70].any() and tensor.cpu()[1, :, 71:].any()


def test_a_row_of_the_lowest_float_weighs_all_keys_alike(kernel):
    mask = torch.randn(2, 1, 50, 70)
    mask[1, :, :20] = mask[0, :, :, 40:] = torch.finfo(torch.float32).min
    check(problem(50, 70, torch.half), attn_mask=mask)


@pytest.mark.parametrize("shape", [(1, 4, 50, 70), (2, 1, 1, 70)], ids=str)
def test_an_additive_mask_gets_its_gradient(kernel, shape):
    *inputs, gradient = problem(50, 70, torch.half, (4, 4))
    tensors = [*inputs, torch.randn(shape).half(), gradient]
    assert_close(fused(tensors, is_causal=True), exact(tensors, is_causal=True))


def kept_weights(queries, keys, dropout, seed):
    """What dropout multiplies the weights by, read from a result in which each key has a column."""
    query, key, _, _ = problem(queries, keys, torch.half)
    parts = []
    for first in range(0, keys, 32):
        value = torch.eye(keys + 32)[:keys, first : first + 32].expand(2, 2, -1, -1).half()
        torch.manual_seed(seed)
        tensors = map(on_device, (query * 0, key, value))
        parts.append(sdpa(*tensors, dropout_p=dropout, enable_gqa=True).cpu())
    return (torch.cat(parts, -1)[..., :keys] != 0).double() / (1 - dropout)


@pytest.mark.kernel
def test_backward_draws_the_same_dropout_as_forward(kernel):
    tensors = problem(90, 100, torch.half)
    kept = kept_weights(90, 100, 0.3, seed=5)
    torch.manual_seed(5)
    found = fused(tensors, dropout_p=0.3, is_causal=True)
    assert_close(found, exact(tensors, kept=kept, is_causal=True))


def test_dropout_is_independent_along_every_dimension_and_between_seeds():
    kept = torch.stack([kept_weights(90, 100, 0.25, seed) != 0 for seed in (1, 2)]).double()
    assert abs(kept.mean() - 0.75) < 0.005
    for dim, shift in [(0, 1), (1, 1), (2, 1), (3, 1), (3, 64), (4, 1), (4, 8), (4, 32)]:
        assert abs((kept * kept.roll(shift, dim)).mean() - 0.75**2) < 0.01


def test_dropout_advances_the_generator_and_may_drop_everything():
    tensors = problem(20, 30, torch.half)
    first, second = (fused(tensors, dropout_p=0.5)[0].cpu() for _ in range(2))
    assert not torch.equal(first, second)
    assert not any(tensor.cpu().any() for tensor in fused(tensors, dropout_p=1.0))


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_repeats_dropout(reentrant):
    *inputs, gradient = map(on_device, problem(40, 40, torch.half, (2, 2)))

    def gradients(run):
        leaves = [t.detach().requires_grad_() for t in inputs]
        torch.manual_seed(1)
        run(lambda *t: sdpa(*t, dropout_p=0.4), *leaves).backward(gradient)
        return [leaf.grad for leaf in leaves]

    assert_same_bits(
        gradients(lambda *call: checkpoint(*call, use_reentrant=reentrant)),
        gradients(lambda attend, *t: attend(*t)),
    )


@pytest.mark.kernel
@pytest.mark.parametrize(
    ("dtype", "dims", "shared_heads"),
    [(torch.bfloat16, (64, 64), 1), (torch.half, (80, 20), 3), (torch.float32, (256, 256), 2)],
    ids=str,
)
@pytest.mark.parametrize("splits", [1, 11])
def test_one_query_reads_its_keys_in_one_kernel(tune, dtype, dims, shared_heads, splits):
    tune({"attention.splits": splits, "attention.shared_heads": shared_heads})
    *tensors, _ = problem(1, 700, dtype, (6, 1), dims)
    mask = torch.rand(2, 6, 1, 700) < 0.5
    mask[1, 2] = False
    with gpuops.profile() as profile:
        result = sdpa(*map(on_device, tensors), mask.to("vulkan"), enable_gqa=True)
    assert_close([result], [exact_attention(*(t.double() for t in tensors), mask)])
    names = [k.name.partition("_khr")[0] for k in profile.kernels if "attention" in k.name]
    assert names == ["attention_decode"] * min(splits, 2)


@pytest.mark.parametrize("causal", [False, True])
def test_one_query_has_gradients_too(causal):
    check(problem(1, 100), is_causal=causal)


LAYOUTS = {
    "contiguous": lambda t: t.contiguous().to("vulkan"),
    "items outermost": lambda t: t.mT.contiguous().to("vulkan").mT,
    "misaligned": lambda t: F.pad(t, (1, 0)).to("vulkan")[..., 1:],
    "with gaps": lambda t: F.pad(t, (0, 8, 3, 0)).to("vulkan")[..., 3:, :-8],
    "items apart": lambda t: t.repeat_interleave(2, -1).to("vulkan")[..., ::2],
}


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("queries", [1, 40])
def test_the_layout_does_not_change_the_bits(layout, queries):
    tensors = problem(queries, 50)
    assert_same_bits(fused(tensors, LAYOUTS[layout]), fused(tensors))


def test_expanded_tensors_are_read_in_place():
    query, key, value, _ = problem(40, 50, heads=(4, 1))
    tensors = [query, key, value, torch.ones(1, 1, 1, 1)]

    def expanded(tensor):
        return tensor.to("vulkan").expand(
            2, 4, *(tensor.shape[2:] if tensor.numel() > 1 else (40, 32))
        )

    assert_close(fused(tensors, expanded), exact([expanded(t).cpu() for t in tensors]))


def test_the_result_and_the_gradients_are_laid_out_like_the_inputs():
    for dims in (32, 32), (20, 40):
        for tensor in fused(problem(40, 50, torch.half, dims=dims)):
            assert tensor.transpose(1, 2).is_contiguous()


def test_work_cut_for_the_watchdog_gives_the_same_bits(kernel, tune):
    tensors, mask = problem(100, 130, torch.half), boolean_masks(100, 130)["causal and padded"]
    whole = fused(tensors, attn_mask=mask)
    tune({"submission_flops": 3_000_000, "attention.band_bytes": 30_000})
    assert len(kernels_of(lambda: assert_same_bits(fused(tensors, attn_mask=mask), whole))) > 12


def test_a_nan_in_a_query_spoils_only_its_row(kernel):
    query, key, value, _ = problem(40, 70, torch.half)
    query[1, 2, 5, 7] = torch.nan
    result = sdpa(*map(on_device, (query, key, value)), enable_gqa=True).cpu()
    assert torch.equal(result.isnan(), query.isnan().any(-1, keepdim=True).expand_as(result))


def test_memory_is_linear_in_the_sequence():
    *inputs, gradient = map(on_device, problem(1024, 1024, heads=(1, 1), batch=1))
    torch.vulkan.reset_peak_memory_stats()
    before = torch.vulkan.memory_allocated()
    fused([*inputs, gradient], is_causal=True)
    assert torch.vulkan.max_memory_allocated() - before < 4.25 * gradient.nbytes


def test_a_new_length_compiles_nothing(tune):
    def attend(length):
        fused(problem(length, length), is_causal=True)
        fused(problem(1, 9 * length))

    attend(32)
    compiled = gpuops.stats()["pipelines"]
    tune({"attention.splits": 3})
    attend(77)
    assert gpuops.stats()["pipelines"] == compiled


def choice(*shapes, dtype=torch.float32, **options):
    tensors = (torch.empty(shape, dtype=dtype, device="vulkan") for shape in shapes)
    return SDPBackend(torch._fused_sdp_choice(*tensors, **options))


@pytest.mark.parametrize(
    ("shapes", "options", "need"),
    [
        ([(2, 5, 8)] * 3, {}, "4 dimensions"),
        ([(1, 2, 5, 520)] * 3, {}, "at most 512"),
        ([(1, 2, 5, 8)] * 3, {"dtype": torch.float64}, "float32, float16 or bfloat16"),
        ([(3, 2, 5, 8), (1, 2, 5, 8), (1, 2, 5, 8)], {}, "one batch size"),
        ([(1, 4, 5, 8), (1, 2, 5, 8), (1, 2, 5, 8)], {}, "enable_gqa"),
        ([(1, 2, 5, 8), (1, 2, 5, 8), (1, 2, 6, 8)], {}, "equal numbers"),
        ([(1, 2, 5, 8), (1, 2, 5, 16), (1, 2, 5, 8)], {}, "one head size"),
        ([(1, 2, 5, 8)] * 3 + [(5, 4)], {}, "a mask that broadcasts"),
    ],
)
def test_other_calls_take_the_math_path_or_say_why_they_must(shapes, options, need):
    assert choice(*shapes, **options) == SDPBackend.MATH
    with sdpa_kernel(SDPBackend.FLASH_ATTENTION), pytest.raises(RuntimeError, match=need):
        choice(*shapes, **options)


def test_sdpa_kernel_chooses_between_fused_and_math():
    with sdpa_kernel(SDPBackend.MATH):
        assert choice(*[(1, 2, 5, 8)] * 3) == SDPBackend.MATH
    with sdpa_kernel(SDPBackend.FLASH_ATTENTION):
        assert choice(*[(1, 2, 5, 8)] * 3) == SDPBackend.OVERRIDEABLE


def test_bad_arguments_are_refused():
    query, key, value, _ = map(on_device, problem(5, 6, heads=(2, 2)))
    forward = torch.ops.aten._scaled_dot_product_fused_attention_overrideable.default
    with pytest.raises(RuntimeError, match="dropout_p between 0 and 1"):
        sdpa(query, key, value, dropout_p=1.5)
    with pytest.raises(RuntimeError, match="same device"):
        sdpa(query, key, value, torch.zeros(5, 6))
    with pytest.raises(RuntimeError, match="equal numbers"):
        forward(query, key, value[:, :, 1:])
    with pytest.raises(RuntimeError, match="float32 or of the query's dtype"):
        forward(query, key, value, torch.ones(5, 6, dtype=torch.bool).to("vulkan"))


@pytest.mark.parametrize(("queries", "keys"), [(0, 5), (5, 0)])
def test_empty_sequences_give_zeros(queries, keys):
    query, key, value, gradient = map(on_device, problem(queries, keys))
    forward = torch.ops.aten._scaled_dot_product_fused_attention_overrideable.default
    found = with_gradients(lambda *t: forward(*t)[0], [query, key, value, gradient], on_device)
    assert_same_bits(found, [torch.zeros(t.shape) for t in (gradient, query, key, value)])


@pytest.mark.parametrize("dynamic", [False, True])
def test_aot_eager_gives_the_same_bits(dynamic):
    def attend(*tensors):
        return sdpa(*tensors, is_causal=True, dropout_p=0.2, enable_gqa=True).transpose(1, 2)

    compiled = torch.compile(attend, backend="aot_eager", fullgraph=True, dynamic=dynamic)
    *inputs, gradient = problem(40, 40, torch.half)
    found = []
    for function in attend, compiled:
        torch.manual_seed(3)
        found.append(with_gradients(function, [*inputs, gradient.transpose(1, 2)], on_device))
    assert_same_bits(*found)


@fuzzed
@given(
    queries=sizes(140, least=1),
    keys=sizes(140, least=1),
    heads=st.sampled_from([(1, 1), (4, 2), (3, 1)]),
    dims=specializing([(32, 32)], st.tuples(st.integers(1, 512), st.integers(1, 512))),
    dtype=specializing([torch.float32], st.sampled_from(FLOATS)),
    causal=st.booleans(),
    mask_dims=st.none() | st.lists(st.booleans(), min_size=2, max_size=4),
    seed=st.integers(0, 1000),
)
def test_random_calls_match_float64(queries, keys, heads, dims, dtype, causal, mask_dims, seed):
    torch.manual_seed(seed)
    mask = None
    if mask_dims:
        scores = [2, heads[0], queries, keys][-len(mask_dims) :]
        shape = [size if whole else 1 for size, whole in zip(scores, mask_dims, strict=True)]
        mask = torch.randn(shape).masked_fill(torch.rand(shape) < 0.3, -torch.inf)
    check(problem(queries, keys, dtype, heads, dims), attn_mask=mask, is_causal=causal)
