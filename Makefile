SHELL := bash
ACTIVATE := . .venv/bin/activate &&

.PHONY: setup demo test test-wide test-transformers test-torch-newest test-debian test-vendors \
	test-portability test-install wheel lint format benchmark clean

setup:
	scripts/setup

demo: setup
	$(ACTIVATE) python examples/train_and_generate.py

test: setup
	$(ACTIVATE) scripts/test

test-wide: setup
	$(ACTIVATE) scripts/test-wide

test-transformers: setup
	$(ACTIVATE) scripts/test-transformers

test-torch-newest: setup
	$(ACTIVATE) scripts/test-torch-newest

test-debian: setup
	$(ACTIVATE) scripts/test-debian

test-vendors: setup
	$(ACTIVATE) scripts/test-vendors

test-portability: setup
	$(ACTIVATE) scripts/test-portability

test-install: setup
	$(ACTIVATE) scripts/check-install

wheel: setup
	$(ACTIVATE) scripts/wheel

lint: setup
	$(ACTIVATE) scripts/lint

format: setup
	$(ACTIVATE) scripts/lint --fix

benchmark: setup
	$(ACTIVATE) python -m benchmarks && python -m benchmarks.device

clean:
	rm -rf build dist .venv .toolchain python/gpuops/*.so python/gpuops/shaders python/*.egg-info
