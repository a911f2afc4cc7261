"""Logits that are not computed unless something other than the loss looks at them."""

import builtins
import operator
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from gpuops.hf._stand_in import StandIn

Step = Callable[[Tensor], Tensor]


class DeferredLogits:
    """`scale * head(hidden)`, or with a `cap`, `cap * tanh(scale * head(hidden))`.

    It notes casts, and scaling and capping by numbers. Any other use gets the real tensor, made by
    the very steps that were noted.
    """

    def __init__(
        self,
        head: Any,
        hidden: Tensor,
        steps: tuple[Step, ...] = (),
        scale: builtins.float = 1.0,
        cap: builtins.float | None = None,
    ) -> None:
        self.head, self.hidden, self.steps, self.scale, self.cap = head, hidden, steps, scale, cap
        self.computed: Tensor | None = None

    def real_logits(self) -> Tensor:
        if self.computed is None:
            logits = self.head(self.hidden)
            for step in self.steps:
                logits = step(logits)
            self.computed = logits
        return self.computed

    def noting(self, step: Step, scale: builtins.float, cap: builtins.float | None) -> Any:
        if self.computed is not None:  # it may have been changed in place
            return step(self.computed)
        return DeferredLogits(self.head, self.hidden, (*self.steps, step), scale, cap)

    def scaled(self, apply: Callable[[Any, Any], Any], number: Any) -> Any:
        if type(number) not in (int, float) or number <= 0:
            return apply(self.real_logits(), real(number))
        scale, cap = self.scale, self.cap
        scale, cap = (apply(scale, number), cap) if cap is None else (scale, apply(cap, number))
        return self.noting(lambda logits: apply(logits, number), scale, cap)

    def __mul__(self, number: Any) -> Any:
        return self.scaled(operator.mul, number)

    __rmul__ = __mul__

    def __truediv__(self, number: Any) -> Any:
        return self.scaled(operator.truediv, number)

    def tanh(self) -> Any:
        if self.cap is not None:
            return self.real_logits().tanh()
        return self.noting(torch.tanh, self.scale, 1.0)

    def float(self) -> Any:
        return self.noting(lambda logits: logits.float(), self.scale, self.cap)

    def contiguous(self) -> Any:
        return self.noting(lambda logits: logits.contiguous(), self.scale, self.cap)

    @property
    def shape(self) -> torch.Size:
        return torch.Size([*self.hidden.shape[:-1], self.head.out_features])

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        return getattr(self.real_logits(), name)

    @classmethod
    def __torch_function__(cls, func: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch.tanh and not kwargs:
            return args[0].tanh()
        args, kwargs = tree_map_only(DeferredLogits, real, (args, kwargs or {}))
        return func(*args, **kwargs)


def real(value: Any) -> Any:
    return value.real_logits() if isinstance(value, DeferredLogits) else value


def on_real_logits(name: str) -> Callable[..., Any]:
    return lambda self, *others: getattr(self.real_logits(), name)(*map(real, others))


# Python looks for operators on the class, and not through __getattr__.
for operation in [
    "add",
    "radd",
    "sub",
    "rsub",
    "rtruediv",
    "neg",
    "abs",
    "pow",
    "matmul",
    "getitem",
    "setitem",
    "len",
    "iter",
    "lt",
    "le",
    "gt",
    "ge",
    "eq",
    "ne",
]:
    setattr(DeferredLogits, f"__{operation}__", on_real_logits(f"__{operation}__"))


class DeferringHead(StandIn):
    def __call__(self, hidden: Tensor) -> DeferredLogits:
        return DeferredLogits(self._original, hidden)


class HeadHolder(StandIn):
    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return type(self._original).forward(self, *args, **kwargs)


def deferring(module: Any, path: list[str]) -> StandIn:
    """A module, whose part at `path` is a head that gives deferred logits."""
    if not path:
        return DeferringHead(module)
    return HeadHolder(module, **{path[0]: deferring(getattr(module, path[0]), path[1:])})
