"""Loads the native library, once it is known to match the installed torch."""

import sys
from pathlib import Path

import torch

_PACKAGE = Path(__file__).parent
_REBUILD = "pip install --force-reinstall --no-deps --no-cache-dir <path or git URL of gpuops>"

_SUFFIX = {"win32": "dll", "darwin": "dylib"}.get(sys.platform, "so")
LIBRARY = _PACKAGE / f"libgpuops.{_SUFFIX}"


def check_torch_version(built_with: str, installed: str) -> None:
    """LibTorch's C++ interface changes with each minor version, and a mismatch may crash."""
    if built_with.split(".")[:2] != installed.split(".")[:2]:
        raise ImportError(
            f"gpuops was built for torch {built_with}, but torch {installed} is installed. "
            f"Rebuild it with: {_REBUILD}"
        )


if not LIBRARY.exists():
    raise ImportError(f"gpuops has not been built. Run `make setup`, or: {_REBUILD}")
BUILT_WITH_TORCH = (_PACKAGE / "_torch_version.txt").read_text()
check_torch_version(BUILT_WITH_TORCH, torch.__version__)
try:
    torch.ops.load_library(str(LIBRARY))
except OSError as error:
    # A nightly torch, or a wheel from a system with a newer C++ library.
    raise ImportError(
        f"gpuops cannot load its library here ({error.__cause__ or error}). "
        f"Rebuild it with: {_REBUILD}"
    ) from error

ops = torch.ops.gpuops
