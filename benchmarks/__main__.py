"""Checks and times gpuops beside the peers that can run here, and writes the results as JSON."""

import argparse
import json
import os
import platform
import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict
from importlib import metadata
from pathlib import Path
from typing import Any

import torch

import gpuops
from benchmarks.harness import Case, Measurement, measure
from benchmarks.suite import select, show


def describe_machine() -> dict[str, Any]:
    versions = {"python": platform.python_version(), "gpuops": gpuops.__version__}
    versions["torch"] = str(torch.__version__)
    for package in ("triton", "liger-kernel", "cut-cross-entropy"):
        with suppress(metadata.PackageNotFoundError):
            versions[package] = metadata.version(package)
    return {
        "device": asdict(gpuops.current_device()),
        "system": f"{platform.system()} {platform.machine()}",
        "disabled_features": os.environ.get("GPUOPS_DISABLE", ""),
        "cpu_threads": torch.get_num_threads(),
        "cuda_allocator": os.environ.get("PYTORCH_CUDA_ALLOC_CONF", "default"),
        "versions": versions,
    }


@contextmanager
def noting_faults(report: dict[str, Any], case: Case, name: str) -> Iterator[None]:
    """A contender that is wrong, broken or too large must not cost the rest."""
    try:
        yield
    except torch.OutOfMemoryError:
        report["out_of_memory"].append(f"{case.title}: {name}")
        print(f"  {name} does not fit in this device's memory")
    except Exception as error:
        report["failures"].append(f"{case.title}: {name}: {error!r}")
        print(f"  {name} FAILED: {error}")


def run(case: Case, report: dict[str, Any]) -> None:
    rows: list[Measurement] = []
    with noting_faults(report, case, "the rest of the case"):
        if not case.fits():
            raise torch.OutOfMemoryError
        for entry in case.contenders():
            with noting_faults(report, case, entry.name):
                row = entry if isinstance(entry, Measurement) else measure(entry, case.cold_cache)
                show(row, rows)
                rows.append(row)
    report["cases"][case.title] = [asdict(row) for row in rows]


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("--only", default="", help="a regular expression for the cases' titles")
    parser.add_argument("--json", type=Path, default=Path("benchmark.json"))
    arguments = parser.parse_args()
    warnings.filterwarnings("ignore", "gpuops is copying")

    report: dict[str, Any] = describe_machine() | {"cases": {}, "out_of_memory": [], "failures": []}
    print(f"{report['device']['name']}, {report['device']['driver']}, {report['versions']}")
    for case in select(arguments.only):
        run(case, report)
        arguments.json.write_text(json.dumps(report, indent=1) + "\n")
    print(f"\nWrote {arguments.json}" if report["cases"] else "No case matches --only")
    sys.exit(1 if report["failures"] else 0)


if __name__ == "__main__":
    main()
