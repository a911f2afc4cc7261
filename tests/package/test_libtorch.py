"""examples/libtorch: the ops in a C++ program that has no Python."""

import re
import subprocess
import sys
from pathlib import Path

import torch
from libtorch.save_module import Step
from paths import ROOT

from gpuops import _native

EXAMPLE = ROOT / "examples" / "libtorch"
RESULTS = ["loss", "hidden.grad", "weight.grad", "bias.grad", "cache", "scale", "offset", "codes"]


class MisplacedStep(Step):
    def forward(self, hidden, labels, position: int):
        torch.ops.gpuops.kv_cache_update(self.cache, hidden.detach().unflatten(2, (4, 8)), 0)
        codes, _, scale, offset = torch.ops.gpuops.quantize_pack_int8(hidden)
        return torch.ops.gpuops.fused_cross_entropy(self.head(hidden), labels), codes, scale, offset


def run(*command, status=0):
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == status, result.stdout + result.stderr
    assert "gpuops validation" not in result.stderr
    return result.stdout


def verdicts(output):
    return dict(re.findall(r"^(\S+): (\w+) \(error", output, re.MULTILINE))


# One test, or each worker would compile the program.
def test_forward_and_backward_match_float64(tmp_path):
    roots = f"-DTORCH_ROOT={torch.__path__[0]}", f"-DGPUOPS_ROOT={_native.LIBRARY.parent}"
    run("cmake", "-S", EXAMPLE, "-B", tmp_path, *roots)
    run("cmake", "--build", tmp_path)
    program, module = tmp_path / "run_module", tmp_path / "module.pt"
    libraries = [Path(line.split()[0]).name for line in run("ldd", program).splitlines()]
    assert "libgpuops.so" in libraries and not [name for name in libraries if "python" in name]

    run(sys.executable, EXAMPLE / "save_module.py", module)
    all_right = dict.fromkeys(RESULTS, "ok")
    assert verdicts(run(program, module)) == all_right

    torch.jit.script(MisplacedStep()).save(module)
    assert verdicts(run(program, module, status=1)) == all_right | {"cache": "WRONG"}
