"""Times whole models and single ops on the `vulkan` device, beside CUDA eager if there is any."""

import argparse
import json
import math
import os
import re
import subprocess
import sys
from dataclasses import asdict
from pathlib import Path
from typing import Any

from benchmarks.__main__ import describe_machine
from benchmarks.device import llama_cpp
from benchmarks.device.timing import MARK, Result, without_variant
from benchmarks.harness import HAS_CUDA, on_software


def measure(device: str, pattern: str, small: bool) -> dict[str, Result]:
    """In a process of its own, since torch has room for one accelerator."""
    command = [sys.executable, "-m", "benchmarks.device.worker", device, pattern]
    hidden = {"CUDA_VISIBLE_DEVICES": "", "GPUOPS_FALLBACK": "error"} if device == "vulkan" else {}
    command.append("small" if small else "full")
    output = subprocess.check_output(command, env=os.environ | hidden, text=True)
    return results_in(output)


def results_in(output: str) -> dict[str, Result]:
    lines = [line.removeprefix(MARK) for line in output.splitlines() if line.startswith(MARK)]
    return {title: Result(**fields) for title, fields in map(json.loads, lines)}


def agrees(ours: Result, peer: Result) -> bool:
    return math.dist(ours.checked, peer.checked) <= ours.tolerance * math.hypot(*peer.checked)


def compare(ours: Result, peer: Result, name: str) -> list[str]:
    words = [f"{name} {peer.seconds * 1e3:.4f} ms, speed {peer.seconds / ours.seconds:.2f}"]
    if ours.peak_bytes and peer.peak_bytes:
        words.append(f"memory {ours.peak_bytes / peer.peak_bytes:.2f}")
    return words


def describe(ours: Result, peer: Result | None, copy_rate: float) -> str:
    words = [f"{ours.seconds * 1e3:10.4f} ms"]
    if ours.peak_bytes:
        words.append(f"peak {ours.peak_bytes >> 20} MiB")
    if peer:
        words += compare(ours, peer, "CUDA")
    if ours.traffic_bytes and copy_rate:
        words.append(f"{ours.traffic_bytes / ours.seconds / copy_rate:.0%} of copy bandwidth")
    return ", ".join(words) + ("" if not peer or agrees(ours, peer) else ", WRONG")


def title_on_cuda(title: str) -> str:
    """CUDA runs the stock model, with the weights that the variant has."""
    rounded = re.search(r"int[48]", title)
    return without_variant(title) + (f" (rounded to {rounded[0]})" if rounded else "")


def show(measured: dict[str, dict[str, Result]], with_kernels: bool) -> bool:
    """Takes the results by who made them, and tells whether ours agree with CUDA's."""
    ours, cuda = measured["vulkan"], measured["cuda"]
    eager = {title: cuda.get(title_on_cuda(title)) for title in ours}
    # The quickest copy on either device.
    copies = [r for own in (ours, cuda) for t, r in own.items() if t.startswith("large copy")]
    copy_rate = max(((copy.traffic_bytes or 0) / copy.seconds for copy in copies), default=0)
    for title, result in ours.items():
        print(f"{title:<42}{describe(result, eager[title], copy_rate)}")
        is_optimized = title.endswith("(optimized)")
        others = {
            "Liger": cuda.get(title.replace("(optimized)", "(Liger)")) if is_optimized else None,
            "compiled CUDA": cuda.get(title.replace("(optimized)", "(compiled)"))
            if is_optimized
            else None,
            "llama.cpp": measured["llama.cpp"].get(title),
            "CPU": measured["cpu"].get(without_variant(title)),
        }
        for name, peer in others.items():
            if peer:
                print(f"{'':<57}{', '.join(compare(result, peer, name))}")
        by_time = sorted(result.kernels.items(), key=lambda item: -item[1][1])
        for name, (count, microseconds) in by_time if with_kernels else []:
            print(f"  {name:<40}{microseconds / 1e3:10.4f} ms in {count}")
    return all(agrees(ours[title], peer) for title, peer in eager.items() if peer)


def as_json(results: dict[str, Result]) -> dict[str, Any]:
    return {title: asdict(r) | {"checked": r.checked[:10]} for title, r in results.items()}


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.device", description=__doc__)
    parser.add_argument("--only", default="", help="a regular expression for the cases' titles")
    parser.add_argument("--json", type=Path, default=Path("benchmark-device.json"))
    parser.add_argument("--kernels", action="store_true", help="also list each model's kernels")
    parser.add_argument("--llama-bench", type=Path, help="llama.cpp's program, to time as a peer")
    parser.add_argument("--cpu", action="store_true", help="also time the models on the CPU")
    arguments = parser.parse_args()

    small, program = on_software(), arguments.llama_bench
    ours = measure("vulkan", arguments.only, small)
    measured = {
        "vulkan": ours,
        "cuda": measure("cuda", arguments.only, small) if HAS_CUDA else {},
        "cpu": measure("cpu", arguments.only, small) if arguments.cpu else {},
        "llama.cpp": llama_cpp.measure(program, ours, small) if program else {},
    }
    report = describe_machine() | {name: as_json(results) for name, results in measured.items()}
    arguments.json.write_text(json.dumps(report, indent=1) + "\n")
    sys.exit(0 if show(measured, arguments.kernels) else 1)


if __name__ == "__main__":
    main()
