"""A second copy of the software driver's library is a second device."""

import json
import os
from pathlib import Path

import pytest


def environment_with_two_devices(folder):
    listed = os.environ.get("VK_ADD_DRIVER_FILES", "").split(os.pathsep)
    manifests = [*map(Path, filter(None, listed)), *Path("/usr/share/vulkan/icd.d").glob("lvp*")]
    if not (software := [path for path in manifests if "lvp" in path.name]):
        pytest.skip("lavapipe is not installed")
    manifest = json.loads(software[0].read_text())
    library = software[0].parent / manifest["ICD"]["library_path"]
    if not library.exists():
        library = next(Path("/usr/lib").glob(f"*/{library.name}"))
    for name in ("first", "second"):
        (folder / f"{name}.so").write_bytes(library.read_bytes())
        manifest["ICD"]["library_path"] = str(folder / f"{name}.so")
        (folder / f"{name}.json").write_text(json.dumps(manifest))
    return {
        "VK_DRIVER_FILES": os.pathsep.join(map(str, folder.glob("*.json"))),
        "LD_LIBRARY_PATH": str(library.resolve().parent),
    }
