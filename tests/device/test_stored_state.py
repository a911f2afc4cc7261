"""Files that a release wrote while the device was in use."""

import pytest
import torch
from hf_models import CACHE
from model_fixtures import OPTIMIZED, PROMPT, draws
from paths import FIXTURES
from torch.testing import assert_close

import gpuops


@pytest.mark.parametrize("family", OPTIMIZED)
def test_a_pickled_optimized_model_goes_on_from_its_cache(family):
    stored = torch.load(FIXTURES / f"optimized_{family}.pt", weights_only=False)
    model, text = stored["model"], stored["text"].to("vulkan")
    # A newer transformers expects attributes that its own older pickles lack.
    fresh = type(model)(type(model.config).from_dict(model.config.to_dict()))
    for old, new in [
        *zip(model.modules(), fresh.modules(), strict=True),
        (model.config, fresh.config),
        (model.generation_config, fresh.generation_config),
    ]:
        vars(old).update(vars(new) | vars(old))
    with gpuops.profile() as profile:
        assert torch.equal(model.generate(PROMPT.to("vulkan"), max_new_tokens=8), text)
    assert any(kernel.name.startswith("attention") for kernel in profile.kernels)
    resumed = model.generate(text[:, :8], max_new_tokens=5, **{CACHE: stored["cache"]})
    assert torch.equal(resumed, text)
    assert model(text, labels=text).logits is None


def test_a_stored_random_state_gives_the_same_draws():
    stored = torch.load(FIXTURES / "device_random_state.pt")
    torch.vulkan.set_rng_state(stored["state"])
    assert_close(draws(), stored["draws"], rtol=1e-4, atol=1e-5)
