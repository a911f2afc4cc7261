"""Takes down what Inductor asks of one kernel: loads, stores, reductions and random numbers."""

import itertools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

import sympy
import torch
from torch._inductor.utils import sympy_index_symbol
from torch._inductor.virtualized import V
from torch.utils._sympy.value_ranges import ValueRanges, bound_sympy

from gpuops.device._compiler.arithmetic import TYPES, Arithmetic, from_bits, literal, to_bits
from gpuops.device._compiler.indexing import LaneAnalysis, Printer, R, X
from gpuops.device._compiler.program import HALVES, Line, Pass, Value, glsl_type

if TYPE_CHECKING:
    from gpuops.device._compiler.kernel import Kernel

# As shaders/reduce/ops.h names them.
REDUCTIONS = {
    "sum": "SUM",
    "prod": "PRODUCT",
    "any": "ANY",
    "max": "MAXIMUM",
    "min": "MINIMUM",
    "argmax": "MAXIMUM",
    "argmin": "MINIMUM",
    "welford_reduce": "VARIANCE",
    "welford_combine": "VARIANCE",
}


class Recorder(Arithmetic):
    """Inductor's handler of ops. Both sides of a choice are computed, so nothing branches."""

    def __init__(self, kernel: "Kernel", along_rows: bool, holds_rows: bool) -> None:
        self.kernel, self.holds_rows = kernel, holds_rows
        self.lanes = LaneAnalysis(R if along_rows else X)
        self.printer = Printer(kernel.name_of_size, self.lanes.is_size)
        self.current = Pass(0, over_places=False)
        self.passes = [self.current]
        self.last_stores: list[Line] = []
        self.numbers = itertools.count()
        self.known: dict[Any, Value] = {}
        self.stored: dict[str, Value] = {}
        self.reduced: dict[Any, Any] = {}
        self.indices: dict[sympy.Symbol, Value] = {}
        self.mask: tuple[Value, ...] = ()
        self.is_checking = False  # an index of the present node may be out of range

    def begin_places(self) -> None:
        """The pass after it takes what it has reduced."""
        self.current = Pass(len(self.passes), over_places=True)
        self.passes += [self.current, Pass(len(self.passes) + 1, over_places=False)]

    def end_places(self) -> None:
        self.current = self.passes[-1]

    @contextmanager
    def after_places(self) -> Iterator[None]:
        before, self.current = self.current, self.passes[-1]
        yield
        self.current = before

    def finish(self) -> list[Pass]:
        if self.last_stores:
            self.current = Pass(len(self.passes), over_places=False)
            self.passes.append(self.current)
            for line in self.last_stores:
                self.append(line)
        return self.passes

    def is_visible(self, value: Value) -> bool:
        owner, here = value.owner, self.current
        if owner is None or owner is here:
            return True
        is_kept = not owner.over_places or (self.holds_rows and here.over_places)
        return is_kept and owner.number < here.number

    def append(self, line: Line) -> Line:
        line.owner = self.current
        self.current.lines.append(line)
        return line

    def define(self, code: str, dtype: torch.dtype, *uses: Line, **traits: Any) -> Value:
        """In the code and the traits, @ stands for the new value's name."""
        key = code, dtype, traits.get("load"), traits.get("buffer")
        if key not in self.known or not self.is_visible(self.known[key]):
            name = f"tmp{next(self.numbers)}"
            traits = {k: v.replace("@", name) if type(v) is str else v for k, v in traits.items()}
            traits.setdefault("varies", any(each.varies for each in uses))
            self.known[key] = Value(code.replace("@", name), uses, name=name, dtype=dtype, **traits)
            self.append(self.known[key])
        return self.known[key]

    def uses_of(self, index: sympy.Expr) -> list[Value]:
        return [value for symbol, value in self.indices.items() if symbol in index.free_symbols]

    def index_expr(self, expr: sympy.Expr, dtype: torch.dtype) -> Value:
        bounds = bound_sympy(expr, {s: ValueRanges(0, n) for s, n in self.kernel.known_ranges()})
        expr = self.kernel.flattened(expr)
        is_small = not bounds.is_bool and bounds.lower >= -(2**31) and bounds.upper < 2**31
        own = torch.int64 if expr.is_integer else torch.float32
        kind = "Index" if is_small and expr.is_integer else glsl_type(own)
        if expr.is_Relational or expr.is_Boolean:
            own, code = torch.bool, self.printer.condition(self.lanes.of_a_lane(expr))
        else:
            code = f"{glsl_type(own)}({self.printer.text(self.lanes.of_a_lane(expr), kind)})"
        varies = own == torch.bool or self.lanes.step(expr) != 0
        value = self.define(code, own, *self.uses_of(expr), varies=varies, index=expr)
        converted = self.to_dtype(value, dtype)
        converted.index = expr
        return converted

    value_expr = index_expr

    def masked(self, mask: Value, body: Callable[[], Value], other: Any) -> Value:
        outer = self.mask
        self.mask = (*outer, self.to_dtype(mask, torch.bool))
        value = body()
        self.mask = outer
        value = value if isinstance(value, Value) else self.constant(value, torch.float32)
        return self.where(mask, value, literal(other, value.dtype))

    def fault_if(self, condition: str, arguments: str, *uses: Value) -> None:
        code = f"if ({' && '.join(map(str, [*self.mask, condition]))}) raise_fault({arguments});"
        if all(line.code != code for line in self.current.lines):
            self.append(Line(code, (*self.mask, *uses), is_effect=True))

    def check_divisor(self, divisor: Value) -> None:
        self.fault_if(f"{divisor} == 0", "p.zero_fault, 0, 0", divisor)

    def check_index(self, index: Value, given: Value, size: sympy.Expr) -> str:
        limit = self.printer.text(self.kernel.flattened(size), "int64_t")
        is_outside = f"uint64_t({index}) >= uint64_t({limit})"
        self.fault_if(is_outside, f"p.index_fault, {given}, uint({limit})", index, given)
        return is_outside

    def indirect_indexing(
        self, given: Value, size: Any, check: bool = True, wrap_neg: bool = True
    ) -> sympy.Symbol:
        size = sympy.sympify(size)
        index = given = self.to_dtype(given, torch.int64)
        if wrap_neg:
            from_end = self.apply("add", given, self.index_expr(size, torch.int64))
            index = self.where(self.apply("lt", given, 0), from_end, given)
        if check:
            self.check_index(index, given, size)
        symbol = sympy_index_symbol(index.name if index.owner else f"tmp{next(self.numbers)}")
        if index.owner is None:
            index = self.append(Value(index.code, name=symbol.name, dtype=index.dtype))  # type: ignore[assignment]
        self.indices[symbol], self.lanes.indirect[symbol] = index, index.varies
        return symbol

    def check_bounds(self, expr: sympy.Expr, size: sympy.Expr, lower: bool, upper: bool) -> None:
        index = self.index_expr(expr, torch.int64)
        self.check_index(index, index, size)
        self.is_checking = True

    def load(self, name: str, index: sympy.Expr) -> Value:
        index = self.kernel.flattened(index)
        uses = self.uses_of(index)
        if name in self.stored and not uses and self.is_visible(self.stored[name]):
            return self.stored[name]
        if name in self.stored:
            self.kernel.must_keep_buffers.add(name)
        dtype, base = V.graph.get_dtype(name), self.kernel.args.input(name)
        kind, is_guarded = TYPES[dtype], bool(self.mask or uses or self.is_checking)
        length = f"{base}_length" if is_guarded else "UNGUARDED"

        is_vector = self.lanes.is_vector(index)
        varies = is_vector or self.lanes.step(index) != 0
        at = self.printer.text(index if is_vector else self.lanes.of_a_lane(index))
        bits = f"load_item({kind}, element({kind}, {base}, {at}, {length}))"
        lanes = f"load_lanes({kind}, {base}, {at}, {length})"
        parts: dict[str, Any] = {}
        if is_vector and uses:
            parts = {"opening": "Lanes @s;"}
            bits = f"get_lane({kind}, lane == 0 ? (@s = {lanes}) : @s, lane)"
        elif is_vector:
            parts = {"declaration": "Lanes @s[TURNS];", "load": f"@s[turn] = {lanes};"}
            bits = f"get_lane({kind}, @s[turn], lane)"
        elif not varies and not uses:
            parts = {"declaration": "uvec2 @s[TURNS];", "load": f"@s[turn] = {bits};"}
            bits = "@s[turn]"
        parts |= {
            "buffer": name,
            "argument": base,
            "is_vector": is_vector,
            "is_guarded": is_guarded,
        }
        return self.define(
            from_bits(bits, dtype), dtype, *uses, varies=varies, is_rounded=True, **parts
        )

    def store(self, name: str, index: sympy.Expr, value: Value, mode: str | None = None) -> None:
        index = self.kernel.flattened(index)
        if mode is not None or self.uses_of(index):
            raise NotImplementedError("a scatter")
        dtype = V.graph.get_dtype(name)
        value = self.to_dtype(value, dtype)
        self.kernel.store_buffer_names.add(name)
        for each in (name, *self.kernel.mutated_by(name)):
            self.stored[each] = value
        if name in V.graph.removed_buffers:
            return
        kind, base = TYPES[dtype], self.kernel.args.output(name)
        bits, source = to_bits(value)
        line = Line(
            "", (source,), buffer=name, argument=base, is_effect=True, is_coarse=dtype in HALVES
        )
        if self.lanes.is_vector(index):
            lanes = f"stored{next(self.numbers)}"
            line.opening = f"Lanes {lanes} = NO_LANES;"
            line.code, stored = f"set_lane({kind}, {lanes}, lane, {bits});", lanes
            if dtype in HALVES and not source.is_rounded:
                line.code = f"set_lane(FLOAT32, {lanes}, lane, bits_of(FLOAT32, {source}));"
                stored = f"rounded_lanes({kind}, {lanes})"
            line.closing = f"store_lanes({kind}, {base}, {self.printer.text(index)}, {stored});"
            line.is_vector = True
        else:
            at = self.printer.text(self.lanes.of_a_lane(index))
            line.code = f"store_element({kind}, {base}, {at}, {bits});"
        if self.kernel.reduces and not self.current.over_places:
            self.last_stores.append(line)
        else:
            self.append(line)

    def store_reduction(self, name: str, index: sympy.Expr, value: Value) -> None:
        with self.after_places():
            self.store(name, index, value)

    def reduction(self, dtype: torch.dtype, src_dtype: torch.dtype, op: str, given: Any) -> Any:
        key = op, dtype, given if isinstance(given, Value) else tuple(given)
        if key not in self.reduced:
            if op == "welford_reduce" and self.holds_rows:
                self.reduced[key] = self.moments_in_two_passes(self.to_dtype(given, torch.float32))
            else:
                self.reduced[key] = self.reduce(dtype, op, given)
        return self.reduced[key]

    def moments_in_two_passes(self, value: Value) -> tuple[Value, ...]:
        total = self.reduce(torch.float32, "sum", value)
        self.end_places()
        count = self.index_expr(self.kernel.places, torch.float32)
        mean = self.apply("truediv", total, count)
        self.begin_places()
        squares = self.apply("square", self.apply("sub", value, mean))
        return mean, self.reduce(torch.float32, "sum", squares), count

    def reduce(self, dtype: torch.dtype, op: str, given: Any) -> Any:
        has_place, has_moments = op.startswith("arg"), op.startswith("welford")
        values = [given] if isinstance(given, Value) else list(given)
        values = list(map(self.rounded, values)) if has_place else values
        is_real = has_moments or values[0].dtype.is_floating_point
        state = f"uvec4(words_of({'float' if is_real else 'int64_t'}({values[0]})), "
        state += f"uint({self.printer.text(self.lanes.of_a_lane(R))}), 0)" if has_place else "0, 0)"
        if has_moments:
            state = (
                f"moments_of({given})"
                if len(values) == 1
                else (f"floatBitsToUint(vec4({', '.join(map(str, values))}, 0))")
            )
        kind = f"Reduction({REDUCTIONS[op]}, {str(is_real).lower()}, {str(has_place).lower()})"
        name = f"state{next(self.numbers)}"
        own, each = f"{name}[lane % ITEM_LANES]", f"FOR(lane, ITEM_LANES) {name}[lane] ="
        line = Line(
            f"{own} = combine({kind}, {own}, {state});",
            tuple(values),
            declaration=f"uvec4 {name}[ITEM_LANES]; {each} empty_state({kind});",
            ending=f"{each} merged({kind}, {name}[lane]);",
            varies=self.lanes.axis == X,
            is_step=has_place,
        )
        self.append(line)

        def result(code: str, dtype: torch.dtype) -> Value:
            return self.define(code, dtype, line)

        with self.after_places():
            if has_moments:
                return tuple(result(f"uintBitsToFloat({own}.{c})", torch.float32) for c in "xyz")
            if is_real and not has_place:
                return result(f"REAL_IN({own})", dtype if dtype in HALVES else torch.float32)
            code = f"int64_t({own}.z)" if has_place else f"INTEGER_IN({own})"
            return self.to_dtype(result(code, torch.int64), dtype)

    def load_seed(self, name: str, offset: int) -> Value:
        return self.load(name, sympy.Integer(offset))

    def element_of(self, offset: Value) -> Value:
        """Inductor counts a draw's elements in 32 bits, however many there are."""
        if offset.index is None:
            return self.to_dtype(offset, torch.int64)
        code = self.printer.text(self.lanes.of_a_lane(offset.index), "int64_t")
        return self.define(code, torch.int64, *self.uses_of(offset.index), varies=True)

    def draw(self, template: str, seed: Value, offset: Value) -> Value:
        if offset.index is not None and self.lanes.is_vector(offset.index):
            first, uses = self.printer.text(offset.index), self.uses_of(offset.index)
            words, share = f"lanes_words({seed}, {first}, lane)", f"lanes_share({first}, lane)"
        else:
            uses = [self.element_of(offset)]
            words, share = f"words_for({seed}, {uses[0]})", f"uint({uses[0]}) & 3u"
        return self.define(template.format(words, share), torch.float32, seed, *uses, varies=True)

    def rand(self, seed: Value, offset: Value) -> Value:
        return self.draw("unit_interval({0})[{1}]", seed, offset)

    def randn(self, seed: Value, offset: Value) -> Value:
        return self.draw("normal({0}, {1}, 1)", seed, offset)

    def randint64(self, seed: Value, offset: Value, low: Value, high: Value) -> Value:
        uses = seed, self.element_of(offset), low, high
        return self.define(f"random_integer({', '.join(map(str, uses))})", torch.int64, *uses)
