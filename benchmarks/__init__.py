"""Checked timings of gpuops beside its peers. Run `python -m benchmarks`."""
