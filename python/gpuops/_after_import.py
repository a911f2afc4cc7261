"""Runs a function on a module once that has been imported, without importing it."""

import sys
from collections.abc import Callable, Sequence
from importlib.abc import MetaPathFinder
from importlib.machinery import ModuleSpec, PathFinder
from types import ModuleType
from typing import Any

WAITING: dict[str, list[Callable[[ModuleType], object]]] = {}


class Watcher(MetaPathFinder):
    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        spec = PathFinder.find_spec(name, path, target) if name in WAITING else None
        if spec is None or spec.loader is None:
            return None
        execute = spec.loader.exec_module

        def execute_and_adapt(module: ModuleType) -> None:
            execute(module)
            for adapt in WAITING[name]:
                adapt(module)

        spec.loader.exec_module = execute_and_adapt  # type: ignore[method-assign]
        return spec


class Unfinished(ModuleSpec):
    """The spec of a module whose code is still running, as when it is what imports torch.

    Python has no hook for the end of an import that has begun, but clears `_initializing` then.
    """

    def __setattr__(self, attribute: str, value: Any) -> None:
        super().__setattr__(attribute, value)
        if attribute == "_initializing" and not value:
            self.__class__ = ModuleSpec  # type: ignore[assignment]
            for adapt in vars(self).pop("waiting"):
                after_import(self.name, adapt)  # if the import has failed, it waits for the next


def after_import(name: str, adapt: Callable[[ModuleType], object]) -> None:
    spec: Any = getattr(sys.modules.get(name), "__spec__", None)
    if getattr(spec, "_initializing", False):
        spec.__class__ = Unfinished
        vars(spec).setdefault("waiting", []).append(adapt)
        return
    if name in sys.modules:
        adapt(sys.modules[name])
        return
    if not WAITING:
        sys.meta_path.insert(0, Watcher())
    WAITING.setdefault(name, []).append(adapt)
