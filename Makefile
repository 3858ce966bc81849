PYTHON ?= python3
VENV := .venv
BIN := $(CURDIR)/$(VENV)/bin
# Never `wb` through PATH: the wandb package installs a command of that name too.
WB := "$(BIN)/python" -m workbench
PYTEST := "$(BIN)/python" -m pytest
INSTALL := "$(BIN)/python" -m pip install --quiet --constraint constraints.txt --editable
# With WHEELS, the targets for a GPU use $(PYTHON)'s own torch, and install the rest from that folder.
OFFLINE := .venv-offline
GPU_READY := $(if $(WHEELS),$(OFFLINE)/.installed,$(VENV)/.developing)
GPU_PYTHON := HF_HUB_OFFLINE=1 "$(if $(WHEELS),$(CURDIR)/$(OFFLINE)/bin,$(BIN))/python"

.PHONY: demo install test test-real test-gpu bench bench-gpu wheels lint docs

demo: install
	test -f demo/wb.yaml || $(WB) init demo --model tiny --dtype fp32
	cd demo && $(WB) train --steps 400 && $(WB) inspect latest

install: $(VENV)/.installed

test: $(VENV)/.developing
	HF_HUB_OFFLINE=1 OMP_NUM_THREADS=1 $(PYTEST) --numprocesses 2 --dist loadfile --durations 8

test-real: $(VENV)/.developing
	OMP_NUM_THREADS=1 $(PYTEST) -m "real or slow" --numprocesses 2 --dist loadfile --durations 8

test-gpu: $(GPU_READY)
	OMP_NUM_THREADS=1 $(GPU_PYTHON) -m pytest -m gpu tests/gpu --numprocesses auto --maxprocesses 12 --dist loadgroup $(ARGS)

bench: $(VENV)/.developing
	"$(BIN)/python" benchmarks/speed.py "$${WB_TEST_DATA:?name the folder with alpaca.json}" --write docs/figures.md $(ARGS)

bench-gpu: $(GPU_READY)
	$(GPU_PYTHON) benchmarks/gpu.py $(ARGS)
	$(GPU_PYTHON) benchmarks/gpu_memory.py $(ARGS)

wheels: $(VENV)/.developing
	"$(BIN)/python" tests/gpu/gather_wheels.py $(ARGS)

lint: $(VENV)/.developing
	"$(BIN)/ruff" check .
	"$(BIN)/ruff" format --check .
	"$(BIN)/mypy"
	"$(BIN)/lint-imports"

docs: install
	"$(BIN)/python" docs/reference.py
	"$(BIN)/python" docs/screenshot.py

$(VENV)/.installed: pyproject.toml constraints.txt
	test -x "$(BIN)/python" || $(PYTHON) -m venv $(VENV)
	@echo "Installing into $(VENV). The first time takes a few minutes."
	$(INSTALL) .
	touch $@

$(VENV)/.developing: $(VENV)/.installed
	$(INSTALL) ".[dev,hub,4bit,gguf,math,tensorboard]"
	touch $@

# A .pth file, unlike --system-site-packages, also reaches the packages of a Python that is itself in a venv.
$(OFFLINE)/.installed: $(WHEELS)/requirements.txt
	$(PYTHON) -m venv --clear --without-pip $(OFFLINE)
	cd $(OFFLINE)/lib/python*/site-packages && $(PYTHON) -c 'import sys; print(*sys.path[1:], sep="\n")' > machine.pth \
		&& echo "$(CURDIR)" > checkout.pth
	$(OFFLINE)/bin/python -m pip install --quiet --no-index --find-links "$(WHEELS)" --requirement $<
	touch $@
