"""transformers' continuous batching on the device, against single requests on the CPU."""

import copy
import gc
import warnings

import pytest
import torch
import transformers
from hf_models import MIXED, VOCABULARY, decoder, tiny_model
from torch.testing import assert_close
from torch.torch_version import TorchVersion
from transformers import ContinuousBatchingConfig, GenerationConfig

import gpuops
from gpuops import _C, hf
from gpuops.hf._serving.start import OLDEST_PAGED

IS_PAGED = TorchVersion(transformers.__version__) >= OLDEST_PAGED
paged = pytest.mark.skipif(not IS_PAGED, reason="scripts/test-transformers runs it")
pytestmark = pytest.mark.filterwarnings(
    "error:gpuops. batches are not", f"{'error' if IS_PAGED else 'ignore'}:gpuops. continuous"
)
GREEDY = GenerationConfig(max_new_tokens=9, do_sample=False, eos_token_id=-1, pad_token_id=0)
# Prompts then span pages and batches, and meet sequences that decode.
SMALL = {"page_size": 4, "max_batch_tokens": 16, "max_requests_per_batch": 5}


def prompts(*lengths):
    return [torch.randint(3, VOCABULARY, (length,)).tolist() for length in lengths]


@torch.no_grad()
def assert_greedy(reference, result, new_tokens=9):
    assert result.error is None and len(result.generated_tokens) == new_tokens
    text = torch.tensor([result.prompt_ids + result.generated_tokens])
    scores = reference(text).logits[0, -new_tokens - 1 : -1].float().log_softmax(-1)
    assert result.generated_tokens == scores.argmax(-1).tolist()
    if result.logprobs:
        assert_close(torch.tensor(result.logprobs), scores.amax(-1), rtol=1e-4, atol=1e-4)


def assert_batches_alike(model, reference, inputs, **settings):
    config = ContinuousBatchingConfig(return_logprobs=True, **settings)
    with gpuops.profile() as profile:
        results = model.generate_batch(inputs, GREEDY, config)
    assert [each.prompt_ids for each in results.values()] == inputs
    for result in results.values():
        assert_greedy(reference, result)
    return {kernel.name for kernel in profile.kernels}


def pair(family="llama", **settings):
    reference = tiny_model(family, num_hidden_layers=2, **settings).eval()
    return copy.deepcopy(reference).to("vulkan"), reference


@pytest.fixture
def replays(monkeypatch):
    from gpuops.hf._serving.steps import Replay

    made, capture = [], Replay.__init__
    monkeypatch.setattr(Replay, "__init__", lambda *given: made.append(capture(*given)))
    return made


def test_default_settings_work_twice_and_leave_nothing_behind():
    model, reference = pair()
    gc.collect()
    before = torch.vulkan.memory_allocated()
    torch.vulkan.reset_peak_memory_stats()
    for _ in range(2):
        assert_batches_alike(model, reference, prompts(1, 30, 7))
    assert torch.vulkan.max_memory_allocated() < (2**24 if IS_PAGED else _C.largest_allocation(0))
    gc.collect()
    assert torch.vulkan.memory_allocated() == before
    assert model.config._attn_implementation == "sdpa"


@paged
@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("llama", {}),
        ("gpt2", {}),
        ("mistral", {"sliding_window": 6}),
        ("gemma3_text", MIXED),
        ("qwen3_moe", {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 8}),
        ("gpt_oss", MIXED | {"num_local_experts": 4, "num_experts_per_tok": 2}),
    ],
    ids=lambda each: each if isinstance(each, str) else "",
)
@pytest.mark.parametrize("prepare", [hf.optimize, lambda model: model], ids=["optimized", "stock"])
def test_uneven_requests_give_the_text_of_single_ones(family, settings, prepare, replays):
    model, reference = pair(family, **settings)
    inputs = prompts(1, 40, 3, 17, 2, 9, 22)
    inputs += [[*inputs[1][:33], 5], inputs[3]]  # these share blocks
    assert "kv_cache_update" in assert_batches_alike(prepare(model), reference, inputs, **SMALL)
    assert replays


@paged
def test_a_soft_cap_is_kept():
    model, reference = decoder("gemma2")
    assert_batches_alike(model.to("vulkan"), reference, prompts(11, 3), **SMALL)


@paged
def test_quantized_weights_are_served():
    model, reference = pair(hidden_size=64, intermediate_size=64, head_dim=32)
    hf.quantize(model, bits=4)
    reference = hf.dequantize(copy.deepcopy(model)).cpu()
    assert_batches_alike(hf.optimize(model), reference, prompts(11, 3, 20), **SMALL)


@paged
def test_requests_wait_for_a_cache_that_holds_only_some():
    assert_batches_alike(*pair(), prompts(20, 21, 22, 23), num_blocks=18, **SMALL)


@paged
def test_the_cache_fits_the_largest_allocation_and_the_free_memory(monkeypatch):
    model, _ = pair()
    for name, limit in ("allocation", 2**21), ("free", 2**26):
        with monkeypatch.context() as patch:
            if name == "allocation":
                patch.setattr(_C, "largest_allocation", lambda _, limit=limit: limit)
            else:
                patch.setattr(torch.vulkan, "mem_get_info", lambda _, limit=limit: (limit, limit))
            manager = model.init_continuous_batching(GREEDY)
            manager.warmup()
        assert limit / 2 < manager.batch_processor.cache.cache_tensor.nbytes <= limit


def results_of(manager, count):
    results = [manager.get_result(timeout=120) for _ in range(count)]
    return {each.request_id: each for each in results}


@paged
def test_a_bad_or_cancelled_request_harms_no_other():
    model, reference = pair("gpt2", n_positions=32)
    bad = {"large": [5, VOCABULARY], "negative": [-1], "empty": [], "long": [5] * 32}
    with model.continuous_batching_context_manager(GREEDY) as manager:
        manager.add_request([7, 8], "cancelled", max_new_tokens=25)
        manager.cancel_request("cancelled")
        for name, tokens in (bad | {"good": [5, 6, 7], "outgrows": [5] * 28}).items():
            manager.add_request(tokens, name)
        results = results_of(manager, 6)
    assert_greedy(reference, results.pop("good"))
    assert all(each.error for each in results.values())
    assert f"from 0 to {VOCABULARY - 1}, got {VOCABULARY}" in results["large"].error


@paged
def test_a_model_that_changes_between_requests_is_captured_again():
    model, reference = pair()
    with model.continuous_batching_context_manager(GREEDY) as manager:
        for _ in range(2):
            manager.add_request([5, 6, 7], "the same name")
            assert_greedy(reference, results_of(manager, 1)["the same name"])
            for each in model, reference:
                del each.model.layers[-1].mlp.act_fn
                each.model.layers[-1].mlp.act_fn = torch.nn.Tanh()


@paged
def test_a_pause_may_take_the_cache_away():
    model, reference = pair()
    with model.continuous_batching_context_manager(GREEDY) as manager:
        manager.add_request([5, 6, 7], "paused", max_new_tokens=200, streaming=True)
        results_of(manager, 3)
        with manager.pause(release_memory=True) as released:
            in_its_place = torch.ones(released, dtype=torch.uint8, device="vulkan")
        result = next(each for each in manager if each.is_finished())
    assert_greedy(reference, result, 200)
    assert in_its_place.all()


@paged
def test_a_hook_runs_in_every_step():
    (model, reference), calls = pair(), []
    model.lm_head.register_forward_hook(lambda *_: calls.append(None))
    with warnings.catch_warnings(record=True) as seen:
        warnings.simplefilter("always")
        assert_batches_alike(model, reference, prompts(4), num_blocks=4)
    assert any("not replayed" in str(each.message) for each in seen) and len(calls) >= 9


@paged
def test_a_model_that_works_on_its_keys_keeps_transformers_attention():
    sizes = {"kv_lora_rank": 8, "q_lora_rank": 8, "qk_rope_head_dim": 8, "qk_nope_head_dim": 8}
    model, reference = pair("deepseek_v3", v_head_dim=8, num_key_value_heads=2, **sizes)
    with pytest.warns(UserWarning, match="slower attention"):
        assert_batches_alike(model, reference, prompts(11, 3), num_blocks=64, **SMALL)
