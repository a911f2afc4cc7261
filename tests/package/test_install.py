"""What the packages hold and declare, and what a broken installation says.

scripts/check-install does the real installs, which take minutes.
"""

import email
import shutil
import tarfile

import pytest
import torch
from paths import ROOT
from placement import run_python

import gpuops

FOLDERS = "benchmarks cmake csrc docs examples python/gpuops scripts shaders tests"
FILES = "CMakeLists.txt MANIFEST.in Makefile README.md pyproject.toml requirements-dev.txt setup.py"
# Other workers write there during a copy.
NO_BYTECODE = shutil.ignore_patterns("__pycache__")


@pytest.fixture
def source(tmp_path):
    """A copy of the project, with whatever the in-place build has left in it."""
    for folder in FOLDERS.split():
        shutil.copytree(ROOT / folder, tmp_path / "source" / folder, ignore=NO_BYTECODE)
    for file in FILES.split():
        shutil.copy(ROOT / file, tmp_path / "source")
    shutil.copy(ROOT / "python/_gpuops_autoload.py", tmp_path / "source/python")
    return tmp_path / "source"


def call_backend(hook, source, torch_module=None):
    """Calls a hook as pip does. Its product lands beside `source`."""
    if torch_module is not None:
        (source / "torch.py").write_text(torch_module)
    return run_python(f"""
        import os
        from setuptools import build_meta
        os.chdir({str(source)!r})
        build_meta.{hook}("..")
    """)


def declared(text):
    metadata = email.message_from_string(text)
    required = [name for name in metadata.get_all("Requires-Dist") if "extra ==" not in name]
    return metadata["Version"], required


def test_sdist_holds_every_source_and_needs_no_torch(source):
    built = source / "python/gpuops/shaders"
    sources = {
        str(path.relative_to(source))
        for path in source.rglob("*")
        if path.is_file() and not path.name.endswith((".so", "_torch_version.txt"))
        if not path.is_relative_to(built)
    }
    result = call_backend("build_sdist", source, "raise ImportError")
    assert result.returncode == 0, result.stderr
    name = f"gpuops-{gpuops.__version__}"
    with tarfile.open(source.parent / f"{name}.tar.gz") as archive:
        packed = {entry.name.removeprefix(f"{name}/") for entry in archive if entry.isfile()}
        metadata = archive.extractfile(f"{name}/PKG-INFO").read().decode()
    assert {file for file in packed if "egg-info" not in file} == sources | {
        "PKG-INFO",
        "setup.cfg",
    }
    assert declared(metadata) == (gpuops.__version__, ["torch>=2.11"])


def test_wheel_names_its_torch(source):
    result = call_backend("prepare_metadata_for_build_wheel", source)
    assert result.returncode == 0, result.stderr
    [metadata] = source.parent.glob("*.dist-info/METADATA")
    minor = ".".join(torch.__version__.split(".")[:2])
    expected = f"{gpuops.__version__}+torch{minor}", [f"torch=={minor}.*"]
    assert declared(metadata.read_text()) == expected


@pytest.mark.parametrize(
    ("torch_module", "advice"),
    [
        ("raise ImportError", "pip install --no-build-isolation"),
        ("__version__ = '2.9.1'; compiled_with_cxx11_abi = bool", "2.11 or later, and found 2.9.1"),
    ],
    ids=["none", "old"],
)
def test_build_explains_an_unusable_torch(source, torch_module, advice):
    result = call_backend("prepare_metadata_for_build_wheel", source, torch_module)
    assert result.returncode == 1 and advice in result.stderr


def test_import_after_a_torch_upgrade_says_how_to_rebuild():
    result = run_python("import torch; torch.__version__ = '9.0.0'; import gpuops")
    assert result.returncode == 1
    assert "torch 9.0.0 is installed. Rebuild it with: pip install" in result.stderr


def test_import_of_a_library_that_cannot_load_says_how_to_rebuild(tmp_path):
    package = shutil.copytree(gpuops.__path__[0], tmp_path / "gpuops", ignore=NO_BYTECODE)
    (package / "libgpuops.so").write_bytes(b"")
    result = run_python("import gpuops", PYTHONPATH=str(tmp_path))
    assert result.returncode == 1 and "ImportError: gpuops cannot load" in result.stderr
    assert "Rebuild it with: pip install" in result.stderr


def test_without_a_loader_the_import_works_and_the_first_op_says_what_to_do(tmp_path):
    (tmp_path / "libvulkan.so.1").touch()  # hides the system's
    result = run_python(
        "import torch, gpuops; print('imported'); gpuops.quantize_pack_int8(torch.ones(1, 4))",
        LD_LIBRARY_PATH=str(tmp_path),
        GPUOPS_VULKAN_LOADER=None,
    )
    assert result.returncode == 1 and result.stdout == "imported\n"
    assert "cannot open the Vulkan loader" in result.stderr and "libvulkan1" in result.stderr
