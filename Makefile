# Every target sets up what it needs in .venv, from Python 3.11+ and a C++ compiler.
#
#   make serve [MODEL=id-or-folder] [ARGS='--port 8001']
#   make test [ARGS='-k chat']
#   make test-models | test-triton | test-ranks | test-matrix | test-docs | test-slow
#   make test-native [ARGS='-k neon']
#   make wheel | test-wheel
#   make install | lint | format

PYTHON ?= python3
MODEL ?= HuggingFaceTB/SmolLM2-360M-Instruct
# pip's arguments for PyTorch, read when .venv is made. Set it to choose another version or build.
TORCH ?= torch==2.13.0
TRITON ?= triton==3.6.*

VENV := .venv
BIN := $(VENV)/bin
PIP := $(BIN)/python -m pip install --disable-pip-version-check
# Without isolation the build tools keep their paths, so a rebuild compiles only what changed.
INSTALL := PATH="$(CURDIR)/$(BIN):$$PATH" $(PIP) --no-build-isolation --editable
BUILD_REQUIRES := import tomllib; print(*tomllib.load(open("pyproject.toml", "rb"))["build-system"]["requires"], sep="\n")
CXX_SOURCES := $(shell find csrc tests/native -name '*.cpp' -o -name '*.h' -o -name '*.hpp')
# The tests start many processes, and with PYTHONDONTWRITEBYTECODE each would compile the package again.
PYTEST := $(BIN)/python -m compileall -q src && $(BIN)/python -m pytest --numprocesses auto --maxprocesses 8 --dist worksteal
CHECKED := build/checked
# Python is not built with AddressSanitizer, whose library must load first and find the C++ library's `throw`.
SANITIZED = LD_PRELOAD="$$($(CXX) -print-file-name=libasan.so) $$($(CXX) -print-file-name=libstdc++.so)" \
	ASAN_OPTIONS=detect_leaks=0 UBSAN_OPTIONS=print_stacktrace=1

.PHONY: install serve test test-models test-triton test-ranks test-matrix test-docs test-slow test-native wheel test-wheel lint format

install: $(VENV)/.headlong

serve: $(VENV)/.headlong
	$(BIN)/headlong serve $(MODEL) $(ARGS)

test: $(VENV)/.headlong $(VENV)/.dev
	$(PYTEST) -m 'not triton' $(ARGS)

test-models: $(VENV)/.headlong $(VENV)/.dev
	$(PYTEST) tests/models $(ARGS)

test-triton: $(VENV)/.headlong $(VENV)/.dev
	$(PYTEST) -m triton tests/kernels $(ARGS)

test-ranks: $(VENV)/.headlong $(VENV)/.dev
	$(PYTEST) tests/parallel $(ARGS)

test-matrix: $(VENV)/.headlong $(VENV)/.dev
	$(PYTEST) tests/matrix $(ARGS)

# The examples, and the snippets, command lines and links of README.md and docs/. It downloads small models.
test-docs: $(VENV)/.headlong $(VENV)/.dev
	$(BIN)/python -m pytest tests/docs $(ARGS)

test-slow: $(VENV)/.headlong $(VENV)/.slow
	$(BIN)/python -m pytest tests/slow $(ARGS)

# The CPU kernels' tests on every instruction set, under sanitizers; see tests/native. Needs GCC, AVX2 and SIMDe.
# A sanitizer ends the process, so its report must not be captured.
test-native: $(VENV)/.headlong $(VENV)/.dev
	PATH="$(CURDIR)/$(BIN):$$PATH" cmake -B $(CHECKED) -G Ninja --log-level=WARNING -DHEADLONG_CHECKED=ON \
		-DPython_EXECUTABLE=$(CURDIR)/$(BIN)/python -Dnanobind_DIR="$$($(BIN)/python -m nanobind --cmake_dir)"
	PATH="$(CURDIR)/$(BIN):$$PATH" cmake --build $(CHECKED)
	$(SANITIZED) HEADLONG_CHECKED=$(CHECKED) \
		$(BIN)/python -m pytest -p tests.native.plugin --capture=sys tests/kernels $(ARGS)

# One wheel in dist/ for every supported Python. auditwheel tags it with the oldest glibc that it runs on.
wheel: $(VENV)/.wheel-tools
	rm -rf build/wheel dist/headlong-*.whl
	PATH="$(CURDIR)/$(BIN):$$PATH" $(BIN)/python -m pip wheel --no-build-isolation --no-deps --wheel-dir build/wheel .
	PATH="$(CURDIR)/$(BIN):$$PATH" auditwheel repair --wheel-dir dist build/wheel/*.whl
	$(BIN)/abi3audit --strict dist/headlong-*.whl

test-wheel: wheel $(VENV)/.dev
	$(BIN)/python -m pytest tests/wheel $(ARGS)

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(BIN)/clang-format --dry-run --Werror $(CXX_SOURCES)

format: $(VENV)/.dev
	$(BIN)/ruff check --select I --fix .
	$(BIN)/ruff format .
	$(BIN)/clang-format -i $(CXX_SOURCES)

$(VENV)/.torch:
	@$(PYTHON) -c 'import sys; sys.exit(0 if sys.version_info >= (3, 11) else "Needs Python 3.11+: set PYTHON=...")'
	$(PYTHON) -m venv $(VENV)
	$(PIP) $(TORCH)
	@touch $@

$(VENV)/.build-tools: pyproject.toml $(VENV)/.torch
	$(BIN)/python -c '$(BUILD_REQUIRES)' | $(PIP) --quiet cmake ninja --requirement /dev/stdin
	@touch $@

$(VENV)/.wheel-tools: $(VENV)/.build-tools
	$(PIP) --quiet abi3audit auditwheel patchelf
	@touch $@

# csrc's folders are prerequisites too, so that removing a file also rebuilds.
$(VENV)/.headlong: $(VENV)/.build-tools CMakeLists.txt $(shell find csrc)
	$(INSTALL) '.[audio,images]'
	@touch $@

# CUDA builds of PyTorch bring their own Triton. Elsewhere the tests run the GPU kernels in Triton's interpreter.
# TGI's client comes without its dependencies, since it pins an old huggingface_hub.
$(VENV)/.dev: pyproject.toml | $(VENV)/.headlong
ifeq ($(shell uname -s),Linux)
	$(BIN)/python -c 'import triton' 2>/dev/null || $(PIP) '$(TRITON)'
endif
	$(INSTALL) '.[dev]'
	$(PIP) --no-deps text-generation==0.7.0
	@touch $@

$(VENV)/.slow: $(VENV)/.dev
	$(INSTALL) '.[dev,slow]'
	@touch $@
