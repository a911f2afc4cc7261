"""`generate` after hf.optimize, against the plain model on the CPU."""

import copy
import pickle
import threading

import peft
import pytest
import torch
from generation import assert_generates_alike, assert_same_cache, on_device, pair
from hf_models import CACHE, FAMILIES, FLOAT32, decoder, number_tokenizer, prompt
from placement import Counted
from torch.testing import assert_close

from gpuops.hf import make_cache, optimize, quantize
from gpuops.hf._generation import generate as generate_module
from gpuops.hf._generation import loan

pytestmark = pytest.mark.filterwarnings("error:optimize:UserWarning")


@pytest.mark.parametrize("family", FAMILIES)
def test_one_capture_serves_a_whole_call(family, captures):
    model, reference = pair(family)
    assert_generates_alike(model, reference, prompt())
    assert_generates_alike(model, reference, prompt(padding=(0, 0), length=12), max_new_tokens=9)
    assert_generates_alike(model, reference, prompt(padding=[0], length=3))
    assert len(captures) == 3


def test_a_replayed_step_runs_no_python_of_the_model_and_few_kernels(monkeypatch):
    model, inputs = pair()[0], on_device(prompt())
    calls, layer = [], type(model.model.layers[0])
    monkeypatch.setattr(
        layer, "__call__", lambda *a, **k: calls.append(0) or layer.forward(*a, **k)
    )
    dispatches = []
    for tokens in 3, 3, 13:
        calls.clear()
        with Counted() as counted:
            model.generate(**inputs, max_new_tokens=tokens)
        dispatches.append(counted["dispatches"])
    assert len(calls) == 2 * 2  # each layer, in the prompt and in the capture
    assert counted["pipelines"] == 0
    assert dispatches[2] - dispatches[1] <= 10 * (2 * 19 + 39)


class Collector:
    __module__ = "transformers.generation"  # the user's own streamers are never served late

    def __init__(self):
        self.tokens, self.ended = [], False

    def put(self, tokens):
        self.tokens.append(tokens.view(len(tokens), -1))

    def end(self):
        self.ended = True


@pytest.mark.parametrize("family", ["llama", "mistral"])
@pytest.mark.parametrize("last", [0, 3, 6])
@pytest.mark.parametrize("batch", [1, 2])
def test_the_end_of_a_text_is_found_late_but_leaves_no_trace(family, last, batch):
    model, reference = pair(family)
    inputs = {name: tensor[:batch] for name, tensor in prompt().items()}
    ends = reference.generate(**inputs, max_new_tokens=7)[:, 7 + last].tolist()
    options = {"eos_token_id": ends, "return_dict_in_generate": True, "output_scores": True}
    streamer, expected = Collector(), reference.generate(**inputs, max_new_tokens=7, **options)
    output = model.generate(**on_device(inputs), max_new_tokens=7, streamer=streamer, **options)
    assert_close(output.scores, expected.scores, check_device=False, **FLOAT32)
    assert torch.equal(output.sequences.cpu(), expected.sequences)
    assert torch.equal(torch.cat(streamer.tokens, 1), expected.sequences) and streamer.ended
    assert_same_cache(output[CACHE], expected[CACHE], inputs["attention_mask"])


def test_no_step_is_taken_past_the_models_last_position():
    (model, reference), inputs = pair("gpt2", n_positions=9), prompt(padding=[0])
    options = {"sequence_bias": [[[5], 100.0]], "min_new_tokens": 2, "eos_token_id": 5}
    expected = reference.generate(**inputs, max_new_tokens=50, **options)
    assert expected.size(1) == 10
    output = model.generate(**on_device(inputs), max_new_tokens=50, **options)
    assert torch.equal(output.cpu(), expected)


def test_sampling_stays_on_the_device_and_draws_as_it_would_without_replay():
    model, inputs = pair()[0], on_device(prompt())
    options = {"do_sample": True, "top_k": 20, "top_p": 0.9, "repetition_penalty": 1.2}
    outputs = []
    for seed, plain in (0, False), (0, True), (1, False):
        torch.manual_seed(seed)
        outputs.append(model.generate(**inputs, max_new_tokens=9, disable_compile=plain, **options))
    assert torch.equal(outputs[0], outputs[1]) and not torch.equal(outputs[0], outputs[2])


@pytest.mark.parametrize("family", ["llama", "gemma2"])
def test_a_batched_conversation_goes_on_in_the_cache_that_was_returned(family, captures):
    (model, reference), inputs = pair(family), prompt()
    output = model.generate(**on_device(inputs), max_new_tokens=4, return_dict_in_generate=True)
    model.generate(**on_device(prompt()), max_new_tokens=4)  # must use another cache
    reply, mask = prompt(padding=(2, 0), length=5), inputs["attention_mask"]
    longer = {
        "input_ids": torch.cat([output.sequences.cpu(), reply["input_ids"]], 1),
        "attention_mask": torch.cat([mask, mask.new_ones(2, 4), reply["attention_mask"]], 1),
    }
    options = {"max_new_tokens": 5, "return_dict_in_generate": True, "output_logits": True}
    expected, held = reference.generate(**longer, **options), output[CACHE]
    for cache in copy.deepcopy(held), pickle.loads(pickle.dumps(held)), held:
        captures.clear()
        found = model.generate(**on_device(longer), **options, **{CACHE: cache})
        assert torch.equal(found.sequences.cpu(), expected.sequences) and len(captures) == 1
        assert_close(found.logits, expected.logits, **FLOAT32, check_device=False)
        assert_same_cache(cache, expected[CACHE], longer["attention_mask"])


@pytest.mark.parametrize(
    ("family", "settings"), [("llama", {}), ("mistral", {"sliding_window": 258})]
)
def test_the_cache_grows_in_the_middle_of_a_text(family, settings, monkeypatch, captures):
    monkeypatch.setattr(loan, "FIRST_ROOM", 1)
    monkeypatch.setattr(generate_module, "TOKENS_AHEAD", 3)
    assert_generates_alike(*pair(family, **settings), prompt(length=253), max_new_tokens=10)
    assert len(captures) == 2


def test_int8_layers_and_an_int8_cache_replay_to_the_bits_of_their_eager_steps(captures):
    model = pair(change=lambda model: quantize(model, skip=()))[0]
    inputs, logits = on_device(prompt()), []
    for plain in False, True:
        options = {CACHE: make_cache(model, 2, 16, dtype=torch.int8), "disable_compile": plain}
        options |= {"max_new_tokens": 6, "return_dict_in_generate": True, "output_logits": True}
        logits.append(model.generate(**inputs, **options).logits)
    assert_close(*logits, rtol=0, atol=0)
    assert len(captures) == 1


@pytest.mark.parametrize("length", [12, 15, 16, 17])
@pytest.mark.parametrize("padding", [[0], [0, 3]])
def test_phi3_replaces_its_cache_past_its_original_length(length, padding):
    model, reference = pair("phi3", original_max_position_embeddings=16)
    inputs, options = prompt(padding=padding, length=length), {"max_new_tokens": 7}
    assert_generates_alike(model, reference, inputs)
    options["eos_token_id"] = reference.generate(**inputs, **options)[:, length + 3].tolist()
    expected = reference.generate(**inputs, **options, return_dict_in_generate=True)
    output = model.generate(**on_device(inputs), **options, return_dict_in_generate=True)
    assert torch.equal(output.sequences.cpu(), expected.sequences)
    assert_same_cache(output[CACHE], expected[CACHE], inputs["attention_mask"])


def test_stop_strings_are_replayed(captures):
    (model, reference), inputs, tokenizer = pair(), prompt(padding=[0]), number_tokenizer()
    third = reference.generate(**inputs, max_new_tokens=3)[0, -1]
    options = {"stop_strings": [tokenizer.decode(third)], "tokenizer": tokenizer}
    expected = reference.generate(**inputs, max_new_tokens=9, **options)
    output = model.generate(**on_device(inputs), max_new_tokens=9, **options)
    assert torch.equal(output.cpu(), expected) and len(captures) == 1 and expected.size(1) < 16


@pytest.mark.parametrize("family", ["llama", "qwen2"])
@pytest.mark.parametrize("kind", ["offloaded", "static", "dynamic"])
def test_transformers_other_caches_give_the_same_text(family, kind):
    own = {"cache_implementation": kind}
    assert_generates_alike(*pair(family), prompt(), own=own)
    assert_generates_alike(*pair(family), prompt(), own=own, num_beams=2)


def test_a_step_that_reads_the_host_is_not_replayed():
    rotation = {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 100.0}
    models = pair(rope_parameters=rotation, max_position_embeddings=9)
    with pytest.warns(UserWarning, match="not replayed.*Reading a value on the host"):
        assert_generates_alike(*models, prompt())


def test_autocast_and_inference_mode_do_not_leak_into_later_calls():
    models = pair()
    with torch.autocast("vulkan", torch.bfloat16):
        models[0].generate(**on_device(prompt()), max_new_tokens=3)
    with torch.inference_mode():
        assert_generates_alike(*models, prompt())
    assert_generates_alike(*models, prompt())


def test_beams_assistants_and_embedded_prompts():
    model, reference = pair()
    assert_generates_alike(model, reference, prompt(), num_beams=3)
    assert_generates_alike(model, reference, prompt(), prefill_chunk_size=3)
    embedded = {"inputs_embeds": torch.randn(2, 5, 16)}
    assert_generates_alike(model, reference, embedded)
    inputs = prompt(padding=[0])
    assisted = model.generate(
        **on_device(inputs), max_new_tokens=7, assistant_model=pair("qwen2")[0]
    )
    assert torch.equal(assisted.cpu(), reference.generate(**inputs, max_new_tokens=7))


def test_layers_that_peft_has_replicated_replay(captures):
    config = peft.LoraConfig(
        task_type="CAUSAL_LM", layer_replication=[(0, 2), (1, 2)], init_lora_weights=False
    )
    model, reference = pair(change=lambda model: peft.get_peft_model(model, config).eval())
    assert_generates_alike(model, reference, prompt())
    assert len(captures) == 1


def test_a_model_with_an_offloaded_layer_keeps_transformers_cache(tmp_path):
    reference = decoder("llama")[0]
    reference.save_pretrained(tmp_path)
    parts = "lm_head", "model.embed_tokens", "model.layers.0", "model.norm", "model.rotary_emb"
    places = dict.fromkeys(parts, "vulkan") | {"model.layers.1": "cpu"}
    model = optimize(type(reference).from_pretrained(tmp_path, device_map=places))
    with pytest.warns(UserWarning, match="slower cache.*offloaded layer 1"):
        assert_generates_alike(model, reference, prompt())


def test_threads_generate_with_one_model_at_once():
    (model, reference), prompts = pair(), [prompt() for _ in range(3)]
    model.generate(**on_device(prompts[0]), max_new_tokens=2)
    outputs = {}

    def generate(index):
        outputs[index] = model.generate(**on_device(prompts[index]), max_new_tokens=9).cpu()

    threads = [threading.Thread(target=generate, args=[index]) for index in range(3)]
    [thread.start() for thread in threads]
    [thread.join() for thread in threads]
    assert_close(outputs, {i: reference.generate(**prompts[i], max_new_tokens=9) for i in range(3)})


def test_a_generation_setting_in_the_models_config_is_still_refused():
    model = pair()[0]
    model.config.top_k = 3
    with pytest.raises(ValueError, match="top_k"):
        model.generate(**on_device(prompt()), max_new_tokens=1)
