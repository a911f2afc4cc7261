"""Drawn programs with views, mutation and mixed types, compiled, against eager mode on the CPU.

Their numbers are small integers, so every result is exact in any order.
"""

import os
import random
import re

import pytest
import torch
import torch.nn.functional as F
from same_as_cpu import assert_same, copy_on, small_integers

pytestmark = pytest.mark.usefixtures("compiler")

DTYPES = [torch.float32, torch.bfloat16, torch.float16, torch.int64, torch.int32, torch.int8]
SIDES = [1, 2, 3, 4, 8, 12, 16, 40]
# Each is about two tensors a and b, one of a's dimensions d, a small number n and a dtype t.
STEPS = """
    a + b | a - b * n | (a * b).clamp(-9, 9) | torch.maximum(a, b) | torch.where(a > b, a, n)
    a.abs() % 3 | a // (b.abs() + 1) | (a < b).to(t) | a.to(t) | -a | a.relu() | a.clone()
    a.transpose(d, -1) | a.flip(d) | a.unsqueeze(d) | a.flatten() | a.select(d, -1)
    a.narrow(d, a.shape[d] // 2, a.shape[d] - a.shape[d] // 2) | a[..., ::2] | a.roll(n, d)
    a.unsqueeze(0).expand(2, *a.shape) * 1 | a.unfold(d, 2, 1) * 1 | a.tril(n - 2) | a.diagonal()
    torch.cat([a, b], d) | torch.stack([a, a + 1], d) | F.pad(a, (n, 1), value=2)
    a.repeat(1, 1, 2) | a - a.amin(d, keepdim=True) | a.select(d, 0).neg_()
    a.float().sum(d).clamp(-9, 9) | a.amax(d, keepdim=True) | a.argmin(d) % 9
    (a > 0).sum(d) % 7 | (a > 0).any(d).to(t) | a.long().cumsum(d) % 5 | a.sort(d).values
    a.gather(d, b.long().abs() % a.shape[d]) | a[b.long().flatten()[:5] % len(a)]
    a.index_put((b.long().flatten()[:1] % len(a),), a.new_ones(()))
    a.add_(n) | a.clamp_(-2, 3) | a.copy_(b.clone()) | a.masked_fill_(b > 0, n)
    a.sub_(a.amax(d, keepdim=True)) | a.expand(2, *a.shape).flatten(0, 1) * 1 | a.tile(n)
    a.unflatten(d, (2, -1)) | a.mT.reshape(a.shape) * 1 | a.reshape(-1, 4) * 1 | a.flatten().flip(0)
    a.repeat_interleave(n, d) | a.narrow(d, 1, 1).fill_(n) | a.chunk(2, d)[-1]
    a.slice_scatter(a.narrow(d, 0, 1) * 0, d, -1) | a.max(d).indices % 7 | a.diagonal().zero_()
    (a > 0).sum().view(1) % 9
"""
STEPS = [step.strip() for line in STEPS.strip().splitlines() for step in line.split("|")]


def draw_program(chooser):
    """Its source, and its inputs. A step is kept if the CPU takes it and its numbers are small."""
    shape = chooser.choices(SIDES, k=chooser.randint(2, 3))
    inputs = []
    for _ in range(3):
        own = [chooser.choice([side, side, side, 1]) for side in shape]
        inputs.append(small_integers(*own, dtype=chooser.choice(DTYPES)))
        if chooser.random() < 0.3:
            inputs[-1] = F.pad(inputs[-1].mT, (1, 0))[..., 1:].mT
    lines = []

    def make(lines):
        count = len(inputs) + len(lines)
        results = ", ".join(f"v{i}" for i in range(count) if i % 3 == 0 or i == count - 1)
        source = "\n    ".join(["def program(v0, v1, v2):", *lines, f"return [{results}]"])
        names = {"torch": torch, "F": F}
        exec(source, names)
        return source, names["program"]

    while len(lines) < 14:
        count = len(inputs) + len(lines)
        given = {
            "a": f"v{max(chooser.randrange(count), chooser.randrange(count))}",
            "b": f"v{chooser.randrange(count)}",
            "d": str(chooser.randint(-2, 1)),
            "n": str(chooser.randint(1, 4)),
            "t": str(chooser.choice(DTYPES)),
        }
        step = re.sub(
            r"\b[abdnt]\b", lambda name, given=given: given[name[0]], chooser.choice(STEPS)
        )
        longer = [*lines, f"v{count} = {step}"]
        try:
            made = make(longer)[1](*(copy_on("cpu", each) for each in inputs))[-1]
        except (RuntimeError, IndexError, TypeError):
            continue
        if made.dim() > 0 and 0 < made.numel() < 10**5 and made.double().abs().max() <= 11:
            lines = longer
    return *make(lines), inputs


@pytest.mark.parametrize("seed", range(int(os.environ.get("TEST_PROGRAMS", 12))))
def test_a_drawn_program_gives_the_same_results_and_changes_the_same_inputs(seed):
    torch.manual_seed(seed)
    source, program, inputs = draw_program(random.Random(seed))
    print(source)
    compiled = torch.compile(program, fullgraph=True, dynamic=seed % 3 == 0)
    assert_same(lambda *given: (program if given[0].is_cpu else compiled)(*given), *inputs)
