"""gpuops in Hugging Face transformers models."""

from importlib.util import find_spec

if find_spec("transformers") is None:
    raise ModuleNotFoundError(
        "gpuops.hf needs transformers; in gpuops' source folder, run: pip install '.[hf]'",
        name="transformers",
    )

from gpuops import _C, _stored_names
from gpuops.hf._explain import explain
from gpuops.hf._fused_loss.patch import patch_loss
from gpuops.hf._generation.make_cache import make_cache
from gpuops.hf._loading.gguf_adapter import save_gguf_adapter
from gpuops.hf._loading.load import load
from gpuops.hf._optimize import optimize
from gpuops.hf._quantization import merge, model_methods  # noqa: F401
from gpuops.hf._quantization.config import QuantizationConfig
from gpuops.hf._quantization.quantize import dequantize, quantize
from gpuops.hf._use_vulkan import use_vulkan

_stored_names.keep(_stored_names.STORED_BY_HF)
_C.explain_missing_device()

__all__ = [
    "QuantizationConfig",
    "dequantize",
    "explain",
    "load",
    "make_cache",
    "optimize",
    "patch_loss",
    "quantize",
    "save_gguf_adapter",
    "use_vulkan",
]
