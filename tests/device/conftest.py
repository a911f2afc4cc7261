"""These tests run in a process of their own, since registering the device changes all of torch."""

import os

import pytest

import gpuops.device  # noqa: F401

os.environ["GPUOPS_FALLBACK"] = "error"


@pytest.fixture
def fallback(monkeypatch, recwarn):
    """Lets ops run on the CPU in one test."""
    monkeypatch.delenv("GPUOPS_FALLBACK")
