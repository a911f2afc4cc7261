"""What the modules that Inductor writes call, to make their kernels and to check eager results."""

import functools
import hashlib
import os
import shutil
import subprocess
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch._inductor.codecache import write_atomic
from torch._inductor.runtime.cache_dir_utils import cache_dir

import gpuops
from gpuops import _C
from gpuops._native import ops

HEADERS = Path(gpuops.__file__).parent / "shaders"


def find_glslc() -> str | None:
    sdk = os.environ.get("VULKAN_SDK")
    return (sdk and shutil.which("glslc", path=Path(sdk, "bin"))) or shutil.which("glslc")


@functools.cache
def version() -> str:
    """Of all that decides what the generator makes."""
    files = [*HEADERS.glob("*/*"), *Path(__file__).parent.glob("*.py")]
    return hashlib.sha256(b"".join(file.read_bytes() for file in sorted(files))).hexdigest()


def compiled(source: str, path: Path) -> bytes:
    if not path.exists():
        flags = ["-O", "--target-env=vulkan1.2", "-DTHIS_SHADER_TAKES=generated_takes"]
        command = [str(find_glslc()), *flags, f"-I{HEADERS}", "-fshader-stage=compute", "-", "-o-"]
        result = subprocess.run(command, input=source.encode(), capture_output=True)
        if result.returncode != 0:
            raise RuntimeError(f"glslc failed: {result.stderr.decode(errors='replace')}")
        write_atomic(str(path), result.stdout, make_dirs=True)
    return path.read_bytes()


class Kernels:
    """Those of one module, which glslc compiles side by side."""

    def __init__(self) -> None:
        self.workers = ThreadPoolExecutor(os.cpu_count())
        self.started: dict[str, tuple[str, Future[bytes], tuple[Any, ...]]] = {}

    def start(self, variable: str, title: str, source: str, *traits: Any) -> None:
        digest = hashlib.sha256((version() + source).encode()).hexdigest()
        path = Path(cache_dir(), "vulkan", f"{digest}.spv")
        spirv = self.workers.submit(compiled, source, path)
        self.started[variable] = f"generated_{title}_{digest[:12]}", spirv, traits

    def finish(self) -> dict[str, Callable[..., None]]:
        self.workers.shutdown()
        run = ops._run_generated.default
        return {
            variable: functools.partial(run, _C.add_generated(name, spirv.result(), *traits))
            for variable, (name, spirv, traits) in self.started.items()
        }


assert_size_stride = torch._C._dynamo.guards.assert_size_stride


def lay_out(tensor: Tensor, sizes: tuple[int, ...], strides: tuple[int, ...], *op: str) -> None:
    """An eager op's result may have other strides than torch's rule for it foretold."""
    try:
        assert_size_stride(tensor, sizes, strides, *op)
    except AssertionError:
        if not op or tensor.shape != sizes:
            raise
        tensor.set_(tensor.new_empty_strided(sizes, strides).copy_(tensor))  # type: ignore[call-overload]
