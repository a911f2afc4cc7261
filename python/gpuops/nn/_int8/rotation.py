"""The block-Hadamard rotation, which spreads an outlier over a block of columns.

The matrix is orthonormal, so rotating the rows of both operands leaves their product as it was. It
is also symmetric, so a second rotation undoes the first.
"""

import functools

import torch
from torch import Tensor
from torch._guards import active_fake_mode

# Powers of four: the entries, ±1/sqrt(size), are then exact in every floating type.
BLOCK_SIZES = (256, 64, 16, 4)


def block_size_for(columns: int) -> int:
    """The largest block that divides `columns`, or 0 if none does."""
    return next((size for size in BLOCK_SIZES if columns % size == 0), 0)


def block_size_of(hadamard: Tensor | None) -> int:
    return 0 if hadamard is None else hadamard.size(0)


def new_hadamard_matrix(size: int, device: torch.device) -> Tensor:
    """Sylvester's matrix, normalized."""
    signs = torch.tensor([[1, 1], [1, -1]], dtype=torch.float32, device=device)
    matrix = signs
    while matrix.size(0) < size:
        matrix = torch.kron(signs, matrix)
    return matrix * size**-0.5


@functools.cache
def shared_hadamard_matrix(size: int, device: torch.device) -> Tensor:
    with torch.inference_mode(False):
        return new_hadamard_matrix(size, device)


def hadamard_matrix(size: int, device: torch.device) -> Tensor:
    """One copy serves all the layers on a device, unless it would be a fake tensor."""
    is_fake = torch.compiler.is_compiling() or active_fake_mode() is not None
    return (new_hadamard_matrix if is_fake else shared_hadamard_matrix)(size, device)


def rotated(x: Tensor, hadamard: Tensor) -> Tensor:
    """`x` with each block of its last dimension multiplied by `hadamard`."""
    # Most CPUs multiply 16-bit matrices far more slowly than float32 ones.
    dtype = torch.float32 if x.is_cpu else x.dtype
    blocks = x.reshape(-1, hadamard.size(0))
    # Even a `to` that does nothing shows in decoding.
    if blocks.dtype != dtype:
        blocks = blocks.to(dtype)
    if hadamard.dtype != dtype or hadamard.device != x.device:
        hadamard = hadamard.to(x.device, dtype)
    result = product_without_autocast(blocks, hadamard).view_as(x)
    return result if result.dtype == x.dtype else result.to(x.dtype)


def product_without_autocast(left: Tensor, right: Tensor) -> Tensor:
    if not torch.jit.is_scripting():  # TorchScript must not see the body
        autocasts = torch.is_autocast_enabled("cpu" if left.is_meta else left.device.type)
        if not autocasts and not torch.jit.is_tracing():
            return left.mm(right)
    # Autocast leaves in-place ops alone, and TorchScript cannot turn it off for its caller.
    return torch.zeros_like(left).addmm_(left, right)


def rotated_exactly(weight: Tensor, block_size: int) -> Tensor:
    """In float32, whatever the weight's type."""
    return rotated(weight.float(), hadamard_matrix(block_size, weight.device))


def is_recorded() -> bool:
    """Whether the path that this call takes must serve inputs of any size and place."""
    return torch.compiler.is_compiling() or torch.jit.is_tracing()


def rotated_input(x: Tensor, hadamard: Tensor) -> Tensor:
    """`rotated`, but by a kernel on the device, and on one thread for a few CPU rows.

    A matrix product would wake torch's other threads, whose spinning slows a decoding step.
    """
    # 32768 is where torch's own elementwise ops start threads.
    if not is_recorded() and (x.numel() <= 32768 if x.is_cpu else not x.is_cuda):
        if torch.jit.is_scripting():
            return torch.ops.gpuops._rotate_rows(x, hadamard.size(0))
        else:
            return torch.ops.gpuops._rotate_rows.default(x, hadamard.size(0))
    return rotated(x, hadamard)
