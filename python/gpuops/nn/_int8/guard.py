"""Refuses code that takes an `Int8Linear`'s tiles for a float matrix, or means to train them.

The layer is a `torch.nn.Linear`, so other libraries reach for its `weight`. Tiles of 64 x 32
broadcast against many matrices, and codes cast to float look like weights, so torch would often
raise nothing.
"""

import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module
from torch.utils._pytree import tree_leaves, tree_map_only

# These hand out the tiles as tiles, or use only their shape, type and device.
HARMLESS = {
    *("__deepcopy__", "__reduce_ex__", "cpu", "cuda", "pin_memory", "share_memory_"),
    *("equal", "eq", "ne", "__eq__", "__ne__", "allclose", "isclose", "is_set_to"),
    *("empty_like", "zeros_like", "new_zeros", "new_ones", "new_full", "new_tensor"),
}
OVERWRITES = {"copy_", "__setitem__", "data.__set__"}
WRITING_OPERATORS = {"__iand__", "__ior__", "__ixor__", "__ilshift__", "__irshift__"}


def not_a_matrix(use: str) -> RuntimeError:
    # Not a TypeError, whose message Python's operators would replace.
    return RuntimeError(
        f"Int8Linear: weight holds int8 tiles, not a float matrix, so {use} is refused. "
        "dequantize() gives the matrix. To merge an adapter, or to initialize, prune, tie or "
        "reparametrize a weight, do so on the float model and quantize afterwards"
    )


def not_trainable(request: str) -> RuntimeError:
    return RuntimeError(
        f"Int8Linear: an int8 weight cannot be trained, but {request} asks for that. Keep the "
        "layer in float (hf.quantize has skip for this), give it a LoRA adapter, or train only "
        "its bias"
    )


class Int8Tiles(Tensor):
    """What `Int8Linear.weight` gives, and whatever is computed from that.

    It may be read, copied and overwritten as tiles. It may not be changed in any other way, nor
    meet floats or another shape. Swapping dimensions 1 and 2, which puts the codes in the order
    of the matrix, gives an ordinary tensor. The layer's buffer is ordinary too, so its calls, its
    stored form and compilers never meet this class.
    """

    __slots__ = ("_is_live", "_plain")
    _plain: Tensor
    _is_live: bool  # whether writing to it would change a layer

    @classmethod
    def __torch_function__(
        cls, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        name = name_of(func)
        operands = [each for each in tree_leaves((args, kwargs)) if isinstance(each, Tensor)]
        tiles = next(each for each in operands if isinstance(each, Int8Tiles))
        plain_args, plain_kwargs = tree_map_only(Int8Tiles, unguarded, (args, kwargs or {}))
        if name in HARMLESS or is_gpuops_op(func):
            return func(*plain_args, **plain_kwargs)
        if name in ("requires_grad_", "requires_grad.__set__"):
            if all([*args[1:], *plain_kwargs.values()]):
                raise not_trainable("requires_grad")
            return tiles

        check_use(name, tiles, operands, (kwargs or {}).get("out"))
        try:
            result = func(*plain_args, **plain_kwargs)
        except torch.OutOfMemoryError:
            raise
        except RuntimeError as error:
            raise not_a_matrix(name) from error
        if name == "data.__set__" and args[0] is tiles:
            with torch._C.DisableTorchFunctionSubclass():
                tiles.data = tiles._plain  # for TorchScript, which does not come through here
        return tree_map_only(Tensor, lambda each: derived(name, each, tiles, operands), result)


def name_of(func: Any) -> str:
    name = getattr(func, "__name__", repr(func))
    return f"{func.__self__.__name__}.{name}" if name in ("__get__", "__set__") else name


def is_gpuops_op(func: Any) -> bool:
    return str(func).startswith("gpuops.")


def check_use(name: str, tiles: Int8Tiles, operands: list[Tensor], out: Any) -> None:
    shape = tiles._plain.shape
    others = [unguarded(each) for each in operands if each is not tiles]
    if any(other.dim() > 0 and (other.dim() != 4 or other.shape != shape) for other in others):
        raise not_a_matrix(name)
    # DoRA reshapes its update to the tiles' shape, as it would for a convolution.
    if any(
        not isinstance(each, Int8Tiles) and each.dim() > 0 and each.is_floating_point()
        for each in operands
    ):
        raise not_a_matrix(name)
    in_place = name.partition(".")[0].endswith("_") and not name.startswith("__")
    writes = in_place or name in OVERWRITES or name in WRITING_OPERATORS
    written = operands[0] if writes else out
    if isinstance(written, Int8Tiles) and written._is_live:
        with_tiles = [(other.dtype, other.shape) for other in others] == [(torch.int8, shape)]
        to_itself = len(operands) == 2 and not others
        if name not in OVERWRITES or not (with_tiles or to_itself):
            raise not_a_matrix(name)


def derived(name: str, result: Tensor, tiles: Int8Tiles, operands: list[Tensor]) -> Tensor:
    """`result`, guarded if it could still be taken for the weight."""
    source = tiles._plain
    ordinary = name == ("to" if result.dtype == torch.int8 else "new_empty")
    if (ordinary and result is not source) or result.dim() == 0 or is_untiled(name, result, source):
        return result
    for operand in operands:
        if unguarded(operand) is result:
            return operand
    return wrapped(result, tiles._is_live and result.untyped_storage() is source.untyped_storage())


def is_untiled(name: str, result: Tensor, source: Tensor) -> bool:
    if name not in ("permute", "transpose", "swapaxes", "swapdims", "movedim") or source.dim() != 4:
        return False
    untiled = source.transpose(1, 2)
    return result.shape == untiled.shape and result.stride() == untiled.stride()


def wrapped(plain: Tensor, is_live: bool) -> Int8Tiles:
    tiles = Tensor._make_subclass(Int8Tiles, plain)
    tiles._plain, tiles._is_live = plain, is_live
    tiles.__dict__ = plain.__dict__  # transformers marks the tensors that it has loaded
    return tiles


# By the buffer's id, so that `layer.weight is layer.weight`. Each keeps its buffer alive.
_in_use: weakref.WeakValueDictionary[int, Int8Tiles] = weakref.WeakValueDictionary()


def guarded(buffer: Tensor) -> Tensor:
    if torch.compiler.is_compiling() or type(buffer) is not Tensor:
        return buffer
    if (tiles := _in_use.get(id(buffer))) is None:
        tiles = _in_use[id(buffer)] = wrapped(buffer, is_live=True)
    return tiles


def unguarded(value: Any) -> Any:
    return value._plain if isinstance(value, Int8Tiles) else value


def refuse_peft_wrappers(parent: Module, name: str, child: Module | None) -> None:
    """Two kinds of PEFT wrapper touch no tile, so the one sign is that they adopt the layer.

    modules_to_save would pass over the tiles, which are a buffer. LoHa and LoKr take their shape.
    """
    if name not in ("original_module", "base_layer") or child is None:
        return
    kinds = {kind.__name__ for kind in type(parent).__mro__}
    for layer in child.modules():
        if not isinstance(getattr(layer, "weight", None), Int8Tiles):
            continue
        if "ModulesToSaveWrapper" in kinds:
            raise not_trainable(f"PEFT's modules_to_save, which includes {layer},")
        if "LycorisLayer" in kinds:
            raise not_a_matrix("a LoHa or LoKr adapter")


torch.nn.modules.module.register_module_module_registration_hook(refuse_peft_wrappers)
