"""Changes to the libraries that would fail on an accelerator they do not know.

Each leaves calls for other devices as they were.
"""

import functools
import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.torch_version import TorchVersion

from gpuops import _C
from gpuops._after_import import after_import
from gpuops.device import _placement
from gpuops.device._placement import is_vulkan


def print_from_the_host(printing: Any) -> None:
    """torch chooses a number format with float64 ops, which would each warn of a fallback."""
    format_values = printing._tensor_str

    @functools.wraps(format_values)
    def format_a_copy(tensor: Tensor, indent: int) -> str:
        return format_values(tensor.cpu() if is_vulkan(tensor.device) else tensor, indent)

    printing._tensor_str = format_a_copy


class NeverDouble(Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    def double(self) -> Tensor:
        return self


def unscale_in_float32(module: Any) -> None:
    """GradScaler inverts its scale in float64, which would fall back and wait in every step."""
    unscale = module.GradScaler.unscale_

    @functools.wraps(unscale)
    def unscale_on_the_device(self: Any, optimizer: Any) -> None:
        scale = getattr(self, "_scale", None)
        if scale is None or not is_vulkan(scale.device):
            return unscale(self, optimizer)
        self._scale = scale.as_subclass(NeverDouble)
        try:
            return unscale(self, optimizer)
        finally:
            self._scale = scale

    module.GradScaler.unscale_ = unscale_on_the_device


def make_no_scale_in_a_capture(module: Any) -> None:
    initialize = module.GradScaler._lazy_init_scale_growth_tracker

    @functools.wraps(initialize)
    def initialize_outside(self: Any, dev: torch.device) -> None:
        if _C.is_capturing():
            raise RuntimeError(
                "graph: this GradScaler would make its scale during the capture, so each replay "
                "would start it afresh; take one step before capturing"
            )
        initialize(self, dev)

    module.GradScaler._lazy_init_scale_growth_tracker = initialize_outside


class MovedFile:
    """An open safetensors file, or a slice of one, whose tensors go to a device."""

    def __init__(self, opened: Any, device: str) -> None:
        self._opened = opened
        self._device = device

    def __getattr__(self, name: str) -> Any:
        return getattr(self._opened, name)

    def __enter__(self) -> "MovedFile":
        self._opened.__enter__()
        return self

    def __exit__(self, *error: object) -> None:
        self._opened.__exit__(*error)

    def __getitem__(self, index: Any) -> Tensor:
        return self._opened[index].to(self._device)

    def get_slice(self, name: str) -> "MovedFile":
        return MovedFile(self._opened.get_slice(name), self._device)

    def get_tensor(self, name: str) -> Tensor:
        return self._opened.get_tensor(name).to(self._device)

    def get_tensors(self) -> dict[str, Tensor]:
        return {name: self.get_tensor(name) for name in self._opened.offset_keys()}


def open_on_the_host(module: Any) -> None:
    """safetensors refuses the device's name, which PEFT passes it even for a model on the CPU."""
    safe_open = module.safe_open

    @functools.wraps(safe_open, updated=())
    def open_file(filename: Any, framework: str, device: Any = "cpu", **options: Any) -> Any:
        if not is_vulkan(device):
            return safe_open(filename, framework, device, **options)
        return MovedFile(safe_open(filename, framework, "cpu", **options), str(device))

    module.safe_open = open_file


def skip_the_warm_up(modeling: Any) -> None:
    """from_pretrained first allocates the whole model as one tensor, which Vulkan may refuse."""
    warm_up = modeling.caching_allocator_warmup

    @functools.wraps(warm_up)
    def warm_up_the_others(model: Any, devices: dict[str, Any], *rest: Any) -> None:
        # A number stands for the accelerator.
        others = {n: d for n, d in devices.items() if not (isinstance(d, int) or is_vulkan(d))}
        warm_up(model, others, *rest)

    modeling.caching_allocator_warmup = warm_up_the_others


def offload_without_streams(cache_utils: Any) -> None:
    """An offloaded cache asks CUDA to order its copies, which here are in order already."""
    update = cache_utils.Cache.update

    @functools.wraps(update)
    def update_in_order(
        self: Any,
        key_states: Tensor,
        value_states: Tensor,
        layer_idx: int,
        *args: Any,
        **kwargs: Any,
    ) -> Any:
        if not (self.offloading and is_vulkan(key_states.device)):
            return update(self, key_states, value_states, layer_idx, *args, **kwargs)
        if layer_idx < len(self.layers):
            self.layers[layer_idx].prefetch()
        self.offloading = False
        try:
            states = update(self, key_states, value_states, layer_idx, *args, **kwargs)
        finally:
            self.offloading = True
        self.offload(layer_idx, self.only_non_sliding)
        return states

    cache_utils.Cache.update = update_in_order


def warn_of_old_accelerate(accelerate: Any) -> None:
    if TorchVersion(accelerate.__version__) < "1.16":
        warnings.warn(
            f"gpuops: accelerate {accelerate.__version__} does not know the vulkan device, so "
            'device_map="auto" will not choose it and the Trainer refuses fp16 on it. Install '
            "accelerate 1.16 or later.",
            stacklevel=1,
        )


def use_no_hub_kernels(hub: Any) -> None:
    """`kernels` refuses the device's name, and transformers calls it in `train` and `eval`."""
    kernelize = getattr(hub, "_kernels_kernelize", None)
    if kernelize is None:  # the package is not installed
        return

    @functools.wraps(kernelize)
    def kernelize_by_device(model: Any, *, device: Any = None, **options: Any) -> Any:
        # It does not check a torch.device, and then finds no kernels for it.
        checked = torch.device(device) if is_vulkan(device) else device
        return kernelize(model, device=checked, **options)

    hub._kernels_kernelize = kernelize_by_device


def report_captures(import_utils: Any) -> None:
    """transformers leaves out its reads on the host during a capture, if it knows of one."""
    on_cuda = import_utils.is_cuda_stream_capturing
    import_utils.is_cuda_stream_capturing = lambda: _C.is_capturing() or on_cuda()


def bypass_inductor(compile_fx: Any) -> None:
    """Inductor generates no code for the device, so the traced ops run as they are."""
    compile_graph = compile_fx.compile_fx

    @functools.wraps(compile_graph)
    def compile_elsewhere(graph: Any, inputs: Any, *rest: Any, **options: Any) -> Any:
        values = [*inputs, *(node.meta.get("example_value") for node in graph.graph.nodes)]
        if not any(isinstance(value, Tensor) and is_vulkan(value.device) for value in values):
            return compile_graph(graph, inputs, *rest, **options)
        if compile_fx.V.aot_compilation is True:
            raise RuntimeError(
                "gpuops: AOTInductor has no code generator for the vulkan device. Save the "
                "exported program with torch.export.save instead."
            )
        return graph.forward

    compile_fx.compile_fx = compile_elsewhere


def run_backward_in_the_callers_thread(autograd: Any) -> None:
    """Autograd makes its devices' threads at the first backward, which may have been before the
    device existed. Ops return at once, so the caller's own thread serves as well."""
    run = autograd.graph._engine_run_backward

    @functools.wraps(run)
    def run_here(*args: Any, **kwargs: Any) -> Any:
        with autograd.set_multithreading_enabled(False):
            return run(*args, **kwargs)

    autograd._engine_run_backward = autograd.graph._engine_run_backward = run_here
    torch._C._set_multithreading_enabled(False)  # for C++ and TorchScript, in this thread


ADAPTERS: dict[str, Callable[[Any], None]] = {
    "torch._tensor_str": print_from_the_host,
    "torch._inductor.compile_fx": bypass_inductor,
    "torch.autograd": run_backward_in_the_callers_thread,
    "torch.amp.grad_scaler": unscale_in_float32,
    "torch.amp": make_no_scale_in_a_capture,
    "accelerate": warn_of_old_accelerate,
    "accelerate.state": _placement.see_the_other_ranks,
    "safetensors": open_on_the_host,
    "safetensors.torch": open_on_the_host,
    "transformers.integrations.hub_kernels": use_no_hub_kernels,
    "transformers.modeling_utils": skip_the_warm_up,
    "transformers.utils.import_utils": report_captures,
    "transformers.cache_utils": offload_without_streams,
    "transformers.pipelines.base": _placement.choose_in_pipelines,
    "transformers.trainer": _placement.adapt_the_trainer,
    "transformers.training_args": _placement.choose_in_training_arguments,
}


def adapt_libraries() -> None:
    for name, adapt in ADAPTERS.items():
        after_import(name, adapt)
