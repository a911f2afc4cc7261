import re
from pathlib import Path

import torch.nn.functional as F
from placement import same_bits


def test_the_example_runs():
    readme = (Path(__file__).parents[1] / "README.md").read_text()
    names = {}
    exec(re.search(r"```python\n(.*?)```", readme, re.DOTALL)[1], names)
    head, hidden, labels = (names[name] for name in ("head", "hidden", "labels"))
    gradient, head.weight.grad = head.weight.grad, None
    F.cross_entropy(head(hidden).flatten(0, 1), labels.flatten()).backward()
    assert gradient.allclose(head.weight.grad, atol=1e-6)
    assert same_bits(names["cache"][:, :16].flatten(2), hidden)
