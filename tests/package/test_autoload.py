"""GPUOPS_AUTOLOAD, in processes that never name gpuops."""

import importlib
import sys

import pytest
from placement import run_python
from torchrun import assert_every_rank_passes
from two_devices import environment_with_two_devices

from gpuops._after_import import after_import


def output_of(code, value="1", **environment):
    environment = {"GPUOPS_AUTOLOAD": value, "ACCELERATE_TORCH_DEVICE": None} | environment
    result = run_python(code, CUDA_VISIBLE_DEVICES="", **environment)
    assert result.returncode == 0, result.stderr
    return result.stdout.strip()


@pytest.mark.parametrize("value", [None, "0"])
def test_without_the_variable_torch_loads_the_hook_alone(value):
    code = "import sys, torch; print(*(name for name in sys.modules if 'gpuops' in name))"
    assert output_of(code, value) == "_gpuops_autoload"


def test_another_value_is_refused():
    result = run_python("import torch", GPUOPS_AUTOLOAD="yes")
    assert result.returncode == 1 and "expected 1 or 0, got 'yes'" in result.stderr


@pytest.mark.parametrize("first", ["torch", "gpuops", "gpuops.device", "safetensors.torch"])
def test_the_device_is_there_whatever_imports_torch(first, tmp_path):
    output_of(f"""
        import {first}
        import sys, torch
        from safetensors.torch import load_file, save_file
        assert "transformers" not in sys.modules and not torch.vulkan.is_initialized()
        save_file({{"x": torch.arange(4.0)}}, "{tmp_path}/file")
        loaded = load_file("{tmp_path}/file", "vulkan")["x"]
        assert loaded.device.type == "vulkan" and (2 * loaded).tolist() == [0, 2, 4, 6]
    """)


def test_transformers_chooses_it_unless_told_otherwise(tmp_path):
    output_of(f"""
        from transformers.modeling_utils import PreTrainedModel
        import accelerate, os, transformers
        from transformers.quantizers.auto import AUTO_QUANTIZER_MAPPING
        assert any("gpuops" in name for name in AUTO_QUANTIZER_MAPPING)

        assert accelerate.PartialState(cpu=True).device.type == "cpu"
        accelerate.PartialState._reset_state()
        assert accelerate.PartialState().device.type == "vulkan"
        assert transformers.TrainingArguments("{tmp_path}", bf16=True).device.type == "vulkan"
        assert transformers.TrainingArguments("{tmp_path}", use_cpu=True).device.type == "cpu"
        os.environ["ACCELERATE_USE_CPU"] = "True"  # as `accelerate launch --cpu` sets it
        assert transformers.TrainingArguments("{tmp_path}").device.type == "cpu"

        config = transformers.GPT2Config(vocab_size=8, n_embd=8, n_layer=1, n_head=1)
        transformers.GPT2Model(config).save_pretrained("{tmp_path}")
        # As beside a CUDA GPU: a script that names no device leaves its inputs on the CPU.
        for device_map, expected in (None, "cpu"), ("auto", "vulkan"), ("cpu", "cpu"):
            model = transformers.AutoModel.from_pretrained("{tmp_path}", device_map=device_map)
            assert model.device.type == expected, device_map
    """)


def test_accelerates_own_variable_may_name_another_default():
    code = "import os, torch; print(os.environ['ACCELERATE_TORCH_DEVICE'], torch.vulkan.__name__)"
    assert output_of(code, ACCELERATE_TORCH_DEVICE="cpu") == "cpu gpuops.device.vulkan"


def test_ranks_and_their_children_have_it(tmp_path):
    devices = environment_with_two_devices(tmp_path)
    assert_every_rank_passes("autoload_worker.py", 2, GPUOPS_AUTOLOAD="1", **devices)


@pytest.mark.parametrize("fails_once", [False, True])
def test_a_module_in_the_middle_of_its_import_is_adapted_at_the_end(
    fails_once, tmp_path, monkeypatch
):
    name, seen = f"half_imported_{fails_once}", []
    calls = iter([lambda: after_import(name, lambda module: seen.append(module.last)), list])
    monkeypatch.setattr(sys, "midway", lambda: next(calls)(), raising=False)
    monkeypatch.setattr(sys, "divisor", int(not fails_once), raising=False)
    (tmp_path / f"{name}.py").write_text("import sys; sys.midway(); last = 7 // sys.divisor")
    monkeypatch.syspath_prepend(tmp_path)
    if fails_once:
        with pytest.raises(ZeroDivisionError):
            importlib.import_module(name)
        sys.divisor = 1
    importlib.import_module(name)
    assert seen == [7]
