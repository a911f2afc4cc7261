"""Changes to the libraries that would fail on an accelerator they do not know.

Each leaves calls for other devices as they were.
"""

import functools
import os
import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.torch_version import TorchVersion

from gpuops import _C
from gpuops._after_import import after_import


def is_vulkan(device: object) -> bool:
    return str(device).partition(":")[0] == "vulkan"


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


def change_trainers_choice(module: Any, choose: Callable[[Any, Any], torch.device]) -> None:
    """`choose` takes the TrainingArguments, and the function that chose their device so far."""
    arguments = module.TrainingArguments
    before = vars(arguments)["_setup_devices"].func
    arguments._setup_devices = functools.cached_property(lambda self: choose(self, before))
    arguments._setup_devices.__set_name__(arguments, "_setup_devices")


def follow_the_trainer(module: Any) -> None:
    """accelerate would put the model on the device, while the Trainer keeps its inputs off it."""

    def choose(arguments: Any, before: Any) -> torch.device:
        device = before(arguments)
        # Under torchrun, the Trainer takes accelerate's device.
        if is_vulkan(device) and (arguments.use_cpu or "ACCELERATE_TORCH_DEVICE" not in os.environ):
            device = torch.device("cpu")
        if is_vulkan(arguments.distributed_state.device):
            arguments.distributed_state.device = device
        return device

    change_trainers_choice(module, choose)


def see_the_other_ranks(state: Any) -> None:
    """accelerate knows no backend for the device, and would let each process train alone."""
    prepare = state.PartialState._prepare_backend

    @functools.wraps(prepare)
    def prepare_gloo(
        self: Any, cpu: bool = False, sagemaker_dp: bool = False, backend: str | None = None
    ) -> Any:
        if cpu or sagemaker_dp or not (self.device is None or is_vulkan(self.device)):
            return prepare(self, cpu, sagemaker_dp, backend)
        # What it does for CPU ranks suits the device: gloo, and DDP with no device numbers.
        found = prepare(self, True, False, "gloo")
        if found[1] == state.DistributedType.NO or not torch.accelerator.is_available():
            return prepare(self, cpu, sagemaker_dp, backend)
        self.device = torch.device("vulkan", torch.accelerator.current_device_index())
        return found

    state.PartialState._prepare_backend = prepare_gloo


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


def refuse_inductor(compile_fx: Any) -> None:
    """Inductor generates no code for the device, and would say so with an internal assertion."""
    compile_graph = compile_fx.compile_fx

    @functools.wraps(compile_graph)
    def compile_elsewhere(graph: Any, inputs: Any, *rest: Any, **options: Any) -> Any:
        values = [*inputs, *(node.meta.get("example_value") for node in graph.graph.nodes)]
        if any(isinstance(value, Tensor) and is_vulkan(value.device) for value in values):
            raise RuntimeError(
                "gpuops: Inductor, the default backend of torch.compile, has no code generator for "
                'the vulkan device. Use torch.compile(..., backend="aot_eager"), or do not compile.'
            )
        return compile_graph(graph, inputs, *rest, **options)

    compile_fx.compile_fx = compile_elsewhere


ADAPTERS: dict[str, Callable[[Any], None]] = {
    "torch._tensor_str": print_from_the_host,
    "torch._inductor.compile_fx": refuse_inductor,
    "torch.amp.grad_scaler": unscale_in_float32,
    "accelerate": warn_of_old_accelerate,
    "accelerate.state": see_the_other_ranks,
    "safetensors": open_on_the_host,
    "safetensors.torch": open_on_the_host,
    "transformers.integrations.hub_kernels": use_no_hub_kernels,
    "transformers.modeling_utils": skip_the_warm_up,
    "transformers.utils.import_utils": report_captures,
    "transformers.training_args": follow_the_trainer,
}


def adapt_libraries() -> None:
    for name, adapt in ADAPTERS.items():
        after_import(name, adapt)
