"""Shows a library's code an object with some attributes replaced, and leaves the object alone."""

from typing import Any


class StandIn:
    """`original`, but for the attributes that it has itself."""

    def __init__(self, original: Any, **own: Any) -> None:
        vars(self).update(own, _original=original)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._original, name)
