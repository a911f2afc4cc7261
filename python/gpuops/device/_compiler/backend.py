"""Tells Inductor of the device: its scheduling, its splits, and the module that calls kernels."""

import functools
from types import SimpleNamespace
from typing import Any

import sympy
import torch
from torch._dynamo.device_interface import DeviceInterface, register_interface_for_device
from torch._inductor import config
from torch._inductor.choices import InductorChoices
from torch._inductor.codegen import common
from torch._inductor.codegen.simd import SIMDScheduling
from torch._inductor.codegen.wrapper import PythonWrapperCodegen, SubgraphPythonWrapperCodegen
from torch._inductor.custom_graph_pass import CustomGraphModulePass, CustomGraphPass
from torch._inductor.utils import get_fused_kernel_name
from torch._inductor.virtualized import V
from torch.utils._ordered_set import OrderedSet

from gpuops.device import vulkan
from gpuops.device._compiler import loading
from gpuops.device._compiler.indexing import LEAST_LANES
from gpuops.device._compiler.kernel import MOST_PLACES, Kernel
from gpuops.device._compiler.masks import drop_plain_masks
from gpuops.device._compiler.preparation import prepare


class Scheduling(SIMDScheduling):
    kernel_type = Kernel

    @classmethod
    def get_backend_features(cls, device: torch.device) -> OrderedSet[common.BackendFeature]:
        return OrderedSet([common.BackendFeature.INPLACE_BUFFERS])

    @classmethod
    def get_tiling_and_scores(
        cls,
        node_schedule: Any,
        numel: Any,
        reduction_numel: Any = sympy.S.One,
        coalesce_analysis: Any = None,
    ) -> Any:
        return cls.create_tiling([numel], [reduction_numel]), None

    def define_kernel(self, source: str, schedule: Any, kernel: Any) -> str:
        wrapper = V.graph.wrapper_code
        call = f"'''{source}''', {', '.join(map(repr, kernel.traits.values()))})"
        if call not in wrapper.src_to_kernel:
            name = wrapper.src_to_kernel[call] = f"kernel{wrapper.next_kernel_suffix()}"
            title = get_fused_kernel_name(schedule, "original_aten").removeprefix("fused_")[:60]
            module = getattr(wrapper, "root", wrapper)
            module.header.writelines(f"kernels.start({name!r}, {title!r}, {call}".split("\n"))
        return wrapper.src_to_kernel[call]


class OnItsDevice(PythonWrapperCodegen):
    def make_allocation(self, name: str, device: Any, *rest: Any, **options: Any) -> str:
        line = super().make_allocation(name, device, *rest, **options)
        return line.replace("device='vulkan'", f"device='{device}'")


class Subgraph(OnItsDevice, SubgraphPythonWrapperCodegen):
    @property
    def root(self) -> PythonWrapperCodegen:
        return getattr(self.parent_wrapper, "root", self.parent_wrapper)


class Module(OnItsDevice):
    @staticmethod
    def create(is_subgraph: bool, *of_subgraph: Any) -> PythonWrapperCodegen:
        return Subgraph(*of_subgraph) if is_subgraph else Module()

    def write_header(self) -> None:
        super().write_header()
        self.header.writeline(f"from {loading.__name__} import Kernels, lay_out")
        self.header.writelines(["assert_size_stride = lay_out", "kernels = Kernels()"])

    def write_assert_size_stride(self, *arguments: Any, **options: Any) -> None:
        """torch 2.14 would also check the dtype, by a function that `lay_out` cannot replace."""
        super().write_assert_size_stride(*arguments[:4])

    def generate_end(self, result: Any) -> None:
        super().generate_end(result)
        result.writelines(["globals().update(kernels.finish())", "del kernels"])
        # mode="reduce-overhead" sets it.
        if config.triton.cudagraphs and set(V.graph.device_types) == {"vulkan"}:
            result.writeline("from gpuops.device._compiler.replay import Replayed")
            result.writeline(f"call = Replayed(call, {sorted(V.graph.mutated_input_idxs)})")


class Splits(InductorChoices):
    @staticmethod
    def reduction_split_factor(
        device: torch.device, places: int, items: int, inner_reduction: bool
    ) -> int:
        """Into enough pieces for a large GPU, whichever is in use."""
        pieces, least_places = (2**11, 2**13) if inner_reduction else (2**18, 2**7)
        wanted = min(pieces // items, places // least_places)
        wanted = max(wanted if wanted >= 4 else 1, -(-places // MOST_PLACES))

        def drawbacks(count: int) -> tuple[bool, bool]:
            breaks_vectors = inner_reduction and -(-places // count) % (2 * LEAST_LANES) != 0
            return breaks_vectors, places % count != 0

        return min(range(wanted, 2 * wanted), key=drawbacks)


class Interface(DeviceInterface):
    class Worker:
        current_device = staticmethod(vulkan.current_device)

    current_device = staticmethod(vulkan.current_device)
    device_count = staticmethod(vulkan.device_count)
    is_available = staticmethod(vulkan.is_available)

    @staticmethod
    def get_device_properties(device: Any = None) -> Any:
        # So many that Inductor leaves the choice to `Splits`.
        return SimpleNamespace(multi_processor_count=2**11)

    @staticmethod
    def get_compute_capability(device: Any = None) -> int:
        return 0


class Lines(common.DeviceOpOverrides):
    def synchronize(self) -> str:
        return "torch.vulkan.synchronize()"

    def set_device(self, device_idx: int) -> str:
        return f"torch.vulkan.set_device({device_idx})"

    def device_guard(self, device_idx: int) -> str:
        return f"torch.vulkan.device({device_idx})"


class Versioned:
    def uuid(self) -> str:
        """It is in the keys of Inductor's caches."""
        return loading.version()


class Prepare(Versioned, CustomGraphModulePass):
    def __call__(self, module: torch.fx.GraphModule) -> None:
        prepare(module.graph)


class DropPlainMasks(Versioned, CustomGraphPass):
    def __call__(self, graph: torch.fx.Graph) -> None:
        drop_plain_masks(graph)


@functools.cache
def register() -> None:
    register_interface_for_device("vulkan", Interface)
    common.register_backend_for_device("vulkan", Scheduling, Module, device_custom_pass=Prepare())
    # Inductor adds its own only while it has none.
    common.get_device_op_overrides("cpu")
    common.register_device_op_overrides("vulkan", Lines())
