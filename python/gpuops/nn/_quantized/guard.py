"""Refuses code that takes a quantized layer's codes for a float matrix, or means to train them.

The layer is a `torch.nn.Linear`, so other libraries reach for its `weight`. Packed codes
broadcast against many matrices, and look like weights once cast to float, so torch would often
raise nothing.
"""

import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module
from torch.utils._pytree import tree_leaves, tree_map_only

from gpuops.nn._formats.format import Format

# These hand out the codes as codes, or use only their shape, type and device.
HARMLESS = {
    *("__deepcopy__", "__reduce_ex__", "cpu", "cuda", "pin_memory", "share_memory_"),
    *("equal", "eq", "ne", "__eq__", "__ne__", "allclose", "isclose", "is_set_to"),
    *("empty_like", "zeros_like", "new_zeros", "new_ones", "new_full", "new_tensor"),
}
OVERWRITES = {"copy_", "__setitem__", "data.__set__"}
WRITING_OPERATORS = {"__iand__", "__ior__", "__ixor__", "__ilshift__", "__irshift__"}


def not_a_matrix(form: Format, use: str) -> RuntimeError:
    # Not a TypeError, whose message Python's operators would replace.
    return RuntimeError(
        f"{form.layer}: weight holds {form.codes}, not a float matrix, so {use} is refused. "
        "dequantize() gives the matrix. To initialize, prune, tie or reparametrize a weight, do so "
        "on the float model and quantize afterwards. To merge an adapter, import gpuops.hf and "
        "call the model's merge_and_unload()"
    )


def not_trainable(form: Format, request: str) -> RuntimeError:
    return RuntimeError(
        f"{form.layer}: an {form.width} weight cannot be trained, but {request} asks for that. "
        "Keep the layer in float (hf.quantize has skip for this), give it a LoRA adapter, or train "
        "only its bias"
    )


class GuardedCodes(Tensor):
    """What a quantized layer's `weight` gives, and whatever is computed from that.

    It may be read, copied and overwritten as codes. It may not be changed in any other way, nor
    meet floats or another shape. Swapping dimensions 1 and 2 of int8 tiles puts them in the order
    of the matrix, and gives an ordinary tensor. The layer's buffer is ordinary too, so its calls,
    its stored form and compilers never meet this class.
    """

    __slots__ = ("_form", "_is_live", "_plain", "_source")
    _plain: Tensor
    _form: Format
    _source: Callable[[], Module | None]  # the layer, if these are all of its codes
    _is_live: bool  # whether writing to it would change a layer

    @classmethod
    def __torch_function__(
        cls, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        name = name_of(func)
        operands = [each for each in tree_leaves((args, kwargs)) if isinstance(each, Tensor)]
        codes = next(each for each in operands if isinstance(each, GuardedCodes))
        plain_args, plain_kwargs = tree_map_only(GuardedCodes, unguarded, (args, kwargs or {}))
        if name in HARMLESS or is_gpuops_op(func):
            return func(*plain_args, **plain_kwargs)
        if name in ("requires_grad_", "requires_grad.__set__"):
            if all([*args[1:], *plain_kwargs.values()]):
                raise not_trainable(codes._form, "requires_grad")
            return codes

        check_use(name, codes, operands, (kwargs or {}).get("out"))
        try:
            result = func(*plain_args, **plain_kwargs)
        except torch.OutOfMemoryError:
            raise
        except RuntimeError as error:
            raise not_a_matrix(codes._form, name) from error
        if name == "data.__set__" and args[0] is codes:
            with torch._C.DisableTorchFunctionSubclass():
                codes.data = codes._plain  # for TorchScript, which does not come through here
        return tree_map_only(Tensor, lambda each: derived(name, each, codes, operands), result)


def name_of(func: Any) -> str:
    name = getattr(func, "__name__", repr(func))
    return f"{func.__self__.__name__}.{name}" if name in ("__get__", "__set__") else name


def is_gpuops_op(func: Any) -> bool:
    return str(func).startswith("gpuops.")


def check_use(name: str, codes: GuardedCodes, operands: list[Tensor], out: Any) -> None:
    shape = codes._plain.shape
    others = [unguarded(each) for each in operands if each is not codes]
    if any(other.dim() > 0 and other.shape != shape for other in others):
        raise not_a_matrix(codes._form, name)
    # A float tensor may have been reshaped to the codes' shape, as for a convolution.
    if any(
        not isinstance(each, GuardedCodes) and each.dim() > 0 and each.is_floating_point()
        for each in operands
    ):
        raise not_a_matrix(codes._form, name)
    in_place = name.partition(".")[0].endswith("_") and not name.startswith("__")
    writes = in_place or name in OVERWRITES or name in WRITING_OPERATORS
    written = operands[0] if writes else out
    if isinstance(written, GuardedCodes) and written._is_live:
        with_codes = [(other.dtype, other.shape) for other in others] == [(torch.int8, shape)]
        to_itself = len(operands) == 2 and not others
        if name not in OVERWRITES or not (with_codes or to_itself):
            raise not_a_matrix(codes._form, name)


def derived(name: str, result: Tensor, codes: GuardedCodes, operands: list[Tensor]) -> Tensor:
    """`result`, guarded if it could still be taken for the weight."""
    source = codes._plain
    ordinary = name == ("to" if result.dtype == torch.int8 else "new_empty")
    if (ordinary and result is not source) or result.dim() == 0 or is_untiled(name, result, source):
        return result
    for operand in operands:
        if unguarded(operand) is result:
            return operand
    is_live = codes._is_live and result.untyped_storage() is source.untyped_storage()
    return wrapped(result, codes._form, is_live)


def is_untiled(name: str, result: Tensor, source: Tensor) -> bool:
    if name not in ("permute", "transpose", "swapaxes", "swapdims", "movedim") or source.dim() != 4:
        return False
    untiled = source.transpose(1, 2)
    return result.shape == untiled.shape and result.stride() == untiled.stride()


def wrapped(plain: Tensor, form: Format, is_live: bool) -> GuardedCodes:
    codes = Tensor._make_subclass(GuardedCodes, plain)
    codes._plain, codes._form, codes._is_live = plain, form, is_live
    codes._source = lambda: None
    codes.__dict__ = plain.__dict__  # transformers marks the tensors that it has loaded
    return codes


# By the buffer's id, so that `layer.weight is layer.weight`. Each keeps its buffer alive.
_in_use: weakref.WeakValueDictionary[int, GuardedCodes] = weakref.WeakValueDictionary()


def guarded(buffer: Tensor, layer: Module, form: Format) -> Tensor:
    if torch.compiler.is_compiling() or type(buffer) is not Tensor:
        return buffer
    if (codes := _in_use.get(id(buffer))) is None:
        codes = _in_use[id(buffer)] = wrapped(buffer, form, is_live=True)
    codes._source = weakref.ref(layer)
    return codes


def unguarded(value: Any) -> Any:
    return value._plain if isinstance(value, GuardedCodes) else value
