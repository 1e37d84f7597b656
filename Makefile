PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
# gpu-check installs nothing: it uses the Python that already has a GPU build of torch.
GPU_PYTHON ?= $(PYTHON)
# arm-check needs micromamba and qemu-aarch64. Later ARM wheels of torch on PyPI are CUDA builds of several GB.
ARM ?= build/arm
ARM_TORCH ?= torch==2.9.1
# test-torch takes torch from PyPI, which on Linux is a CUDA build of several GB. Its environments stay for reuse.
ENVS ?= build
UV := $(ENVS)/uv/bin/uv
# These are installed without what they depend on, so that list is ours. torchtitan would bring wandb and much more.
# timm would bring PyPI's torchvision, which does not import beside a CPU build of torch, and breaks transformers.
BARE := "timm>=1.0.32,<1.1" torchtitan==0.3.0 spmd_types==0.2.3 torch_checkpointing torchdata tyro einops \
	docstring_parser typeguard

.PHONY: demo test lint docs test-torch gpu-check arm-check

demo: $(VENV)/.installed
	$(BIN)/fusedstep demo

# mypy keeps only one core busy, so the manual is built beside it. The bytecode is for the processes that tests start.
test: $(VENV)/.installed-dev
	$(BIN)/python -m compileall -q src
	$(MAKE) -j2 lint docs
	$(BIN)/pytest -q -n 2 --dist worksteal

lint: $(VENV)/.installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

# Every warning is an error, so a broken link fails the build.
docs: $(VENV)/.installed-dev
	$(BIN)/sphinx-build -q -E -W --keep-going -d build/doctrees docs build/docs

$(VENV)/.installed: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install -q torch==2.13.0
	$(BIN)/pip install -q -e .
	touch $@

$(VENV)/.installed-dev: $(VENV)/.installed
	@# uv is several times quicker than pip at these, and leaves the torch that it finds.
	$(BIN)/pip install -q uv
	$(BIN)/uv pip install -q --compile-bytecode --python $(BIN)/python -e ".[dev]"
	$(BIN)/uv pip install -q --compile-bytecode --python $(BIN)/python --no-deps $(BARE)
	touch $@

ifdef TORCH
test-torch: $(ENVS)/torch-$(TORCH)/.installed
	PYTHONPATH=$(abspath src) $(<D)/bin/python -m pytest -q $(PYTEST_ARGS)
else
test-torch:
	$(error name a version of torch, as in: make test-torch TORCH=2.16.0)
endif

$(UV):
	$(PYTHON) -m venv $(ENVS)/uv
	$(ENVS)/uv/bin/pip install -q uv

$(ENVS)/torch-%/.installed: pyproject.toml | $(UV)
	$(UV) venv -q --allow-existing --python $(PYTHON) $(@D)
	$(UV) pip install -q --compile-bytecode --python $(@D)/bin/python torch==$* -e ".[dev]"
	$(UV) pip install -q --compile-bytecode --python $(@D)/bin/python --no-deps $(BARE)
	touch $@

gpu-check:
	mkdir -p results
	$(GPU_PYTHON) tests/gpu/check.py results/gpu-check.txt $(if $(SIMULATED),--simulated)

arm-check: $(ARM)/.installed
	PYTHONPATH=src:$(ARM)/packages qemu-aarch64 -L $(ARM)/env/aarch64-conda-linux-gnu/sysroot \
		$(ARM)/env/bin/python -m pytest -q tests/arm/check.py

# pip would choose dependencies for this machine's processor, so they are listed.
$(ARM)/.installed:
	CONDA_OVERRIDE_GLIBC=2.28 micromamba create -y -q -p $(abspath $(ARM))/env --platform linux-aarch64 --no-pyc \
		-c conda-forge python=3.11 sysroot_linux-aarch64=2.28 libstdcxx
	$(PYTHON) -m pip install -q --no-deps --upgrade --target $(ARM)/packages --python-version 3.11 --only-binary :all: \
		--platform manylinux_2_28_aarch64 --platform manylinux_2_27_aarch64 --platform manylinux2014_aarch64 \
		$(ARM_TORCH) numpy llvmlite tqdm filelock fsspec jinja2 markupsafe "mpmath<1.4" networkx sympy \
		typing-extensions pytest iniconfig packaging pluggy pygments
	touch $@
