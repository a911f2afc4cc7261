"""The table of patches to other libraries."""

import functools
import importlib
from importlib.util import find_spec

import pytest
from placement import call_in_new_process

from gpuops import _patches


def is_ours(value):
    value = value.func if isinstance(value, functools.cached_property) else value
    home = getattr(value, "__globals__", {}).get("__name__", type(value).__module__)
    return home.startswith("gpuops")


def look_at_every_target(libraries_first):
    """Only scripts/test-transformers installs some of the libraries."""
    optional = "trl lightning lightning_fabric pytorch_lightning lm_eval sentence_transformers"
    absent = {package: f"{package}." for package in optional.split()}
    absent["kernels"] = "transformers.integrations.hub_kernels"
    skipped = tuple(start for package, start in absent.items() if not find_spec(package))
    targets = [target.split(":") for target in _patches.PATCHES if not target.startswith(skipped)]
    for module, _ in targets if libraries_first else ():
        importlib.import_module(module)
    importlib.import_module("gpuops.hf").use_vulkan()
    for module, path in targets:
        *owners, name = path.split(".")
        owner = functools.reduce(getattr, owners, importlib.import_module(module))
        assert is_ours(vars(owner)[name]), (module, path)


@pytest.mark.parametrize("libraries_first", [False, True])
def test_every_row_is_applied_in_either_order_of_imports(libraries_first):
    call_in_new_process(look_at_every_target, libraries_first)


def test_a_patch_that_is_not_listed_is_refused():
    with pytest.raises(KeyError, match="needs a row"):
        _patches.add("torch:Tensor.unlisted", None)
