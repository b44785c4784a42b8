PYTHON ?= python3
MODEL ?= HuggingFaceTB/SmolLM2-135M-Instruct
ARGS ?=
# Another version of torch than that of constraints.txt, for a new .venv.
TORCH ?=

VENV := .venv
BIN := $(VENV)/bin
CONSTRAINTS := $(if $(TORCH),build/torch-$(TORCH).txt,constraints.txt)
PIP := $(BIN)/python -m pip install --quiet --constraint $(CONSTRAINTS)
LINTERS := $(VENV)/linters/bin
export PATH := $(CURDIR)/$(BIN):$(PATH)

# The folders are listed so that a new or deleted file counts as a change.
CPP := CMakeLists.txt $(shell find kernels/cpu)
PEERS := $(patsubst conformance/peers/requirements/%.txt,$(VENV)/peers/%/.installed,\
	$(wildcard conformance/peers/requirements/*.txt))

.PHONY: check test lint bench peers table mutants build clean

check: build  ## Check every backend that runs here, on generated cases and on real weights
	$(BIN)/kernproof check --weights $(MODEL) --allow-offline $(ARGS)

# Each xdist worker has a core, so threads that spin while they wait would only take time from the others.
test: build $(VENV)/.dev  ## Run all tests, without the large cases
	OMP_WAIT_POLICY=passive $(BIN)/pytest --numprocesses auto --maxprocesses 8 --dist worksteal \
		--kernproof-budget 0 $(ARGS)

lint: build $(VENV)/.dev $(LINTERS)/actionlint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy src
	PYTHONPATH=src $(BIN)/lint-imports --no-cache
	$(LINTERS)/actionlint -shellcheck $(LINTERS)/shellcheck
	$(LINTERS)/shellcheck .ci/run $(wildcard scripts/*.sh)

bench: build  ## Time our kernels beside the peers that are installed
	$(BIN)/kernproof bench --peers $(ARGS)

peers: build $(VENV)/.dev $(PEERS)  ## Install other libraries' kernels, to check and to race

table: peers  ## Check those, and write their table as conformance.html
	$(BIN)/kernproof table $(ARGS)

mutants: build  ## Count the wrong kernels that the suite catches
	$(BIN)/kernproof mutants $(ARGS)

build: $(VENV)/.built

clean:
	rm -rf $(VENV) build

# torchao declares no torch, and from 0.18 on does not import beside 2.9.
build/torch-%.txt: constraints.txt
	mkdir -p build
	{ sed 's/^torch==.*/torch==$*/' $<; $(if $(filter 2.9 2.9.%,$*),echo 'torchao<0.18';) } >$@

$(LINTERS)/actionlint: | $(VENV)/.tools
	$(PIP) py-rattler
	$(BIN)/python scripts/conda-forge.py $(VENV)/linters actionlint shellcheck

$(VENV)/.tools: $(CONSTRAINTS)
	$(PYTHON) -m venv $(VENV)
	@echo "Installing torch and the build tools into $(VENV)..."
	$(PIP) torch scikit-build-core 'apache-tvm-ffi<0.2' cmake ninja
	touch $@

$(VENV)/.built: $(VENV)/.tools pyproject.toml $(CPP)
	@echo "Building the C++ kernels..."
	CMAKE_BUILD_PARALLEL_LEVEL=$$(nproc) $(PIP) --no-build-isolation --editable .
	touch $@

$(VENV)/.dev: pyproject.toml | $(VENV)/.built
	$(PIP) --no-build-isolation --editable '.[dev]'
	touch $@

$(VENV)/peers/%/.installed: conformance/peers/requirements/%.txt | $(VENV)/.built
	rm -rf $(@D)
	$(PIP) --no-deps --no-compile --target $(@D) --requirement $<
	touch $@

$(VENV)/peers/llama-cpp/.installed: conformance/peers/requirements/llama-cpp.txt scripts/build-llama-cpp.sh | $(VENV)/.built
	rm -rf $(@D)
	scripts/build-llama-cpp.sh $< $(@D)
	touch $@

include $(wildcard make/*.mk)
