"""The chips, and the pipelines that each one's driver compiles under its DRM shim."""

import json
import os
import platform
import subprocess
import sys
from dataclasses import dataclass, field
from pathlib import Path


@dataclass(frozen=True)
class Driver:
    library: str
    shim: str
    # The names of its statistics.
    registers: str
    spills: tuple[str, ...]
    cost: str  # an estimate of the time, or else a count of instructions
    # The most spills allowed in the products and attention.
    spill_budget: int


AMD = Driver(
    "radeon", "amdgpu", "VGPRs", ("Spilled VGPRs", "Spilled SGPRs"), "Inverse Throughput", 0
)
INTEL = Driver("intel", "intel", "Max live registers", ("Spills",), "Cycles", 49)
APPLE = Driver("asahi", "asahi", "GPRs", ("Spills",), "Instructions", 49)
ADRENO = Driver("freedreno", "freedreno", "Registers used", ("STP Count",), "Instruction Count", 49)

CHIPS = {
    "renoir": (AMD, {"AMDGPU_GPU_ID": "renoir"}),
    "rdna2": (AMD, {"AMDGPU_GPU_ID": "navi21"}),
    "rdna3": (AMD, {"AMDGPU_GPU_ID": "navi31"}),
    "rdna4": (AMD, {"AMDGPU_GPU_ID": "gfx1201"}),
    "iris-xe": (INTEL, {"INTEL_STUB_GPU_PLATFORM": "tgl"}),
    "arc": (INTEL, {"INTEL_STUB_GPU_PLATFORM": "dg2"}),
    "lunar-lake": (INTEL, {"INTEL_STUB_GPU_PLATFORM": "lnl"}),
    "m1": (APPLE, {}),
    "adreno": (ADRENO, {"FD_GPU_ID": "740"}),
    # All of those have dot products, so none would choose the kernels that do without.
    "renoir-no-dot": (AMD, {"AMDGPU_GPU_ID": "renoir", "GPUOPS_DISABLE": "integer_dot"}),
}


@dataclass
class Pipeline:
    kernel: str
    case: str  # the first that chose it
    constants: list[int]  # by constant_id; the first is the number of threads
    lanes: int
    registers: int
    spills: int
    seconds: float
    statistics: dict[str, int]
    assembly: str = ""


@dataclass
class Compilation:
    device: list[str] = field(default_factory=list)
    pipelines: dict[int, Pipeline] = field(default_factory=dict)
    errors: list[str] = field(default_factory=list)


def parse(output, driver):
    """Reads what dispatch_cases.py and the stand-in loader printed."""
    found, case, dispatches = Compilation(), "", []
    for line in output.splitlines():
        kind, _, text = line.partition(" ")
        if kind == "device":
            found.device.append(text)
        elif kind == "case":
            case, dispatches = text, []
        elif kind == "dispatch":
            dispatches.append(json.loads(text))
        elif kind == "error":
            found.errors.append(f"{case}: {text}")
        elif kind == "kernels":
            for kernel, facts in zip(text.split(), dispatches, strict=True):
                number, constants, lanes, seconds = map(
                    facts.pop, ["number", "constants", "lanes", "seconds"]
                )
                registers, spills = facts[driver.registers], sum(facts[s] for s in driver.spills)
                found.pipelines.setdefault(
                    number,
                    Pipeline(kernel, case, constants, lanes, registers, spills, seconds, facts),
                )
    return found, case


def compile_cases(work, chip, pattern, code_folder=None):
    """`work` is the folder that scripts/test-vendors has filled."""
    driver, settings = CHIPS[chip]
    libraries = work / f"root/usr/lib/{platform.machine()}-linux-gnu"
    disabled = [source.get("GPUOPS_DISABLE", "") for source in (os.environ, settings)]
    environment = os.environ | settings
    environment |= {
        "GPUOPS_DISABLE": ",".join(disabled),
        "MESA_SHADER_CACHE_DISABLE": "true",
        "OMP_NUM_THREADS": "1",
        "STAND_IN_DRIVER": str(libraries / f"libvulkan_{driver.library}.so"),
    }
    for name in ("GPUOPS_DEVICE", "GPUOPS_VALIDATE"):
        environment.pop(name, None)
    if code_folder:
        code_folder.mkdir(parents=True, exist_ok=True)
        environment["STAND_IN_CODE_FOLDER"] = str(code_folder)
    # The drivers need a newer C library than the system's, so Python starts through theirs.
    command = [
        *(next(libraries.glob("ld-linux*")), "--library-path", f"{work}:{libraries}"),
        *("--preload", libraries / f"lib{driver.shim}_noop_drm_shim.so"),
        *(sys.executable, Path(__file__).with_name("dispatch_cases.py"), pattern),
    ]
    child = subprocess.run(command, env=environment, capture_output=True, text=True)
    found, last_case = parse(child.stdout, driver)
    if child.returncode != 0:
        found.errors.append(f"{last_case}: exit status {child.returncode}\n{child.stderr}")
    if code_folder:
        for number, pipeline in found.pipelines.items():
            path = code_folder / f"{number}-{pipeline.kernel}.txt"
            pipeline.assembly = (code_folder / str(number)).replace(path).read_text()
    return found
