"""Lets gloo process groups take `vulkan` tensors, by staging them in host memory.

Every collective of torch.distributed, DDP and FSDP2 is one of a few `c10d` ops. Their kernels for
the device call their kernels for the CPU, and finish before they return.
"""

import functools
import warnings
from datetime import timedelta
from typing import Any, ClassVar

import torch
import torch.distributed as dist
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

from gpuops.nn._quantized.matrix import PackedMatrix

# Each writes its first argument, if any. These read it too.
IN_PLACE = ("allreduce_", "allreduce_coalesced_", "broadcast_", "reduce_")
OUT_OF_PLACE = (
    *("allgather_", "_allgather_base_", "allgather_coalesced_", "allgather_into_tensor_coalesced_"),
    *("reduce_scatter_", "_reduce_scatter_base_", "reduce_scatter_tensor_coalesced_"),
    *("alltoall_", "alltoall_base_", "gather_", "scatter_", "barrier"),
)
RECEIVING = ("recv_", "recv_any_source_")


def on_host(value: Any) -> Any:
    return tree_map_only(Tensor, lambda tensor: tensor.detach().cpu().contiguous(), value)


def room_on_host(value: Any) -> Any:
    return tree_map_only(Tensor, lambda tensor: tensor.new_empty(tensor.shape, device="cpu"), value)


def copy_back(tensors: Any, staged: Any) -> None:
    for tensor, result in zip(tree_leaves(tensors), tree_leaves(staged), strict=True):
        tensor.data.copy_(result)  # other backends move no version counter either


def collect(op: Any, reads_first: bool, first: Any, *rest: Any) -> Any:
    staged = on_host(first) if reads_first else room_on_host(first)
    returned = op(staged, *on_host(rest))
    has_results = isinstance(returned, tuple)
    dist.Work.unbox(returned[1] if has_results else returned).wait()
    copy_back(first, staged)
    done: torch.futures.Future[Any] = torch.futures.Future()
    done.set_result(tree_leaves(first))
    work = torch._C._distributed_c10d._create_work_from_future(done).boxed()  # type: ignore[attr-defined]
    return (first, work) if has_results else work


def send(op: Any, *arguments: Any) -> Any:
    return op(*on_host(arguments))


class Receipt(dist.Work):
    """Two ranks may both ask to receive before either sends, so only `wait` may block."""

    # C++ holds a Work without its Python methods.
    unfinished: ClassVar[set["Receipt"]] = set()

    def __init__(self, op: Any, tensors: list[Tensor], *rest: Any) -> None:
        super().__init__()
        # The message may be shorter than the tensor, whose other values then stay.
        self.tensors, self.staged = tensors, on_host(tensors)
        self.work = dist.Work.unbox(op(self.staged, *rest))
        self.unfinished.add(self)

    def wait(self, timeout: timedelta = timedelta(0)) -> bool:
        if self in self.unfinished:
            self.work.wait(timeout)
            copy_back(self.tensors, self.staged)
            self.unfinished.remove(self)
        return True

    def is_completed(self) -> bool:
        return self not in self.unfinished

    def _source_rank(self) -> int:
        return self.work._source_rank()


def receive(op: Any, *arguments: Any) -> Any:
    return Receipt(op, *arguments).boxed()


def make_gloo_the_backend(config: Any) -> None:
    dist.Backend.backend_capability["gloo"].append("vulkan")
    dist.Backend.default_device_backend_map["vulkan"] = "gloo"
    initialize = config.__init__

    # A group made with no backend named has only the accelerator's, and staging needs the CPU's.
    @functools.wraps(initialize)
    def include_the_cpu(self: Any, backend: Any) -> None:
        initialize(self, backend)
        if self.device_backend_map.get("vulkan") == "gloo":
            self.device_backend_map.setdefault("cpu", "gloo")

    config.__init__ = include_the_cpu


def broadcast_frozen_weights_once(ddp: Any) -> None:
    """DDP sends all buffers before each step, which for quantized layers is the whole model."""
    find_buffers = ddp._assign_modules_buffers

    @functools.wraps(find_buffers)
    def find_other_buffers(self: Any) -> None:
        find_buffers(self)
        layers = (each for each in self.module.modules() if isinstance(each, PackedMatrix))
        frozen = {buffer for layer in layers for buffer in layer.buffers()}
        self.modules_buffers = [each for each in self.modules_buffers if each not in frozen]

    ddp._assign_modules_buffers = find_other_buffers


@functools.cache
def register_collectives() -> torch.library.Library:
    """The kernels last as long as the library, which the cache keeps."""
    make_gloo_the_backend(dist.distributed_c10d.BackendConfig)
    library = torch.library.Library("c10d", "IMPL")
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Warning only once for all operators")
        for name in (*IN_PLACE, *OUT_OF_PLACE, *RECEIVING, "send"):
            op = getattr(torch.ops.c10d, name).default
            if name == "send" or name in RECEIVING:
                kernel = functools.partial(send if name == "send" else receive, op)
            else:
                kernel = functools.partial(collect, op, name in IN_PLACE)
            library.impl(name, kernel, "PrivateUse1", allow_override=True)
    broadcast_frozen_weights_once(torch.nn.parallel.DistributedDataParallel)
    return library
