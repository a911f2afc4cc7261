"""One generated kernel: its form, its arguments, its source and its call."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import sympy
import torch
from torch._inductor.codegen.simd import SIMDKernel
from torch._inductor.virtualized import V

from gpuops.device._compiler.indexing import LEAST_LANES, R, X
from gpuops.device._compiler.program import Program, indented
from gpuops.device._compiler.recorder import Recorder

# As in shaders/generated/parameters.h.
POINTWISE, COLUMNS, LONG_ROWS, HELD_ROWS = range(4)
WRITTEN, IN_VECTORS, GUARDED = 1, 2, 4

LONGEST_HELD_ROW = 8192
# A longer sum would keep one workgroup busy for too long, and lose digits.
MOST_PLACES = 2**20


class Kernel(SIMDKernel[Any]):
    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options)
        self.reduces = self.features.is_reduction()
        self.items = self.range_trees[0].numel
        self.places = self.range_trees[-1].numel if self.reduces else sympy.S.One
        self.sizes: dict[sympy.Expr, str] = {}
        self.recorder: Recorder | None = None

    def __enter__(self) -> "Kernel":
        self.exit_stack.__enter__()
        self.exit_stack.enter_context(V.set_kernel_handler(self))
        return self

    def finalize_indexing(self, indices: Any) -> None:
        """The last step before Inductor runs its ops."""
        self.form = POINTWISE
        if self.reduces:
            across, along = self.count_contiguous_reads()
            is_held = self.places.is_number and 0 < self.places <= LONGEST_HELD_ROW
            self.form = COLUMNS if across > along else HELD_ROWS if is_held else LONG_ROWS
            self.guard_length()
        self.recorder = Recorder(self, self.form >= LONG_ROWS, self.form == HELD_ROWS)
        self.exit_stack.enter_context(V.set_ops_handler(self.recorder))  # type: ignore[arg-type]
        if self.reduces:
            self.recorder.begin_places()

    def count_contiguous_reads(self) -> tuple[int, int]:
        """Those of the reductions from item to item, and from place to place."""
        across = along = 0
        for body in (node._body for node in self.features.reduction_nodes()):
            for index in body.get_read_exprs():
                if index.free_symbols & set(body.reduce_vars):
                    origin = dict.fromkeys(body.var_ranges, 0)
                    start = index.subs(origin)
                    next_item, next_place = (
                        index.subs(origin | dict.fromkeys(axes[-1:], 1)) - start
                        for axes in (body.iter_vars, body.reduce_vars)
                    )
                    across, along = across + (next_item == 1), along + (next_place == 1)
        return across, along

    def guard_length(self) -> None:
        """Inductor splits a reduction by the first sizes, so a far longer one compiles again."""
        sizes = V.graph.sizevars
        seen = sizes.optimization_hint(self.places, fallback=0)
        if seen and not self.places.is_number:
            limit = max(min(256 * seen, MOST_PLACES), 2**16, 2 * seen)
            sizes.guard_or_false(sympy.Le(self.places, limit))

    @contextmanager
    def disable_reduction(self) -> Iterator[None]:
        if self.recorder:
            self.recorder.end_places()
        self.inside_reduction = False
        yield
        self.inside_reduction = self.reduces
        if self.recorder:
            self.recorder.begin_places()

    def codegen_iteration_ranges_entry(self, entry: Any) -> None:
        """`flattened` leaves none of them in an index."""

    def flattened(self, index: sympy.Expr) -> sympy.Expr:
        """In terms of x, r, sizes and loaded values."""
        index = self.prepare_indexing(index)
        index = index.xreplace({symbol: own.expr for symbol, own in self.range_tree_nodes.items()})
        roots = {tree.index_sym(): X if tree.prefix == "x" else R for tree in self.range_trees}
        return V.graph.sizevars.remove_precomputed_replacements(index.xreplace(roots))

    def known_ranges(self) -> list[tuple[sympy.Symbol, int]]:
        return [(symbol, size) for symbol, size in self.var_ranges().items() if size.is_number]

    def name_of_size(self, size: sympy.Expr) -> str:
        return self.sizes.setdefault(size, f"size{len(self.sizes)}")

    def mutated_by(self, name: str) -> list[str]:
        if self.current_node is None or name not in V.graph.name_to_buffer:
            return []
        return list(self.current_node.get_output(name).get_mutations())

    def codegen_kernel(self) -> str:
        recorder = self.recorder
        assert recorder is not None
        removed = {*self.removed_buffers, *self.inplaced_to_remove, *V.graph.removed_buffers}
        program = Program(recorder.finish(), self.reduces, removed)
        items, places = (recorder.printer.text(size) for size in (self.items, self.places))

        self.tensors: dict[str, str] = {}  # by the kernel's name for each
        roles: dict[str, int] = {}
        inner_names, outer_names, *_ = self.args.python_argdefs()
        outer = dict(zip((each.name for each in inner_names), outer_names, strict=True))
        accesses = [(line, line.buffer) for line in program.lines if line.buffer]
        for line, _ in accesses:
            name = line.argument
            self.tensors[name] = outer[name]
            roles[name] = roles.get(name, 0) | WRITTEN * line.is_effect
            roles[name] |= IN_VECTORS * line.is_vector | GUARDED * line.is_guarded

        words = [f"int64_t {name} = int64_t(word(@));" for name in self.sizes.values()]
        for name, role in roles.items():
            words.append(f"Address {name} = word(@);")
            if role & GUARDED:
                words.append(f"UnsignedIndex {name}_length = as_length(word(@));")
        widths = [
            (V.graph.get_dtype(buffer).itemsize, line.is_effect)
            for line, buffer in accesses
            if line.is_vector
        ]
        # A store of two vectors leaves each instruction half of every sector.
        is_narrow = any(width <= 2 for width, _ in widths) and not any(
            width == 8 or (width == 4 and is_store) for width, is_store in widths
        )
        self.traits = {
            "form": self.form,
            "lanes": 2 * LEAST_LANES if is_narrow else LEAST_LANES,
            "held": program.count_held_places(),
            "cost": sum(V.graph.get_dtype(b).itemsize for _, b in accesses)
            + len(program.lines) // 4,
            "roles": list(roles.values()),
        }
        index = "int" if self.features.select_index_dtype() == torch.int32 else "int64_t"
        main = [
            "if (group_index() >= p.groups.count) return;",
            *(line.replace("@", str(i)) for i, line in enumerate(words)),
            f"Index items = {items}, places = {places};",
            *program.statements(),
        ]
        head = [
            "#version 460",
            f"#define FORM {self.form}",
            f"#define WORDS {len(words)}",
            f"#define Index {index}",
            f"#define UnsignedIndex u{index}",
            '#include "generated/frame.glsl"',
        ]
        return "\n".join([*head, "void main() {", *indented(main), "}", ""])

    def call_kernel(self, name: str, *_: Any, **__: Any) -> None:
        assert self.recorder is not None
        size = V.graph.wrapper_code.codegen_sizevar
        multiples = dict.fromkeys(self.recorder.lanes.multiples)
        multiple = str(math.gcd(*(int(each) for each in multiples if each.is_number)))
        if others := [size(each) for each in multiples if not each.is_number]:
            multiple = f"math.gcd({multiple}, {', '.join(others)})"
        V.graph.wrapper_code.writeline(
            f"{name}([{', '.join(self.tensors.values())}], [{', '.join(map(size, self.sizes))}], "
            f"{size(self.items)}, {size(self.places)}, {multiple})"
        )
