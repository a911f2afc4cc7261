"""Builds the native libraries with CMake, against the torch that is already installed."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pybind11
from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext

ROOT = Path(__file__).resolve().parent

DESCRIBE_TORCH = """
import json, os, torch
print(json.dumps({
    "root": os.path.dirname(torch.__file__),
    "version": torch.__version__,
    "abi": str(int(torch.compiled_with_cxx11_abi())),
}))
"""


def find_torch() -> dict[str, str]:
    # pip's build isolation hides the user's packages through PYTHONPATH, which -E ignores.
    for flags in ([], ["-E"]):
        probe = subprocess.run(
            [sys.executable, *flags, "-c", DESCRIBE_TORCH], capture_output=True, text=True
        )
        if probe.returncode == 0:
            return json.loads(probe.stdout.splitlines()[-1])
    raise SystemExit(
        "gpuops builds against the installed torch, and found none. Install torch 2.11 or later, "
        "then run:\n  pip install setuptools cmake ninja pybind11\n"
        "  pip install --no-build-isolation ."
    )


class CMakeBuild(build_ext):  # type: ignore[misc]
    def run(self) -> None:
        torch = find_torch()
        package = Path(self.get_ext_fullpath("gpuops._C")).resolve().parent
        # Kept between builds, so that a rebuild compiles only what changed.
        build = ROOT / "build" / f"{sys.implementation.cache_tag}-torch{torch['version']}"
        ninja = shutil.which("ninja")
        configure = [
            *(["-GNinja", f"-DCMAKE_MAKE_PROGRAM={ninja}"] if ninja else []),
            "-DCMAKE_BUILD_TYPE=Release",
            f"-DTORCH_ROOT={torch['root']}",
            f"-DTORCH_CXX11_ABI={torch['abi']}",
            f"-DPython_EXECUTABLE={sys.executable}",
            f"-Dpybind11_DIR={pybind11.get_cmake_dir()}",
        ]
        jobs = os.environ.get("MAX_JOBS", str(os.cpu_count() or 1))
        subprocess.run(["cmake", "-S", ROOT, "-B", build, *configure], check=True)
        subprocess.run(["cmake", "--build", build, "--parallel", jobs], check=True)
        subprocess.run(["cmake", "--install", build, "--prefix", package], check=True)
        (package / "_torch_version.txt").write_text(torch["version"])


setup(ext_modules=[Extension("gpuops._C", sources=[])], cmdclass={"build_ext": CMakeBuild})
