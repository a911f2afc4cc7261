"""These tests run in a process of their own, since registering the device changes all of torch."""

import os

import gpuops.device  # noqa: F401

os.environ["GPUOPS_FALLBACK"] = "error"
