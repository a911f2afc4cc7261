"""torch's `torch.backends` entry point. Every `import torch` runs it, so it is not in gpuops."""

import importlib
import os


def is_asked_for() -> bool:
    value = os.environ.get("GPUOPS_AUTOLOAD") or "0"
    if value not in ("0", "1"):
        raise ValueError(f"GPUOPS_AUTOLOAD: expected 1 or 0, got {value!r}")
    return value == "1"


def load() -> None:
    # The package's last lines do the work, since it may be the package that is importing torch.
    if is_asked_for():
        importlib.import_module("gpuops")
