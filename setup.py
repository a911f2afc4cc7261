"""Builds the native libraries with CMake, against the torch that is already installed."""

import functools
import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pybind11
from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext

ROOT = Path(__file__).resolve().parent
OLDEST_TORCH = "2.11"

DESCRIBE_TORCH = """
import json, os, torch
print(json.dumps({
    "root": os.path.dirname(torch.__file__),
    "version": torch.__version__,
    "abi": str(int(torch.compiled_with_cxx11_abi())),
}))
"""


@functools.cache
def find_torch() -> dict[str, str]:
    # GPUOPS_AUTOLOAD=1 would load the build that this one is to replace, which may be broken.
    alone = os.environ | {"TORCH_DEVICE_BACKEND_AUTOLOAD": "0"}
    # pip's build isolation hides the user's packages through PYTHONPATH, which -E ignores.
    for flags in ([], ["-E"]):
        probe = subprocess.run(
            [sys.executable, *flags, "-c", DESCRIBE_TORCH],
            env=alone,
            capture_output=True,
            text=True,
        )
        if probe.returncode == 0:
            torch = json.loads(probe.stdout.splitlines()[-1])
            if minor_version(torch["version"]) >= minor_version(OLDEST_TORCH):
                return torch
            raise SystemExit(
                f"gpuops needs torch {OLDEST_TORCH} or later, and found {torch['version']}."
            )
    raise SystemExit(
        f"{probe.stderr}\ngpuops builds against the installed torch, and could not import one. "
        f"Install torch {OLDEST_TORCH} or later, then run:\n"
        "  pip install --upgrade setuptools cmake ninja pybind11\n"
        "  pip install --no-build-isolation <path or git URL of gpuops>"
    )


def minor_version(version: str) -> tuple[int, ...]:
    return tuple(int(part) for part in version.split(".")[:2])


def version_and_torch_requirement() -> tuple[str, str]:
    """Source fits any supported torch. A build fits one minor version, and tells pip which."""
    source = (ROOT / "python/gpuops/__init__.py").read_text()
    [version] = re.findall(r'^__version__ = "(.+)"$', source, re.MULTILINE)
    if {"sdist", "egg_info"} & set(sys.argv):
        return version, f"torch>={OLDEST_TORCH}"
    major, minor = minor_version(find_torch()["version"])
    return f"{version}+torch{major}.{minor}", f"torch=={major}.{minor}.*"


class CMakeBuild(build_ext):  # type: ignore[misc]
    def run(self) -> None:
        torch = find_torch()
        package = Path(self.get_ext_fullpath("gpuops._C")).resolve().parent
        # Kept between builds, so that a rebuild compiles only what changed.
        usual = f"build/{sys.implementation.cache_tag}-torch{torch['version']}"
        build = ROOT / os.environ.get("GPUOPS_BUILD_DIR", usual)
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
        release = ["--config", "Release"]  # Visual Studio's generator ignores the build type
        subprocess.run(["cmake", "--build", build, *release, "--parallel", jobs], check=True)
        subprocess.run(["cmake", "--install", build, *release, "--prefix", package], check=True)
        (package / "_torch_version.txt").write_text(torch["version"])


version, torch_requirement = version_and_torch_requirement()
setup(
    version=version,
    install_requires=[torch_requirement],
    ext_modules=[Extension("gpuops._C", sources=[])],
    cmdclass={"build_ext": CMakeBuild},
)
