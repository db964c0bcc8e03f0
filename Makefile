# Every target sets up what it needs in $(VENV). docs/install.md lists them.

PYTHON ?= python3
VENV ?= .venv
BIN := $(abspath $(VENV))/bin
export PATH := $(BIN):$(PATH)
# pip compiles nothing, so without this every process would compile torch anew.
unexport PYTHONDONTWRITEBYTECODE

NATIVE_SOURCES := $(shell find csrc -type f)

.NOTPARALLEL:
.DELETE_ON_ERROR:
.PHONY: demo test lint bench gpu setup native clean

demo: $(VENV)/.has-demo native
	$(BIN)/python examples/digits.py

test: $(VENV)/.has-test native
	OMP_NUM_THREADS=1 $(BIN)/python -m pytest -n 2 --dist worksteal $(ARGS)

lint: $(VENV)/.has-test $(VENV)/.has-lint
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	find csrc bench tests -name '*.h' -o -name '*.cpp' -o -name '*.cu' -o -name '*.cuh' | \
		xargs $(BIN)/clang-format --dry-run --Werror

bench: $(VENV)/.has-bench native
	for suite in layers threads models; do $(BIN)/python -m bench $$suite $(ARGS) || exit; done

# Uses the Python that already has a CUDA build of torch, and downloads nothing.
gpu:
	$(PYTHON) -m bench.gpu_check $(ARGS)

setup: $(VENV)/.has-test,lint,native
	touch $(VENV)/.has-test $(VENV)/.has-lint $(VENV)/.has-native

native: build/native.stamp

build/native.stamp: setup.py $(NATIVE_SOURCES) | $(VENV)/.has-native
ifneq ($(ADDEROPS_NATIVE),0)
	$(BIN)/python setup.py --quiet build_ext --inplace
	touch $@
endif

# The package in editable form with the extras named. `native` builds its libraries, once for all extras.
# A torch that is already there is pinned, since torchvision would otherwise bring another.
$(VENV)/.has-%: pyproject.toml setup.py | $(BIN)/python
	@echo 'Installing the $* requirements; a new environment takes a few minutes.'
	ADDEROPS_NATIVE=0 $(BIN)/python -m pip install --no-compile --quiet --editable '.[$*]' \
		$$($(BIN)/python -m pip list --format=freeze | grep '^torch==')
	touch $@

$(BIN)/python:
	@$(PYTHON) -c 'import sys; sys.version_info >= (3, 11) or sys.exit(sys.argv[1])' \
		'adderops needs Python 3.11 or newer: name one, as in make PYTHON=python3.12'
	$(PYTHON) -m venv $(VENV)

clean:
	rm -rf build dist adderops/lib
