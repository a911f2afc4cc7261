"""Finds the loops in AMD's and Intel's assembly, to count what an inner one costs."""

import re

LABEL = re.compile(r"(BB\d+|LABEL\d+):")
JUMP = re.compile(r"(?:s_c?branch\w*|while\(\d+\)\s+JIP:)\s+(BB\d+|LABEL\d+)")
INSTRUCTION = re.compile(r"\t[a-z]\w+_.*;|\S.*\{ align1")
BARRIER = re.compile(r"s_barrier|sync bar")


def loops_of(lines):
    starts = {}
    for end, line in enumerate(lines):
        if label := LABEL.match(line):
            starts[label[1]] = end
        elif (jump := JUMP.search(line)) and jump[1] in starts:
            yield lines[starts[jump[1]] : end + 1]


def instructions_of_a_step(assembly):
    """Of shaders/linear_rows: the last loop before the last barrier. None for other assembly."""
    lines = assembly.splitlines()
    last = max((i for i, line in enumerate(lines) if BARRIER.search(line)), default=0)
    loops = [each for each in loops_of(lines[:last]) if not any(map(BARRIER.search, each))]
    return sum(bool(INSTRUCTION.search(line)) for line in loops[-1]) if loops else None
