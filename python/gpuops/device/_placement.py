"""Decides when the Trainer, accelerate and `pipeline` use the device, and which GPU."""

import functools
import os
from pathlib import Path
from typing import Any

import torch

from gpuops._after_import import after_import
from gpuops._patches import add, replace, wrap
from gpuops.device import vulkan


def is_vulkan(device: object) -> bool:
    return str(device).partition(":")[0] == "vulkan"


def is_the_default() -> bool:
    """`hf.use_vulkan()` and GPUOPS_AUTOLOAD=1 make it so."""
    return is_vulkan(os.environ.get("ACCELERATE_TORCH_DEVICE"))


def current_device() -> torch.device:
    return torch.device("vulkan", torch.accelerator.current_device_index())


def take_this_ranks_gpu() -> None:
    if (rank := int(os.environ.get("LOCAL_RANK", -1))) >= 0 and vulkan.is_available():
        vulkan.set_device(rank % vulkan.device_count())


def make_the_default() -> None:
    os.environ["ACCELERATE_TORCH_DEVICE"] = "vulkan"
    add("transformers.training_args:is_torch_bf16_gpu_available", lambda: True)
    after_import(
        "gpuops.hf._fused_loss.trl", lambda trl: after_import(trl.MODULE, trl.warn_unless_adapted)
    )


@wrap("accelerate.state:PartialState._prepare_backend")
def see_the_other_ranks(
    stock: Any, self: Any, cpu: bool = False, sagemaker_dp: bool = False, backend: str | None = None
) -> Any:
    if cpu and is_vulkan(self.device):
        self.device = None  # or ACCELERATE_TORCH_DEVICE would outrank Accelerator(cpu=True)
    if cpu or sagemaker_dp or not (self.device is None or is_vulkan(self.device)):
        return stock(self, cpu, sagemaker_dp, backend)
    # What it does for CPU ranks suits the device: gloo, and DDP with no device numbers.
    found = stock(self, True, False, "gloo")
    if found[1] == "NO" or not torch.accelerator.is_available():
        return stock(self, cpu, sagemaker_dp, backend)
    take_this_ranks_gpu()
    self.device = current_device()
    return found


def refuse_sharding(arguments: Any) -> None:
    if arguments.fsdp or arguments.deepspeed:
        raise ValueError(
            "gpuops: the Trainer runs DDP on the vulkan device, not fsdp or deepspeed. "
            "Leave that argument out, or call fully_shard in a training loop of your own."
        )


def train_on(device: torch.device, arguments: Any) -> torch.device:
    arguments._n_gpu = 1
    arguments.distributed_state.device = device
    return device


def asks_for_the_cpu(arguments: Any) -> bool:
    from accelerate.utils import parse_flag_from_env

    return arguments.use_cpu or parse_flag_from_env("ACCELERATE_USE_CPU")  # accelerate launch --cpu


def is_chosen_for(arguments: Any) -> bool:
    from accelerate import PartialState

    is_wanted = is_the_default()
    # Every Trainer shares that state, so arguments that adopt it must not move it.
    if getattr(arguments.accelerator_config, "use_configured_state", False):
        is_wanted = is_vulkan(PartialState._shared_state.get("device"))
    return is_wanted and not asks_for_the_cpu(arguments)


@replace("transformers.training_args:TrainingArguments._setup_devices")
def choose_in_training_arguments(stock: Any) -> Any:
    def choose(arguments: Any) -> torch.device:
        if is_chosen_for(arguments):
            refuse_sharding(arguments)
            stock.func(arguments)
            return train_on(current_device(), arguments)
        device = stock.func(arguments)
        if is_vulkan(device):  # under torchrun, the Trainer takes accelerate's device
            device = torch.device("cpu")
        if is_vulkan(arguments.distributed_state.device):
            arguments.distributed_state.device = device
        return device

    choice = functools.cached_property(choose)
    choice.attrname = stock.attrname
    return choice


@wrap("transformers.trainer:Trainer.__init__")
def follow_the_model(
    stock: Any, self: Any, model: Any = None, args: Any = None, *rest: Any, **options: Any
) -> None:
    from transformers import TrainingArguments

    tensors = model.parameters() if isinstance(model, torch.nn.Module) else ()
    device = next((each.device for each in tensors if is_vulkan(each.device)), None)
    if device is not None:
        args = args or TrainingArguments("tmp_trainer")  # as the Trainer's own default
        if not asks_for_the_cpu(args) and not is_vulkan(args.device):
            refuse_sharding(args)
            device = current_device() if args.world_size > 1 else device
            vars(args)["_setup_devices"] = train_on(device, args)
    stock(self, model, args, *rest, **options)


def random_state_file(arguments: Any, checkpoint: str) -> Path:
    return Path(checkpoint, f"rng_state_vulkan_{arguments.process_index}.pth")


@wrap("transformers.trainer:Trainer._save_rng_state")
def save_the_random_state(stock: Any, self: Any, output_dir: str) -> None:
    stock(self, output_dir)
    if is_vulkan(self.args.device):
        state = vulkan.get_rng_state(self.args.device)
        torch.save(state, random_state_file(self.args, output_dir))


@wrap("transformers.trainer:Trainer._load_rng_state")
def load_the_random_state(stock: Any, self: Any, checkpoint: str | None) -> None:
    stock(self, checkpoint)
    file = random_state_file(self.args, checkpoint) if checkpoint else None
    if file and is_vulkan(self.args.device) and file.exists():
        vulkan.set_rng_state(torch.load(file), self.args.device)


@wrap("transformers.pipelines.base:Pipeline.__init__")
def choose_in_pipelines(stock: Any, self: Any, model: Any, *others: Any, **options: Any) -> None:
    device, is_there = options.get("device"), is_vulkan(getattr(model, "device", None))
    if not (is_there or is_the_default()):
        return stock(self, model, *others, **options)
    is_spread = getattr(model, "hf_device_map", None) is not None
    if isinstance(device, int) and device >= 0:
        options["device"] = torch.device("vulkan", device)
    elif device is None and not is_spread:
        options["device"] = model.device if is_there else current_device()
    stock(self, model, *others, **options)
    if is_spread:
        self.device = model.device
