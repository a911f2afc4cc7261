"""These tests run in a process of their own, since registering the device changes all of torch."""

import os

import pytest

import gpuops.device  # noqa: F401

os.environ["GPUOPS_FALLBACK"] = "error"


@pytest.fixture
def captures(monkeypatch):
    """An entry for each decoding step that `generate` has captured."""
    from gpuops.hf._generation.replay import Step

    made, capture = [], Step.__init__
    monkeypatch.setattr(Step, "__init__", lambda *given: made.append(capture(*given)))
    return made
