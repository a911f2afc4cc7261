"""gpuops in Hugging Face transformers models."""

from importlib.util import find_spec

if find_spec("transformers") is None:
    raise ModuleNotFoundError(
        "gpuops.hf needs transformers; in gpuops' source folder, run: pip install '.[hf]'",
        name="transformers",
    )

from gpuops.hf._loss import patch_loss
from gpuops.hf._make_cache import make_cache
from gpuops.hf._optimize import optimize
from gpuops.hf._quantize import quantize
from gpuops.hf._use_vulkan import use_vulkan

__all__ = ["make_cache", "optimize", "patch_loss", "quantize", "use_vulkan"]
