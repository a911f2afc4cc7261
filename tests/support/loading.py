"""What the tests of `hf.load` share."""

import pytest
import torch

from gpuops import hf

IDS = torch.arange(40, 88).view(2, 24)


def load(path, **options):
    return hf.load(path, dtype=torch.float32, **options)


@torch.no_grad()
def logits_of(model, ids=IDS):
    return model(ids.to(model.device)).logits.cpu()


def assert_refused(path, message, error=ValueError, **options):
    """Before anything is on the device."""
    torch.vulkan.reset_peak_memory_stats()
    before = torch.vulkan.memory_allocated()
    with pytest.raises(error, match=message):
        load(path, **options)
    assert torch.vulkan.max_memory_allocated() == before
