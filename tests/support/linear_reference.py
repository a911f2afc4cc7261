"""linear_cross_entropy in float64, and the error that each dtype allows."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from loss_reference import reference
from placement import host


@dataclass
class Head:
    input: torch.Tensor
    weight: torch.Tensor
    bias: torch.Tensor
    target: torch.Tensor

    @property
    def tensors(self):
        return self.input, self.weight, self.bias


def head(rows, features, classes, dtype=torch.float32):
    """Small multiples of 1/4, whose logits every floating type holds exactly."""
    input = torch.randint(-2, 3, (*rows, features)) / 2
    weight = torch.randint(-2, 3, (classes, features)) / 4
    bias = torch.randint(-4, 5, (classes,)) / 4
    target = torch.randint(classes, rows)
    target.view(-1)[:-1][1::4] = -100
    return Head(input.to(dtype), weight.to(dtype), bias.to(dtype), target)


def chained(d_logits, x, w):
    flat = d_logits.reshape(-1, len(w))
    return d_logits @ w, flat.t() @ x.reshape(-1, w.shape[1]), flat.sum(0)


def linear_reference(problem, weight=None, **options):
    """The loss's own reference, the three gradients, and the size of their terms."""
    x, w, b = (t.double() for t in problem.tensors)
    expected = reference(F.linear(x, w, b), problem.target, weight, **options)

    return expected, chained(expected.gradient, x, w), chained(expected.magnitude, x.abs(), w.abs())


def assert_gradients(gradients, exact, terms, dtype):
    """dLogits is rounded to `dtype`, and then the gradient: at most twice, when it is scaled."""
    info = torch.finfo(dtype)
    for actual, expected, size in zip(gradients, exact, terms, strict=True):
        assert actual.shape == expected.shape
        allowed = info.eps * (size / 2 + expected.abs()) + 1e-5 * size + info.tiny * info.eps
        assert ((host(actual) - expected).abs() <= allowed).all()
