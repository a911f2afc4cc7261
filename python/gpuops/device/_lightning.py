"""Gives Lightning's Trainer and Fabric `accelerator="vulkan"`, under each of their names."""

import functools
import importlib
import logging
from typing import Any

import torch

from gpuops._after_import import after_import
from gpuops._patches import LIGHTNING, wrap
from gpuops.device import vulkan
from gpuops.device._placement import is_the_default, is_vulkan


class VulkanAccelerator:
    """All but the base class, of which each package has its own."""

    package: str

    def __reduce__(self) -> tuple[Any, ...]:
        return make_accelerator, (self.package,)  # ddp_spawn pickles it

    def setup_device(self, device: torch.device) -> None:
        if not is_vulkan(device):
            raise ValueError(
                f"gpuops: the accelerator is vulkan, but the strategy's device is {device}. "
                "Leave the strategy out, or give it a vulkan device."
            )
        vulkan.set_device(device)
        # The Trainer has just said that it uses no GPU, since it counts only CUDA's and Apple's.
        logging.getLogger(self.package).info("Using %s: %s", device, vulkan.get_device_name(device))

    def teardown(self) -> None:
        vulkan.empty_cache()

    def get_device_stats(self, device: vulkan.Device) -> dict[str, Any]:
        return vulkan.memory_stats(device)

    @staticmethod
    def parse_devices(devices: Any) -> list[int]:
        """A count, -1 for all, or indices; as a string too."""
        if isinstance(devices, str):
            numbers = [int(each) for each in devices.split(",") if each.strip()]
            devices = numbers if "," in devices else int(devices)
        present = range(vulkan.device_count())
        if isinstance(devices, int):
            chosen = list(present if devices == -1 else range(devices))
        else:
            chosen = list(devices)
        if not chosen or len(set(chosen) & set(present)) != len(chosen):
            raise ValueError(
                f"gpuops: devices={devices!r} does not fit the vulkan devices, {list(present)}. "
                "Give a count of them, or their indices, each once."
            )
        return chosen

    @staticmethod
    def get_parallel_devices(devices: list[int]) -> list[torch.device]:
        return [torch.device("vulkan", index) for index in devices]

    @staticmethod
    def auto_device_count() -> int:
        return vulkan.device_count()

    @staticmethod
    def is_available() -> bool:
        return vulkan.is_available()

    @staticmethod
    def name() -> str:
        return "vulkan"


@functools.cache
def accelerator_class(package: str) -> type:
    base = importlib.import_module(f"{package}.accelerators").Accelerator
    return type("VulkanAccelerator", (VulkanAccelerator, base), {"package": package})


def make_accelerator(package: str) -> Any:
    return accelerator_class(package)()


def register(accelerators: Any) -> None:
    package = accelerators.__name__.removesuffix(".accelerators")
    registry = "ACCELERATOR_REGISTRY" if package.endswith("fabric") else "AcceleratorRegistry"
    getattr(accelerators, registry).register("vulkan", accelerator_class(package), "gpuops")


def choose_the_default(stock: Any, *connector: Any) -> str:
    return "vulkan" if is_the_default() else stock()


def keep_the_device(stock: Any, connector: Any) -> Any:
    strategy = stock(connector)
    if isinstance(connector.accelerator, VulkanAccelerator) and not isinstance(strategy, str):
        return type(strategy)(device=connector._parallel_devices[0])
    return strategy


def autocast_on_the_device(stock: Any, connector: Any) -> Any:
    accelerator, given = connector.accelerator, vars(connector)
    # Fabric and the Trainer name these differently.
    precision = given.get("_precision_input") or given.get("_precision_flag")
    plugin = given.get("_precision_instance") or given.get("_precision_plugin_flag")
    is_mixed = plugin is None and precision in ("16-mixed", "bf16-mixed")
    if not (is_mixed and isinstance(accelerator, VulkanAccelerator)):
        return stock(connector)
    plugins = importlib.import_module(f"{accelerator.package}.plugins")
    return plugins.MixedPrecision(precision, "vulkan")


def give_ddp_no_device_numbers(stock: Any, strategy: Any) -> Any:
    return None if is_vulkan(strategy.root_device) else stock(strategy)


for package, (connector, device_numbers) in LIGHTNING.items():
    after_import(f"{package}.accelerators", register)
    wrap(f"{package}.{connector}._choose_auto_accelerator")(choose_the_default)
    wrap(f"{package}.{connector}._choose_gpu_accelerator_backend")(choose_the_default)
    wrap(f"{package}.{connector}._choose_strategy")(keep_the_device)
    wrap(f"{package}.{connector}._check_and_init_precision")(autocast_on_the_device)
    wrap(f"{package}.{device_numbers}")(give_ddp_no_device_numbers)
