"""The fused loss on logits, in its two forms."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

import gpuops
from gpuops._selfcheck.case import BF16, F16, F32, FLOATS, Example, Op
from gpuops._selfcheck.comparison import EXP_NOISE, Comparison

RESHAPED = {"label_smoothing": 0.1, "softcap": 5.0, "logit_scale": 1.5, "return_stats": True}
OPTIONS: dict[str, dict[str, Any]] = {
    "none": {},
    "smoothing": {"label_smoothing": 0.1},
    "softcap": {"softcap": 5.0},
    "stats": {"return_stats": True},
    "reshaped": RESHAPED,
    "all": RESHAPED | {"z_loss": 1e-3},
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


def reshaped(logits: Tensor, softcap: float | None, logit_scale: float) -> Tensor:
    scaled = logits * logit_scale
    return scaled if softcap is None else softcap * torch.tanh(scaled / softcap)


def some_ignored(classes: int, rows: tuple[int, ...]) -> Tensor:
    target = torch.randint(classes, rows)
    target.view(-1)[:-1][1::5] = -100
    return target


def loss(
    single_pass: bool,
    shape: tuple[int, ...],
    dtype: torch.dtype = F32,
    options: str = "none",
    soft: bool = False,
    weighted: bool = False,
    upstream: float | None = None,
    sliced: bool = False,
    sharded: bool = False,
) -> Example:
    """Classes in dimension 1. With an `upstream` gradient, the logits come from another op."""
    given, classes, first = OPTIONS[options], shape[1], int(sliced)
    inputs = {"logits": (2 * torch.randn(shape[0], first + classes, *shape[2:])).to(dtype)}
    hard = some_ignored(classes, (shape[0], *shape[2:]))
    inputs["target"] = torch.randn(shape).softmax(1).to(dtype) if soft else hard
    inputs |= {"weight": torch.rand(classes) + 0.5} if weighted else {}
    op: Any = gpuops.fused_cross_entropy_ if single_pass else gpuops.fused_cross_entropy
    in_place = single_pass and upstream is None

    def call(logits: Tensor, target: Tensor, weight: Tensor | None = None) -> list[Tensor]:
        leaves = (
            [] if in_place else [t.detach().requires_grad_() for t in (logits, target)[: 1 + soft]]
        )
        x, labels = *leaves, *(logits, target)[len(leaves) :]
        x = x if upstream is None else gpuops.resident(x)[:, first:]
        with lone_rank(logits.device.type) if sharded else nullcontext() as group:
            found = op(x, labels, weight, class_dim=1, process_group=group, **given)
            total, stats = found if "return_stats" in given else (found, None)
            scaled = total if upstream is None else upstream * total
            gradients = [logits] if in_place else torch.autograd.grad(scaled, leaves)
        return [total, *gradients, *(() if stats is None else (stats.lse, stats.prediction))]

    def compare(total: Tensor, gradient: Tensor, *others: Tensor) -> list[Comparison]:
        leaf, valid = inputs["logits"][:, first:].double().requires_grad_(), soft | (hard >= 0)
        one_hot = F.one_hot(hard.clamp(min=0), classes).movedim(-1, 1) * valid[:, None]
        q = (inputs["target"] if soft else one_hot).double().requires_grad_()
        w = inputs.get("weight", torch.ones(classes)).double().view(-1, *[1] * (len(shape) - 2))
        scale, smoothing = given.get("logit_scale", 1), given.get("label_smoothing", 0)
        x = reshaped(leaf, given.get("softcap"), scale)
        shares = w * (q * (1 - smoothing) + smoothing / classes) * valid[:, None]
        lse, row_weights = x.logsumexp(1), (w * q).sum(1).detach()
        rows = given.get("z_loss", 0) * row_weights * lse**2 - (shares * x.log_softmax(1)).sum(1)
        divisor = rows.numel() if soft else row_weights.sum()
        exact = rows.sum() / divisor
        d_logits, d_target = torch.autograd.grad((upstream or 1) * exact, [leaf, q])
        # The gradient's terms may cancel, so their size bounds its error.
        noise = EXP_NOISE * scale * (x.softmax(1) * shares.sum(1, True) + shares) / divisor
        if single_pass and not in_place and (upstream != 1 or dtype == F16):
            # Backward rescales a gradient that was already rounded.
            noise += torch.finfo(dtype).eps / 2 * (d_logits.abs() + torch.finfo(dtype).tiny)
        found = [
            Comparison("the loss", total, exact, EXP_NOISE * exact),
            Comparison("the gradient", gradient[:, first:], d_logits, noise),
        ]
        if soft and not in_place:
            noise = EXP_NOISE * (d_target.abs() + x.softmax(1).max() / divisor)
            found.append(Comparison("the target's gradient", others[0], d_target, noise))
        if "return_stats" in given:
            found.append(Comparison("lse", others[-2], lse * valid, EXP_NOISE * lse.abs()))
            found.append(Comparison("the prediction", others[-1], leaf.argmax(1).where(valid, -1)))
        return found

    return Example(inputs, call, compare, ("logits",) if in_place else ())


SHORT, LONG, IMAGES, SOFT_ROWS = (40, 50), (6, 33001), (2, 21, 8, 12), (5, 9000)
soft = Op("fused_cross_entropy with probabilities", partial(loss, False, soft=True))
soft.add(dtype=BF16, shape=[IMAGES, SOFT_ROWS])
safe = Op("fused_cross_entropy", partial(loss, False))
safe.add(dtype=BF16, shape=(2, 300, 7), soft=[False, True], options="reshaped")
single = Op("fused_cross_entropy_", partial(loss, True))
single.add(dtype=FLOATS, shape=IMAGES)
single.add(shape=SOFT_ROWS, soft=True, options="reshaped")
for form in safe, single:
    add = partial(form.add, upstream=1.0)
    add(dtype=FLOATS, shape=[SHORT, LONG])
    add(dtype=BF16, shape=[(512, 4099), (9000, 7)])
    add(dtype=BF16, shape=LONG, options="all", weighted=True)
    add(dtype=BF16, shape=LONG, upstream=0.7, sliced=True)
    add(dtype=BF16, shape=LONG, sharded=[True] if torch.distributed.is_available() else [])
    add = partial(add, dtype=FLOATS, shape=[(4, 32000), (4, 128256)], model_size=True)
    add(options=["none", "smoothing", "softcap", "stats"])
    add(options="all", weighted=True)
    add = partial(form.add, shape=[(2, 12, 8), (2, 24, 7), (2, 9000)], model_size=True)
    add(soft=[False, True], options=["none", "smoothing", "reshaped"], weighted=[False, True])
