"""An embedding's or a head's matrix that is larger than one allocation, in blocks of rows."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils._pytree import tree_leaves

from gpuops import _C
from gpuops._patches import wrap
from gpuops.device._placement import is_vulkan

aten = torch.ops.aten


class RowBlocks(Tensor):
    """It can be looked up, multiplied by, moved, cast and saved. Other ops raise."""

    blocks: list[Tensor]

    def __new__(cls, blocks: list[Tensor]) -> "RowBlocks":
        shape = sum(map(len, blocks)), blocks[0].size(1)
        made = Tensor._make_wrapper_subclass(
            cls, shape, dtype=blocks[0].dtype, device=blocks[0].device
        )
        made.blocks = blocks
        return made

    @classmethod
    def empty(cls, shape: torch.Size, dtype: torch.dtype, device: torch.device) -> "RowBlocks":
        # Half, so that a block may yet become float32.
        most = max(_C.largest_allocation(device.index) // 2 // (shape[1] * dtype.itemsize), 1)
        rows = [min(most, shape[0] - first) for first in range(0, shape[0], most)]
        return cls([torch.empty(each, shape[1], dtype=dtype, device=device) for each in rows])

    def placed_blocks(self) -> list[tuple[int, Tensor]]:
        """Each with its first row."""
        return [(i * len(self.blocks[0]), block) for i, block in enumerate(self.blocks)]

    def __setitem__(self, place: Any, rows: Any) -> None:
        if not isinstance(place, slice) or place.step or len(range(len(self))[place]) != len(rows):
            raise RuntimeError(
                refusal(self, "only a run of rows can be set", "Use a copy on the CPU")
            )
        first = range(len(self))[place].start
        for start, block in self.placed_blocks():
            own = rows[max(start - first, 0) : max(start + len(block) - first, 0)]
            block[max(first - start, 0) :][: len(own)] = own

    def look_up(self, ids: Tensor) -> Tensor:
        result = None
        for first, block in self.placed_blocks():
            # The outer blocks leave an index that is out of range as it is, and so raise.
            low = 0 if first > 0 else None
            high = None if block is self.blocks[-1] else len(block) - 1
            own = ids if low is None and high is None else (ids - first).clamp(low, high)
            rows = F.embedding(own, block)
            result = rows if result is None else rows.where(ids[..., None] >= first, result)
        assert result is not None
        return result

    def project(self, x: Tensor, bias: Tensor | None) -> Tensor:
        results = [
            F.linear(x, block, None if bias is None else bias[first : first + len(block)])
            for first, block in self.placed_blocks()
        ]
        return torch.cat(results, -1)

    def converted(self, **options: Any) -> Tensor:
        blocks = [aten._to_copy(block, **options) for block in self.blocks]
        return RowBlocks(blocks) if is_vulkan(blocks[0].device) else torch.cat(blocks)

    @property
    def data(self) -> Tensor:
        return self.detach()

    @data.setter
    def data(self, value: Tensor) -> None:
        """Models are moved and cast through this. torch's own would leave the blocks alone."""
        is_parameter = isinstance(self, torch.nn.Parameter)
        other = torch.nn.Parameter(value, self.requires_grad) if is_parameter else value.detach()
        torch.utils.swap_tensors(self, other)

    def __reduce_ex__(self, protocol: Any) -> Any:
        """A file holds the plain matrix."""
        whole = self.detach().cpu()
        is_parameter = isinstance(self, torch.nn.Parameter)
        return (
            torch.nn.Parameter(whole, self.requires_grad) if is_parameter else whole
        ).__reduce_ex__(protocol)

    # Libraries tell by these which tensors are tied.
    def untyped_storage(self) -> torch.UntypedStorage:
        return self.blocks[0].untyped_storage()

    def data_ptr(self) -> int:
        return self.blocks[0].data_ptr()

    def __repr__(self) -> str:  # type: ignore[override]
        return f"RowBlocks({list(self.shape)}, dtype={self.dtype}, device='{self.device}')"

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is F.embedding and kwargs.get("max_norm") is None:
            return args[1].refusing_gradients(args[1].look_up(args[0]))
        if func is F.linear and len(args) > 1 and isinstance(args[1], cls):
            bias = args[2] if len(args) > 2 else kwargs.get("bias")
            return args[1].refusing_gradients(args[1].project(args[0], bias))
        with torch._C.DisableTorchFunctionSubclass():
            return func(*args, **kwargs)

    def refusing_gradients(self, result: Tensor) -> Tensor:
        return Untrainable.apply(result, self) if self.requires_grad else result

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        self = next(each for each in tree_leaves((args, kwargs)) if isinstance(each, cls))
        if func in (aten.detach.default, aten.alias.default):
            return RowBlocks(self.blocks)
        if func is aten.clone.default:
            return RowBlocks([block.clone() for block in self.blocks])
        if func is aten._to_copy.default:
            return self.converted(**kwargs or {})
        if func is aten.copy_.default and args[0].shape == args[1].shape:
            target, source = args[:2]
            pieces = source.placed_blocks() if isinstance(source, cls) else [(0, source)]
            for first, rows in pieces:
                target[first : first + len(rows)] = rows
            return target
        if func is aten.equal.default:
            return torch.equal(args[0].cpu(), args[1].cpu())
        raise RuntimeError(refusal(self, f"{func} cannot take it", "Use a copy on the CPU"))


class Untrainable(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, result: Tensor, matrix: RowBlocks) -> Tensor:
        cure = "Freeze it with requires_grad_(False), or train adapters"
        ctx.message = refusal(matrix, "it cannot have a gradient", cure)
        ctx.mark_dirty(result)
        return result

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor, None]:
        raise RuntimeError(ctx.message)


def refusal(matrix: RowBlocks, consequence: str, cure: str) -> str:
    return (
        f"gpuops: a matrix of shape {list(matrix.shape)} is larger than one allocation on "
        f"{matrix.device}, and lies in blocks of rows, so {consequence}. {cure}"
    )


def fits_one_allocation(size: int, device: torch.device) -> bool:
    """Some drivers give more than they promise."""
    try:
        if size > _C.largest_allocation(device.index):
            torch.empty(size, dtype=torch.uint8, device=device)
    except torch.OutOfMemoryError:
        return False
    return True


@wrap("transformers.modeling_utils:_end_ptr")
def find_the_end(stock: Any, tensor: Tensor) -> int:
    return tensor.data_ptr() + tensor.nbytes if isinstance(tensor, RowBlocks) else stock(tensor)


@wrap("transformers.core_model_loading:_materialize_copy")
def load_in_blocks(stock: Any, tensor: Any, device: Any = None, dtype: Any = None) -> Tensor:
    if isinstance(device, int) and is_vulkan(torch.accelerator.current_accelerator()):
        device = torch.device("vulkan", device)
    if not is_vulkan(device):
        return stock(tensor, device, dtype)
    if isinstance(tensor, RowBlocks):
        return tensor.to(dtype)
    tensor, device = tensor[...], torch.empty(0, device=device).device
    size = tensor.numel() * (dtype or tensor.dtype).itemsize
    if tensor.dim() != 2 or not tensor.is_floating_point() or fits_one_allocation(size, device):
        return stock(tensor, device, dtype)
    blocks = RowBlocks.empty(tensor.shape, dtype or tensor.dtype, device)
    blocks[:] = tensor
    return blocks
