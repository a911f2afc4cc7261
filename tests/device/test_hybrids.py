"""Models with a state, with latent or chunked attention, and with experts, after `optimize`."""

import copy
import pickle

import every_model
import pytest
import torch
import transformers
from generation import on_device
from hf_models import CACHE, FLOAT32
from placement import Counted
from torch.testing import assert_close
from transformers.models.qwen3_next import modeling_qwen3_next

import gpuops
from gpuops.hf import explain, optimize
from gpuops.hf._generation.states import state_of

pytestmark = pytest.mark.filterwarnings("error:optimize:UserWarning")
IDS = torch.arange(2, 16).view(2, 7)
PROMPT = {"input_ids": IDS, "attention_mask": (IDS > 3).long()}
GREEDY = {"do_sample": False, "pad_token_id": 1}


def pair(model_type):
    reference = every_model.tiny_model(model_type)
    return optimize(copy.deepcopy(reference)).to("vulkan"), reference


def kernels_of(call):
    with gpuops.profile() as profile:
        call()
    return [each.name for each in profile.kernels]


def states_in(cache):
    states = map(state_of, cache.layers)
    return [{k: v for k, v in each.items() if k not in ("device", "dtype")} for each in states]


@pytest.mark.parametrize("model_type", ["qwen3_5_text", "qwen3_next", "olmo_hybrid"])
def test_training_takes_the_fused_rule(model_type):
    model, ids = pair(model_type)[0].train(), IDS.to("vulkan")
    names = kernels_of(lambda: model(ids, labels=ids).loss.backward())
    assert "delta_rule_gradients" in names and "substitute" not in names
    assert "Fused delta rule   yes" in explain(model)


def test_a_patched_rule_is_the_one_that_runs(monkeypatch):
    (model, reference), stock = pair("qwen3_next"), modeling_qwen3_next.torch_chunk_gated_delta_rule
    monkeypatch.setattr(
        modeling_qwen3_next,
        "torch_chunk_gated_delta_rule",
        lambda q, k, v, **options: stock(q, k, v.abs(), **options),
    )
    assert_close(model(IDS.to("vulkan")).logits.cpu(), reference(IDS).logits, **FLOAT32)


@pytest.mark.parametrize("model_type", ["qwen3_5_moe_text", "gpt_oss"])
def test_a_pickled_model_keeps_its_fused_layers(model_type):
    model = pair(model_type)[0]
    assert explain(pickle.loads(pickle.dumps(model))) == explain(model)


@pytest.mark.parametrize("model_type", ["qwen3_5_text", "lfm2", "falcon_h1"])
@pytest.mark.parametrize("keeps_cache", [False, True])
@pytest.mark.parametrize("batch", [1, 2])
def test_an_early_end_leaves_the_stock_states(model_type, keeps_cache, batch, captures):
    model, reference = pair(model_type)
    inputs = {name: tensor[:batch] for name, tensor in PROMPT.items()}
    ends = reference.generate(**inputs, max_new_tokens=4, **GREEDY)[:, -1].tolist()
    options = {"max_new_tokens": 9, "eos_token_id": ends, "return_dict_in_generate": keeps_cache}
    found = model.generate(**on_device(inputs), **options, **GREEDY)
    expected = reference.generate(**inputs, **options, **GREEDY)
    assert len(captures) == 1
    if keeps_cache:
        states = states_in(found[CACHE]), states_in(expected[CACHE])
        assert_close(*states, check_device=False, **FLOAT32)
        found, expected = found.sequences, expected.sequences
    assert torch.equal(found.cpu(), expected)


def test_an_interrupted_call_leaves_the_users_cache_consistent(monkeypatch):
    model, reference = pair("qwen3_5_text")
    cache, expected = (transformers.DynamicCache(config=model.config) for _ in range(2))
    reference(IDS, **{CACHE: expected})
    stock = transformers.MaxLengthCriteria.__call__

    def interrupt(self, ids, *args, **kwargs):
        if ids.size(1) > 10:
            raise KeyboardInterrupt
        return stock(self, ids, *args, **kwargs)

    monkeypatch.setattr(transformers.MaxLengthCriteria, "__call__", interrupt)
    with pytest.raises(KeyboardInterrupt):
        model.generate(IDS.to("vulkan"), max_new_tokens=9, **GREEDY, **{CACHE: cache})
    assert cache.get_seq_length() == 7
    assert_close(states_in(cache), states_in(expected), check_device=False, **FLOAT32)


@pytest.mark.parametrize("model_type", ["qwen3_moe", "gpt_oss"])
@pytest.mark.parametrize("tokens", [1, 2, 9])
def test_experts_are_never_copied(model_type, tokens):
    config = every_model.tiny_model(model_type).config
    config.hidden_size = config.intermediate_size = config.moe_intermediate_size = 256
    reference = transformers.AutoModelForCausalLM.from_config(config).eval()
    model = optimize(copy.deepcopy(reference)).to("vulkan")
    model.set_experts_implementation("batched_mm")
    ours, theirs = (each.model.layers[0].mlp.experts for each in (model, reference))
    inputs = torch.randn(tokens, 256), torch.rand(tokens, 4).argsort()[:, :2], torch.rand(tokens, 2)
    placed = [each.to("vulkan") for each in inputs]
    torch.vulkan.reset_peak_memory_stats()
    before = torch.vulkan.memory_allocated()
    with torch.no_grad():
        assert_close(ours(*placed).cpu(), theirs(*inputs), **FLOAT32)
    assert torch.vulkan.max_memory_allocated() - before < ours.down_proj[0].nbytes


@pytest.mark.parametrize("model_type", ["qwen3_moe", "gpt_oss"])
def test_experts_train_in_fewer_kernels_than_stock_ones(model_type):
    stock = every_model.tiny_model(model_type)
    models = stock, copy.deepcopy(stock).to("vulkan"), optimize(copy.deepcopy(stock)).to("vulkan")
    inputs = torch.randn(40, stock.config.hidden_size), torch.rand(40, 2)
    choices, results, kernels = torch.rand(40, 4).argsort()[:, :2], [], []
    for model in models:
        experts = model.model.layers[0].mlp.experts
        x, weights = (each.to(model.device, copy=True).requires_grad_() for each in inputs)
        with gpuops.profile() as profile:
            result = experts(x, choices.to(model.device), weights)
            sources = [x, weights, *experts.parameters()]
            results.append([result, *torch.autograd.grad(result.square().sum(), sources)])
        kernels.append(len(profile.kernels))
    assert_close(results[2], results[0], check_device=False, **FLOAT32)
    assert kernels[2] < kernels[1]


def test_an_expert_that_is_not_there_raises():
    a, b = torch.ones(2, 8, device="vulkan"), torch.ones(3, 8, 8, device="vulkan")
    with pytest.raises(IndexError, match="expert 3 is outside the 3"):
        torch.ops.gpuops._indexed_matmul(a, b, torch.tensor([0, 3], device="vulkan")).cpu()


@pytest.mark.parametrize("model_type", ["qwen3_5_text", "gpt_oss", "deepseek_v3"])
def test_a_second_call_compiles_nothing(model_type):
    model, inputs = pair(model_type)[0], on_device(PROMPT)
    first = model.generate(**inputs, max_new_tokens=5, **GREEDY)
    with Counted() as counted:
        second = model.generate(**inputs, max_new_tokens=8, **GREEDY)
    assert counted["pipelines"] == 0 and torch.equal(second[:, :12], first)


def test_a_vision_language_hybrid_replays_its_text(captures):
    settings = every_model.shrunk(transformers.Qwen3_5Config().to_dict())
    settings["vision_config"] |= {"out_hidden_size": 32, "patch_size": 2}
    reference = transformers.Qwen3_5ForConditionalGeneration(transformers.Qwen3_5Config(**settings))
    model = optimize(copy.deepcopy(reference.eval())).to("vulkan")
    options = {"max_new_tokens": 5, "return_dict_in_generate": True, "output_logits": True}
    found = model.generate(**on_device(PROMPT), **options, **GREEDY).logits
    expected = reference.generate(**PROMPT, **options, **GREEDY).logits
    assert_close(found, expected, check_device=False, **FLOAT32)
    assert len(captures) == 1
