"""Draws gpuops' speed relative to its peers, from the results of the two benchmarks."""

import argparse
import json
from pathlib import Path
from typing import Any, NamedTuple

import matplotlib
from matplotlib.figure import Figure

from benchmarks.device.timing import without_variant

ROOT = Path(__file__).parents[1]
RESULTS = ROOT / "benchmarks/results"
# Mid tones, which show on white and on black.
INK, WIN, LOSS = "#78828c", "#2f8fd8", "#dd7a22"
NOISE = 1.1  # a smaller ratio is a tie


class Headline(NamedTuple):
    label: str
    case: str
    contender: str


class Bar(NamedTuple):
    label: str
    speed: float
    peer: str


# A label for each case of `benchmarks.device` that is shown.
WHOLE_MODELS = {
    "Training GPT-2": "train GPT-2 (optimized)",
    "Training a 135M Llama": "train small Llama (optimized)",
    "LoRA on a 1B Llama": "train 1B LoRA (optimized)",
    "Decoding a 1B Llama": "decode 1B (optimized)",
    "Decoding it in int8": "decode 1B (optimized int8)",
    "Decoding it in 4 bits": "decode 1B (optimized int4)",
    "Its 512-token prompt": "prompt 1B (optimized)",
    "Its 4096-token prompt": "long prompt 1B (optimized)",
}
LOSS_CUDA = "loss cuda 8192x128256 bfloat16"
SINGLE_PASS = "fused_cross_entropy_"
IN_PLACE = f"{SINGLE_PASS}, resident"
# A heading, the time that is compared, and the cases under it.
GROUPS = {
    ("One op, on CUDA tensors", "call_us"): [
        Headline("Loss, 8192 x 128256, in place", LOSS_CUDA, IN_PLACE),
        Headline("Loss, 8192 x 128256, copied", LOSS_CUDA, f"{SINGLE_PASS}, torch's allocator"),
        Headline("Loss, 16 x 128256, in place", "loss cuda 16x128256 bfloat16", IN_PLACE),
        Headline(
            "Head and loss, 8192 rows",
            "linear cuda 8192x4096x128256 bfloat16",
            "linear_cross_entropy",
        ),
    ],
    ("One op, on CPU tensors", "call_us"): [
        Headline("Loss, 2048 x 50257", "loss cpu 2048x50257 float32", SINGLE_PASS),
        Headline("Loss, 16 x 50257", "loss cpu 16x50257 float32", SINGLE_PASS),
        Headline(
            "Head and loss, 2048 rows", "linear cpu 2048x768x50257 float32", "linear_cross_entropy"
        ),
        Headline("Int8 linear, 1 row", "int8 cpu 1x4096x14336 float32", "int8_linear"),
        Headline("Int8 linear, 512 rows", "int8 cpu 512x4096x14336 float32", "int8_linear"),
    ],
    ("One kernel, against CUDA", "kernel_us"): [
        Headline(
            "Quantize, 16384 x 4096", "quantize kernel 16384x4096 bfloat16", "quantize_pack_int8"
        ),
        Headline(
            "Cache write, 8 x 4096 tokens",
            "cache kernel 8x4096x8x128 bfloat16, positions first",
            "kv_cache_update",
        ),
        Headline("Int8 linear, 1 row", "int8 kernel 1x4096x14336 bfloat16", "int8_linear"),
        Headline("Int8 linear, 4096 rows", "int8 kernel 4096x4096x14336 bfloat16", "int8_linear"),
        Headline(
            "Decode attention, 16 x 8192",
            "attention decode batch 16, 8192 positions",
            "cached_attention",
        ),
        Headline(
            "Prefill attention, 4096 tokens",
            "attention prefill batch 1, 4096 positions",
            "cached_attention",
        ),
    ],
}
NOT_PEERS = (
    "device copy",
    "fused_cross_entropy",
    "linear_cross_entropy",
    "quantize_pack_int8",
    "kv_cache_update",
    "int8_linear",
    "cached_attention",
)


def bar(headline: Headline, time: str, cases: dict[str, Any]) -> Bar | None:
    """None if the results lack the case, gpuops' time or any peer's."""
    times = {row["name"]: row[time] for row in cases.get(headline.case, []) if row[time]}
    peers = [name for name in times if not name.startswith(NOT_PEERS)]
    if headline.contender not in times or not peers:
        return None
    peer = min(peers, key=times.__getitem__)
    return Bar(headline.label, times[peer] / times[headline.contender], peer)


def whole_model_bars(report: dict[str, Any]) -> list[Bar]:
    """One for each peer. torch runs the stock model, and llama.cpp one of the same width."""
    bars = []
    for label, title in WHOLE_MODELS.items():
        stock = without_variant(title)
        peers = {
            "CPU": report.get("cpu", {}).get(stock),
            "CUDA eager": report["cuda"].get(stock),
            "CUDA compiled": report["cuda"].get(f"{stock} (compiled)"),
            "llama.cpp": report["llama.cpp"].get(title),
        }
        ours = report["vulkan"].get(title)
        measured = [(name, peer) for name, peer in peers.items() if ours and peer]
        for index, (name, peer) in enumerate(measured):
            bars.append(Bar("" if index else label, peer["seconds"] / ours["seconds"], name))
    return bars


def titled(heading: str, report: dict[str, Any]) -> tuple[str, str]:
    return heading, report["device"]["name"]


def draw(groups: dict[tuple[str, str], list[Bar]]) -> Figure:
    lines = sum(1 + len(bars) for bars in groups.values())
    figure = Figure(figsize=(7.5, 0.6 + 0.23 * lines), layout="constrained")
    axes = figure.subplots()
    margin = axes.get_yaxis_transform()
    y = 0
    for (heading, device), bars in groups.items():
        axes.text(1.08, y, device, va="center", style="italic")
        axes.text(-0.02, y, heading, transform=margin, ha="right", va="center", weight="bold")
        for label, speed, peer in bars:
            y += 1
            color = WIN if speed >= NOISE else LOSS if speed <= 1 / NOISE else INK
            axes.barh(y, speed - 1, left=1, height=0.65, color=color)
            axes.text(-0.02, y, label, transform=margin, ha="right", va="center")
            verdict = "ties with" if color == INK else f"{speed:.{1 if speed >= 3 else 2}f}x"
            axes.text(1.08 * max(speed, 1), y, f"{verdict} {peer}", va="center")
        y += 1
    speeds = [each.speed for bars in groups.values() for each in bars]
    axes.set_xscale("log", base=2)
    axes.set(xlim=(min(*speeds, 1) / 1.2, max(*speeds, 1) * 6), ylim=(lines - 0.3, -0.5), yticks=[])
    axes.set_xlabel("Speed relative to the peer that each bar names")
    axes.xaxis.set_major_formatter("{x:g}x")
    axes.axvline(1, color=INK, linewidth=0.8)
    axes.spines[["left", "right", "top"]].set_visible(False)
    return figure


def main(command_line: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.plot", description=__doc__)
    usual = RESULTS / "h100.json"
    parser.add_argument("ops", type=Path, nargs="?", default=usual, help="from `benchmarks`")
    parser.add_argument("--models", type=Path, default=RESULTS / "h100-device.json")
    parser.add_argument("--output", type=Path, default=ROOT / "docs/peers.svg")
    arguments = parser.parse_args(command_line)
    models = json.loads(arguments.models.read_text())
    groups = {titled("Whole models, after optimize", models): whole_model_bars(models)}
    report = json.loads(arguments.ops.read_text())
    for (heading, time), headlines in GROUPS.items():
        bars = (bar(each, time, report["cases"]) for each in headlines)
        groups[titled(heading, report)] = list(filter(None, bars))
    groups = {heading: bars for heading, bars in groups.items() if bars}
    if not groups:
        parser.error("the results have none of the headline cases")

    style = matplotlib.rcParams
    style["text.color"] = style["axes.labelcolor"] = INK
    style["axes.edgecolor"] = style["xtick.color"] = INK
    style["font.size"] = 9
    style["svg.fonttype"] = "none"  # text stays text, which keeps the file small
    style["svg.hashsalt"] = "gpuops"  # with no date, the same results give the same file
    figure = draw(groups)
    figure.savefig(arguments.output, transparent=True, metadata={"Date": None})
    print(f"Wrote {arguments.output}")


if __name__ == "__main__":
    main()
