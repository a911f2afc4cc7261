"""Tells whether a library's function still is, and still calls, what the library shipped."""

import sys
from collections.abc import Iterator
from functools import partial
from types import CellType, FunctionType, MethodType, ModuleType
from typing import Any, NamedTuple

from torch.nn import Module

from gpuops.hf._subclass import has_hooks, home_of, stock_class

# Their code computes the same in every call. Other code may count its calls or look at values.
LIBRARIES = {"torch", "transformers", "kernels", "peft", "gpuops", "numpy"} | (
    sys.stdlib_module_names - {"unittest"}
)
# The code that says what a model computes, and whose names are therefore followed.
MODEL_CODE = (
    "transformers.models.",
    "transformers.activations",
    "transformers.masking_utils",
    "transformers.integrations.sdpa_attention",
    "torch.nn.modules.",
    "peft.tuners.",
)


class Binding(NamedTuple):
    owner: Any  # a class or a Python module
    name: str
    value: Any


def is_foreign(value: Any) -> bool:
    if isinstance(value, partial):
        return is_foreign(value.func)
    if isinstance(value, MethodType):
        return is_foreign(value.__func__)
    if isinstance(value, FunctionType):
        home = home_of(value)
    else:
        home = (value if isinstance(value, type) else type(value)).__module__
    return home.partition(".")[0] not in LIBRARIES


def bindings_of(owner: Any, name: str = "forward") -> list[Binding]:
    """The function, and each callable that it reaches by name, as they are now."""
    found: dict[tuple[Any, str], Binding] = {}
    waiting = [(owner, name)]
    while waiting:
        if (place := waiting.pop()) not in found:
            found[place] = Binding(*place, getattr(*place))
            for function in layers_of(found[place].value):
                waiting += places_named_by(function, owner)
    return list(found.values())


def layers_of(value: Any) -> list[FunctionType]:
    """A function, and those that it decorates. The `kernels` package makes some into modules."""
    outermost = type(value).forward if isinstance(value, Module) else value
    layers = [outermost] if isinstance(outermost, FunctionType) else []
    for function in layers:
        # An empty cell equals another, and has no contents to ask for.
        held = [cell.cell_contents for cell in function.__closure__ or () if cell != CellType()]
        layers += [each for each in held if isinstance(each, FunctionType) and each not in layers]
    return layers


def places_named_by(function: FunctionType, owner: Any) -> Iterator[tuple[Any, str]]:
    home = home_of(function)
    if not home.startswith(MODEL_CODE) or home not in sys.modules:
        return
    names = function.__code__.co_names
    for name in names if isinstance(owner, type) else ():
        if isinstance(getattr(owner, name, None), FunctionType) and not hasattr(Module, name):
            yield owner, name
    spaces = [sys.modules[home]]
    for space in spaces:
        for name in vars(space).keys() & names:
            value = vars(space)[name]
            if callable(value):
                yield space, name
            elif isinstance(value, ModuleType) and value not in spaces:
                spaces.append(value)


SHIPPED: dict[tuple[Any, str], list[Binding]] = {}


def is_as_shipped(owner: Any, name: str = "forward") -> bool:
    """The first call that finds no foreign code sets what the later ones expect."""
    if (owner, name) not in SHIPPED:
        bindings = bindings_of(owner, name)
        if any(is_foreign(each.value) for each in bindings):
            return False
        SHIPPED[owner, name] = bindings
    for space, key, value in SHIPPED[owner, name]:  # noqa: SIM110  # `all` would show in decoding
        if getattr(space, key) is not value:
            return False
    return True


def is_watched(module: Module) -> bool:
    """Whether anything would notice that the module is not called."""
    return has_hooks(module) or "forward" in vars(module) or not is_as_shipped(stock_class(module))


def present_bindings(owner: Any) -> list[Binding]:
    """`bindings_of`, which searches only if something has changed."""
    return SHIPPED[owner, "forward"] if is_as_shipped(owner) else bindings_of(owner)
