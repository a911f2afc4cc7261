"""Times one contender under every combination of some tuning overrides.

python -m benchmarks.sweep "loss kernel" "entropy_$" cross_entropy.threads=256,512
"""

import argparse
import itertools
import re
from dataclasses import replace

from benchmarks.harness import Measurement, measure
from benchmarks.suite import select, show
from gpuops import _C


def sweep(cases: str, contenders: str, axes: list[str]) -> None:
    grid = {name: values.split(",") for name, values in (axis.split("=") for axis in axes)}
    for case in select(cases):
        copies: list[Measurement] = []
        for contender in case.contenders():
            if isinstance(contender, Measurement):
                continue
            if contender.name.startswith("device copy"):
                copies.append(measure(replace(contender, repeats=5)))
                show(copies[-1], [])
            if not re.search(contenders, contender.name):
                continue
            for values in itertools.product(*grid.values()):
                for name, value in zip(grid, values, strict=True):
                    _C.set_tuning(name, int(value))
                label = f"{contender.name} {' '.join(values)}"
                variant = replace(contender, name=label, repeats=max(5, contender.repeats // 3))
                try:
                    show(measure(variant, case.cold_cache), copies)
                except (AssertionError, RuntimeError) as error:
                    print(f"  {label} FAILED: {error}")
            for name in grid:
                _C.set_tuning(name, None)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", help="a regular expression for the cases' titles")
    parser.add_argument("contenders", help="a regular expression for the contenders' names")
    parser.add_argument("axes", nargs="*", metavar="name=value,value")
    arguments = parser.parse_args()
    sweep(arguments.cases, arguments.contenders, arguments.axes)
