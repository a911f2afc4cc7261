"""Other vendors' devices as their drivers describe them, and the plans that they would get."""

import subprocess
from types import SimpleNamespace

import pytest
from compiling import compile_cpp
from paths import ROOT, SUPPORT

FLOAT32, FLOAT16, BFLOAT16, INT8 = 0, 1, 2, 4
DISCRETE, INTEGRATED, SOFTWARE = 0, 1, 3
AMD, APPLE, INTEL, NVIDIA = 0x1002, 0x106B, 0x8086, 0x10DE
# Values of VkDriverId.
AMD_WINDOWS, AMDVLK, RADV, NVIDIA_OWN, ANV, MOLTENVK, NVK, HONEYKRISP = 1, 2, 3, 4, 6, 14, 24, 26
USUAL_DRIVERS = {AMD: RADV, APPLE: HONEYKRISP, INTEL: ANV, NVIDIA: NVIDIA_OWN}


def device(kind, vendor, subgroup_size, shared_kib, matrices=(), **changes):
    shapes = {
        f"{element}_{side}": size
        for element, shape in dict(matrices).items()
        for side, size in zip("mnk", shape, strict=True)
    }
    usual = {"max_threads": 1024, "full_subgroups": 1, "integer_dot": 1}
    usual |= {"driver_id": USUAL_DRIVERS.get(vendor, 0), "quick_dot": int(vendor != APPLE)}
    own = {"kind": kind, "vendor": vendor, "subgroup_size": subgroup_size}
    return usual | own | {"max_shared_bytes": shared_kib * 1024} | shapes | changes


CUBE = 16, 16, 16
NVIDIA_MATRICES = {"float16": CUBE, "bfloat16": CUBE, "int8": (16, 16, 32)}
RDNA4_MATRICES = {"float16": CUBE, "bfloat16": CUBE, "int8": CUBE}
XE2_MATRICES = {"float16": (8, 16, 16), "bfloat16": (8, 16, 16), "int8": (8, 16, 32)}
DEVICES = {
    "hopper": device(DISCRETE, NVIDIA, 32, 48, NVIDIA_MATRICES, cooperative_matrix2=1, cores=132),
    "pascal": device(DISCRETE, NVIDIA, 32, 48),
    "renoir": device(INTEGRATED, AMD, 64, 64),
    "rdna3": device(DISCRETE, AMD, 64, 64, {"float16": CUBE, "int8": CUBE}, mixed_sign_dot=1),
    "rdna4": device(DISCRETE, AMD, 64, 64, RDNA4_MATRICES, mixed_sign_dot=1),
    "iris-xe": device(INTEGRATED, INTEL, 32, 64, narrowest_subgroup=8),
    "arc": device(DISCRETE, INTEL, 32, 64, {"float16": (8, 8, 16)}, narrowest_subgroup=8),
    "lunar-lake": device(INTEGRATED, INTEL, 32, 64, XE2_MATRICES, narrowest_subgroup=16),
    "m1": device(INTEGRATED, APPLE, 32, 32),
    "lavapipe": device(SOFTWARE, 0x10005, 8, 32, {"float16": (8, 8, 8), "int8": (8, 8, 8)}),
    # The least that Vulkan 1.2 and gpuops allow.
    "minimal": device(INTEGRATED, 0, 4, 16, max_threads=128, full_subgroups=0, integer_dot=0),
}
each_device = pytest.mark.parametrize("name", DEVICES)


class Planner:
    def __init__(self, folder):
        self.program = folder / "planner"
        names = "memory/memory_types", "settings", "device/tuning"
        runtime = [ROOT / f"csrc/vulkan/{name}.cpp" for name in names]
        compile_cpp(self.program, SUPPORT / "planner.cpp", *runtime)

    def __call__(self, family, name, **shape):
        """`shape` may also change the device. Every plan must keep to the device's limits."""
        facts = DEVICES[name] | shape
        pairs = [f"{key}={value}" for key, value in facts.items()]
        words = subprocess.check_output([self.program, family, *pairs], text=True, env={}).split()
        fields = (word.split("=") for word in words)
        plan = SimpleNamespace(**{k: int(v) if v.isdigit() else v for k, v in fields})
        assert not hasattr(plan, "kernel") or 1 <= plan.THREADS <= facts["max_threads"]
        return plan
