"""Changes one module's methods, and no other instance's, by giving it a class of its own."""

import functools
import types
from collections.abc import Callable
from typing import Any

from torch.nn.modules.module import Module, _has_any_global_hook

# Makes the new methods for a class. Pickles name it.
Members = Callable[[Any], dict[str, Any]]


@functools.cache
def subclass(stock: type, *changes: Members) -> type:
    """Each change is given the class that the earlier ones make."""

    def reduce(self: Any, protocol: int) -> tuple[Any, ...]:
        return blank_module, (stock, *changes), self.__getstate__()

    base = subclass(stock, *changes[:-1]) if len(changes) > 1 else stock
    # transformers and PEFT know a class by its name and its module.
    common = {"__module__": stock.__module__, "__reduce_ex__": reduce}
    common |= {"_gpuops_stock": stock, "_gpuops_changes": changes}
    return type(stock.__name__, (base,), common | changes[-1](base))


def change(module: Module, members: Members) -> None:
    """Once, even if another library, as FSDP2 does, has put a class of its own on top."""
    if members not in changes_of(module):
        own = vars(type(module)).get("_gpuops_changes", ())
        module.__class__ = subclass(stock_class(module), *own, members)


def changes_of(module: Module) -> set[Members]:
    return {each for kind in type(module).__mro__ for each in vars(kind).get("_gpuops_changes", ())}


def blank_module(stock: type, *changes: Members) -> Any:
    """Pickles name this function, since they cannot name a class that is made at run time."""
    return object.__new__(subclass(stock, *changes))


def stock_class(module: Module) -> Any:
    return vars(type(module)).get("_gpuops_stock", type(module))


def stock_base(kind: Any) -> Any:
    """The class that gpuops' changes were made to, for the `base` that a later change is given."""
    return getattr(kind, "_gpuops_stock", kind)


def home_of(function: Any) -> str:
    """The module whose code a function is. `__module__` would be that of a function it wraps."""
    namespace = getattr(function, "__globals__", {})
    return namespace.get("__name__") or namespace.get("__package__") or ""


def modules_in(model: Module) -> list[Module]:
    """`Module.modules`, without the time that it takes to name each."""
    found: dict[Module, None] = {}
    waiting: list[Module | None] = [model]
    while waiting:
        if (module := waiting.pop()) is not None and module not in found:
            found[module] = None
            waiting += reversed(module._modules.values())
    return list(found)


def has_hooks(module: Module) -> bool:
    return bool(
        module._forward_pre_hooks
        or module._forward_hooks
        or module._backward_pre_hooks
        or module._backward_hooks
        or _has_any_global_hook()
    )


def rebound(function: Any, **names: Any) -> Any:
    """A copy of `function`, decorators included, in which some global names mean other things."""
    inner = getattr(function, "__wrapped__", None)
    namespace, closure = function.__globals__, function.__closure__
    if inner is None:
        namespace = namespace | names
        del namespace["__name__"]  # or torch.compile would look the names up in the module
    else:
        old, new = types.CellType(inner), types.CellType(rebound(inner, **names))
        closure = tuple(new if cell == old else cell for cell in closure or ())
    copy = types.FunctionType(function.__code__, namespace, None, function.__defaults__, closure)
    copy.__kwdefaults__ = function.__kwdefaults__
    return functools.update_wrapper(copy, function)
