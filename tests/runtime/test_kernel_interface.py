"""Host code and shaders that disagree about an interface do not compile."""

import os
import shutil
import subprocess

import pytest
from compiling import compiler
from paths import ROOT

HOST = """
#include "shaders/product/parameters.h"
using namespace gpuops;
template <class P, class C> void dispatch(vulkan::Kernel<P, C>, std::type_identity_t<P>);
void use() {{ dispatch(shaders::product::matmul({{{}}}), shaders::product::{}); }}
"""
SHADER = """#version 460
#include "product/parameters.h"
PUSH_CONSTANTS({});
void main() {{}}
"""


def compiles(command, source):
    return (
        subprocess.run([*command, "-"], input=source, text=True, capture_output=True).returncode
        == 0
    )


@pytest.mark.parametrize(
    ("constants", "parameters", "right"),
    [
        (".A_ALONG_K = true", "Parameters{.m = 1}", True),
        (".CAPPED = true", "Parameters{.m = 1}", False),
        (".A_ALONG_K = 2", "Parameters{.m = 1}", False),
        (".A_ALONG_K = true", "Rows{}", False),
    ],
)
def test_the_host_names_its_kernels_own_constants_and_parameters(constants, parameters, right):
    command = [*compiler(), "-fsyntax-only", "-xc++"]
    assert compiles(command, HOST.format(constants, parameters)) == right


@pytest.mark.parametrize(("parameters", "right"), [("Parameters", True), ("Rows", False)])
def test_a_shader_takes_the_parameters_that_the_host_sends(tmp_path, parameters, right):
    glslc = shutil.which("glslc", path=f"{os.environ.get('VULKAN_SDK')}/bin") or "glslc"
    options = ["-fshader-stage=compute", "--target-env=vulkan1.2", f"-I{ROOT}/shaders"]
    command = [glslc, *options, "-DTHIS_SHADER_TAKES=matmul_takes", "-o", tmp_path / "spirv"]
    assert compiles(command, SHADER.format(parameters)) == right
