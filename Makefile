# Each target sets up what it needs in $(VENV). To use an environment of your own: make test VENV=path
PYTHON ?= python3
VENV ?= .venv
# What a new environment gets: the release that CI tests. One that has torch keeps its own.
TORCH ?= torch==2.13.0

BIN := $(abspath $(VENV))/bin
# Compiling every module up front takes longer than the install, and most are never imported.
PIP := "$(BIN)/python" -m pip install --quiet --no-compile --disable-pip-version-check
# With USE_UV=1, uv installs all but torch. It is two minutes faster, but ignores pip's settings, such as a private index.
INSTALL := $(if $(USE_UV),"$(BIN)/uv" pip install --quiet --python "$(BIN)/python",$(PIP))
# Without cached bytecode, each process that a test starts would compile torch again.
unexport PYTHONDONTWRITEBYTECODE
export PATH := $(BIN):$(PATH)

.PHONY: demo quick test test-lowest lint docs install

demo: $(VENV)/.streamfmt-base
	"$(BIN)/python" examples/demo.py

# The main path through each layer, with no cluster and no trainer. It is meant to take under two minutes on 2 cores.
QUICK_TESTS := tests/test_conformance.py tests/promises tests/format/test_round_trip.py tests/writing/test_writer.py \
	tests/reading/test_gather.py tests/datasets/test_views.py tests/datasets/test_mixtures.py tests/datasets/test_packing.py \
	tests/loader/test_steps.py tests/loader/test_state.py tests/loader/test_forms.py tests/media/test_decode_image.py \
	tests/sources/test_json.py tests/cli/test_main.py
quick: install
	"$(BIN)/ruff" check
	"$(BIN)/lint-imports"
	"$(BIN)/python" -m pytest -n 2 --dist loadfile -q $(QUICK_TESTS) $(ARGS)

test: install
	"$(BIN)/python" -m pytest -n 2 --dist loadfile --no-loadscope-reorder $(ARGS)

# The core tests on the oldest release of each dependency that pyproject.toml allows, in an environment of their own.
LOWEST := $(abspath $(VENV))-lowest
LOWEST_TESTS ?= tests/storage tests/format tests/sources tests/datasets/test_streaming.py tests/loader/test_forms.py \
	tests/writing/test_writer.py tests/cli/test_main.py tests/cli/test_export.py
test-lowest:
	$(MAKE) "$(LOWEST)/.streamfmt-torch" VENV="$(LOWEST)"
	"$(LOWEST)/bin/python" -m pip install --quiet --disable-pip-version-check uv
	"$(LOWEST)/bin/python" tests/support/lowest.py > "$(LOWEST)/lowest.txt"
	"$(LOWEST)/bin/uv" pip install --quiet --python "$(LOWEST)/bin/python" -r "$(LOWEST)/lowest.txt" -e . \
		flask flask-cors gcp-storage-emulator hypothesis "moto[s3]" psutil pytest pytest-timeout webdataset
	"$(LOWEST)/bin/python" -m pytest $(LOWEST_TESTS) $(ARGS)

lint: install
	"$(BIN)/ruff" check
	"$(BIN)/ruff" format --check
	"$(BIN)/mypy"
	"$(BIN)/lint-imports"

# The pages, and the files that they link to.
PAGES := README.md CONTRIBUTING.md docs/*.md docs/*.svg examples/*.py spec/*.md spec/reader.py spec/vectors/*.json \
	tests/*/reference*.py tests/format/test_hostile_bytes.py
docs: $(VENV)/.streamfmt-docs
	rm -rf build/pages && mkdir -p build/pages
	tar -cf - $(PAGES) | tar -xf - -C build/pages
	"$(BIN)/zensical" build --clean --strict
	@echo "To read it: $(PYTHON) -m http.server --bind 127.0.0.1 --directory build/site"

install: $(VENV)/.streamfmt-dev

$(VENV)/.streamfmt-torch:
	test -x "$(BIN)/pip" || $(PYTHON) -m venv "$(VENV)"
	"$(BIN)/python" -m pip show --quiet torch 2>/dev/null || $(PIP) "$(TORCH)"
	touch $@

$(VENV)/.streamfmt-base: pyproject.toml $(VENV)/.streamfmt-torch
	$(if $(USE_UV),$(PIP) uv)
	$(INSTALL) -e .
	touch $@

$(VENV)/.streamfmt-docs: $(VENV)/.streamfmt-base
	$(INSTALL) -e ".[docs]"
	touch $@

# moto needs the boto3 of s3fs's botocore. Left to itself, pip spends minutes on trying every later one.
$(VENV)/.streamfmt-dev: $(VENV)/.streamfmt-base
	$(INSTALL) -e ".[dev]" "boto3==$$("$(BIN)/python" -c 'import botocore; print(botocore.__version__)')"
	touch $@
