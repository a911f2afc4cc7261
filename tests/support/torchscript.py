"""TorchScript's Python front end. A test that needs it cannot run on torch 2.16, which has none."""

import pytest
import torch


def front_end(name):
    def call(*args, **kwargs):
        if not hasattr(torch.jit, name):
            pytest.skip(f"torch {torch.__version__} has no torch.jit.{name}")
        return getattr(torch.jit, name)(*args, **kwargs)

    call.__name__ = name
    return call


script, trace, save, load = map(front_end, ["script", "trace", "save", "load"])
