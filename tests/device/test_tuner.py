"""The tuner's rivals give one result, and whatever happens to its store costs only time."""

import json
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.nn.functional as F
from placement import call_in_new_process, same_bits

import gpuops
from gpuops import _C
from gpuops._selfcheck.planes import drawn_fields

NOTICE = "gpuops: timing kernels"
MOST_RIVALS = 6
# A software driver is timed only when it is told to be, and a busy machine must not decide a test.
ALWAYS = {
    "tuner": 1,
    "tuner.least_flops": 0,
    "tuner.milliseconds": 10**9,
    "tuner.drift_percent": 10**12,
}


def drawn(*shape, dtype=torch.half):
    return torch.randn(shape).to("vulkan", dtype)


def assert_rivals_agree(tune, work):
    results, launches = [], set()
    for rival in range(MOST_RIVALS):
        tune({"tuner.least_flops": 0, "tuner.rival": rival})
        with gpuops.profile() as profile:
            results.append(work())
        launches.add(tuple((each.threads, each.groups) for each in profile.kernels))
    assert len(launches) > 1
    assert all(all(map(same_bits, each, results[0])) for each in results)


@pytest.mark.kernel
@pytest.mark.parametrize(
    ("dtype", "matrices", "m", "n", "transposed"),
    [
        (torch.half, 1, 300, 270, False),
        (torch.bfloat16, 1, 300, 270, True),
        (torch.half, 1, 300, 16, False),
        (torch.half, 1, 16, 300, True),
        (torch.bfloat16, 0, 300, 270, False),
        (torch.float32, 0, 300, 270, True),
    ],
    ids=str,
)
def test_the_products_rivals_give_the_same_bits(tune, dtype, matrices, m, n, transposed):
    if "cooperative_matrix" not in gpuops.current_device().features:
        m = n = 300  # a narrow portable product has no rivals
    tune({"matmul.extensions": matrices, "matmul.splits": 2})
    a, b, addend = (drawn(*shape, dtype=dtype) for shape in ((m, 424), (424, n), (m, n)))
    a = a.T.contiguous().T if transposed else a
    assert_rivals_agree(tune, lambda: [torch.addmm(addend, a, b, alpha=0.3)])


@pytest.mark.kernel
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
def test_a_convolutions_rivals_give_the_same_bits(tune, dtype):
    tune({"matmul.splits": 2})
    given = [
        drawn(*each, dtype=dtype).requires_grad_() for each in ((2, 40, 9, 17), (48, 40, 3, 3))
    ]

    def work():
        y = F.conv2d(*given, padding=1)
        return [y, *torch.autograd.grad(y, given, y)]

    assert_rivals_agree(tune, work)


@pytest.mark.kernel
@pytest.mark.parametrize("matrices", [0, 1])
def test_a_packed_products_rivals_give_the_same_bits(tune, matrices):
    tune({"matmul.extensions": matrices, "matmul.dots": 1})
    x, fields = drawn(300, 512), [each.to("vulkan") for each in drawn_fields("q4_k", 270, 512)]
    assert_rivals_agree(
        tune, lambda: [torch.ops.gpuops._packed_linear(x, fields, "q4_k", 512, None, True)]
    )


@pytest.mark.kernel
@pytest.mark.parametrize(
    ("extensions", "dtype"), [(0, torch.half), (1, torch.bfloat16), (2, torch.half)], ids=str
)
def test_attentions_rivals_give_the_same_bits(tune, extensions, dtype):
    tune({"attention.extensions": extensions})
    q, k, v = leaves = [
        drawn(1, heads, 150, 32, dtype=dtype).requires_grad_() for heads in (2, 1, 1)
    ]

    def attend():
        result = F.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)
        return [result, *torch.autograd.grad(result, leaves, q.detach())]

    assert_rivals_agree(tune, attend)


def work(settings="{}", captured=False):
    """Prints the number of dispatches that a product took."""
    import gpuops.device

    for name, value in (ALWAYS | json.loads(settings)).items():
        _C.set_tuning(name, value)
    a, total = torch.randint(3, (70, 64)).float(), torch.ones(70, 70, device="vulkan")
    placed, before = a.to("vulkan"), gpuops.stats()["dispatches"]
    if captured:
        graph = torch.vulkan.Graph()
        with torch.vulkan.graph(graph):
            total.addmm_(placed, placed.T)
        graph.replay()
    else:
        total.addmm_(placed, placed.T)
    print("dispatches", gpuops.stats()["dispatches"] - before)
    assert total.cpu().equal(1 + a @ a.T)


def has_timed(cache, captured=False, **settings):
    said = call_in_new_process(work, json.dumps(settings), captured, XDG_CACHE_HOME=str(cache))
    timed = int(said.split("dispatches ")[1].split()[0]) > 3
    assert said.count(NOTICE) == timed
    return timed


def stored(cache):
    return [each for each in (cache / "gpuops").rglob("*") if each.is_file()]


def test_two_processes_time_at_once_and_later_ones_do_not(tmp_path):
    with ThreadPoolExecutor() as pool:
        assert any(list(pool.map(has_timed, [tmp_path] * 2)))
    [file] = stored(tmp_path)
    assert not has_timed(tmp_path)
    file.write_bytes(b"\xff3 nonsense")
    assert has_timed(tmp_path)
    assert file.read_text().strip().isdigit()


def test_a_store_that_cannot_be_written_costs_only_time(tmp_path):
    (tmp_path / "gpuops").write_text("a file, where the folder should be")
    assert has_timed(tmp_path)


def test_nothing_is_timed_in_a_capture_or_past_the_budget(tmp_path):
    assert not has_timed(tmp_path, captured=True)
    assert not has_timed(tmp_path, **{"tuner.milliseconds": 0})
    assert stored(tmp_path) == []


def test_no_winner_is_kept_from_a_gpu_that_is_never_steady(tmp_path):
    assert has_timed(tmp_path, **{"tuner.drift_percent": -1})
    assert stored(tmp_path) == []


def test_a_software_driver_is_not_timed(tmp_path):
    assert has_timed(tmp_path, tuner=None) == (gpuops.current_device().kind != "software")


def compile_for_a_contest():
    import gpuops.device

    def pipelines_after(**settings):
        for name, value in (ALWAYS | settings).items():
            _C.set_tuning(name, value)
        assert (a @ a.T).view(torch.int).equal(expected.view(torch.int))
        return gpuops.stats()["pipelines"]

    a = torch.randint(3, (300, 64)).float()
    a, expected = a.to("vulkan"), (a @ a.T).to("vulkan")
    first = pipelines_after(**{"tuner.rival": 0})
    timed = pipelines_after(**{"tuner.rival": None})
    each = [pipelines_after(**{"tuner.rival": rival}) for rival in range(MOST_RIVALS)]
    assert first + 1 < timed < first + MOST_RIVALS and each[-1] == timed


def test_a_contest_compiles_one_pipeline_for_each_rival(tmp_path):
    call_in_new_process(compile_for_a_contest, XDG_CACHE_HOME=str(tmp_path))


def attend_with_dropout(is_tuned):
    import gpuops.device

    for name, value in (ALWAYS | {"tuner": is_tuned}).items():
        _C.set_tuning(name, value)
    torch.manual_seed(0)
    q = torch.randn(1, 2, 40, 32, device="vulkan", requires_grad=True)
    result = F.scaled_dot_product_attention(q, q, q, dropout_p=0.5)
    [gradient] = torch.autograd.grad(result.sum(), q)
    cache = torch.randn(2, 1, 40, 2, 32, device="vulkan")
    fresh = q.detach().transpose(1, 2)
    prompt = gpuops.cached_attention(fresh, *cache, 0, key=fresh, value=fresh)
    found = result, gradient, prompt, cache, torch.rand(3, device="vulkan")
    print("found", [each.double().sum().item() for each in map(torch.Tensor.cpu, found)])


def test_timing_attention_changes_no_result_and_draws_no_number(tmp_path):
    plain, tuned = (
        call_in_new_process(attend_with_dropout, is_tuned, XDG_CACHE_HOME=str(tmp_path))
        for is_tuned in (0, 1)
    )
    assert len(stored(tmp_path)) == 4
    assert plain.split("found")[1].splitlines()[0] == tuned.split("found")[1].splitlines()[0]
