"""Forwards that hand LoRA's layers, and attention's three projections, to projections.py."""

import inspect
import threading
from typing import Any

import torch
from torch import Tensor, nn

from gpuops._patches import wrap
from gpuops.hf._fused_layers.projections import dtype_for, is_lora, part_of, parts_of, project
from gpuops.hf._stand_in import StandIn
from gpuops.hf._stock_code import is_as_shipped
from gpuops.hf._subclass import change, stock_base

QKV = ("q_proj", "k_proj", "v_proj")
# A module has this attribute if `optimize` has seen it, and so should see its later adapters.
AWAITS_ADAPTERS = "_gpuops_awaits_adapters"


def adapted_linear(stock: Any) -> dict[str, Any]:
    def forward(self: Any, x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        is_usual = not args and not kwargs and dtype_for(x) is not None and is_as_shipped(stock)
        if is_usual and (part := part_of(self, x)) is not None:
            return project([part], x)[0]
        return stock.forward(self, x, *args, **kwargs)

    return {"forward": forward}


def fuse_adapters(module: nn.Module) -> None:
    """Of its own children, now and whenever PEFT adds one."""
    for child in module.children():
        if isinstance(child, nn.Linear) or is_lora(child):
            vars(module)[AWAITS_ADAPTERS] = True
        if is_lora(child):
            change(child, adapted_linear)


@wrap("peft.tuners.lora.model:LoraModel._replace_module")
def fuse_a_new_adapter(stock: Any, tuner: Any, parent: Any, *args: Any, **kwargs: Any) -> None:
    stock(tuner, parent, *args, **kwargs)
    if AWAITS_ADAPTERS in vars(parent):
        fuse_adapters(parent)


class Projections:
    """Those of one call of an attention. The first to be called works out all three."""

    def __init__(self, attention: nn.Module) -> None:
        self.attention = attention
        self.x: Tensor | None = None
        self.version = 0
        self.results: dict[str, Tensor] = {}

    def result(self, name: str, x: Any) -> Any:
        layers: Any = self.attention._modules
        if self.x is None and (parts := parts_of([layers[each] for each in QKV], x)):
            self.results = dict(zip(QKV, project(parts, x), strict=True))
            self.version = version_of(x)
        self.x = x if self.x is None else self.x
        if name in self.results and x is self.x and version_of(x) == self.version:
            return self.results.pop(name)
        return layers[name](x)


def version_of(x: Tensor) -> int:
    return 0 if x.is_inference() else x._version


class Deferring(StandIn):
    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if len(args) == 1 and not kwargs:
            return self.projections.result(self.name, *args)
        return self._original(*args, **kwargs)


class Running(threading.local):
    projections: Projections | None = None


RUNNING = Running()


def joined_attention(base: Any) -> dict[str, Any]:
    def forward(self: Any, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling() or not is_as_shipped(stock):
            return base.forward(self, *args, **kwargs)
        outer, RUNNING.projections = RUNNING.projections, Projections(self)
        try:
            return base.forward(self, *args, **kwargs)
        finally:
            RUNNING.projections = outer

    def child(name: str) -> property:
        def get(self: Any) -> Any:
            if name not in self._modules:
                raise AttributeError(name)
            running = None if torch.compiler.is_compiling() else RUNNING.projections
            if running is None or running.attention is not self or self._modules[name] is None:
                return self._modules[name]
            return Deferring(self._modules[name], projections=running, name=name)

        return property(get)

    stock = stock_base(base)
    forward.__signature__ = inspect.signature(stock.forward)  # type: ignore[attr-defined]
    return {"forward": forward} | {name: child(name) for name in QKV}


def has_three_projections(module: nn.Module) -> bool:
    """Of one input, as far as that shows. Layers that share another's keys do not call them all."""
    layers: Any = [module._modules.get(name) for name in QKV]
    if vars(module).get("is_kv_shared_layer") or any(each is None for each in layers):
        return False
    return len({getattr(each, "in_features", None) for each in layers}) == 1
