"""Runs a function on a module once that has been imported, without importing it."""

import sys
from collections.abc import Callable, Sequence
from importlib.abc import MetaPathFinder
from importlib.machinery import ModuleSpec, PathFinder
from types import ModuleType

WAITING: dict[str, list[Callable[[ModuleType], None]]] = {}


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


def after_import(name: str, adapt: Callable[[ModuleType], None]) -> None:
    if name in sys.modules:
        adapt(sys.modules[name])
        return
    if not WAITING:
        sys.meta_path.insert(0, Watcher())
    WAITING.setdefault(name, []).append(adapt)
