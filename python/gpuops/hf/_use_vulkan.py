"""Has the Trainer, accelerate and `pipeline` choose the `vulkan` device."""

import functools
import importlib
import os
from pathlib import Path
from typing import Any

import torch

from gpuops._after_import import after_import
from gpuops.hf import _trl


def current_device() -> torch.device:
    return torch.device("vulkan", torch.accelerator.current_device_index())


def choose_in_training_arguments(module: Any) -> None:
    from gpuops.device._adapters import change_trainers_choice

    def choose(arguments: Any, before: Any) -> torch.device:
        if arguments.use_cpu:
            return before(arguments)
        if arguments.fsdp or arguments.deepspeed:
            raise ValueError(
                "use_vulkan: the Trainer runs DDP on the vulkan device, not fsdp or deepspeed. "
                "Leave that argument out, or call fully_shard in a training loop of your own."
            )
        before(arguments)
        arguments._n_gpu = 1
        arguments.distributed_state.device = current_device()
        return current_device()

    change_trainers_choice(module, choose)
    module.is_torch_bf16_gpu_available = lambda: True


def random_state_file(arguments: Any, checkpoint: str) -> Path:
    return Path(checkpoint, f"rng_state_vulkan_{arguments.process_index}.pth")


def keep_the_random_state(trainer: Any) -> None:
    """Without it, a resumed run would draw other dropout masks than an unbroken one."""
    save, load = trainer._save_rng_state, trainer._load_rng_state
    vulkan = torch.get_device_module("vulkan")

    @functools.wraps(save)
    def save_too(self: Any, output_dir: str) -> None:
        save(self, output_dir)
        if self.args.device.type == "vulkan":
            torch.save(
                vulkan.get_rng_state(self.args.device), random_state_file(self.args, output_dir)
            )

    @functools.wraps(load)
    def load_too(self: Any, checkpoint: str | None) -> None:
        load(self, checkpoint)
        file = random_state_file(self.args, checkpoint) if checkpoint else None
        if file and self.args.device.type == "vulkan" and file.exists():
            vulkan.set_rng_state(torch.load(file), self.args.device)

    trainer._save_rng_state, trainer._load_rng_state = save_too, load_too


def choose_in_pipelines(pipeline: Any) -> None:
    initialize = pipeline.__init__

    @functools.wraps(initialize)
    def initialize_on_vulkan(self: Any, model: Any, *others: Any, **options: Any) -> None:
        device = options.get("device")
        spread = getattr(model, "hf_device_map", None) is not None
        if isinstance(device, int) and device >= 0:
            options["device"] = torch.device("vulkan", device)
        elif device is None and not spread:
            options["device"] = model.device if model.device.type == "vulkan" else current_device()
        initialize(self, model, *others, **options)
        if spread:
            self.device = model.device

    pipeline.__init__ = initialize_on_vulkan


@functools.cache
def adapt_transformers() -> None:
    import transformers

    choose_in_training_arguments(importlib.import_module("transformers.training_args"))
    keep_the_random_state(transformers.Trainer)
    choose_in_pipelines(transformers.Pipeline)
    after_import(_trl.MODULE, _trl.adapt_trl)


def use_vulkan() -> None:
    """Makes the `vulkan` device the default of the Trainer, TRL, accelerate and `pipeline`.

    It imports `gpuops.device`. Call it before making `TrainingArguments`. `use_cpu=True` and a
    pipeline's `device` argument still choose another device.
    """
    importlib.import_module("gpuops.device")
    torch.empty(0, device="vulkan")  # raises the cause if there is no device
    os.environ["ACCELERATE_TORCH_DEVICE"] = "vulkan"
    adapt_transformers()
