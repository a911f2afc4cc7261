"""The kernels that `torch.compile` writes, against the CPU."""

import pytest
import torch
import torch.nn.functional as F
from compiled import assert_compiles, count_generated, kernel_names
from same_as_cpu import small_integers
from torch._inductor.codegen.simd import SIMDScheduling

import gpuops

pytestmark = pytest.mark.usefixtures("compiler")


def trained(*shape, dtype=torch.float32):
    return torch.randn(shape).to(dtype).requires_grad_()


def norm_and_more(x, weight):
    y = F.layer_norm(x, x.shape[-1:], weight)
    return y.softmax(-1), x.argmax(-1), x.amax(-1)


def test_a_chain_is_one_kernel_each_way():
    names = assert_compiles(
        lambda x, y: (F.silu(x) * y + 1).tanh(), trained(37, 64), trained(37, 64)
    )
    assert count_generated(names) == 2


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("shape", [(300, 24), (9, 577), (5, 4096), (2, 8200), (1, 70_001)], ids=str)
def test_rows_of_any_length(shape, dtype):
    assert_compiles(
        norm_and_more, trained(*shape, dtype=dtype), trained(shape[1], dtype=dtype), dtype=dtype
    )


@pytest.mark.parametrize("shape", [(3000, 64), (100, 1003), (40, 3, 20)], ids=str)
def test_columns(shape):
    def reduce(x):
        return x.sum(0), x.var(0), x.max(0), x.softmax(0), (x > 3).any(0)

    assert_compiles(reduce, trained(*shape))


def test_a_long_sum_is_split_and_a_long_search_runs_as_in_eager_mode():
    names = assert_compiles(
        lambda x: (x.sum(), x.argmax()), small_integers(1_000_003, most=1000).long()
    )
    assert count_generated(names) == 2 and "reduce" in names


def test_the_first_extreme_wins_and_nan_beats_all():
    x = small_integers(20, 600)
    x[3, 77] = x[3, 500] = torch.nan
    x[4] = -torch.inf
    assert_compiles(
        lambda x: (x.max(1), x.min(1), x.argmax(0), x.t().argmax(), x.long().argmin(1)),
        x[:, 1:].nan_to_num(0, 0, 0),
    )
    assert_compiles(lambda x: (x.max(1), x.min(1), x.amax(0)), x)


@pytest.mark.parametrize(
    "settings", [{}, {"generated.threads": 32, "generated.places": 4}], ids=["usual", "narrow"]
)
def test_one_graph_takes_all_sizes(settings, tune):
    tune(settings)
    compiled = torch.compile(norm_and_more, dynamic=True, fullgraph=True)
    assert_compiles(norm_and_more, trained(7, 64), trained(64), compiled=compiled)
    with torch.compiler.set_stance("fail_on_recompile"):
        for rows, width in (3, 33), (50, 1000), (2, 6):
            assert_compiles(norm_and_more, trained(rows, width), trained(width), compiled=compiled)


def test_a_computed_size_of_one_is_broadcast():
    def add(x, y):
        half = x[:, x.shape[1] // 2 :]
        return half.flip(0).float() + y, (half + 1).expand(y.shape) * y

    assert_compiles(add, small_integers(3, 2, dtype=torch.int32), torch.randn(3, 7), dynamic=True)


@pytest.mark.parametrize(
    "twice",
    [lambda x: x.repeat(2), lambda x: x.expand(2, -1).reshape(-1)],
    ids=["repeat", "expand"],
)
def test_a_result_that_is_kept_and_repeated_is_not_read_past_its_end(twice):
    def function(x):
        negated = -x
        return negated, twice(negated.flatten()) + 1

    assert count_generated(assert_compiles(function, torch.randn(4, 40))) == 2


def test_a_far_longer_sum_is_split_anew():
    compiled = torch.compile(lambda x: x.sum(), dynamic=True)
    for length, kernels in (100, 1), (3_000_000, 2):
        x = small_integers(length)
        assert count_generated(assert_compiles(torch.sum, x, compiled=compiled)) == kernels


def test_the_bits_do_not_depend_on_where_a_tensor_lies():
    compiled = torch.compile(lambda x: (x.softmax(-1), x.sum(0), x * 3))
    x = torch.randn(300, 512, dtype=torch.bfloat16).to("vulkan")
    expected = compiled(x)
    for offset in 0, 1, 4:
        moved = x.new_zeros(x.numel() + offset)[offset:].view_as(x).copy_(x)
        torch.testing.assert_close(compiled(moved), expected, rtol=0, atol=0)


def test_contiguous_data_moves_in_vectors():
    def rotate(x, cos):
        return torch.cat([-x[..., 32:], x[..., :32]], -1) * cos

    x, cos = torch.randn(2, 64, 32, 64, dtype=torch.bfloat16, device="vulkan")
    _, [code] = torch._inductor.utils.run_and_get_code(
        torch.compile(rotate), x.transpose(0, 1), cos[0, :, None]
    )
    _, [sums] = torch._inductor.utils.run_and_get_code(
        torch.compile(lambda x: x.sum(0)), x.view(-1, 64)[:2047]
    )
    for each in code, sums:
        assert "load_lanes" in each and "store_lanes" in each
        assert "load_item" not in each and "store_element" not in each


def test_a_rotary_table_is_computed_once():
    def rotate(x, angles):
        return x * (angles.cos() * 2)[:, None]

    names = assert_compiles(rotate, torch.randn(16, 8, 64), torch.randn(16, 64))
    assert count_generated(names) == 2


def test_the_quicker_functions_are_as_accurate():
    x = torch.cat([torch.randn(50_000) * scale for scale in (1e-20, 1e-3, 1, 30, 1e30)])
    x = torch.cat([x, torch.tensor([0, -0.0, torch.inf, -torch.inf, torch.nan, 3e38, 88.7, -87])])
    y = x.flip(0).roll(12345)
    found = torch.compile(lambda x, y: (x.exp(), x / y, x / x))(x.to("vulkan"), y.to("vulkan"))
    for ours, exact in zip(found, (x.double().exp(), x.double() / y, x / x), strict=True):
        torch.testing.assert_close(ours.cpu(), exact.float(), rtol=3e-7, atol=2e-38, equal_nan=True)
    assert (found[2][x.isfinite().to("vulkan") & (x != 0).to("vulkan")] == 1).all()


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_16_bit_results_are_rounded_to_the_nearest(dtype):
    # Every value of the type, and all that lie halfway between two bfloat16 ones.
    x = torch.arange(-(2**15), 2**15).short().view(dtype)
    wide = (torch.arange(-(2**16), 2**16, dtype=torch.int32) << 15).view(torch.float32)
    wide = wide.where((wide.abs() > 2e-38) | (wide == 0) | wide.isnan(), 1)
    compiled = torch.compile(lambda x, wide: (x.erf(), wide.to(dtype)))
    erf, narrow = (each.cpu() for each in compiled(x.to("vulkan"), wide.to("vulkan")))
    numbers = ~wide.isnan()
    assert torch.equal(narrow[numbers].view(torch.int16), wide[numbers].to(dtype).view(torch.int16))
    assert narrow[~numbers].isnan().all()
    limits = torch.finfo(dtype)
    torch.testing.assert_close(
        erf.double(),
        x.double().erf(),
        rtol=0.53 * limits.eps,
        atol=max(limits.tiny * limits.eps, 2e-38),
        equal_nan=True,
    )


@torch.compiler.config.patch(force_disable_caches=True)
def test_indices_of_64_bits(monkeypatch):
    monkeypatch.setattr(SIMDScheduling, "can_use_32bit_indexing", lambda *_: False)

    def mixed(x, rows):
        return F.pad(x.t()[rows], (1, 2)).softmax(-1), x.flip(0).sum(0)

    _, codes = torch._inductor.utils.run_and_get_code(
        assert_compiles, mixed, torch.randn(40, 24), torch.tensor([3, -1, 0])
    )
    assert "Index int64_t" in codes[0]


def test_whole_numbers_past_32_bits():
    def count(x):
        steps = torch.arange(len(x), device=x.device) * 2**40 - 2**43
        return steps // 7, steps % -5, (steps + x) // (x * 2 + 1), (x << 40) >> 3

    assert_compiles(count, small_integers(33, dtype=torch.int64))


def test_a_cast_rounds_and_a_comparison_sees_rounded_values():
    def rest(x, y):
        return x - x.bfloat16().float(), y * 3 == (y * 3).float().bfloat16(), y == 0.1

    x, y = torch.randn(500), torch.randn(500).bfloat16()
    y[0] = 0.1
    found = torch.compile(rest)(x.to("vulkan"), y.to("vulkan"))
    torch.testing.assert_close([each.cpu() for each in found], list(rest(x, y)), rtol=0, atol=0)


def test_a_sum_is_not_regrouped():
    def lost(total, term):
        return ((total + term) - total) - term

    total, term = torch.randn(100) * 1e4, torch.randn(100)
    found = torch.compile(lost)(total.to("vulkan"), term.to("vulkan"))
    assert torch.equal(found.cpu(), lost(total, term))


def test_bits_pass_through_another_type():
    def repack(x):
        return torch.cat([x.view(torch.bfloat16)] * 2).view(torch.int16), x.view(torch.float16)[
            :99
        ].float().view(torch.int32) >> 3

    assert_compiles(repack, torch.arange(-(2**15), 2**15).short())


def test_a_state_that_a_reduction_updates_and_then_uses():
    def step(x, state):
        state += x.sum(1, keepdim=True)
        x *= state
        return x.amax(1)

    x, state = small_integers(64, 2048), small_integers(64, 1)
    on_device = [x.to("vulkan"), state.to("vulkan")]
    found, expected = torch.compile(step)(*on_device), step(x, state)
    torch.testing.assert_close(
        [t.cpu() for t in (found, *on_device)], [expected, x, state], rtol=0, atol=0
    )


def test_narrow_constants_are_valid_spirv():
    dtypes = torch.bool, torch.int8, torch.int16, torch.bfloat16, torch.float16

    def fill(x):
        return [x.new_ones(shape, dtype=t) for t in dtypes for shape in ((), (16,))]

    assert_compiles(fill, torch.ones(1))


def test_a_kernel_of_many_tensors():
    assert_compiles(
        lambda parts: sum(part * i for i, part in enumerate(parts)),
        [torch.randn(50) for _ in range(20)],
    )


def test_long_work_is_cut_for_the_watchdog(tune):
    tune({"submission_flops": 10**6})
    names = assert_compiles(lambda x: (x.softmax(-1), (x + 1)[:, 1:].sqrt()), torch.rand(600, 256))
    assert count_generated(names) > 4


GATHERS = {
    "index": lambda x, i: x[i] * 2,
    "gather": lambda x, i: x.gather(0, i[:, None]) * 2,
    "embedding": lambda x, i: F.embedding(i, x) * 2,
    "index_select": lambda x, i: x.index_select(0, i) * 2,
}


@pytest.mark.parametrize("name", GATHERS)
def test_an_index_out_of_range_raises_as_in_eager_mode(name):
    x, compiled = torch.randn(10, 8), torch.compile(GATHERS[name])
    for bad in 10, -11, 2**40, *([] if name == "index" else [-1]):
        with pytest.raises(IndexError, match=f"index {bad} is out of bounds .* size 10"):
            compiled(x.to("vulkan"), torch.tensor([1, bad], device="vulkan")).cpu()
    assert_compiles(GATHERS[name], x, torch.tensor([9, 0]), compiled=compiled)


def test_a_computed_index_out_of_range_raises():
    compiled = torch.compile(lambda x: x[torch.arange(4, device=x.device) * 10**8] + 1)
    with pytest.raises(IndexError, match="out of bounds"):
        compiled(torch.ones(5, device="vulkan")).cpu()


def test_dividing_an_integer_by_zero_raises_but_not_in_the_padding():
    def divide(x, y):
        return F.pad(x // y, (2, 2))

    x = torch.arange(1, 9)
    assert_compiles(divide, x, x)
    with pytest.raises(RuntimeError, match="ZeroDivisionError"):
        torch.compile(divide)(x.to("vulkan"), x.to("vulkan") - 1).cpu()


def test_random_numbers_follow_the_generator_and_their_distributions():
    @torch.compile
    def draw(x):
        return (
            torch.rand_like(x),
            torch.randn_like(x),
            torch.randint(3, 9, x.shape, device=x.device),
        )

    x = torch.empty(100_001, device="vulkan")
    torch.manual_seed(1)
    with kernel_names() as names:
        first = draw(x)
    second = draw(x)
    torch.manual_seed(1)
    torch.testing.assert_close(draw(x), first, rtol=0, atol=0)
    assert names.count("draw") == 1  # of the seeds
    uniform, normal, whole = (each.cpu().double() for each in first)
    everything = torch.stack([uniform, normal, whole, uniform.roll(1), second[0].cpu()])
    assert (everything.corrcoef() - torch.eye(5)).abs().max() < 0.02
    steps = torch.linspace(0, 1, len(x))
    for values in uniform, torch.special.ndtr(normal):
        assert (values.sort().values - steps).abs().max() < 0.01
    assert whole.long().bincount()[3:].tolist() == pytest.approx([len(x) / 6] * 6, rel=0.03)


def test_dropout_keeps_its_mask_for_backward():
    x = torch.ones(64, 512, device="vulkan", requires_grad=True)
    y = torch.compile(lambda x: F.dropout(x, 0.25).sum(1))(x)
    y.sum().backward()
    torch.testing.assert_close(x.grad.sum(1), y)
    assert (x.grad == 0).float().mean().item() == pytest.approx(0.25, abs=0.01)


def test_a_graph_replays_generated_kernels_with_new_random_numbers():
    compiled = torch.compile(lambda x: (x + 1, torch.rand_like(x)))
    x, graph = torch.zeros(64, device="vulkan"), torch.vulkan.Graph()
    compiled(x)
    with torch.vulkan.graph(graph):
        y, drawn = compiled(x)
    seen = set()
    for step in range(3):
        x.fill_(step)
        graph.replay()
        assert y.tolist() == [step + 1] * 64
        seen.add(drawn[0].item())
    assert len(seen) == 3


def test_the_profile_names_a_kernel_by_its_ops():
    x = torch.ones(8, device="vulkan")
    with gpuops.profile() as profile:
        torch.compile(lambda x: x.sin() * 2)(x)
    assert profile.kernels[-1].name.startswith("generated_mul_sin_")
