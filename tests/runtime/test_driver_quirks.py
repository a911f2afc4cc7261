"""Drivers that crash, miscompile or lack coherent memory, and the self-check on them."""

import os
import re
import subprocess
import sys

import pytest
from every_op import every_case
from faulty_driver import FaultyDriver
from placement import PLACEMENTS

import gpuops
from gpuops import _C


@pytest.fixture(scope="module")
def driver(tmp_path_factory):
    return FaultyDriver(tmp_path_factory.mktemp("quirky_driver"), "quirky_driver.cpp")


def run_every_op():
    for case in every_case(9, 300):
        case.run(PLACEMENTS["plain"])
        case.run(PLACEMENTS["resident"])


@pytest.mark.parametrize("disabled", ["host_import", "host_import,unified_memory,mapped_video"])
def test_staging_memory_that_is_not_coherent(driver, disabled):
    driver.run(run_every_op, validated=False, DRIVER_QUIRK="incoherent", GPUOPS_DISABLE=disabled)


def test_a_disabled_feature_is_never_asked_about(driver):
    everything = ",".join(_C.feature_names())
    driver.run(run_every_op, validated=False, DRIVER_QUIRK="crash", GPUOPS_DISABLE=everything)


def self_check(driver, pattern, **settings):
    settings = os.environ | driver.environment(validated=False) | settings
    environment = {name: value for name, value in settings.items() if value is not None}
    command = [sys.executable, "-m", "gpuops", "--only", pattern]
    return subprocess.run(command, env=environment, capture_output=True, text=True)


def cure_in(report):
    assert report.returncode == 1, report.stdout + report.stderr
    return re.search(r"GPUOPS_DISABLE=(\S+) avoids (\d+) of \2 ", report.stdout)[1]


@pytest.mark.timeout(900)  # it starts a dozen processes
def test_the_self_check_names_the_feature_of_a_wrong_kernel(driver):
    assert "integer_dot" in gpuops.current_device().features
    settings = {"DRIVER_QUIRK": "miscompile", "CUDA_VISIBLE_DEVICES": ""}
    pattern = r"int8_linear dtype=float32 shape=\(1,1000\)|dequantize_int8 dtype=float32"
    report = self_check(driver, pattern, **settings)
    assert cure_in(report) == "integer_dot"
    assert "int8_linear: FAILED" in report.stdout and "dequantize_int8: ok" in report.stdout
    assert "int8_linear_rows_dot" in report.stdout and "the result is wrong" in report.stdout
    assert self_check(driver, pattern, **settings, GPUOPS_DISABLE="integer_dot").returncode == 0


@pytest.mark.timeout(900)
def test_the_self_check_outlives_a_driver_that_crashes(driver):
    settings = {"DRIVER_QUIRK": "crash", "CUDA_VISIBLE_DEVICES": ""}
    cure = cure_in(self_check(driver, "resident", **settings))
    assert "integer_dot" in cure and "timestamps" not in cure
    assert self_check(driver, "resident", **settings, GPUOPS_DISABLE=cure).returncode == 0
