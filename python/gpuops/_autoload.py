"""What GPUOPS_AUTOLOAD=1 does. It opens no GPU, so that the process may still fork."""

import importlib
import os

from gpuops._after_import import after_import
from gpuops.device._placement import is_the_default, make_the_default, take_this_ranks_gpu

if "ACCELERATE_TORCH_DEVICE" not in os.environ or is_the_default():
    take_this_ranks_gpu()
    make_the_default()
# For quantized checkpoints and TRL's scores. It takes seconds, so it waits for a model to be used.
after_import("transformers.modeling_utils", lambda _: importlib.import_module("gpuops.hf"))
