PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
# gpu-check installs nothing: it uses the Python that already has a GPU build of torch.
GPU_PYTHON ?= $(PYTHON)

.PHONY: demo test gpu-check

demo: $(VENV)/.installed
	$(BIN)/fusedstep demo

test: $(VENV)/.installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/pytest -q -n 2

$(VENV)/.installed: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install -q torch==2.13.0
	$(BIN)/pip install -q -e .
	touch $@

$(VENV)/.installed-dev: $(VENV)/.installed
	$(BIN)/pip install -q -e ".[dev]"
	touch $@

gpu-check:
	mkdir -p results
	$(GPU_PYTHON) -c "import torch; assert torch.cuda.is_available(), 'this Python sees no GPU'"
	PYTHONPATH=src $(GPU_PYTHON) tests/gpu/check.py results/gpu-check.txt
