"""The replay of a prompt that has the shape of the one before it."""

import pytest
import torch
from generation import assert_generates_alike, on_device, pair
from hf_models import FAMILIES, VOCABULARY, prompt
from placement import same_bits

from gpuops.hf import quantize


def other_prompt(seed, **options):
    inputs = prompt(**options)
    return inputs | {"input_ids": (inputs["input_ids"] + seed) % (VOCABULARY - 3) + 3}


@pytest.fixture
def passes(monkeypatch):
    """The length of each input that a model's Python has seen."""
    lengths, forward = [], torch.nn.Embedding.__call__

    def noting(self, tokens, *args, **kwargs):
        if tokens.device.type == "vulkan" and tokens.size(-1) > 1:
            lengths.append(tokens.size(-1))
        return forward(self, tokens, *args, **kwargs)

    monkeypatch.setattr(torch.nn.Embedding, "__call__", noting)
    return lengths


@pytest.mark.filterwarnings("error:optimize:UserWarning")
@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("length", [7, 33])
def test_it_follows_new_tokens_and_padding(family, length):
    model, reference = pair(family)
    for seed, padding in enumerate([(0, 0), (0, 0), (0, 0), (2, 0), (1, 4), (0, 0)]):
        assert_generates_alike(model, reference, other_prompt(seed, padding=padding, length=length))


def test_only_the_third_of_a_shape_in_a_row_runs_no_python(passes):
    model, reference = pair()
    for seed, length in enumerate([7, 7, 7, 7, 9, 7, 9, 9, 9]):
        assert_generates_alike(model, reference, other_prompt(seed, length=length))
    assert passes == [7, 7, 9, 7, 9, 9]


@pytest.mark.parametrize("bits", [None, 8, 4])
@pytest.mark.parametrize("length", [5, 70])
def test_it_gives_the_bits_of_the_first_call(bits, length, passes):
    model = pair()[0].bfloat16()
    model = quantize(model, bits=bits) if bits else model
    inputs, runs = on_device(prompt(padding=(0, 0), length=length)), []
    for _ in range(3):
        runs.append([])
        model.generate(**inputs, max_new_tokens=3, logits_processor=[keeper(runs[-1])])
    assert len(passes) == 2
    assert all(same_bits(torch.stack(runs[0]), torch.stack(run)) for run in runs[1:])


def keeper(kept):
    return lambda _, scores: kept.append(scores.cpu()) or scores


@pytest.mark.parametrize(
    "change",
    [
        lambda model: model.model.norm.weight.data.mul_(2),
        lambda model: setattr(model.model.norm, "variance_epsilon", 0.5),
        lambda model: setattr(model.model.layers[0].mlp, "act_fn", torch.nn.Tanh()),
        lambda model: model.model.layers[0].register_forward_hook(lambda *call: call[-1] * 2),
    ],
)
@pytest.mark.filterwarnings("ignore:optimize:UserWarning")
def test_it_is_never_stale(change):
    models = pair()
    for seed in range(5):
        for model in models if seed == 3 else ():
            change(model)
        assert_generates_alike(*models, other_prompt(seed))


def test_a_mask_with_holes_is_not_replayed_with_an_earlier_one():
    model, reference = pair()
    for seed in range(5):
        inputs = other_prompt(seed)
        inputs["attention_mask"][0, 4] = seed != 3
        assert_generates_alike(model, reference, inputs)
