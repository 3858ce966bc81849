PYTHON ?= python3
VENV := .venv
BIN := $(CURDIR)/$(VENV)/bin
# Never `wb` through PATH: the wandb package installs a command of that name too.
WB := "$(BIN)/python" -m workbench
PYTEST := "$(BIN)/python" -m pytest
INSTALL := "$(BIN)/python" -m pip install --quiet --constraint constraints.txt --editable

.PHONY: demo install test test-real test-gpu bench bench-gpu lint docs

demo: install
	test -f demo/wb.yaml || $(WB) init demo --model tiny --dtype fp32
	cd demo && $(WB) train --steps 400 && $(WB) inspect latest

install: $(VENV)/.installed

test: $(VENV)/.developing
	HF_HUB_OFFLINE=1 OMP_NUM_THREADS=1 $(PYTEST) --numprocesses 2 --dist loadfile --durations 8

test-real: $(VENV)/.developing
	OMP_NUM_THREADS=1 $(PYTEST) -m "real or slow" --numprocesses 2 --dist loadfile --durations 8

test-gpu: $(VENV)/.developing
	HF_HUB_OFFLINE=1 $(PYTEST) -m gpu

bench: $(VENV)/.developing
	"$(BIN)/python" benchmarks/speed.py "$${WB_TEST_DATA:?name the folder with alpaca.json}" --write docs/figures.md

bench-gpu: $(VENV)/.developing
	HF_HUB_OFFLINE=1 "$(BIN)/python" benchmarks/gpu.py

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
	$(INSTALL) ".[dev,hub,4bit,math,tensorboard]"
	touch $@
