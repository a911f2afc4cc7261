"""Patches to the libraries that would fail on an accelerator they do not know."""

import functools
import warnings
from typing import Any

import torch
from torch import Tensor
from torch._prims_common import suggest_memory_format
from torch.torch_version import TorchVersion
from torch.utils._pytree import tree_map_only

from gpuops import _C
from gpuops._after_import import after_import
from gpuops._patches import wrap
from gpuops.device import vulkan
from gpuops.device._placement import is_vulkan


@wrap("torch._tensor_str:_tensor_str")
def format_a_copy(stock: Any, tensor: Tensor, indent: int) -> str:
    return stock(tensor.cpu() if is_vulkan(tensor.device) else tensor, indent)


class NeverDouble(Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    def double(self) -> Tensor:
        return self


@wrap("torch.amp:GradScaler.unscale_")
def unscale_in_float32(stock: Any, self: Any, optimizer: Any) -> None:
    scale = getattr(self, "_scale", None)
    if scale is None or not is_vulkan(scale.device):
        return stock(self, optimizer)
    self._scale = scale.as_subclass(NeverDouble)
    try:
        return stock(self, optimizer)
    finally:
        self._scale = scale


@wrap("torch.amp:GradScaler._lazy_init_scale_growth_tracker")
def make_no_scale_in_a_capture(stock: Any, self: Any, dev: torch.device) -> None:
    if _C.is_capturing():
        raise RuntimeError(
            "graph: this GradScaler would make its scale during the capture, so each replay "
            "would start it afresh; take one step before capturing"
        )
    stock(self, dev)


@wrap("torch.nn:DataParallel.scatter")
def scatter_to_one_device(stock: Any, self: Any, inputs: Any, kwargs: Any, device_ids: Any) -> Any:
    if not is_vulkan(self.src_device_obj):
        return stock(self, inputs, kwargs, device_ids)
    if len(device_ids) > 1:
        raise RuntimeError(
            "gpuops: nn.DataParallel cannot split a batch over vulkan devices; pass "
            "device_ids=[0], or use DistributedDataParallel under torchrun"
        )
    return tree_map_only(Tensor, lambda x: x.to(self.src_device_obj), ([inputs], [kwargs or {}]))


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


@wrap("safetensors:safe_open")
@wrap("safetensors.torch:safe_open")
def open_on_the_host(
    stock: Any, filename: Any, framework: str, device: Any = "cpu", **options: Any
) -> Any:
    if not is_vulkan(device):
        return stock(filename, framework, device, **options)
    return MovedFile(stock(filename, framework, "cpu", **options), str(device))


@wrap("transformers.modeling_utils:caching_allocator_warmup")
def warm_up_the_others(stock: Any, model: Any, devices: dict[str, Any], *rest: Any) -> None:
    # A number stands for the accelerator.
    others = {n: d for n, d in devices.items() if not (isinstance(d, int) or is_vulkan(d))}
    stock(model, others, *rest)


@wrap("accelerate.utils.modeling:get_max_memory")
@wrap("accelerate.utils:get_max_memory")
@wrap("transformers.integrations.accelerate:accelerate_max_memory", optional=True)
def count_shared_memory_once(stock: Any, max_memory: Any = None) -> Any:
    found = stock(max_memory)
    if max_memory is None and is_vulkan(torch.accelerator.current_accelerator()):
        gpus = [each for each in found if isinstance(each, int)]
        shared = [i for i in gpus if vulkan.get_device_properties(i).kind == "integrated"]
        if shared:
            import psutil  # type: ignore[import-untyped]  # accelerate needs it

            # Not what it found, since one of these functions may wrap another.
            found["cpu"] = max(psutil.virtual_memory().available - sum(found[i] for i in shared), 0)
    return found


def copy_no_experts(moe: Any) -> None:
    """`generate` switches to "batched_mm", which copies the weights of each token's experts."""
    functions = moe.ALL_EXPERTS_FUNCTIONS
    batched = functions["batched_mm"]

    @functools.wraps(batched)
    def forward(self: Any, hidden_states: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        is_ours = is_vulkan(hidden_states.device) and isinstance(self, torch.nn.Module)
        return (functions["grouped_mm"] if is_ours else batched)(
            self, hidden_states, *args, **kwargs
        )

    functions.register("batched_mm", forward)


after_import("transformers.integrations.moe", copy_no_experts)


@wrap("transformers.cache_utils:Cache.update")
def offload_without_streams(
    stock: Any,
    self: Any,
    key_states: Tensor,
    value_states: Tensor,
    layer_idx: int,
    *args: Any,
    **kwargs: Any,
) -> Any:
    if not (self.offloading and is_vulkan(key_states.device)):
        return stock(self, key_states, value_states, layer_idx, *args, **kwargs)
    if layer_idx < len(self.layers):
        self.layers[layer_idx].prefetch()
    self.offloading = False
    try:
        states = stock(self, key_states, value_states, layer_idx, *args, **kwargs)
    finally:
        self.offloading = True
    self.offload(layer_idx, self.only_non_sliding)
    return states


@wrap("transformers.integrations.hub_kernels:_kernels_kernelize", optional=True)
def use_no_hub_kernels(stock: Any, model: Any, *, device: Any = None, **options: Any) -> Any:
    # It does not check a torch.device, and then finds no kernels for it.
    return stock(model, device=torch.device(device) if is_vulkan(device) else device, **options)


@wrap("transformers.utils.import_utils:is_cuda_stream_capturing")
def report_captures(stock: Any) -> bool:
    return _C.is_capturing() or stock()


@wrap("torch._inductor.compile_fx:compile_fx")
def generate_kernels(stock: Any, graph: Any, inputs: Any, *rest: Any, **options: Any) -> Any:
    values = [*inputs, *(node.meta.get("example_value") for node in graph.graph.nodes)]
    if not any(isinstance(value, Tensor) and is_vulkan(value.device) for value in values):
        return stock(graph, inputs, *rest, **options)
    if torch._inductor.virtualized.V.aot_compilation is True:
        raise RuntimeError(
            "gpuops: AOTInductor has no code generator for the vulkan device. Save the "
            "exported program with torch.export.save instead."
        )
    from gpuops.device._compiler.entry import compile_graph

    options |= zip(("inner_compile", "config_patches", "decompositions"), rest, strict=False)
    return compile_graph(stock, graph, inputs, **options)


@wrap("torch._C:_conv_determine_backend_memory_format")
def foretell_channels_last(stock: Any, image: Tensor, weight: Tensor, backend: Any) -> Any:
    if not is_vulkan(getattr(image, "fake_device", image.device)):
        return stock(image, weight, backend)
    formats = {suggest_memory_format(each) for each in (image, weight)} - {torch.contiguous_format}
    return formats.pop() if formats else torch.contiguous_format


@wrap("torch.autograd:_engine_run_backward")
@wrap("torch.autograd.graph:_engine_run_backward")
def run_backward_in_the_callers_thread(stock: Any, *args: Any, **kwargs: Any) -> Any:
    """Ops return at once, so that serves as well as a thread of the device's."""
    with torch.autograd.set_multithreading_enabled(False):
        return stock(*args, **kwargs)


def warn_of_old_accelerate(accelerate: Any) -> None:
    if TorchVersion(accelerate.__version__) < "1.16":
        warnings.warn(
            f"gpuops: accelerate {accelerate.__version__} does not know the vulkan device, so "
            'device_map="auto" will not choose it and the Trainer refuses fp16 on it. Install '
            "accelerate 1.16 or later.",
            stacklevel=1,
        )


after_import("accelerate", warn_of_old_accelerate)
