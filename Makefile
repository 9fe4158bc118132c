PYTHON ?= python3
BIN := .venv/bin
BASE ?= HEAD
WORKLOAD ?= 4864x4096x4096
# NVRTC must not be newer than the driver, whose CUDA version nvidia-smi prints.
DRIVER := $(shell nvidia-smi 2>/dev/null | sed -n 's/.*CUDA Version: \([0-9]*\).*/\1/p')
GPU_EXTRA := $(if $(DRIVER),$(if $(filter 12,$(DRIVER)),[cuda12],[cuda]))
SANITIZER := compute-sanitizer --error-exitcode 1
FAMILIES := $(BIN)/python tests/gpu_families.py

.PHONY: run test lint sanitize compare cpu-tables amx-tables gpu-tables

run: .venv/run-installed
	$(BIN)/tilewright run $(WORKLOAD)

test: .venv/dev-installed
	$(BIN)/pytest -q -n 2 --dist loadfile

lint: .venv/dev-installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# cuda-bindings asks the driver for functions that it may lack. For the family that racecheck skips, see docs/nvidia.md.
sanitize: .venv/dev-installed
	$(SANITIZER) --tool memcheck --report-api-errors no $(FAMILIES)
	$(SANITIZER) --tool synccheck $(FAMILIES)
	$(SANITIZER) --tool racecheck $(FAMILIES) examples attention products convolutions quantized models

compare: .venv/dev-installed
	$(BIN)/python benchmarks/compare_commits.py $(BASE)

cpu-tables amx-tables gpu-tables: .venv/bench-installed
	$(BIN)/python benchmarks/tables.py $(@:-tables=) $(ONLY)

gpu-tables: .venv/timm-installed

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/run-installed: pyproject.toml | $(BIN)/python
	$(BIN)/pip install -q -e ".$(GPU_EXTRA)" "ml_dtypes<0.7"
	touch $@

.venv/dev-installed: pyproject.toml constraints.txt | $(BIN)/python
	$(BIN)/pip install -q -c constraints.txt -e ".[dev]"
	touch $@

.venv/bench-installed: pyproject.toml constraints.txt | $(BIN)/python
	$(BIN)/pip install -q -c constraints.txt -e ".[bench]"
	touch $@

# Apart, since its torchvision loads only beside a CUDA build of PyTorch.
.venv/timm-installed: .venv/bench-installed
	$(BIN)/pip install -q -c constraints.txt timm
	touch $@
