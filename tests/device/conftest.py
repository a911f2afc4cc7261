"""These tests run in a process of their own, since registering the device changes all of torch."""

import os

import pytest
import torch

import gpuops.device  # noqa: F401

os.environ["GPUOPS_FALLBACK"] = "error"


@pytest.fixture
def captures(monkeypatch):
    """An entry for each decoding step that `generate` has captured."""
    from gpuops.hf._generation.replay import Step

    made, capture = [], Step.__init__
    monkeypatch.setattr(Step, "__init__", lambda *given: made.append(capture(*given)))
    return made


@pytest.fixture
def compiler(tmp_path_factory, monkeypatch):
    """Starts torch.compile afresh, without what earlier runs have left in its caches."""
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path_factory.getbasetemp() / "inductor"))
    torch.compiler.reset()
