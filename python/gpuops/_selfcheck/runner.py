"""Runs cases in other processes, since a driver may crash and reads GPUOPS_DISABLE only once."""

import json
import os
import subprocess
import sys
from collections.abc import Sequence
from dataclasses import dataclass, field

MARK = "outcome "  # a driver may print too
OPENING = "opening the device"  # stands for a case


@dataclass
class Outcome:
    case: str
    kernels: list[str] = field(default_factory=list)
    faults: list[str] = field(default_factory=list)
    crashed: bool = False


def disable_value(features: Sequence[str]) -> str:
    """GPUOPS_DISABLE with those features added."""
    return ",".join(filter(None, [os.environ.get("GPUOPS_DISABLE"), *features]))


def run_cases(names: Sequence[str], device: str, disabled: Sequence[str] = ()) -> list[Outcome]:
    outcomes: list[Outcome] = []
    while len(outcomes) < len(names):
        child = subprocess.run(
            [sys.executable, "-m", "gpuops._selfcheck.worker", device],
            input="\n".join(names[len(outcomes) :]),
            env=os.environ | {"GPUOPS_DISABLE": disable_value(disabled)},
            capture_output=True,
            text=True,
            errors="replace",
        )
        lines = [line for line in child.stdout.splitlines() if line.startswith(MARK)]
        outcomes += [Outcome(**json.loads(line.removeprefix(MARK))) for line in lines]
        if len(outcomes) < len(names) and (child.returncode != 0 or not lines):
            faults = [f"the process ended with status {child.returncode}"]
            faults += child.stderr.strip().splitlines()[-1:]
            outcomes.append(Outcome(names[len(outcomes)], faults=faults, crashed=True))
    return outcomes


def find_cure(
    failed: Sequence[Outcome], device: str, features: Sequence[str]
) -> tuple[list[str], list[str]]:
    """The cases that pass without all `features`, and those of them that must stay off.

    Where turning off either of two would do, the earlier stays on.
    """
    retried = run_cases([outcome.case for outcome in failed], device, features)
    cured = [before for before, after in zip(failed, retried, strict=True) if not after.faults]
    if not cured:
        return [], []
    # One case speaks for those of its op that ran the same kernels.
    samples = list({(o.case.split()[0], *o.kernels): o.case for o in cured}.values())
    off = list(features)

    def turn_on(group: Sequence[str]) -> None:
        others = [name for name in off if name not in group]
        # With all of them on, the cases have just failed.
        if others and not any(o.faults for o in run_cases(samples, device, others)):
            off[:] = others
        elif len(group) > 1:
            turn_on(group[: len(group) // 2])
            turn_on(group[len(group) // 2 :])

    turn_on(features)
    return [outcome.case for outcome in cured], off
