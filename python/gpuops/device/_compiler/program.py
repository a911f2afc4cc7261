"""A kernel as lines of GLSL in passes, and the source that they make.

shaders/generated/parameters.h explains items, places, lanes and turns.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field

import sympy
import torch

HALVES = (torch.float16, torch.bfloat16)


def glsl_type(dtype: torch.dtype) -> str:
    if dtype.is_floating_point:
        return "float"
    return {torch.bool: "bool", torch.int64: "int64_t"}.get(dtype, "int")


@dataclass(eq=False)
class Line:
    """What each lane does, with the parts that its thread does for all of them."""

    code: str
    uses: tuple[Line, ...] = ()
    declaration: str = ""  # before the pass
    load: str = ""  # for every turn, before any turn computes
    opening: str = ""  # before the lanes
    closing: str = ""  # after them
    ending: str = ""  # after the pass
    buffer: str | None = None  # that it reads or writes
    argument: str = ""  # the kernel's name for that buffer
    is_vector: bool = False
    is_guarded: bool = False
    is_effect: bool = False
    varies: bool = False  # from lane to lane
    # Whether an error of a few ULP in what it uses can show in full, or is always rounded away.
    is_step: bool = False
    is_coarse: bool = False
    owner: Pass | None = None  # a literal has none


@dataclass(eq=False)
class Value(Line):
    name: str = ""
    dtype: torch.dtype = torch.float32
    quick_code: str = ""  # wrong by a few ULP
    is_rounded: bool = False  # a 16-bit one is computed in float32, and need not be
    unrounded: Value | None = None
    index: sympy.Expr | None = None  # what it is the value of

    def __str__(self) -> str:
        return self.name


@dataclass(eq=False)
class Pass:
    """Over a thread's places, or else over its items."""

    number: int
    over_places: bool
    lines: list[Line] = field(default_factory=list)


def needed(lines: list[Line]) -> set[Line]:
    found = set(lines)
    while lines:
        lines = list({used for line in lines for used in line.uses} - found)
        found.update(lines)
    return found


def indented(lines: list[str]) -> list[str]:
    return [f"  {line}" for line in lines if line]


class Program:
    """The lines that some effect needs, once those that write `removed` buffers are gone."""

    def __init__(self, passes: list[Pass], reduces: bool, removed: set[str]) -> None:
        self.passes, self.reduces = passes, reduces
        lines = [line for each in passes for line in each.lines]
        live = needed([line for line in lines if line.is_effect and line.buffer not in removed])
        self.lines = [line for line in lines if line in live]
        self.exact: set[Line] = set()
        for line in reversed(self.lines):
            if line.is_step or (not line.is_coarse and (line.is_effect or line in self.exact)):
                self.exact.update(line.uses)
        self.held = [value for each in passes for value in self.taken_over(each)]
        self.held = list(dict.fromkeys(self.held))

    def count_held_places(self) -> int:
        return sum(is_of_a_place(value) for value in self.held)

    def taken_over(self, own: Pass) -> list[Value]:
        """The values that come from earlier passes."""
        uses = dict.fromkeys(used for line in self.lines if line.owner is own for used in line.uses)
        return [each for each in uses if isinstance(each, Value) and each.owner not in (own, None)]

    def statements(self) -> Iterator[str]:
        for value in self.held:
            count = "TURNS * LANES" if is_of_a_place(value) else "ITEM_LANES"
            yield f"{glsl_type(value.dtype)} held_{value}[{count}];"
        for each in self.passes:
            if lines := [line for line in self.lines if line.owner is each]:
                if each is self.passes[-1] and self.reduces:
                    yield "barrier();  // the other sharers may yet read what this one overwrites"
                yield from filter(None, self.statements_of(each, lines))

    def statements_of(self, own: Pass, lines: list[Line]) -> list[str]:
        turns = "1" if self.reduces and not own.over_places else "TURNS"
        find = "find_item(items, turn);"
        exists = "exists && sharer == 0" if own is self.passes[-1] else "exists"
        if own.over_places:
            find = "find_place(items, places, done, turn);"
        of_a_lane = [
            *(f"{glsl_type(v.dtype)} {v} = {held_slot(v)};" for v in self.taken_over(own)),
            *map(self.statement, lines),
            *(f"{held_slot(value)} = {value};" for value in self.held if value.owner is own),
        ]
        of_a_turn = [
            find,
            f"if (!({exists})) continue;",
            *(line.opening for line in lines),
            f"FOR(lane, {'LANES' if own.over_places else 'ITEM_LANES'}) {{",
            *indented(of_a_lane),
            "}",
            *(line.closing for line in lines),
        ]
        loads = [f"FOR(turn, {turns}) {{", *indented([find, *(line.load for line in lines)]), "}"]
        return [
            *(line.declaration for line in lines),
            "FOR_ROUNDS(places) {" if own.over_places else "{",
            *indented([*loads, f"FOR(turn, {turns}) {{", *indented(of_a_turn), "}"]),
            "}",
            *(line.ending for line in lines),
        ]

    def statement(self, line: Line) -> str:
        if not isinstance(line, Value):
            return line.code
        code = line.code if line in self.exact else line.quick_code or line.code
        return f"{glsl_type(line.dtype)} {line} = {code};"


def is_of_a_place(value: Value) -> bool:
    return value.owner is not None and value.owner.over_places


def held_slot(value: Value) -> str:
    return f"held_{value}[{'turn * LANES + lane' if is_of_a_place(value) else 'lane % ITEM_LANES'}]"
