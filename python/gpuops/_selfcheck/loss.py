"""Cases of the two fused losses."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F

import gpuops
from gpuops._selfcheck.case import FLOATS, Case, Reference, cases
from gpuops._selfcheck.comparison import Comparison

NOISE = 2e-5  # Vulkan's exp2 may be off by 3 + 2|x| ULP
OPTIONS: dict[str, dict[str, Any]] = {
    "none": {},
    "smoothing": {"label_smoothing": 0.1},
    "softcap": {"softcap": 5.0},
    "stats": {"return_stats": True},
    "all": {
        "label_smoothing": 0.1,
        "softcap": 5.0,
        "logit_scale": 1.5,
        "z_loss": 1e-3,
        "return_stats": True,
    },
}


@contextmanager
def lone_rank(device: str) -> Iterator[Any]:
    """A process group of one, which opens no socket."""
    from torch.testing._internal.distributed.fake_pg import FakeStore

    # vulkan tensors are staged through the CPU's backend.
    backends = ",".join(f"{each}:fake" for each in sorted({"cpu", device}))
    torch.distributed.init_process_group(backends, store=FakeStore(), rank=0, world_size=1)
    try:
        yield torch.distributed.group.WORLD
    finally:
        torch.distributed.destroy_process_group()


def loss(
    op: str,
    device: str,
    dtype: torch.dtype,
    shape: tuple[int, int],
    options: str = "none",
    upstream: float = 1.0,
    sliced: bool = False,
    sharded: bool = False,
) -> Reference:
    rows, classes = shape
    given = OPTIONS[options]
    values = (2 * torch.randn(rows, sliced + classes)).to(dtype)
    target = torch.randint(classes, (rows,))
    weight = torch.rand(classes) + 0.5 if options == "all" else None
    logits = gpuops.resident(values.to(device).requires_grad_())[:, int(sliced) :]
    gradients: list[torch.Tensor] = []
    logits.register_hook(gradients.append)
    with lone_rank(device) if sharded else nullcontext() as group:
        results = getattr(gpuops, op)(
            logits,
            target.to(device),
            None if weight is None else weight.to(device),
            process_group=group,
            **given,
        )
        result, stats = results if "return_stats" in given else (results, None)
        (upstream * result).backward()

    def reference() -> list[Comparison]:
        leaf = values.detach()[:, int(sliced) :].double().requires_grad_()
        x = leaf * given.get("logit_scale", 1)
        if softcap := given.get("softcap"):
            x = softcap * torch.tanh(x / softcap)
        weights = (torch.ones(classes) if weight is None else weight).double()
        smoothing, lse = given.get("label_smoothing", 0.0), x.logsumexp(1)
        total = F.cross_entropy(x, target, weights, reduction="sum", label_smoothing=smoothing)
        total = total + given.get("z_loss", 0) * (weights[target] * lse**2).sum()
        exact = total / weights[target].sum()
        (gradient,) = torch.autograd.grad(upstream * exact, leaf)
        # The gradient's terms may cancel, so their size bounds its error.
        terms = x.softmax(1) + F.one_hot(target, classes) + smoothing / classes
        noise = NOISE * terms.detach() * weights.max() / weights[target].sum()
        if op.endswith("_") and (upstream != 1 or dtype == torch.float16):
            # Backward rescales a gradient that was already rounded.
            noise += torch.finfo(dtype).eps / 2 * (gradient.abs() + torch.finfo(dtype).tiny)
        comparisons = [
            Comparison("the loss", result, exact, NOISE * exact.detach()),
            Comparison("the gradient", gradients[0], gradient, noise),
        ]
        if stats is not None:
            comparisons += [
                Comparison("lse", stats.lse, lse, NOISE * lse.detach().abs()),
                Comparison("the prediction", stats.prediction, leaf.argmax(1)),
            ]
        return comparisons

    return reference


def general(
    device: str,
    dtype: torch.dtype,
    shape: tuple[int, ...],
    soft: bool,
    single_pass: bool = False,
    options: str = "none",
    weighted: bool = False,
) -> Reference:
    """Classes in dimension 1, with class numbers or `soft` probabilities for a target."""
    given = {name: value for name, value in OPTIONS[options].items() if name != "z_loss"}
    values, rows = (2 * torch.randn(shape)).to(dtype), (shape[0], *shape[2:])
    target = torch.randn(shape).softmax(1).to(dtype) if soft else torch.randint(shape[1], rows)
    logits, placed = values.to(device, copy=True), target.to(device, copy=True)
    op = gpuops.fused_cross_entropy_ if single_pass else gpuops.fused_cross_entropy
    leaves = [] if single_pass else [t.requires_grad_() for t in (logits, placed)[: 1 + soft]]
    weight = torch.rand(shape[1]) + 0.5 if weighted else None
    given |= {"weight": weight.to(device), "label_smoothing": 0.1} if weight is not None else {}
    results = op(logits, placed, class_dim=1, **given)
    result = results[0] if "return_stats" in given else results
    gradients = [logits] if single_pass else torch.autograd.grad(result, leaves)

    def reference() -> list[Comparison]:
        exact_leaves = [t.double().requires_grad_() for t in (values, target)[: 1 + soft]]
        x = exact_leaves[0] * given.get("logit_scale", 1)
        if softcap := given.get("softcap"):
            x = softcap * torch.tanh(x / softcap)
        smoothing = given.get("label_smoothing", 0.0)
        labels, weights = (
            exact_leaves[1] if soft else target,
            weight if weight is None else weight.double(),
        )
        exact = F.cross_entropy(x, labels, weights, label_smoothing=smoothing)
        expected = torch.autograd.grad(exact, exact_leaves)
        share = x.detach().softmax(1) * shape[1] / values.numel()
        return [
            Comparison("the loss", result, exact, NOISE * exact.detach()),
            *(
                Comparison(
                    f"gradient {i}",
                    found,
                    wanted,
                    NOISE * (2 * share + wanted.abs() + i * share.max()),
                )
                for i, (found, wanted) in enumerate(zip(gradients, expected, strict=False))
            ),
        ]

    return reference


def cases_of(op: str) -> list[Case]:
    of = partial(cases, op, partial(loss, op))
    short, long = (40, 50), (6, 33001)
    sharded = [True] if torch.distributed.is_available() else []
    return [
        *of(dtype=FLOATS, shape=[short, long]),
        *of(dtype=torch.bfloat16, shape=[(512, 4099), (9000, 7)]),
        *of(dtype=torch.bfloat16, shape=long, options="all"),
        *of(dtype=torch.bfloat16, shape=long, upstream=0.7, sliced=True),
        *of(dtype=torch.bfloat16, shape=long, sharded=sharded),
        *of(dtype=FLOATS, shape=[(4, 32000), (4, 128256)], options=list(OPTIONS), model_size=True),
    ]


generals = partial(cases, "fused_cross_entropy", general)
IMAGES, SOFT_ROWS = (2, 21, 8, 12), (5, 9000)
CASES = [
    *cases_of("fused_cross_entropy"),
    *cases_of("fused_cross_entropy_"),
    *generals(dtype=FLOATS, shape=IMAGES, soft=False, single_pass=True),
    *generals(dtype=torch.bfloat16, shape=[IMAGES, SOFT_ROWS], soft=True),
    *generals(dtype=torch.bfloat16, shape=(2, 300, 7), soft=[False, True], options="all"),
    *generals(dtype=torch.float32, shape=SOFT_ROWS, soft=True, single_pass=True, options="all"),
    *generals(
        dtype=torch.float32,
        shape=[(2, 12, 8), (2, 24, 7), (2, 9000)],
        soft=[False, True],
        single_pass=[False, True],
        options=["none", "all"],
        weighted=[False, True],
        model_size=True,
    ),
]
