"""gpuops in Hugging Face transformers models."""

from importlib.util import find_spec

if find_spec("transformers") is None:
    raise ModuleNotFoundError(
        "gpuops.hf needs transformers; in gpuops' source folder, run: pip install '.[hf]'",
        name="transformers",
    )

from gpuops import _C
from gpuops._after_import import after_import
from gpuops.hf import _quantized_checkpoints, _quantized_model_methods, _trl  # noqa: F401
from gpuops.hf._loss import patch_loss
from gpuops.hf._make_cache import make_cache
from gpuops.hf._merge import adapt_peft
from gpuops.hf._optimize import optimize
from gpuops.hf._quantization_config import QuantizationConfig
from gpuops.hf._quantize import dequantize, quantize
from gpuops.hf._trainer import adapt_trainer
from gpuops.hf._use_vulkan import use_vulkan

after_import("peft.tuners.tuners_utils", adapt_peft)
after_import("transformers.trainer", adapt_trainer)
after_import(_trl.MODULE, _trl.adapt_trl)
_C.explain_missing_device()

__all__ = [
    "QuantizationConfig",
    "dequantize",
    "make_cache",
    "optimize",
    "patch_loss",
    "quantize",
    "use_vulkan",
]
