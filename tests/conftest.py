import importlib
import os
import random
from collections import defaultdict

import pytest
import torch
from described_devices import Planner
from hypothesis.internal.conjecture import providers
from placement import ON_DEVICE, PLACEMENTS

import gpuops
from gpuops import _C

# Hypothesis also draws the constants of whatever modules of ours the earlier tests have imported,
# so the same seed would give other examples in each run. It has no setting for that.
providers.is_local_module_file = lambda path: False


def pytest_addoption(parser):
    parser.addoption("--placements", help=f"some of {','.join(PLACEMENTS)}; or vulkan alone")
    parser.addoption("--large", action="store_true", help="also test tensors of many gigabytes")
    parser.addoption("--cases", type=int, default=0, help="at most so many of each test; 0 for all")
    parser.addoption("--cases-seed", default="", help="decides which")


def pytest_configure(config):
    if config.getoption("--placements") == "vulkan":
        importlib.import_module("gpuops.device")
        os.environ["GPUOPS_FALLBACK"] = "error"
        PLACEMENTS.update(ON_DEVICE)


def pytest_report_header():
    device = gpuops.current_device()
    return f"gpuops: {device.name}, subgroups of {device.subgroup_size}, {device.features}"


def pytest_ignore_collect(collection_path, config):
    if collection_path.name == "test_large.py" and not config.getoption("--large"):
        return True
    if collection_path.name == "test_pretrained.py":  # downloads models, so only when it is named
        return True
    if collection_path.name == "device":  # runs only when it is named; see its conftest.py
        return True
    if collection_path.name == "test_cuda.py" and not torch.cuda.is_available():
        return True
    return None


def pytest_collection_modifyitems(config, items):
    if config.getoption("--placements") == "vulkan":
        placed = [item for item in items if "place" in item.fixturenames]
        items[:] = [item for item in placed if not item.get_closest_marker("cpu_or_cuda")]
    if not (most := config.getoption("--cases")):
        return
    by_test = defaultdict(list)
    for item in items:
        by_test[item.path, item.originalname].append(item)
    chooser = random.Random(config.getoption("--cases-seed"))
    kept = {i for cases in by_test.values() for i in chooser.sample(cases, min(most, len(cases)))}
    config.hook.pytest_deselected(items=[item for item in items if item not in kept])
    items[:] = [item for item in items if item in kept]


def pytest_generate_tests(metafunc):
    if "place" not in metafunc.fixturenames:
        return
    chosen = metafunc.config.getoption("--placements")
    names = chosen.split(",") if chosen else list(PLACEMENTS)
    metafunc.parametrize("place", [PLACEMENTS[name] for name in names], ids=names)


@pytest.fixture(autouse=True)
def seeded_and_validated():
    torch.manual_seed(0)
    yield
    gpuops.synchronize()
    assert _C.take_validation_messages() == []


@pytest.fixture(params=["cpu", "cuda"][: 1 + torch.cuda.is_available()])
def device(request):
    return request.param


@pytest.fixture
def fallback(monkeypatch, recwarn):
    """Lets ops on `vulkan` tensors run on the CPU in one test."""
    monkeypatch.delenv("GPUOPS_FALLBACK", raising=False)


@pytest.fixture(scope="session")
def planner(tmp_path_factory):
    return Planner(tmp_path_factory.mktemp("planner"))


@pytest.fixture
def tune():
    """Overrides the library's choices for one test: tune({"staging_bytes": 4096})."""
    changed = set()

    def apply(settings):
        for name, value in settings.items():
            changed.add(name)
            _C.set_tuning(name, value)

    yield apply
    for name in changed:
        _C.set_tuning(name, None)
