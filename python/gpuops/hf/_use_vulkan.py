"""Has the Trainer, accelerate and `pipeline` choose the `vulkan` device."""

import functools
import importlib
import os
from pathlib import Path
from typing import Any

import torch

RNG_FILE = "rng_state_vulkan.pth"


def current_device() -> torch.device:
    return torch.device("vulkan", torch.accelerator.current_device_index())


def choose_in_training_arguments(module: Any) -> None:
    from gpuops.device._adapters import change_trainers_choice

    def choose(arguments: Any, before: Any) -> torch.device:
        if arguments.use_cpu:
            return before(arguments)
        if int(os.environ.get("WORLD_SIZE", "1")) > 1:
            raise RuntimeError(
                "use_vulkan: the Trainer cannot synchronize gradients between vulkan devices, so "
                "each process would train alone. Start one process, or pass use_cpu=True."
            )
        before(arguments)
        arguments._n_gpu = 1
        arguments.distributed_state.device = current_device()
        return current_device()

    change_trainers_choice(module, choose)
    module.is_torch_bf16_gpu_available = lambda: True


def keep_the_random_state(trainer: Any) -> None:
    """Without it, a resumed run would draw other dropout masks than an unbroken one."""
    save, load = trainer._save_rng_state, trainer._load_rng_state
    vulkan = torch.get_device_module("vulkan")

    @functools.wraps(save)
    def save_too(self: Any, output_dir: str) -> None:
        save(self, output_dir)
        if self.args.device.type == "vulkan":
            torch.save(vulkan.get_rng_state(self.args.device), Path(output_dir, RNG_FILE))

    @functools.wraps(load)
    def load_too(self: Any, checkpoint: str | None) -> None:
        load(self, checkpoint)
        if checkpoint and self.args.device.type == "vulkan" and Path(checkpoint, RNG_FILE).exists():
            vulkan.set_rng_state(torch.load(Path(checkpoint, RNG_FILE)), self.args.device)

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


def use_vulkan() -> None:
    """Makes the `vulkan` device the default of the Trainer, TRL, accelerate and `pipeline`.

    It imports `gpuops.device`. Call it before making `TrainingArguments`. `use_cpu=True` and a
    pipeline's `device` argument still choose another device.
    """
    importlib.import_module("gpuops.device")
    torch.empty(0, device="vulkan")  # raises the cause if there is no device
    os.environ["ACCELERATE_TORCH_DEVICE"] = "vulkan"
    adapt_transformers()
