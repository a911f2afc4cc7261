"""Inductor's elementwise ops, as GLSL over the functions that the eager kernels use."""

import ctypes
import functools
import math
from abc import ABC, abstractmethod
from typing import Any

import torch

from gpuops.device._compiler.indexing import integer_literal
from gpuops.device._compiler.program import HALVES, Line, Value, glsl_type

INTEGERS = (torch.bool, torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64)
# As shaders/common/types.h names them.
TYPES = {t: str(t).removeprefix("torch.").upper() for t in (torch.float32, *HALVES, *INTEGERS)}

OF_REALS = {
    "abs": "with_sign_of({0}, 1)",
    "acos": "angle_of(other_side({0}), {0})",
    "acosh": "inverse_hyperbolic({0}, false)",
    "add": "added({0}, {1})",
    "asin": "angle_of({0}, other_side({0}))",
    "asinh": "with_sign_of(inverse_hyperbolic(abs({0}), true), {0})",
    "atan": "angle_of({0}, 1)",
    "atan2": "angle_of({0}, {1})",
    "atanh": "inverse_hyperbolic_tangent({0})",
    "ceil": "ceil({0})",
    "copysign": "with_sign_of({0}, {1})",
    "cos": "sine_and_cosine({0}).y",
    "cosh": "hyperbolic({0}, 1)",
    "erf": "error_function({0})",
    "erfc": "signed_complementary_erf({0})",
    "erfinv": "inverse_erf({0})",
    "exp": "fused_exponential({0})",
    "exp2": "two_to_the({0})",
    "expm1": "exp_minus_one({0})",
    "floor": "floor({0})",
    "fma": "{0} * {1} + {2}",
    "fmod": "truncated_remainder({0}, {1})",
    "hypot": "hypotenuse({0}, {1})",
    "isinf": "isinf({0})",
    "isnan": "isnan({0})",
    "log": "logarithm({0})",
    "log10": "decimal_logarithm({0})",
    "log1p": "log_one_plus({0})",
    "log2": "binary_logarithm({0})",
    "maximum": "larger({0}, {1})",
    "minimum": "smaller({0}, {1})",
    "mul": "multiplied({0}, {1})",
    "ne": "!({0} == {1})",
    "neg": "negated({0})",
    "pow": "power({0}, {1})",
    "reciprocal": "by_reciprocal(1, {0}, true)",
    "relu": "{0} < 0 ? 0 : {0}",
    "remainder": "floored_division({0}, {1}).y",
    "round": "roundEven({0})",
    "rsqrt": "reciprocal_root({0})",
    "sigmoid": "sigmoid({0})",
    "sign": "float({0} > 0) - float({0} < 0)",
    "signbit": "sign_bit({0})",
    "sin": "sine_and_cosine({0}).x",
    "sinh": "hyperbolic_sine({0})",
    "sqrt": "square_root({0})",
    "square": "multiplied({0}, {0})",
    "sub": "added({0}, -{1})",
    "tan": "tangent({0})",
    "tanh": "hyperbolic_tangent({0})",
    "truediv": "by_reciprocal({0}, {1}, true)",
    "trunc": "trunc({0})",
}
# For a result whose last few bits are rounded away.
QUICKLY = {
    "erf": "quick_erf({0})",
    "exp": "quick_exp({0})",
    "reciprocal": "by_reciprocal(1, {0}, false)",
    "truediv": "by_reciprocal({0}, {1}, false)",
}
OF_INTEGERS = {
    "abs": "abs({0})",
    "add": "{0} + {1}",
    "bitwise_and": "{0} & {1}",
    "bitwise_left_shift": "uint64_t({1}) < {bits} ? {0} << uint({1}) : 0",
    "bitwise_not": "~{0}",
    "bitwise_or": "{0} | {1}",
    "bitwise_right_shift": "{0} >> (uint64_t({1}) < {bits} ? uint({1}) : {last_bit})",
    "bitwise_xor": "{0} ^ {1}",
    "floordiv": "{type}(floored_division({0}, {1}, {is_wide}).x)",
    "fma": "{0} * {1} + {2}",
    "fmod": "{type}(truncated_division({0}, {1}, {is_wide}).y)",
    "maximum": "max({0}, {1})",
    "minimum": "min({0}, {1})",
    "mul": "{0} * {1}",
    "neg": "-{0}",
    "relu": "max({0}, {type}(0))",
    "remainder": "{type}(floored_division({0}, {1}, {is_wide}).y)",
    "sign": "sign({0})",
    "signbit": "{0} < 0",
    "square": "{0} * {0}",
    "sub": "{0} - {1}",
    "truncdiv": "{type}(truncated_division({0}, {1}, {is_wide}).x)",
    **dict.fromkeys(["ceil", "floor", "round", "trunc"], "{0}"),
}
OF_BOOLS = {
    "logical_and": "{0} && {1}",
    "logical_not": "!{0}",
    "logical_or": "{0} || {1}",
    "logical_xor": "{0} != {1}",
}
COMPARISONS = {"eq": "==", "ne": "!=", "lt": "<", "le": "<=", "gt": ">", "ge": ">="}
SYNONYMS = {
    "and_": "bitwise_and",
    "or_": "bitwise_or",
    "xor": "bitwise_xor",
    "lshift": "bitwise_left_shift",
    "rshift": "bitwise_right_shift",
    "mod": "fmod",
    "mul_rn": "mul",
    "div_rn": "truediv",
    "int_truediv": "truediv",
}
TESTS = {*COMPARISONS, "isinf", "isnan", "signbit"}
DIVISIONS = {"floordiv", "fmod", "remainder", "truncdiv"}
# Their results jump, so a 16-bit operand is first rounded as eager mode has it.
STEPS = {*TESTS, *DIVISIONS, "ceil", "floor", "round", "sign", "trunc"}
KEEP_ROUNDING = {*STEPS - DIVISIONS, "abs", "copysign", "maximum", "minimum", "neg", "relu"}


def literal(number: Any, dtype: torch.dtype) -> Value:
    if dtype == torch.bool:
        text = str(bool(number)).lower()
    elif not dtype.is_floating_point:
        least, count = torch.iinfo(dtype).min, 2 ** (8 * dtype.itemsize)
        text = integer_literal((int(number) - least) % count + least, glsl_type(dtype))
    elif math.isfinite(number := ctypes.c_float(number).value):
        text = f"({number!r})"
    else:
        text = {"inf": "FLOAT_INFINITY", "-inf": "(-FLOAT_INFINITY)"}.get(str(number), "FLOAT_NAN")
    return Value(text, name=text, dtype=dtype, is_rounded=number in (0, 1, math.inf, -math.inf))


def from_bits(bits: str, dtype: torch.dtype) -> str:
    if glsl_type(dtype) == "float":
        return f"as_real({TYPES[dtype]}, {bits})"
    function = "as_integer" if dtype == torch.int64 else "as_int"
    return f"{glsl_type(dtype)}({function}({TYPES[dtype]}, {bits}))"


def to_bits(value: Value) -> tuple[str, Value]:
    """Its bits in memory, and the value that those are made of."""
    dtype = value.dtype
    if not dtype.is_floating_point:
        return f"bits_of({TYPES[dtype]}, int64_t({value}))", value
    value = value.unrounded or value
    if value.is_rounded and dtype == torch.bfloat16:
        return f"uvec2(floatBitsToUint({value}) >> 16, 0)", value
    return f"bits_of({TYPES[dtype]}, {value})", value


class Arithmetic(ABC):
    @abstractmethod
    def define(self, code: str, dtype: torch.dtype, *uses: Line, **traits: Any) -> Value: ...

    @abstractmethod
    def check_divisor(self, divisor: Value) -> None: ...

    def __getattr__(self, name: str) -> Any:
        return functools.partial(self.apply, SYNONYMS.get(name, name))

    def apply(self, op: str, *given: Any) -> Value:
        if op.endswith("_to_int"):
            return self.to_dtype(self.apply(op.removesuffix("_to_int"), given[0]), given[1])
        operands, dtype = self.promoted(given)
        if op in OF_BOOLS:
            operands = [self.to_dtype(each, torch.bool) for each in operands]
            return self.define(OF_BOOLS[op].format(*operands), torch.bool, *operands)
        if dtype == torch.bool and op == "bitwise_not":
            return self.apply("logical_not", *operands)
        if dtype == torch.bool:
            result = self.apply(op, *(self.to_dtype(each, torch.int32) for each in operands))
            return result if result.dtype.is_floating_point else self.to_dtype(result, dtype)
        if not dtype.is_floating_point and (op in OF_INTEGERS or op in COMPARISONS):
            return self.apply_to_integers(op, operands, dtype)
        if op not in OF_REALS and op not in COMPARISONS:
            raise NotImplementedError(f"{op} of {dtype}")
        dtype = dtype if dtype.is_floating_point else torch.float32
        operands = [self.to_dtype(each, dtype) for each in operands]
        if op in STEPS:
            operands = list(map(self.rounded, operands))
        return self.define(
            (OF_REALS.get(op) or f"{{0}} {COMPARISONS[op]} {{1}}").format(*operands),
            torch.bool if op in TESTS else dtype,
            *operands,
            quick_code=QUICKLY.get(op, "").format(*operands),
            is_step=op in STEPS,
            is_rounded=op in KEEP_ROUNDING and all(each.is_rounded for each in operands),
        )

    def apply_to_integers(self, op: str, operands: list[Value], dtype: torch.dtype) -> Value:
        if op in DIVISIONS:
            self.check_divisor(operands[1])
        is_wide = dtype == torch.int64
        code = (OF_INTEGERS.get(op) or f"{{0}} {COMPARISONS[op]} {{1}}").format(
            *operands,
            type=glsl_type(dtype),
            bits=8 * dtype.itemsize,
            last_bit=63 if is_wide else 31,
            is_wide=str(is_wide).lower(),
        )
        if op in TESTS:
            return self.define(code, torch.bool, *operands)
        code = f"wrapped({TYPES[dtype]}, {code})" if dtype.itemsize < 4 else code
        return self.define(code, dtype, *operands)

    def promoted(self, given: Any) -> tuple[list[Value], torch.dtype]:
        """Inductor has promoted a tensor op's operands, but not those of its own formulas."""
        dtype = functools.reduce(
            torch.promote_types, (each.dtype for each in given if isinstance(each, Value))
        )
        if any(isinstance(each, float) for each in given) and not dtype.is_floating_point:
            dtype = torch.float32
        values = (each if isinstance(each, Value) else literal(each, dtype) for each in given)
        return [self.to_dtype(each, dtype) for each in values], dtype

    def constant(self, value: Any, dtype: torch.dtype) -> Value:
        return literal(value, torch.float32 if dtype == torch.float64 else dtype)

    def identity(self, value: Value) -> Value:
        return value

    def where(self, condition: Value, *given: Any) -> Value:
        condition = self.to_dtype(condition, torch.bool)
        (a, b), dtype = self.promoted(given)
        is_rounded = a.is_rounded and b.is_rounded
        return self.define(
            f"{condition} ? {a} : {b}", dtype, condition, a, b, is_rounded=is_rounded
        )

    def rounded(self, value: Value) -> Value:
        if value.dtype not in HALVES or value.is_rounded:
            return value
        code = f"as_stored({TYPES[value.dtype]}, {value})"
        return self.define(
            code, value.dtype, value, is_rounded=True, is_coarse=True, unrounded=value
        )

    def to_dtype(
        self,
        value: Value,
        dtype: torch.dtype,
        src_dtype: Any = None,
        use_compute_types: bool = True,
    ) -> Value:
        if not use_compute_types:
            return self.rounded(self.to_dtype(value, dtype))
        # No tensor of a kernel's is float64, but some of Inductor's formulas ask for it.
        dtype = torch.float32 if dtype == torch.float64 else dtype
        if value.dtype == dtype:
            return value
        if dtype.is_floating_point:
            return self.define(f"float({value})", dtype, value)
        value = self.rounded(value)
        is_real = value.dtype.is_floating_point
        code = f"{glsl_type(dtype)}({value})"
        if dtype == torch.bool and is_real:
            code = f"bits_of(BOOL, {value}).x != 0"
        elif dtype != torch.bool and dtype.itemsize < 4:
            code = f"wrapped({TYPES[dtype]}, {code})"
        return self.define(code, dtype, value, is_step=is_real)

    def to_dtype_bitcast(self, value: Value, dtype: torch.dtype, src_dtype: torch.dtype) -> Value:
        bits, source = to_bits(self.to_dtype(value, src_dtype))
        return self.define(from_bits(bits, dtype), dtype, source, is_step=True, is_rounded=True)
