"""That the benchmarks start. Their times are not judged here."""

import importlib
import json
import pkgutil
import subprocess
import sys

import pytest
from paths import ROOT

import benchmarks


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
