"""Compiles the pipelines that the self-check's cases choose on each chip, and checks their cost."""

import argparse
import math
import os
import re
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from chips import CHIPS, compile_cases
from loops import instructions_of_a_step

from gpuops import _C

MAX_SECONDS = 3
# The others are bound by memory, and may not spill at all.
COMPUTE_BOUND = re.compile(
    r"(matmul|linear_rows|matrix_probe|int8_linear|attention)(?!_(sum_splits|ranges|gather|mask_ranges|scale$))"
)
TILE_SIDES = slice(3, 6)  # of shaders/product/tile_constants.h
RUN = 9  # of shaders/linear_rows/parameters.h
NVIDIA_ONLY = re.compile(r"_nv2_")


def excesses(pipeline, driver):
    allowed = driver.spill_budget if COMPUTE_BOUND.match(pipeline.kernel) else 0
    over = {"SPILLS": pipeline.spills > allowed, "SLOW": pipeline.seconds > MAX_SECONDS}
    return [name for name, exceeded in over.items() if exceeded]


def cost_of_a_term(pipeline, driver):
    """For each term or weight that a thread takes in one step. It compares inner loops."""
    if pipeline.kernel.startswith("linear_rows"):
        step = instructions_of_a_step(pipeline.assembly)
        return f"{step / (4 * pipeline.constants[RUN]):.1f}" if step else ""
    if pipeline.kernel not in ("matmul", "matmul_dots"):
        return ""
    terms = math.prod(pipeline.constants[TILE_SIDES]) / pipeline.constants[0]
    return f"{pipeline.statistics[driver.cost] / terms:.1f}"


def report(chip, found, verbose):
    """Prints a chip's table, and returns its failures."""
    driver = CHIPS[chip][0]
    print(f"== {chip}", *found.device[: None if verbose else 1], sep="\n")
    print(f"{'':4}{'kernel':30} threads lanes registers spills    cost  a term seconds")
    failures = list(found.errors)
    for number, p in sorted(found.pipelines.items(), key=lambda entry: entry[1].kernel):
        over = " ".join(excesses(p, driver))
        print(
            f"{number:3} {p.kernel:30} {p.constants[0]:7} {p.lanes:5} {p.registers:9} {p.spills:6} "
            f"{p.statistics[driver.cost]:7} {cost_of_a_term(p, driver):7} "
            f"{p.seconds:7.2f} {over:11} {p.case}"
        )
        if verbose:
            constants = [f"{id}={value}" for id, value in enumerate(p.constants) if value]
            print("      constants:", *constants)
            print("     ", ", ".join(f"{name} {value}" for name, value in p.statistics.items()))
    for kernel in sorted({p.kernel for p in found.pipelines.values()}):
        own = [p for p in found.pipelines.values() if p.kernel == kernel]
        if count := sum(bool(excesses(p, driver)) for p in own):
            failures.append(
                f"{kernel}: {count} of {len(own)} pipelines over budget, with up to "
                f"{max(p.spills for p in own)} spills and {max(p.seconds for p in own):.1f} s"
            )
    if not found.pipelines:
        failures.append("no pipeline was compiled")
    sys.stdout.flush()
    return [f"{chip}: {failure}" for failure in failures]


def parse_arguments():
    parser = argparse.ArgumentParser("test-vendors", description=__doc__)
    parser.add_argument("work", type=Path, help=argparse.SUPPRESS)
    parser.add_argument("--chips", nargs="+", choices=CHIPS, default=list(CHIPS))
    parser.add_argument("--only", default="", metavar="REGEX", help="the cases whose names match")
    parser.add_argument(
        "--dump",
        type=Path,
        metavar="FOLDER",
        help="for the IR and the assembly, which also gives the instructions for each weight",
    )
    parser.add_argument(
        "--verbose",
        action="store_true",
        help="also each device's limits, and each pipeline's nonzero constants and statistics",
    )
    return parser.parse_args()


def main():
    arguments = parse_arguments()

    def compile_for(chip):
        code_folder = arguments.dump and arguments.dump / chip
        return compile_cases(arguments.work, chip, arguments.only, code_folder)

    failures, compiled = [], set()
    with ThreadPoolExecutor(int(os.environ.get("TEST_JOBS", os.cpu_count()))) as pool:
        for chip, found in zip(
            arguments.chips, pool.map(compile_for, arguments.chips), strict=True
        ):
            failures += report(chip, found, arguments.verbose)
            compiled |= {pipeline.kernel for pipeline in found.pipelines.values()}
    if not arguments.only and set(arguments.chips) == set(CHIPS):
        missed = sorted(
            name for name in set(_C.shaders()) - compiled if not NVIDIA_ONLY.search(name)
        )
        failures += [
            f"{name} was compiled on no chip: add a case that reaches it" for name in missed
        ]
    print("== failures" if failures else "== all within budget", *failures, sep="\n")
    return bool(failures)


if __name__ == "__main__":
    sys.exit(main())
