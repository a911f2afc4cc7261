"""`generate` leaves what the stock one leaves: its kind of cache, the config, and no memory."""

import functools
import gc
import weakref

import pytest
import torch
import transformers
from generation import Logits, assert_generates_alike, assert_same_cache, on_device, pair
from hf_models import CACHE, FLOAT32, prompt
from torch.testing import assert_close

from gpuops.hf import make_cache

pytestmark = pytest.mark.filterwarnings("error:optimize:UserWarning")


@pytest.mark.parametrize("family", ["llama", "qwen2"])
@pytest.mark.parametrize("padding", [[0], [0, 2]])
def test_an_edit_of_the_returned_cache_counts(family, padding):
    (model, reference), inputs, results = pair(family), prompt(padding=padding), []
    options = {"max_new_tokens": 4, "return_dict_in_generate": True, "output_logits": True}
    for each, given in (model, on_device(inputs)), (reference, inputs):
        first = each.generate(**given, **options)
        for _, values, _ in first[CACHE]:
            values.zero_()
        mask = torch.nn.functional.pad(given["attention_mask"], (0, 4), value=1)
        longer = {"input_ids": first.sequences, "attention_mask": mask, CACHE: first[CACHE]}
        results.append(each.generate(**longer, **options))
        assert results[-1][CACHE] is first[CACHE]
    assert_close(results[0].logits, results[1].logits, check_device=False, **FLOAT32)
    assert_same_cache(results[0][CACHE], results[1][CACHE], inputs["attention_mask"])


def test_a_cache_from_make_cache_can_be_iterated():
    (model, reference), inputs = pair(), prompt(padding=[0])
    cache = make_cache(model, 1, 16)
    model.generate(**on_device(inputs), max_new_tokens=3, **{CACHE: cache})
    expected = reference.generate(**inputs, max_new_tokens=3, return_dict_in_generate=True)
    assert_same_cache(transformers.DynamicCache(cache), expected[CACHE], inputs["attention_mask"])


@pytest.mark.parametrize("attention", ["eager", "sdpa"])
def test_the_config_stays_as_it_was_even_after_an_interrupt(attention):
    model, names = pair()[0], []
    model.set_attn_implementation(attention)
    config, before = model.config, model.config.to_dict()

    def interrupt():
        names.append(config._attn_implementation)
        raise KeyboardInterrupt

    model.generate(**on_device(prompt()), max_new_tokens=3)
    with pytest.raises(KeyboardInterrupt):
        model.generate(
            **on_device(prompt()), max_new_tokens=5, logits_processor=[Logits(interrupt)]
        )
    assert model.config is config and config.to_dict() == before
    assert [*names, config._attn_implementation] == [attention] * 2
    if attention == "eager":
        config.output_attentions = True
        assert len(model(**on_device(prompt())).attentions) == 2


@pytest.mark.parametrize("tie", ["none", "partial", "bound forward"])
def test_the_model_is_freed(tie):
    model = pair()[0]
    if tie == "partial":
        model.generate = functools.partial(model.generate, do_sample=False)
    elif tie == "bound forward":
        model.forward = model.forward
    model.generate(**on_device(prompt()), max_new_tokens=3)
    alive = weakref.ref(model)
    del model
    gc.collect()
    assert alive() is None


@pytest.mark.parametrize("padding", [[0], [0, 2]])
def test_no_memory_outlives_a_call_and_more_calls_reserve_no_more(padding):
    models, inputs = pair(), prompt(padding=padding)
    gc.collect()
    before, reserved = torch.vulkan.memory_allocated(), []
    gc.disable()
    try:
        for _ in range(4):
            assert_generates_alike(*models, inputs, max_new_tokens=3)
            models[0].generate(**on_device(inputs), max_new_tokens=3)
            assert torch.vulkan.memory_allocated() == before
            reserved.append(torch.vulkan.memory_reserved())
    finally:
        gc.enable()
    assert reserved[1] == reserved[-1]
