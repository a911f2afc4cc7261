"""`generate` computes what the model's forward would, whatever has been done to either."""

import contextlib
import itertools

import peft
import pytest
import torch
import torch.nn.functional as F
import transformers
from generation import Logits, assert_generates_alike, on_device, pair, with_adapters
from hf_models import CACHE, FLOAT32, prompt
from torch.testing import assert_close
from transformers.activations import SiLUActivation
from transformers.masking_utils import ALL_MASK_ATTENTION_FUNCTIONS
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS
from transformers.models.cohere import modeling_cohere
from transformers.models.gemma import modeling_gemma
from transformers.models.llama import modeling_llama as llama

from gpuops.hf import make_cache

must_replay = pytest.mark.filterwarnings("error:optimize:UserWarning")
may_not_replay = pytest.mark.filterwarnings("ignore:optimize. decoding is not replayed")


def first_mlp(model):
    return model.get_base_model().model.layers[0].mlp


def replace_data(model):
    weight = first_mlp(model).up_proj.weight
    weight.data = weight.data * 2


def replace_parameter(model):
    layer = first_mlp(model).up_proj.base_layer
    layer.weight = torch.nn.Parameter(-layer.weight)


CHANGES = {
    "values": lambda model: first_mlp(model).up_proj.weight.data.mul_(2),
    "data": replace_data,
    "parameter": replace_parameter,
    "module": lambda model: setattr(first_mlp(model), "act_fn", torch.nn.Tanh()),
    "attribute": lambda model: setattr(model.get_base_model().model.norm, "variance_epsilon", 2.0),
    "adapter": lambda model: model.set_adapter("second"),
    "no adapter": lambda model: model.disable_adapter_layers(),
    "scale": lambda model: first_mlp(model).up_proj.set_scale("default", 0.1),
    "merge": lambda model: model.merge_adapter(),
}


@must_replay
@pytest.mark.parametrize("change", CHANGES.values(), ids=CHANGES)
def test_a_change_takes_effect_between_calls_and_within_one(change):
    models = pair(change=with_adapters)
    assert_generates_alike(*models, prompt(), max_new_tokens=3)
    for model in models:
        change(model)
    assert_generates_alike(*models, prompt(), max_new_tokens=3)
    assert_generates_alike(*pair(change=with_adapters), prompt(), change)


@must_replay
def test_a_new_hook_takes_effect_and_replay_returns_once_it_is_gone(captures):
    models, hooks = pair(), []

    def hook(model):
        hooks.append(model.model.norm.register_forward_hook(lambda *call: -call[-1]))

    with pytest.warns(UserWarning, match="not replayed.*LlamaRMSNorm has a forward hook"):
        assert_generates_alike(*models, prompt(), hook)
    for handle in hooks:
        handle.remove()
    assert_generates_alike(*models, prompt())
    assert len(captures) == 2


def scaled(function):
    return lambda *args, **kwargs: function(*args, **kwargs) * 3


def with_sharper_queries(attend):
    return lambda module, query, *args, **kwargs: attend(module, query * 8, *args, **kwargs)


def with_doubled_input(forward):
    return lambda self, hidden_states, **kwargs: forward(self, hidden_states * 2, **kwargs)


def blind_to_the_last_but_one(make_mask):
    def make(**arguments):
        mask = make_mask(**arguments | {"allow_is_causal_skip": False}).clone()
        mask[..., -1, -2] = False
        return mask

    return make


# The model's attention, where the function lies, and what makes the new one from the old.
PATCHES = {
    "eager attention": ("eager", llama, "eager_attention_forward", with_sharper_queries),
    "repeat_kv": ("eager", llama, "repeat_kv", scaled),
    "sdpa": ("sdpa", ALL_ATTENTION_FUNCTIONS._global_mapping, "sdpa", with_sharper_queries),
    "mask": (
        "sdpa",
        ALL_MASK_ATTENTION_FUNCTIONS._global_mapping,
        "sdpa",
        blind_to_the_last_but_one,
    ),
    "torch's sdpa": ("sdpa", F, "scaled_dot_product_attention", scaled),
    "attention": ("sdpa", llama.LlamaAttention, "forward", with_doubled_input),
    "mlp": ("sdpa", llama.LlamaMLP, "forward", scaled),
    "norm": ("sdpa", llama.LlamaRMSNorm, "forward", scaled),
    "activation": ("sdpa", SiLUActivation, "forward", scaled),
    "silu": ("sdpa", F, "silu", scaled),
    "linear": ("sdpa", torch.nn.Linear, "forward", lambda old: lambda *a: old(*a) * 1.1),
    "rotate_half": ("sdpa", llama, "rotate_half", scaled),
    "cohere's rotate_half": ("sdpa", llama, "rotate_half", lambda _: modeling_cohere.rotate_half),
    "rotation": ("sdpa", llama, "apply_rotary_pos_emb", lambda _: lambda q, k, *a: (q, k)),
}


def patch(monkeypatch, place, name, replace):
    if isinstance(place, dict):
        monkeypatch.setitem(place, name, replace(place[name]))
    else:
        monkeypatch.setattr(place, name, replace(getattr(place, name)))


@may_not_replay
@pytest.mark.parametrize("case", PATCHES.values(), ids=PATCHES)
@pytest.mark.parametrize("moment", ["before optimize", "between calls", "within a call"])
def test_a_patch_takes_effect_and_ends_with_its_removal(monkeypatch, captures, case, moment):
    attention, *change = case
    inputs = prompt(padding=(0, 0))
    if moment == "before optimize":
        patch(monkeypatch, *change)
    model, reference = pair()
    for each in model, reference:
        each.set_attn_implementation(attention)
    with monkeypatch.context() as patches:
        if moment == "within a call":
            found = []
            for each, given in (model, on_device(inputs)), (reference, inputs):
                logits = Logits(lambda: patch(patches, *change))
                each.generate(**given, max_new_tokens=6, logits_processor=[logits])
                found.append(logits.seen)
                patches.undo()
            assert_close(*found, **FLOAT32)
        else:
            if moment == "between calls":
                assert_generates_alike(model, reference, inputs, max_new_tokens=3)
                patch(patches, *change)
            assert_generates_alike(model, reference, inputs, max_new_tokens=4)
            own = {CACHE: make_cache(model, 2, 16)}
            assert_generates_alike(model, reference, inputs, own=own, max_new_tokens=4)
    if moment != "before optimize":
        captures.clear()
        assert_generates_alike(model, reference, inputs, max_new_tokens=3)
        assert len(captures) == 1


@may_not_replay
def test_a_patch_of_a_method_that_the_forward_calls_takes_effect(monkeypatch):
    models = pair("gemma")
    for model in models:
        model.model.norm._norm = torch.tanh
    assert_generates_alike(*models, prompt(), max_new_tokens=3)
    patch(monkeypatch, modeling_gemma.GemmaRMSNorm, "_norm", scaled)
    assert_generates_alike(*models, prompt(), max_new_tokens=3)


@pytest.mark.parametrize("name", ["rotate_half", "forward"])
def test_a_patch_that_counts_its_calls_runs_in_every_step(monkeypatch, name):
    (model, reference), inputs, texts = pair(), prompt(), []
    place = llama if name == "rotate_half" else llama.LlamaMLP
    stock = getattr(place, name)
    with pytest.warns(UserWarning, match=f"not replayed.*has a {name} that gpuops does not know"):
        for each, given in (model, on_device(inputs)), (reference, inputs):
            calls = itertools.count()
            monkeypatch.setattr(place, name, lambda *a, c=calls: stock(*a) * (next(c) % 5))
            texts.append((each.generate(**given, max_new_tokens=7).tolist(), next(calls)))
    assert texts[0] == texts[1]


class Products(torch.overrides.TorchFunctionMode):
    count = 0

    def __torch_function__(self, function, types, args=(), kwargs=None):
        self.count += function is F.linear
        return function(*args, **kwargs or {})


def test_a_mode_sees_every_step():
    model, inputs, counts = pair()[0], on_device(prompt(padding=[0])), []
    for plain in True, False:
        expected = contextlib.nullcontext() if plain else pytest.warns(UserWarning, match="mode")
        with expected, Products() as products:
            model.generate(**inputs, max_new_tokens=5, disable_compile=plain)
        counts.append(products.count)
    assert counts[0] == counts[1] > 0


@must_replay
def test_what_dora_caches_has_been_computed(fallback):
    model, reference = pair(change=lambda model: with_adapters(model, use_dora=True))
    inputs = prompt()
    for _ in range(2):
        assert_generates_alike(model, reference, inputs)
        with peft.helpers.DoraCaching():
            assert_generates_alike(model, reference, inputs)
            found, expected = model(**on_device(inputs)).logits.cpu(), reference(**inputs).logits
            assert_close(found[0], expected[0], **FLOAT32)


@must_replay
def test_the_users_code_sees_the_users_cache_as_it_is():
    (model, reference), inputs, texts = pair(), prompt(padding=[0]), []
    for each, given in (model, on_device(inputs)), (reference, inputs):
        cache = transformers.DynamicCache(config=each.config)
        logits = Logits(lambda cache=cache: cache.layers[0].values.zero_())
        each.generate(**given, max_new_tokens=6, logits_processor=[logits], **{CACHE: cache})
        texts.append(logits.seen)
    assert_close(*texts, **FLOAT32)
