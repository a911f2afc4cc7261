"""The sampling op, against transformers' processors and `multinomial`."""

import pytest
import torch
import transformers as tf
from generation import on_device, pair
from placement import FLOATS, Counted

import gpuops

sample = torch.ops.gpuops._sample
NEUTRAL = {"penalty": 1.0, "temperature": 1.0, "top_k": 2**31, "top_p": 1.0, "min_p": 0.0}
KINDS = [
    tf.RepetitionPenaltyLogitsProcessor,
    tf.TemperatureLogitsWarper,
    tf.TopKLogitsWarper,
    tf.TopPLogitsWarper,
    tf.MinPLogitsWarper,
]
SETTINGS = [
    {},
    {"temperature": 0.3},
    {"top_k": 1},
    {"top_k": 7},
    {"top_k": 200, "penalty": 1.7},
    {"top_p": 0.0},
    {"top_p": 0.6},
    {"top_p": 0.999, "temperature": 2.0},
    {"min_p": 0.1},
    {"min_p": 1.0},
    {"top_p": 0.9, "min_p": 0.2},
    {"penalty": 0.6, "temperature": 0.7, "top_k": 20, "top_p": 0.8, "min_p": 0.02},
]


def probabilities(logits, history, settings):
    scores = logits.double()
    for kind, name in zip(KINDS, NEUTRAL, strict=True):
        if name in settings:
            scores = kind(settings[name])(history, scores)
    return scores.softmax(1)


@pytest.mark.parametrize("settings", SETTINGS, ids=str)
@pytest.mark.parametrize(("dtype", "tokens"), [*zip(FLOATS, (5, 1001, 4100), strict=True)])
def test_it_draws_what_multinomial_does_from_transformers_probabilities(settings, dtype, tokens):
    logits, history = (2 * torch.randn(140, tokens)).to(dtype), torch.randint(tokens, (140, 50))
    logits[:, 1::4] = -torch.inf
    seen = torch.zeros(140, tokens, dtype=torch.bool).scatter_(1, history, True)
    own_seen = seen.to("vulkan")
    torch.manual_seed(3)
    drawn = sample(logits.to("vulkan"), own_seen, *(NEUTRAL | settings).values()).cpu()
    # Which of the tokens that tie at top-p's edge stay is up to the sort, so here it is stable.
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(torch, "sort", lambda x, descending: x.sort(stable=True))
        exact = probabilities(logits, history, settings)
    torch.manual_seed(3)
    assert drawn.equal(exact.to("vulkan", torch.float32).multinomial(1).cpu()[:, 0])
    assert own_seen.cpu().equal(seen.scatter_(1, drawn[:, None], True))


def test_the_frequencies_are_the_probabilities_even_among_ties():
    logits = torch.tensor([1.0, 3, 1, 0, 1, 2, 1, -1]).expand(6000, 8)
    drawn = sample(logits.to("vulkan"), None, 1.0, 1.0, 7, 0.8, 0.0).cpu()
    expected = (
        6000
        * torch.tensor([0, 3, 0, 0, 1, 2, 1, 0.0]).exp()
        * torch.tensor([0, 1, 0, 0, 1, 1, 1, 0])
    )
    expected *= 6000 / expected.sum()
    assert ((drawn.bincount(minlength=8) - expected).abs() <= 4 * expected.sqrt()).all()


def test_the_largest_vocabulary():
    logits = torch.zeros(2, 393216)
    logits[0, -1] = logits[1, 200000] = 14
    assert sample(logits.to("vulkan"), None, 1.0, 1.0, 2**31, 0.7, 0.0).tolist() == [393215, 200000]


@pytest.mark.parametrize("row", [[0, torch.nan], [torch.inf, 0], [-torch.inf, -torch.inf]])
def test_a_row_with_no_distribution_is_an_error(row):
    logits = torch.tensor([[0.0, 1.0], row], device="vulkan")
    with pytest.raises((IndexError, RuntimeError), match="no token can be drawn"):
        sample(logits, None, 1.0, 1.0, 1, 0.5, 0.0).cpu()


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"top_k": 0, "top_p": 0.7, "repetition_penalty": 3.0},
        {"temperature": 0.05, "min_p": 0.3, "repetition_penalty": 1.2, "min_new_tokens": 5},
        {"typical_p": 0.5, "eos_token_id": [*range(20)]},
        {"top_k": 5, "eos_token_id": [*range(10)], "renormalize_logits": True},
    ],
    ids=str,
)
def test_generate_draws_the_tokens_of_the_stock_loop(options):
    model, _ = pair()
    inputs = on_device({"input_ids": torch.randint(3, 50, (3, 6))})
    options = options | {"do_sample": True, "max_new_tokens": 24, "return_dict_in_generate": True}
    texts = []
    for shows_scores in (True, False, False):
        torch.manual_seed(1)
        with gpuops.profile() as profile:
            texts.append(model.generate(**inputs, **options, output_scores=shows_scores).sequences)
        assert ("sampling_draw" in {each.name for each in profile.kernels}) != shows_scores
    assert texts[0].equal(texts[1]) and texts[0].equal(texts[2])


def test_sampling_adds_at_most_two_dispatches_to_a_greedy_token():
    def dispatches(new, **options):
        with Counted() as counted:
            model.generate(prompt, max_new_tokens=new, eos_token_id=10**4, **options)
        return counted["dispatches"]

    (model, _), prompt = pair(), torch.ones(1, 5, dtype=torch.int64, device="vulkan")
    options = {"do_sample": True, "top_p": 0.9, "min_p": 0.1, "repetition_penalty": 1.1}
    dispatches(3, **options)
    greedy = dispatches(4) - dispatches(3)
    assert dispatches(4, **options) - dispatches(3, **options) <= greedy + 2


def test_a_setting_that_changes_between_steps_is_followed():
    class Cooling(tf.StoppingCriteria):
        def __call__(self, input_ids, scores):
            warper.top_k = 1 if input_ids.size(1) >= 9 else 50
            return torch.zeros(len(input_ids), dtype=torch.bool, device=input_ids.device)

    (model, _), warper = pair(), tf.TopKLogitsWarper(50)
    options = {"logits_processor": [warper], "stopping_criteria": [Cooling()], "top_k": 0}
    prompt = torch.ones(1, 5, dtype=torch.int64, device="vulkan")
    text = model.generate(prompt, do_sample=True, max_length=16, eos_token_id=10**4, **options)
    assert text.equal(model.generate(text[:, :9], max_length=16, eos_token_id=10**4))
