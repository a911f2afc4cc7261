"""Small inputs, on which a model's code shows what it computes."""

import copy
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor


@contextmanager
def sampling() -> Iterator[None]:
    with torch.no_grad(), torch.device("cpu"), torch.autocast("cpu", enabled=False):
        yield


def result_of(function: Any, *arguments: Any, **keywords: Any) -> Any:
    """None if the function does not take such arguments."""
    try:
        with torch.random.fork_rng(devices=[]):
            return function(*arguments, **keywords)
    except (RuntimeError, ValueError, TypeError, IndexError, AttributeError):
        return None


def twin_of(module: Any, **own: Any) -> Any:
    """In training, where any dropout shows."""
    twin = copy.copy(module)
    vars(twin).update(own, training=True)
    return twin


def sample(*shape: int) -> Tensor:
    """Varied values, which leave the random generator alone."""
    steps = torch.arange(torch.Size(shape).numel(), dtype=torch.float32)
    return (steps * 2.4).sin().view(shape) * 3


def agrees(result: Any, expected: Tensor, atol: float = 1e-6) -> bool:
    is_alike = isinstance(result, Tensor) and result.shape == expected.shape
    return is_alike and torch.allclose(result, expected, rtol=1e-5, atol=atol)
