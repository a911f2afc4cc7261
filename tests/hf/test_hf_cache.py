"""hf.make_cache, against transformers' default cache in float64."""

import copy
import warnings

import peft
import pytest
import torch
import transformers
from hf_models import CACHE, FAMILIES, FLOAT32, VOCABULARY, decoder, exact_copy, prompt, tiny_model
from module_copies import ResidentReads
from placement import Counted
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode

import gpuops
from gpuops.hf import make_cache, patch_loss, quantize

pytestmark = pytest.mark.filterwarnings("error:.*is deprecated:FutureWarning")


@pytest.fixture(autouse=True)
def without_grad():
    with torch.no_grad():
        yield


def assert_generates_alike(model, reference, cache, inputs, **options):
    options = {
        "max_new_tokens": 6,
        "return_dict_in_generate": True,
        "output_logits": True,
    } | options
    output = model.generate(**inputs, **{CACHE: cache}, **options)
    expected = reference.generate(**inputs, **options)
    assert torch.equal(output.sequences, expected.sequences)
    assert_close(output.logits, expected.logits, **FLOAT32)
    assert cache.get_seq_length() == expected.past_key_values.get_seq_length()
    return output.sequences


def unpadded(input_ids):
    return {"input_ids": input_ids, "attention_mask": torch.ones_like(input_ids)}


@pytest.mark.parametrize("family", FAMILIES)
def test_greedy_with_left_padding_then_reuse(device, family):
    model, reference = decoder(family, device)
    cache = make_cache(model, 3, 16)
    assert isinstance(cache, transformers.Cache)
    assert_generates_alike(model, reference, cache, prompt(device))
    cache.reset()
    assert_generates_alike(model, reference, cache, prompt(device, [0], 4))


@pytest.mark.parametrize("family", ["gpt2", "llama", "gemma2"])
def test_beam_search(device, family):
    model, reference = decoder(family, device)
    assert_generates_alike(model, reference, make_cache(model, 6, 16), prompt(device), num_beams=3)


@pytest.mark.parametrize("family", ["gpt2", "llama", "gemma2"])
def test_a_cached_system_prompt_precedes_uneven_questions(device, family):
    model, reference = decoder(family, device)
    cache, system = make_cache(model, 2, 24), prompt(device, [0], 5)
    model(**system, **{CACHE: cache})
    cache.batch_repeat_interleave(2)
    questions = prompt(device, [0, 2], 4)
    inputs = {n: torch.cat([system[n].expand(2, -1), questions[n]], 1) for n in questions}
    assert_generates_alike(model, reference, cache, inputs)


def test_a_model_whose_layers_all_slide_outruns_max_seq(device):
    model, reference = decoder("mistral", device)
    inputs = prompt(device, [0, 17], 19)
    assert_generates_alike(model, reference, make_cache(model, 4, 4), inputs, num_beams=2)


def test_a_window_beyond_max_seq_needs_no_ring():
    model, reference = decoder("mistral", sliding_window=4096)
    cache = make_cache(model, 2, 12)
    assert_generates_alike(model, reference, cache, prompt())
    assert cache.layers[0].store.k_cache.size(1) == 12


@pytest.mark.parametrize("family", ["llama", "gemma2"])
def test_a_conversation_continues_and_branches(device, family):
    model, reference = decoder(family, device)
    cache = make_cache(model, 2, 32)
    history = assert_generates_alike(model, reference, cache, prompt(device, [0]))
    for branch in (copy.deepcopy(cache), cache):
        turn = torch.cat([history, prompt(device, [0], 3)["input_ids"]], 1)
        assert_generates_alike(model, reference, branch, unpadded(turn))
    cache.crop(9)
    cache.crop(0)
    cache.crop(-2)
    cache.batch_repeat_interleave(2)
    assert (cache.get_seq_length(), cache.batch_size) == (7, 2)
    turns = torch.cat([history[:, :7].expand(2, -1), prompt(device, [0, 0], 2)["input_ids"]], 1)
    turns = assert_generates_alike(model, reference, cache, unpadded(turns))
    cache.batch_select_indices(torch.tensor([1]))
    assert_generates_alike(model, reference, cache, unpadded(turns[1:]))


@pytest.mark.parametrize("family", ["llama", "mistral"])
@pytest.mark.parametrize("method", ["lookup", "assistant", "chunks"])
def test_speculation_and_chunked_prefill(device, family, method):
    model, reference = decoder(family, device)
    options = {
        "lookup": {"prompt_lookup_num_tokens": 3},
        "assistant": {"assistant_model": decoder("llama", device)[0]},
        "chunks": {"prefill_chunk_size": 5},
    }[method]
    inputs = unpadded(torch.arange(3, VOCABULARY, device=device)[None])
    cache = make_cache(model, 1, 80 if family == "llama" else 32)
    output = model.generate(**inputs, **{CACHE: cache}, max_new_tokens=8, **options)
    assert torch.equal(output, reference.generate(**inputs, max_new_tokens=8))
    assert cache.get_seq_length() == output.size(1) - 1


def logits_in_two_calls(model, cache, input_ids):
    parts = input_ids.split([input_ids.size(1) - 1, 1], 1)
    return torch.cat([model(part, **{CACHE: cache}).logits for part in parts], 1).double()


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.int8, 0.02), (torch.float16, 0.002)])
def test_a_smaller_cache_stays_close(device, dtype, tolerance):
    model, reference = decoder(device=device)
    cache, input_ids = make_cache(model, 2, 8, dtype=dtype), prompt(device)["input_ids"]
    logits, expected = logits_in_two_calls(model, cache, input_ids), reference(input_ids)
    assert cache.layers[0].store.k_cache.dtype == dtype
    assert (logits - expected.logits).norm() < tolerance * expected.logits.norm()
    for name in ("keys", "values"):
        ours, theirs = (getattr(c.layers[1], name) for c in (cache, expected.past_key_values))
        assert (ours - theirs).norm() < tolerance * theirs.norm()


def divergence(logits, expected):
    """The mean KL divergence of the next-token distributions."""
    ours, theirs = logits.double().log_softmax(-1), expected.log_softmax(-1)
    return (theirs.exp() * (theirs - ours)).sum(-1).mean()


@pytest.mark.parametrize("pieces", [[20, 3, 1], [1] * 24], ids=["prompt", "token by token"])
def test_a_large_key_bias_costs_an_int8_cache_little(device, pieces):
    rope = {"rope_type": "default", "rope_theta": 1e6}
    model, _ = decoder("qwen2", device, head_dim=64, rope_parameters=rope)
    for layer in model.model.layers:
        layer.self_attn.k_proj.bias[[30, 31, 62, 63]] = 300
    cache, inputs = make_cache(model, 2, 24, dtype=torch.int8), prompt(device, length=24)
    expected, mask = exact_copy(model)(**inputs), inputs["attention_mask"]
    parts = inputs["input_ids"].split(pieces, 1)
    logits = torch.cat(
        [model(part, attention_mask=mask, **{CACHE: cache}).logits for part in parts], 1
    )
    assert divergence(logits[mask > 0], expected.logits[mask > 0]) < 0.01
    keys = cache.layers[1].keys[0], expected[CACHE].layers[1].keys[0]
    assert (keys[0] - keys[1]).abs().max() < 0.2


def test_an_int8_cache_keeps_a_soft_cap(device):
    model, reference = decoder("gemma2", device)
    cache, input_ids = make_cache(model, 2, 8, dtype=torch.int8), prompt(device)["input_ids"]
    logits, expected = logits_in_two_calls(model, cache, input_ids), reference(input_ids).logits
    assert (logits - expected).norm() < 0.02 * expected.norm()


def test_the_cache_may_be_passed_as_past_key_values():
    warnings.filterwarnings("ignore", "`past_key_values` is deprecated")
    (model, reference), inputs = decoder(), prompt()
    cache = make_cache(model, 2, 16)
    output = model.generate(**inputs, past_key_values=cache, max_new_tokens=4)
    assert torch.equal(output, reference.generate(**inputs, max_new_tokens=4))
    assert cache.get_seq_length() == 10


@pytest.mark.parametrize("cache_first", [False, True])
def test_with_quantize_and_patch_loss(device, cache_first):
    model, reference = decoder(device=device)
    cache = make_cache(model, 2, 8) if cache_first else None
    patch_loss(quantize(model))
    cache = cache if cache_first else make_cache(model, 2, 8)
    input_ids = prompt(device)["input_ids"]
    logits, expected = logits_in_two_calls(model, cache, input_ids), reference(input_ids).logits
    assert (logits - expected).norm() < 0.05 * expected.norm()
    loss = model(input_ids, labels=input_ids).loss.double()
    assert_close(loss, reference(input_ids, labels=input_ids).loss.double(), rtol=0.01, atol=0)


def test_with_lora():
    settings = peft.LoraConfig(task_type="CAUSAL_LM", init_lora_weights=False)
    model = peft.get_peft_model(decoder()[0], settings).eval()
    assert_generates_alike(model, exact_copy(model), make_cache(model, 2, 16), prompt())


class LargestResult(TorchDispatchMode):
    elements = 0

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = op(*args, **(kwargs or {}))
        if torch.is_tensor(result):
            self.elements = max(self.elements, result.numel())
        return result


def test_no_square_mask_no_cpu_reads_and_one_submission_a_layer():
    model, _ = decoder("gemma2")
    cache, inputs = make_cache(model, 4, 256), prompt(length=200)
    with LargestResult() as largest:
        model(**inputs, **{CACHE: cache}, logits_to_keep=1)
    assert largest.elements < 200 * 200 / 2
    with Counted() as counted:
        model(inputs["input_ids"][:, :1], **{CACHE: cache})
    assert counted["submissions"] == 2
    cache.reset()
    with ResidentReads() as reads:
        model.generate(**prompt(), **{CACHE: cache}, num_beams=2, max_new_tokens=4)
    assert reads.names == [] and gpuops.is_resident(cache.layers[0].store.k_cache)


@pytest.mark.parametrize(
    ("family", "implementation"),
    # Newer releases of transformers have no sdpa for Gemma 2.
    [("gpt2", "sdpa"), ("gpt2", "eager"), ("gemma2", "eager"), ("gemma3_text", "sdpa")],
)
def test_other_calls_and_models_are_unchanged(tmp_path, family, implementation):
    settings = {"reorder_and_upcast_attn": True} if family == "gpt2" else {}
    model, _ = decoder(family, **settings)
    model.bfloat16().set_attn_implementation(implementation)
    sibling, inputs = type(model)(model.config), prompt()
    options = {"output_attentions": implementation == "eager"}

    def observe(folder):
        output = model(**inputs, **options)
        model.save_pretrained(tmp_path / folder)
        files = {path.name: path.read_bytes() for path in (tmp_path / folder).iterdir()}
        return files, (output.logits, output.attentions, model.generate(**inputs, max_new_tokens=3))

    files, outputs = observe("before")
    for _ in range(2):
        make_cache(model, 1, 8)
    files_after, outputs_after = observe("after")
    assert files_after == files
    assert_close(outputs_after, outputs, rtol=0, atol=0)
    assert sibling.config._attn_implementation == implementation


def mask_of(*rows):
    return {"attention_mask": torch.tensor(rows)}


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        (mask_of([1, 1], [1, 1]), r"cover the cached and the new tokens, \[2, 5\]"),
        ({"attention_mask": torch.zeros(2, 1, 2, 5)}, "4-D mask"),
        ({"output_attentions": True}, "output_attentions"),
        ({"is_causal": False}, "expected a causal mask"),
        ({"input_ids": torch.ones(2, 6).long()}, "full: it holds 3 of its 8"),
        ({"input_ids": torch.ones(1, 2).long()}, "batch of 2, as the cache holds"),
        ({"input_ids": torch.ones(3, 2).long()}, "at most max_batch, 2, got 3"),
    ],
)
def test_a_refused_call_leaves_the_cache_usable(changes, message):
    model, reference = decoder("gemma2")
    cache, input_ids = make_cache(model, 2, 8), prompt(length=5)["input_ids"]
    model(input_ids[:, :3], **{CACHE: cache})
    with pytest.raises((ValueError, IndexError, RuntimeError), match=message):
        model(**{"input_ids": input_ids[:, 3:]} | changes, **{CACHE: cache})
    logits = model(input_ids[:, 3:], **{CACHE: cache}).logits
    assert_close(logits.double(), reference(input_ids).logits[:, 3:], **FLOAT32)


def test_an_interrupted_step_is_undone():
    model, reference = decoder()
    cache, input_ids = make_cache(model, 2, 8), prompt()["input_ids"]
    model(input_ids[:, :3], **{CACHE: cache})

    def interrupt(*_):
        raise KeyboardInterrupt

    with (
        model.model.layers[1].register_forward_pre_hook(interrupt),
        pytest.raises(KeyboardInterrupt),
    ):
        model(input_ids[:, :2], **{CACHE: cache})
    logits = model(input_ids[:, 3:], **{CACHE: cache}).logits
    assert_close(logits.double(), reference(input_ids).logits[:, 3:], **FLOAT32)


def test_a_cache_is_refused_by_any_other_attention():
    model, other = decoder(attention_dropout=0.5)
    cache, inputs = make_cache(model, 2, 8), prompt()
    with pytest.raises(RuntimeError, match="a model that make_cache was called on"):
        other(**inputs, **{CACHE: cache})
    with pytest.raises(RuntimeError, match=r"store\.update"):
        cache.update(torch.ones(2, 1, 1, 8), torch.ones(2, 1, 1, 8), 0)
    with pytest.raises(ValueError, match=r"model\.eval\(\)"):
        model.train()(**inputs, **{CACHE: cache})
    for stranger, message in [
        (decoder("mistral")[0], "sliding window of None, as the cache has, got 4"),
        (tiny_model(), "a model of 2 layers"),
    ]:
        make_cache(stranger, 1, 1)
        with pytest.raises(ValueError, match=message):
            stranger(**inputs, **{CACHE: cache})
    assert cache.get_seq_length() == 0


def with_flex_attention():
    model = tiny_model()
    model.set_attn_implementation("flex_attention")
    return model


@pytest.mark.parametrize(
    ("make_model", "message"),
    [
        (lambda: tiny_model("bloom"), "BloomForCausalLM"),
        (lambda: tiny_model("gpt2", add_cross_attention=True), "add_cross_attention"),
        (lambda: tiny_model("gemma2", use_bidirectional_attention=True), "use_bidirectional"),
        (lambda: tiny_model(head_dim=520), "dim from 1 to 512"),
        (lambda: tiny_model().double(), "float64"),
        (with_flex_attention, "got flex_attention"),
    ],
)
def test_a_refused_model_is_unchanged(make_model, message):
    model = make_model()
    implementation = model.config._attn_implementation
    with pytest.raises((TypeError, ValueError), match=message):
        make_cache(model, 1, 8)
    assert model.config._attn_implementation == implementation
