"""The fused cross-entropy as a module."""

from typing import TYPE_CHECKING, Any, Final

import torch
from torch import Tensor

from gpuops._native import ops
from gpuops.ops.loss import CrossEntropyStats, group_arguments, has_two_readings

if TYPE_CHECKING:
    from torch.distributed import ProcessGroup

# The attributes that go to the op under their own names.
OPTIONS = (
    "ignore_index",
    "reduction",
    "label_smoothing",
    "z_loss",
    "softcap",
    "logit_scale",
    "normalizer",
    "group",
    "rank",
    "ranks",
    "class_dim",
)


class CrossEntropyLoss(torch.nn.Module):
    """`fused_cross_entropy` as a module, or with `inplace`, `fused_cross_entropy_`.

    Classes are the last dimension of the logits. `class_dim=1` reads them as
    `torch.nn.CrossEntropyLoss` does. Shapes that fit both readings need a `class_dim`.
    """

    weight: Tensor | None
    normalizer: Tensor | None
    softcap: float | None
    class_dim: int | None
    # Constants, so that TorchScript compiles one branch and gives forward one return type.
    return_stats: Final[bool]
    inplace: Final[bool]

    def __init__(
        self,
        weight: Tensor | None = None,
        *,
        ignore_index: int = -100,
        reduction: str = "mean",
        label_smoothing: float = 0.0,
        z_loss: float = 0.0,
        softcap: float | None = None,
        logit_scale: float = 1.0,
        normalizer: Tensor | float | None = None,
        return_stats: bool = False,
        process_group: "ProcessGroup | None" = None,
        inplace: bool = False,
        class_dim: int | None = None,
    ) -> None:
        super().__init__()
        self.register_buffer("weight", weight)
        # Not a buffer: `.half()` would round a token count.
        self.normalizer = (
            normalizer
            if normalizer is None or isinstance(normalizer, Tensor)
            else torch.tensor(normalizer, dtype=torch.float32, device="cpu")
        )
        self.ignore_index = ignore_index
        self.reduction = reduction
        self.label_smoothing = float(label_smoothing)
        self.z_loss = float(z_loss)
        self.softcap = None if softcap is None else float(softcap)
        self.logit_scale = float(logit_scale)
        self.return_stats = return_stats
        self.inplace = inplace
        self.class_dim = class_dim
        group = {} if process_group is None else group_arguments(process_group)
        self.group: str = str(group.get("group", ""))
        self.rank: int = group.get("rank", 0)
        self.ranks: int = group.get("ranks", 1)

    # TorchScript infers the return type, which depends on `return_stats`.
    def forward(self, logits: Tensor, target: Tensor):  # noqa: ANN202
        if self.class_dim is None and has_two_readings(logits, target):
            raise ValueError(
                "CrossEntropyLoss: these shapes fit classes in the last dimension of the logits, "
                "and in dimension 1, where torch has them; pass class_dim=-1 or class_dim=1"
            )
        if not torch.jit.is_scripting():
            loss, lse, prediction = self._call_overload(logits, target)
        elif self.inplace:
            loss, lse, prediction = torch.ops.gpuops._fused_cross_entropy_stats_(
                logits,
                target,
                self.weight,
                ignore_index=self.ignore_index,
                reduction=self.reduction,
                label_smoothing=self.label_smoothing,
                z_loss=self.z_loss,
                softcap=self.softcap,
                logit_scale=self.logit_scale,
                normalizer=self.normalizer,
                stats=self.return_stats,
                group=self.group,
                rank=self.rank,
                ranks=self.ranks,
                class_dim=self.class_dim,
            )
        else:
            loss, lse, prediction = torch.ops.gpuops._fused_cross_entropy_stats(
                logits,
                target,
                self.weight,
                ignore_index=self.ignore_index,
                reduction=self.reduction,
                label_smoothing=self.label_smoothing,
                z_loss=self.z_loss,
                softcap=self.softcap,
                logit_scale=self.logit_scale,
                normalizer=self.normalizer,
                stats=self.return_stats,
                group=self.group,
                rank=self.rank,
                ranks=self.ranks,
                class_dim=self.class_dim,
            )
        if self.return_stats:
            return loss, CrossEntropyStats(lse, prediction)
        else:
            return loss

    def _call_overload(self, logits: Tensor, target: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """TorchScript can neither name an overload nor parse `**`, so it has calls of its own."""
        op = ops._fused_cross_entropy_stats_ if self.inplace else ops._fused_cross_entropy_stats
        options = {name: getattr(self, name) for name in OPTIONS}
        return op.default(logits, target, self.weight, stats=self.return_stats, **options)

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__({"class_dim": None} | state)  # earlier releases' pickles lack it
