"""Routers after `optimize`, against their stock code."""

import copy

import pytest
import torch
import transformers

import gpuops
import gpuops.hf

SIZES = {"hidden_size": 32, "num_attention_heads": 2, "num_key_value_heads": 2, "vocab_size": 64}
SIZES |= {"num_hidden_layers": 1, "intermediate_size": 32, "moe_intermediate_size": 32}


def routers(kind, dtype, **settings):
    config = transformers.AutoConfig.for_model(kind, pad_token_id=0, **SIZES, **settings)
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=dtype).eval()
    found = []
    for each in gpuops.hf.optimize(copy.deepcopy(model)), model:
        mlp = each.to("vulkan").model.layers[0].mlp
        found.append(mlp.router if kind == "gpt_oss" else mlp.gate)
        torch.manual_seed(0)
        for parameter in found[-1].parameters():
            parameter.data.normal_(std=0.3)
    return found


@torch.no_grad()
def is_fused_and_alike(ours, stock):
    x = torch.randn(19, 32).to("vulkan", stock.weight.dtype)
    with gpuops.profile() as profile:
        found = ours(x)
    torch.testing.assert_close(found, stock(x))
    return "route" in {each.name for each in profile.kernels}


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("kind", ["qwen3_moe", "olmoe", "mixtral", "gpt_oss"])
def test_a_softmax_router_is_one_kernel(kind, dtype):
    assert is_fused_and_alike(*routers(kind, dtype))


def test_settings_that_change_later_are_followed():
    pair = routers("qwen3_moe", torch.float32)
    for router in pair:
        router.top_k, router.norm_topk_prob = 3, not router.norm_topk_prob
    assert is_fused_and_alike(*pair)


def test_another_kind_of_router_keeps_its_code():
    assert not is_fused_and_alike(*routers("deepseek_v3", torch.float32, first_k_dense_replace=0))


def test_a_router_still_gets_its_gradient():
    pair, x = routers("mixtral", torch.float32), torch.randn(5, 32, device="vulkan")
    for router in pair:
        router(x)[1].square().sum().backward()
    torch.testing.assert_close(*(router.weight.grad for router in pair))
