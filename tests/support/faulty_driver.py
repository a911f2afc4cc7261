"""Builds the tests' Vulkan layers, and runs functions in a process that has one."""

import ctypes
import json
import os

from compiling import compile_cpp
from paths import SUPPORT
from placement import call_in_new_process

LAYER = "VK_LAYER_GPUOPS_faulty_driver"
LOSSES = {"submit fails": 1, "waits fail": 2, "timelines jump": 3}


class Faults(ctypes.Structure):
    """Mirrors `Faults` in faulty_driver.cpp."""

    _fields_ = tuple(
        (name, ctypes.c_int64)
        for name in [
            "hide_int64",
            "hide_host_pointers",
            "max_allocation_bytes",
            "max_allocations",
            "max_grid_width",
            "max_shared_bytes",
            "max_threads",
            "memory_bytes",
            "budget_bytes",
            "refuse_imports",
            "successes",
            "failures",
            "loss",
            "submissions",
            "timestamps_until_step_back",
            "bytes_allocated",
            "live_imports",
        ]
    )


def faults(**settings):
    """The layer's switches, in a process that `FaultyDriver.run` started."""
    switches = Faults.in_dll(ctypes.CDLL(os.environ["FAULTY_DRIVER"]), "gpuops_faults")
    for name, value in settings.items():
        getattr(switches, name)  # a misspelt name would be set without complaint
        setattr(switches, name, value)
    return switches


class FaultyDriver:
    def __init__(self, folder, source="faulty_driver.cpp"):
        self.folder = folder
        self.library = folder / "libfaulty_driver.so"
        compile_cpp(self.library, "-shared", "-fPIC", SUPPORT / source)
        layer = {
            "name": LAYER,
            "type": "GLOBAL",
            "library_path": str(self.library),
            "api_version": "1.3.0",
            "implementation_version": "1",
            "description": "Injects faults",
            "functions": {
                "vkGetInstanceProcAddr": "gpuops_instance_function",
                "vkGetDeviceProcAddr": "gpuops_device_function",
            },
        }
        manifest = {"file_format_version": "1.0.0", "layer": layer}
        (folder / "faulty_driver.json").write_text(json.dumps(manifest))

    def environment(self, validated):
        """Validation, if it is on, lies above the layer and so enforces its limits."""
        validated = validated and os.environ.get("GPUOPS_VALIDATE") == "1"
        search = "VK_LAYER_PATH" if "VK_LAYER_PATH" in os.environ else "VK_ADD_LAYER_PATH"
        return {
            "FAULTY_DRIVER": str(self.library),
            "GPUOPS_VALIDATE": "1" if validated else None,
            "VK_INSTANCE_LAYERS": f"VK_LAYER_KHRONOS_validation:{LAYER}" if validated else LAYER,
            search: os.pathsep.join(filter(None, [os.environ.get(search), str(self.folder)])),
        }

    def run(self, function, *arguments, validated=True, **environment):
        environment |= self.environment(validated)
        return call_in_new_process(function, *arguments, **environment)
