"""The table of `torch.vulkan.memory_summary`, with the rows and columns that CUDA's shares."""

from collections.abc import Callable, Mapping

COLUMNS = {
    "current": "Cur Usage",
    "peak": "Peak Usage",
    "allocated": "Tot Alloc",
    "freed": "Tot Freed",
}
POOLS = {"large_pool": "      from large pool", "small_pool": "      from small pool"}


def format_bytes(size: float) -> str:
    if size < 1024:
        return f"{size:.0f} B"
    for unit in "KiB", "MiB", "GiB", "TiB":
        if (size := size / 1024) < 1024:
            return f"{size:.2f} {unit}"
    return f"{size / 1024:.2f} PiB"


METRICS: dict[str, tuple[str, Callable[[int], str]]] = {
    "allocated_bytes": ("Allocated memory", format_bytes),
    "reserved_bytes": ("GPU reserved memory", format_bytes),
    "allocation": ("Allocations", str),
    "segment": ("GPU reserved segments", str),
}


def row(label: str, cells: list[str]) -> str:
    return " | ".join([f"{label:<21}", *(f"{cell:>11}" for cell in cells)])


def summary(
    device: str, stats: Mapping[str, int], total: int, fraction: float, abbreviated: bool
) -> str:
    """`stats` is empty until the first tensor is made."""
    header = row("Metric", [*COLUMNS.values()])
    width = len(header)
    sections = [
        [
            f"Memory summary of {device}",
            f"Total: {format_bytes(total)} | Limit: {format_bytes(total * fraction)} | "
            f"OOMs: {stats.get('num_ooms', 0)}",
        ],
        [header],
    ]
    for metric, (label, show) in METRICS.items():
        labels = {"all": label} | ({} if abbreviated else POOLS)
        sections.append(
            [
                row(text, [show(stats.get(f"{metric}.{pool}.{each}", 0)) for each in COLUMNS])
                for pool, text in labels.items()
            ]
        )
    frame, rule = (f"|{mark * (width + 2)}|\n" for mark in "=-")
    texts = ("".join(f"| {line:<{width}} |\n" for line in lines) for lines in sections)
    return frame + rule.join(texts) + frame
