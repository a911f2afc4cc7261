"""Times whole models and single ops on the `vulkan` device, beside CUDA eager if there is any."""

import argparse
import json
import math
import os
import subprocess
import sys
from dataclasses import asdict
from pathlib import Path

from benchmarks.__main__ import describe_machine
from benchmarks.device.timing import MARK, Result
from benchmarks.harness import HAS_CUDA, on_software


def measure(device: str, pattern: str, small: bool) -> dict[str, Result]:
    """In a process of its own, since torch has room for one accelerator."""
    command = [sys.executable, "-m", "benchmarks.device.worker", device, pattern]
    hidden = {"CUDA_VISIBLE_DEVICES": "", "GPUOPS_FALLBACK": "error"} if device == "vulkan" else {}
    child = subprocess.run(
        [*command, "small" if small else "full"],
        env=os.environ | hidden,
        stdout=subprocess.PIPE,
        text=True,
        check=True,
    )
    lines = [line.removeprefix(MARK) for line in child.stdout.splitlines() if line.startswith(MARK)]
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


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.device", description=__doc__)
    parser.add_argument("--only", default="", help="a regular expression for the cases' titles")
    parser.add_argument("--json", type=Path, default=Path("benchmark-device.json"))
    parser.add_argument("--kernels", action="store_true", help="also list each model's kernels")
    parser.add_argument("--llama-bench", type=Path, help="llama.cpp's program, to time as a peer")
    arguments = parser.parse_args()

    results = measure("vulkan", arguments.only, on_software())
    peers = measure("cuda", arguments.only, on_software()) if HAS_CUDA else {}
    others = {
        "Liger": {t.replace("(Liger)", "(optimized)"): r for t, r in peers.items() if "(" in t}
    }
    if arguments.llama_bench:
        from benchmarks.device import llama_cpp, models

        workload = models.shrunk(models.DECODING) if on_software() else models.DECODING
        others["llama.cpp"] = llama_cpp.measure(
            arguments.llama_bench, workload.config, workload.tokens
        )
    # CUDA runs the stock model, whatever the variant.
    eager = {title: peers.get(title.split(" (")[0]) for title in results}
    # The quickest copy on either device.
    copies = [r for d in (results, peers) for t, r in d.items() if t.startswith("large copy")]
    copy_rate = max(((copy.traffic_bytes or 0) / copy.seconds for copy in copies), default=0)
    for title, result in results.items():
        print(f"{title:<42}{describe(result, eager[title], copy_rate)}")
        for name, peer in ((name, own[title]) for name, own in others.items() if title in own):
            print(f"{'':<56}{', '.join(compare(result, peer, name))}")
        by_time = sorted(result.kernels.items(), key=lambda item: -item[1][1])
        for name, (count, microseconds) in by_time if arguments.kernels else []:
            print(f"  {name:<40}{microseconds / 1e3:10.4f} ms in {count}")
    report = describe_machine() | {
        device: {
            title: asdict(result) | {"checked": result.checked[:10]}
            for title, result in own.items()
        }
        for device, own in ({"vulkan": results, "cuda": peers} | others).items()
    }
    arguments.json.write_text(json.dumps(report, indent=1) + "\n")
    sys.exit(0 if all(agrees(results[title], peer) for title, peer in eager.items() if peer) else 1)


if __name__ == "__main__":
    main()
