"""Each type of causal model at a tiny size, on the device and after `optimize`, against the CPU.

As a program, it tries the types that match a pattern, and counts what each part reaches.
"""

import copy
import re
import sys
import warnings
from collections import Counter
from unittest import mock

import torch
import transformers
from torch.testing import assert_close
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

import gpuops.device
from gpuops import hf
from gpuops.hf._fused_loss.forward import EVALUATION
from gpuops.hf._generation.replay import Step

TYPES = list(MODEL_FOR_CAUSAL_LM_MAPPING_NAMES)
MAIN_PARTS = {"Fused loss", "Replay", "No fallback"}
VOCABULARY, MOST_PARAMETERS = 96, 3_000_000
# By the whole names of a config's settings.
SMALL = {
    r"(\w*_)?vocab_size(_per_layer_input)?": VOCABULARY,
    r"hidden_size|d_model|n_embd|n_embed|embed_dim|emb_dim|word_embed_proj_dim|embedding_size": 32,
    r"(lru|attention_hidden|embedding)_(width|size|dim)|block_dim|conv_dim": 32,
    r"\w*intermediate_size\w*|\w*ffn_(dim|hidden_size)|n_inner|d_inner|dff|d_ff|block_ff_dim": 24,
    r"num_(hidden_|decoder_|encoder_)?layers|n_layers?|(de|en)coder_layers|depth": 4,
    r"(swa_)?num_(attention_)?heads|n_heads?|(de|en)coder_attention_heads|mamba_(n|num)_heads": 4,
    r"num_(global_)?key_value_heads|num_kv_heads|linear_num_key_heads|kv_n_heads": 2,
    r"(\w*_)?head_dim|d_head|d_kv|kv_channels|attention_head_size|rotary_dim": 8,
    r"\w*lora_rank|laurel_rank|hidden_size_per_layer_input|mamba_d_state|\w*state_size": 8,
    r"linear_num_value_heads|num_(local_|routed_)?experts|n_routed_experts|moe_num_experts": 4,
    r"num_experts_per_tok\w*|top_k_experts|moe_topk|moe_k|num_kv_shared_layers": 2,
    r"n_groups?|topk_group|mamba_n_groups|first_k_dense_replace|num_dense_layers": 1,
    r"sliding_window|attention_chunk_size|(mamba_)?chunk_size|index_topk|window_size": 4,
    r"\w*(dropout\w*|pdrop|layerdrop|jitter\w*)": 0.0,
    r"pad_token_id|bos_token_id|eos_token_id|decoder_start_token_id": 1,
}
# Some configs leave these to the checkpoint.
NEEDED = {"head_dim", "num_key_value_heads", "num_experts_per_tok", "n_routed_experts"}
MAMBA = {"mamba_d_head": 16, "mamba_head_dim": 16, "mamba_d_ssm": 64, "mamba_expand": 2}
# Settings that those rules get wrong.
EXCEPTIONS = {
    "bamba": {"attn_layer_indices": [1, 3]},
    "blenderbot": {"encoder_layers": 4, "decoder_layers": 4},
    "dots1": {"n_shared_experts": 1},
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1},
    "xmod": {"default_language": "en_XX"},
    "granitemoehybrid": {"layer_types": ["mamba", "attention"] * 2},
    "lfm2": {"layer_types": ["conv", "full_attention"] * 2},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"] * 2},
    "mamba2": {"head_dim": 16},
}


class TooUnusualError(Exception):
    """The rules make no model of this type that runs on the CPU."""


def shrunk(settings):
    small, layers = {}, settings.get("num_hidden_layers", settings.get("num_layers"))
    for name, value in settings.items():
        size = next((size for names, size in SMALL.items() if re.fullmatch(names, name)), None)
        if name == "per_layer_config":
            small[name] = {1: {"head_dim": 16}, 3: {"head_dim": 16}}
        elif isinstance(value, dict) and name.endswith("config"):
            small[name] = value | shrunk(value)
        elif isinstance(value, list) and len(value) == layers:
            kinds = list({repr(each): each for each in value}.values())
            is_size = size is not None and isinstance(value[0], int)
            small[name] = [size] * 4 if is_size else (kinds[:2] * 4)[:4]
        elif size is not None and type(value) in (int, float) and value:
            small[name] = min(size, value)
        elif value is None and name in NEEDED:
            small[name] = size
        elif name == "is_decoder":
            small[name] = True
    if "kv_lora_rank" in small:  # these have keys for every head
        small |= {"num_key_value_heads": 4}
        small |= {"qk_head_dim": 16} if "qk_head_dim" in small else {}
    return small | {name: size for name, size in MAMBA.items() if name in settings}


def tiny_model(model_type):
    kind = transformers.CONFIG_MAPPING[model_type]
    config = kind(**shrunk(kind().to_dict()) | EXCEPTIONS.get(model_type, {}))
    with torch.device("meta"):
        size = transformers.AutoModelForCausalLM.from_config(copy.deepcopy(config)).num_parameters()
    if size > MOST_PARAMETERS:
        raise ValueError(f"it has {size} parameters")
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.float32)
    # Weights of 0 and 1 would hide mistakes.
    for parameter in model.parameters():
        parameter.data += 0.1 * torch.randn_like(parameter)
    model.generation_config.eos_token_id = model.generation_config.forced_eos_token_id = None
    return model.eval()


def results_of(model, device):
    """The loss and the gradients of a padded batch, and the logits of some more tokens."""
    ids = torch.randint(8, VOCABULARY, (2, 7), generator=torch.manual_seed(1)).to(device)
    mask = torch.ones_like(ids)
    mask[1, :2] = 0
    labels = ids.masked_fill(mask.cumsum(1) <= 1, -100)
    loss = model(input_ids=ids, attention_mask=mask, labels=labels, num_items_in_batch=7).loss
    loss.backward()
    gradients = {name: p.grad.cpu() for name, p in model.named_parameters() if p.grad is not None}
    model.zero_grad()
    # The tokens are forced, so that a near tie changes nothing.
    options = {"sequence_bias": [[[9], 1e4]], "do_sample": False, "pad_token_id": 1}
    options |= {"max_new_tokens": 5, "return_dict_in_generate": True, "output_logits": True}
    logits = model.generate(input_ids=ids, attention_mask=mask, **options).logits
    return {"loss": loss.detach().cpu(), "logits": torch.stack(logits).cpu()} | gradients


def assert_alike(found, expected):
    assert found.keys() == expected.keys()
    floor = 1e-5 * max(each.abs().max() for name, each in expected.items() if "." in name)
    for name, exact in expected.items():
        allowed = float(3e-4 * exact.abs().max() + floor)
        assert_close(found[name], exact, rtol=0, atol=allowed, msg=lambda m, n=name: f"{n}: {m}")


def check(model_type):
    """Raises if a result is wrong. Gives the parts that the model has, and why it lacks others."""
    try:
        model = tiny_model(model_type)
        expected = results_of(copy.deepcopy(model), "cpu")
        assert all(each.isfinite().all() for each in expected.values()), "it is not finite"
    except Exception as error:
        raise TooUnusualError(str(error).strip().partition("\n")[0]) from error
    before = torch.vulkan.fallbacks()
    assert_alike(results_of(model.to("vulkan"), "vulkan"), expected)
    with (
        mock.patch.object(Step, "replay", autospec=True, side_effect=Step.replay) as replay,
        mock.patch.object(
            gpuops, "linear_cross_entropy", wraps=gpuops.linear_cross_entropy
        ) as fused,
        mock.patch.object(EVALUATION, "wants_logits", False),
        warnings.catch_warnings(record=True) as caught,
    ):
        warnings.filterwarnings("always", "optimize")
        assert_alike(results_of(hf.optimize(model), "vulkan"), expected)
    states = dict(re.split(r"\s\s+", line, maxsplit=1) for line in hf.explain(model).splitlines())
    causes = [states.pop("Replayed decoding"), *(str(each.message) for each in caught)]
    states["Replay"] = "yes" if replay.called else causes[-1].rpartition("slower: ")[2]
    if states["Fused loss"] == "yes" and not fused.called:
        states["Fused loss"] = "its logits are held"
    on_cpu = Counter(torch.vulkan.fallbacks()) - Counter(before)
    states["No fallback"] = ", ".join(on_cpu) or "yes"
    parts = {title for title, state in states.items() if state.startswith("yes")}
    loss = results_of(hf.quantize(model), "vulkan")["loss"]
    assert_close(loss, expected["loss"], rtol=0.05, atol=0, msg=lambda m: f"in int8: {m}")
    return parts, [states[title] for title in sorted(MAIN_PARTS - parts)]


def main(pattern=""):
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity(transformers.logging.CRITICAL)
    print(f"transformers {transformers.__version__}, on {gpuops.current_device().name}")
    counts = Counter()
    for model_type in filter(re.compile(pattern).search, TYPES):
        try:
            parts, causes = check(model_type)
            facts, detail = {"Right", *parts}, " | ".join(cause[:80] for cause in causes)
        except TooUnusualError as error:
            facts, detail = {"Not built"}, str(error)
        except Exception as error:
            facts, detail = {"WRONG"}, " ".join(repr(error).split())
        counts.update(facts)
        print(f"{model_type}: {', '.join(sorted(facts))} {detail[:250]}", flush=True)
    print(*(f"{fact}: {count}" for fact, count in counts.most_common()), sep="\n")
    return counts["WRONG"] > 0


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
