"""That the benchmarks start. Their times are not judged here."""

import importlib
import json
import pkgutil
import subprocess
import sys

import pytest
from paths import ROOT

import benchmarks
from benchmarks.device import models
from benchmarks.device.__main__ import agrees
from benchmarks.device.timing import Result


@pytest.mark.parametrize(
    "name", [module.name for module in pkgutil.walk_packages(benchmarks.__path__, "benchmarks.")]
)
def test_every_module_imports(name):
    assert importlib.import_module(name).__name__ == name


def test_a_case_is_checked_and_written(tmp_path):
    report = tmp_path / "report.json"
    command = [
        sys.executable,
        "-m",
        "benchmarks",
        "--only",
        "cache cpu one token",
        "--json",
        report,
    ]
    subprocess.run(command, cwd=ROOT, check=True)
    written = json.loads(report.read_text())
    assert written["cases"]["cache cpu one token"] and not written["failures"]


@pytest.mark.parametrize(("share", "is_accepted"), [(1.0, True), (0.9, False), (0.01, False)])
def test_training_must_make_the_peers_progress(share, is_accepted):
    def result(speed):
        losses = [12.0 - 0.01 * speed * step for step in range(10)]
        return Result(1.0, models.progress_of(losses), models.PROGRESS_TOLERANCE)

    assert agrees(result(share), result(1.0)) == is_accepted
