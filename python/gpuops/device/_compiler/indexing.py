"""Inductor's index expressions: how they change from lane to lane, and their GLSL."""

import functools
from collections.abc import Callable
from dataclasses import dataclass, field

import sympy
from torch.utils._sympy.functions import FloorDiv, Identity, ModularIndexing

X, R, LANE = sympy.symbols("x r lane", integer=True, nonnegative=True)
LEAST_LANES = 4  # a smaller vector is not worth having


@dataclass
class LaneAnalysis:
    """Its answers hold if each of `multiples` is a multiple of the number of lanes."""

    axis: sympy.Symbol
    # The symbols that stand for a tensor's values, and whether each differs between lanes.
    indirect: dict[sympy.Symbol, bool] = field(default_factory=dict)
    multiples: list[sympy.Expr] = field(default_factory=list)

    def is_size(self, expr: sympy.Expr) -> bool:
        return not expr.free_symbols & {X, R, *self.indirect}

    def step(self, expr: sympy.Expr) -> sympy.Expr | None:
        """What each lane adds to the one before, if that is always the same."""
        known = len(self.multiples)
        step = self._step(expr)
        if step is None:
            del self.multiples[known:]
        return step

    def is_vector(self, expr: sympy.Expr) -> bool:
        """Whether the lanes are neighbours, of which the first is at a multiple of their number."""
        known = len(self.multiples)
        is_vector = self._step(expr) == 1 and self._is_multiple(expr)
        if not is_vector:
            del self.multiples[known:]
        return is_vector

    def of_a_lane(self, expr: sympy.Expr) -> sympy.Expr:
        """`expr` is the first lane's. As much of it as can be stays the same for all."""
        if (step := self.step(expr)) is not None:
            return expr + step * LANE
        return expr.func(*map(self.of_a_lane, expr.args)) if expr.args else expr

    def _step(self, expr: sympy.Expr) -> sympy.Expr | None:
        if not any(s == self.axis or self.indirect.get(s) for s in expr.free_symbols):
            return sympy.S.Zero
        if expr == self.axis:
            return sympy.S.One
        steps = [self._step(each) for each in expr.args]
        if not steps or None in steps:
            return None
        if expr.is_Add or isinstance(expr, Identity):
            return sympy.Add(*steps)
        if not any(step != 0 for step in steps):
            return sympy.S.Zero
        if expr.is_Mul and sum(step != 0 for step in steps) == 1:
            return sympy.Mul(*(a if s == 0 else s for a, s in zip(expr.args, steps, strict=True)))
        if isinstance(expr, (FloorDiv, ModularIndexing)) and steps[0] == 1:
            base, divisor, *modulus = expr.args
            wraps = divisor == 1 and bool(modulus)
            period = modulus[0] if wraps else divisor
            if self.is_size(period) and self._is_multiple(period) and self._is_multiple(base):
                return sympy.Integer(wraps)
        return None

    def _is_multiple(self, expr: sympy.Expr) -> bool:
        if expr == self.axis:
            return True
        if expr.is_number:
            return bool(expr.is_integer and expr % LEAST_LANES == 0 and self._assume(expr))
        if expr.is_Mul and expr.args[0].is_Integer and expr.args[0] % (2 * LEAST_LANES) == 0:
            return True
        if self.is_size(expr):
            return self._assume(expr)
        if expr.is_Add or isinstance(expr, Identity):
            return all(map(self._is_multiple, expr.args))
        if expr.is_Mul:
            sizes = sympy.Mul(*filter(self.is_size, expr.args))
            others = (each for each in expr.args if not self.is_size(each))
            return self._is_multiple(sizes) or any(map(self._is_multiple, others))
        if isinstance(expr, ModularIndexing) and expr.args[1] == 1:
            return self._is_multiple(expr.args[0]) and self._is_multiple(expr.args[2])
        return False

    def _assume(self, size: sympy.Expr) -> bool:
        self.multiples.append(size)
        return bool(size.is_integer)


def integer_literal(value: int, kind: str) -> str:
    return f"{kind}({value})" if abs(value) < 2**31 else f"{kind}({value % 2**64:#x}ul)"


@dataclass
class Printer:
    name_of_size: Callable[[sympy.Expr], str]  # the host computes it
    is_size: Callable[[sympy.Expr], bool]

    def text(self, expr: sympy.Expr, kind: str = "Index") -> str:
        """`kind` is the GLSL type to compute in, unless `expr` is not an integer."""
        name = type(expr).__name__
        if expr.is_Integer:
            return integer_literal(int(expr), kind)
        if expr.is_number:
            return f"{kind}({float(expr)!r})"
        if name in ("Identity", "ToFloat"):
            return self.text(expr.args[0], kind)
        if expr.is_integer and kind == "float":
            return f"float({self.text(expr, 'int64_t')})"
        is_polynomial = expr.is_Add or expr.is_Mul or (expr.is_Pow and expr.exp.is_Integer)
        if (
            not is_polynomial
            and expr.is_integer
            and self.is_size(expr)
            and LANE not in expr.free_symbols
        ):
            return f"{kind}({self.name_of_size(expr)})"
        if expr.is_Symbol:
            return f"{kind}({expr})"
        if name in ("FloorDiv", "CleanDiv", "ModularIndexing", "Mod", "PythonMod"):
            return f"{kind}({self.division(expr, kind)})"
        if not expr.is_integer and kind != "float":
            return f"{kind}({self.text(expr, 'float')})"
        if name == "Where":
            condition, *choices = expr.args
            return (
                f"({self.condition(condition)} ? {' : '.join(self.text(c, kind) for c in choices)})"
            )
        parts = [self.text(each, kind) for each in expr.args]
        if expr.is_Add or expr.is_Mul:
            return f"({(' + ' if expr.is_Add else ' * ').join(parts)})"
        if is_polynomial:
            product = " * ".join([parts[0]] * abs(expr.exp))
            return f"({product})" if expr.exp > 0 else f"quotient(1, {product})"
        if name in ("Min", "Max"):
            return functools.reduce(lambda a, b: f"{name.lower()}({a}, {b})", parts)
        if name in ("IntTrueDiv", "FloatTrueDiv"):
            return f"quotient({', '.join(parts)})"
        if name == "Abs":
            return f"abs({parts[0]})"
        raise NotImplementedError(f"an index with {name}")

    def condition(self, expr: sympy.Basic) -> str:
        if isinstance(expr, (sympy.And, sympy.Or)):
            operator = " && " if isinstance(expr, sympy.And) else " || "
            return f"({operator.join(map(self.condition, expr.args))})"
        return f"({self.text(expr.lhs, 'int64_t')} {expr.rel_op} {self.text(expr.rhs, 'int64_t')})"

    def division(self, expr: sympy.Expr, kind: str) -> str:
        base, *rest = expr.args
        # Those fit an index, and dividing in 64 bits is slow.
        if base in (X, R, X + LANE, R + LANE) and all(each.is_positive for each in rest):
            kind = "Index" if all(not each.is_Integer or each < 2**31 for each in rest) else kind
        divides = isinstance(expr, (FloorDiv, ModularIndexing))
        text = self.text(base, kind)
        for by, gives_quotient in zip(rest, (divides, False), strict=False):
            divisor = self.text(by, kind)
            if not by.is_nonnegative:
                both = f"floored_division(int64_t({text}), int64_t({divisor}), true)"
                text = f"{kind}({both}.{'x' if gives_quotient else 'y'})"
            elif by != 1 or not gives_quotient:
                text = f"index_{'quotient' if gives_quotient else 'remainder'}({text}, {divisor})"
        return text
