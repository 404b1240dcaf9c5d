# Each target sets up what it needs in $(VENV). To use an environment of your own: make test VENV=path
PYTHON ?= python3
VENV ?= .venv
# What a new environment gets: the release that CI tests. One that has torch keeps its own.
TORCH ?= torch==2.13.0

BIN := $(abspath $(VENV))/bin
# Compiling every module up front takes longer than the install, and most are never imported.
INSTALL := "$(BIN)/python" -m pip install --quiet --no-compile --disable-pip-version-check
# Without cached bytecode, each process that a test starts would compile torch again.
unexport PYTHONDONTWRITEBYTECODE
export PATH := $(BIN):$(PATH)

.PHONY: demo test lint install

demo: $(VENV)/.streamfmt-base
	"$(BIN)/python" examples/demo.py

test: install
	"$(BIN)/python" -m pytest -n 2 --dist loadfile --no-loadscope-reorder $(ARGS)

lint: install
	"$(BIN)/ruff" check
	"$(BIN)/ruff" format --check
	"$(BIN)/mypy"
	"$(BIN)/lint-imports"

install: $(VENV)/.streamfmt-dev

$(VENV)/.streamfmt-torch:
	test -x "$(BIN)/pip" || $(PYTHON) -m venv "$(VENV)"
	"$(BIN)/python" -m pip show --quiet torch 2>/dev/null || $(INSTALL) "$(TORCH)"
	touch $@

$(VENV)/.streamfmt-base: pyproject.toml $(VENV)/.streamfmt-torch
	$(INSTALL) -e .
	touch $@

# uv is two minutes faster, but ignores pip's settings, so pip takes over if it fails.
# moto needs the boto3 of s3fs's botocore. Left to itself, pip spends minutes on trying every later one.
$(VENV)/.streamfmt-dev: pyproject.toml $(VENV)/.streamfmt-torch
	$(INSTALL) uv && "$(BIN)/uv" pip install --quiet --python "$(BIN)/python" -e ".[dev]" || { \
		$(INSTALL) -e . && \
		$(INSTALL) -e ".[dev]" "boto3==$$("$(BIN)/python" -c 'import botocore; print(botocore.__version__)')"; }
	touch $@
