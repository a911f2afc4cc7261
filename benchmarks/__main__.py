"""Checks and times gpuops beside the peers that can run here, and writes the results as JSON."""

import argparse
import json
import os
import platform
import sys
import warnings
from contextlib import suppress
from dataclasses import asdict
from importlib import metadata
from pathlib import Path
from typing import Any

import torch

import gpuops
from benchmarks.harness import Measurement, measure
from benchmarks.suite import select, show


def describe_machine() -> dict[str, Any]:
    versions = {"python": platform.python_version(), "gpuops": gpuops.__version__}
    versions["torch"] = str(torch.__version__)
    for package in ("triton", "liger-kernel", "cut-cross-entropy"):
        with suppress(metadata.PackageNotFoundError):
            versions[package] = metadata.version(package)
    return {
        "device": asdict(gpuops.current_device()),
        "cpu_threads": torch.get_num_threads(),
        "cuda_allocator": os.environ.get("PYTORCH_CUDA_ALLOC_CONF", "default"),
        "versions": versions,
    }


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("--only", default="", help="a regular expression for the cases' titles")
    parser.add_argument("--json", type=Path, default=Path("benchmark.json"))
    arguments = parser.parse_args()
    warnings.filterwarnings("ignore", "gpuops is copying")

    report: dict[str, Any] = describe_machine() | {"cases": {}, "failures": []}
    print(f"{report['device']['name']}, {report['device']['driver']}, {report['versions']}")
    for case in select(arguments.only):
        rows: list[Measurement] = []
        try:
            for contender in case.contenders():
                try:
                    rows.append(measure(contender, case.cold_cache))
                    show(rows[-1], rows[:-1])
                except torch.OutOfMemoryError:
                    raise
                except Exception as error:  # one wrong or broken contender must not cost the rest
                    report["failures"].append(f"{case.title}: {contender.name}: {error}")
                    print(f"  {contender.name} FAILED: {error}")
        except torch.OutOfMemoryError:
            print("  the rest of this case does not fit in this device's memory")
        report["cases"][case.title] = [asdict(row) for row in rows]
        arguments.json.write_text(json.dumps(report, indent=1) + "\n")
    print(f"\nWrote {arguments.json}" if report["cases"] else "No case matches --only")
    sys.exit(1 if report["failures"] else 0)


if __name__ == "__main__":
    main()
