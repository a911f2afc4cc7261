"""`optimize` and `explain` on models that are in no table."""

import copy
import re
from unittest import mock

import every_model
import pytest
import torch
import transformers
from hf_models import FLOAT32, VOCABULARY, gradients, make_batch, tiny_model
from torch.testing import assert_close

from gpuops.hf import explain, optimize, quantize
from gpuops.hf._generation import loan
from gpuops.hf._generation.replay import Step

CURRENT = [
    *("qwen3_5_text", "qwen3_5_moe_text", "qwen3_next", "gpt_oss", "gemma3n_text", "gemma4_text"),
    *("llama4_text", "deepseek_v3", "lfm2", "granitemoehybrid", "olmo3", "ministral3"),
]
OTHERS = ["stablelm", "diffllama", "falcon_h1"]
# every_model.py cannot make these small.
UNBUILT = {
    *("bailing_hybrid", "blt", "cohere_compass_text", "cpmant", "dbrx", "dory", "dots3_note"),
    *("gemma3n", "gemma4_assistant", "gemma4_unified_assistant", "git", "inkling2_loop_text"),
    *("inkling2_text", "inkling_text", "kolibri1_1", "musicgen", "musicgen_melody", "qwen4_exp"),
    *("phi4_multimodal", "qwen4_exp_text", "reformer", "rwkv", "xlstm", "zamba", "zamba2"),
}


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("model_type", sorted({*every_model.TYPES, *CURRENT} - UNBUILT))
def test_each_causal_model_matches_the_cpu(model_type):
    _, causes = every_model.check(model_type)
    assert model_type not in CURRENT or not causes


def converse(model, device, tokens):
    """The logits of two padded turns."""
    ids = torch.arange(2, 16, device=device).view(2, 7)
    mask, cache, logits = (ids != 2).long(), None, []
    options = {"max_new_tokens": tokens, "return_dict_in_generate": True, "output_logits": True}
    options |= {"sequence_bias": [[[9], 1e4]], "do_sample": False, "pad_token_id": 1}
    for _ in range(2):
        output = model.generate(ids, attention_mask=mask, past_key_values=cache, **options)
        logits += output.logits
        ids, cache = torch.cat([output.sequences, ids[:, 1:4]], 1), output.past_key_values
        mask = torch.nn.functional.pad(mask, (0, ids.size(1) - mask.size(1)), value=1)
    return torch.stack(logits).cpu()


def replays_in_a_right_conversation(model, tokens=6):
    expected = converse(model, "cpu", tokens)
    with mock.patch.object(Step, "replay", autospec=True, side_effect=Step.replay) as replay:
        found = converse(optimize(model).to("vulkan"), "vulkan", tokens)
    assert_close(found, expected, **FLOAT32)
    return replay.call_count


@pytest.mark.filterwarnings("error:optimize")
@pytest.mark.parametrize("model_type", sorted({*CURRENT, *OTHERS} - {"gemma3n_text"}))
def test_a_decoder_in_no_table_replays(model_type, monkeypatch):
    monkeypatch.setattr(loan, "FIRST_ROOM", 1)  # so that the cache grows, at 256 tokens
    assert replays_in_a_right_conversation(every_model.tiny_model(model_type), 130) >= 2 * 129


@pytest.mark.filterwarnings("error:optimize")
def test_gemma3n_replays_about_as_exactly_as_the_cpu(monkeypatch, captures):
    """It magnifies rounding so much that the CPU's float32 is no reference."""
    monkeypatch.setattr(loan, "FIRST_ROOM", 1)
    model = every_model.tiny_model("gemma3n_text")
    exact, on_cpu = (converse(each, "cpu", 130) for each in (copy.deepcopy(model).double(), model))
    found = converse(optimize(model).to("vulkan"), "vulkan", 130)
    assert len(captures) == 3
    assert (found - exact).norm() <= 2 * (on_cpu - exact).norm()


@pytest.mark.parametrize(
    ("model_type", "cause"),
    [("doge", "works on the cache's keys"), ("recurrent_gemma", "a state of its own")],
)
def test_a_step_that_suits_no_graph_runs_in_python(model_type, cause):
    with pytest.warns(UserWarning, match=f"decoding is not replayed.*{cause}"):
        assert replays_in_a_right_conversation(every_model.tiny_model(model_type)) == 0


class Drifting(torch.nn.Module):
    steps = 0

    def forward(self, x):
        self.steps = self.steps + 1 if x.size(1) == 1 else 0
        return x / (1 + self.steps)


def test_a_layer_that_counts_its_steps_runs_in_python(monkeypatch):
    # As if it were one of transformers' own.
    monkeypatch.setattr("gpuops.hf._generation.replay.obstacle_in_model", lambda model: None)
    model = every_model.tiny_model("olmo3")
    model.model.norm = Drifting()
    with pytest.warns(UserWarning, match="decoding is not replayed.*keeps a state of its own"):
        assert replays_in_a_right_conversation(model) == 0


def test_heads_too_large_for_the_cache_run_in_python():
    config = every_model.tiny_model("olmo3").config
    config.head_dim = 520
    with pytest.warns(UserWarning, match="decoding is not replayed.*heads larger than 512"):
        assert replays_in_a_right_conversation(transformers.Olmo3ForCausalLM(config).eval()) == 0


def classifier():
    config = tiny_model().config
    return transformers.LlamaForSequenceClassification(config), {"labels": torch.tensor([0, 1, 1])}


def encoder():
    sizes = {"hidden_size": 16, "intermediate_size": 24, "num_attention_heads": 2}
    config = transformers.ModernBertConfig(
        vocab_size=VOCABULARY, num_hidden_layers=2, pad_token_id=0, **sizes
    )
    return transformers.ModernBertForMaskedLM(config), {}


def encoder_decoder():
    sizes = {"d_model": 16, "d_kv": 8, "d_ff": 24, "num_layers": 2, "num_heads": 2}
    config = transformers.T5Config(vocab_size=VOCABULARY, decoder_start_token_id=0, **sizes)
    return transformers.T5ForConditionalGeneration(config), {}


@pytest.mark.parametrize("make", [classifier, encoder, encoder_decoder])
def test_other_kinds_of_model_keep_their_own_loss(make):
    model, labels = make()
    reference, batch = copy.deepcopy(model.eval()), make_batch() | labels
    optimize(model).to("vulkan")
    output = model(**{name: tensor.to("vulkan") for name, tensor in batch.items()})
    expected = reference(**batch)
    output.loss.backward()
    expected.loss.backward()
    assert_close(output.logits.cpu(), expected.logits, **FLOAT32)
    assert_close(gradients(model.cpu()), gradients(reference), rtol=1e-3, atol=1e-4)
    assert re.search("Fused loss +no: .* does not use transformers' loss", explain(model))
    with pytest.raises(TypeError, match="does not use transformers' loss"):
        optimize(model, label_smoothing=0.1)


def test_a_norm_that_gives_its_weights_dtype_is_left_alone():
    norm = optimize(encoder_decoder()[0]).to("vulkan", torch.float16).encoder.final_layer_norm
    assert norm(torch.randn(2, 16, device="vulkan")).dtype == torch.float16


def test_an_mlp_with_a_tensor_of_its_own_is_left_alone():
    model = tiny_model(num_hidden_layers=2)
    model.model.layers[0].mlp.gain = torch.nn.Parameter(torch.ones(()))
    assert re.search("Fused activations +yes, in 1 modules", explain(optimize(model).to("vulkan")))


def states(model):
    return dict(re.split(r"\s\s+", line, maxsplit=1) for line in explain(model).splitlines())


def test_explain_follows_the_model():
    model = tiny_model(tie_word_embeddings=False)
    stock = states(model)
    assert stock.pop("Weights") == f"{4 * model.num_parameters():,} bytes in float32"
    assert set(stock.values()) == {"no: optimize has not been called"}
    assert states(optimize(model))["Replayed decoding"].endswith("not on the vulkan device")
    assert [state[:3] for state in states(model.to("vulkan")).values()][:5] == ["yes"] * 5

    model.model.norm.register_forward_hook(lambda *_: None)
    changed = states(quantize(model, bits=4, skip=()))
    assert changed["Replayed decoding"] == "no: a LlamaRMSNorm has a forward hook"
    assert changed["Fused loss"].startswith("partly: the logits are held, since lm_head is a")
    assert {"int4", "int8", "float32"} == set(re.findall(r"in (\w+)", changed["Weights"]))


@pytest.mark.parametrize("call", [optimize, explain])
def test_what_is_no_transformers_model_is_refused(call):
    with pytest.raises(TypeError, match=f"{call.__name__}: expected a transformers .* got Linear"):
        call(torch.nn.Linear(1, 1))
