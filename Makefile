# make run    set up, build, then check and time every family of operations
# make test   the C++ and Python tests
# make lint   formatters, linters and the type checker
#
# Everything goes into .venv/ and build/. CUDA is built for this machine's cards, and not at all if it has none.
# CUDAARCHS='80;90' names other cards, and CMAKE_ARGS=-DMOESAIC_CUDA=OFF skips it.

PYTHON ?= python3
CMAKE_ARGS ?=
PYTEST_ARGS ?=
JOBS ?= $(shell getconf _NPROCESSORS_ONLN)

BIN := $(CURDIR)/.venv/bin
BUILD := build/main
PIP_INSTALL := "$(BIN)/python" -m pip install --quiet --disable-pip-version-check --no-compile
# Editable, and without a build of its own: one CMake tree serves both the package and the C++ tests.
INSTALL_PACKAGE := $(PIP_INSTALL) --config-settings=wheel.cmake=false --editable
CONFIGURE := "$(BIN)/cmake" -S . -B $(BUILD) -G Ninja --no-warn-unused-cli -DCMAKE_MAKE_PROGRAM="$(BIN)/ninja" \
	-DPython_EXECUTABLE="$(BIN)/python" -DMOESAIC_CUDA_NEEDS_CARD=ON \
	-DMOESAIC_TORCH_BINDING=ON -DCMAKE_EXPORT_COMPILE_COMMANDS=ON $(CMAKE_ARGS)
COMPILE := "$(BIN)/cmake" --build $(BUILD) --parallel $(JOBS)
NATIVE_SOURCES = $(shell find include src tests examples -name '*.h' -o -name '*.cpp' -o -name '*.cu' -o -name '*.cuh')

.PHONY: run library test lint clean
.NOTPARALLEL:

run: library
	"$(BIN)/moesaic" info
	"$(BIN)/moesaic" bench --quick

library: .venv/package.stamp
	$(CONFIGURE)
	$(COMPILE) --target moesaic_torch
	install $(BUILD)/libmoesaic_torch.so python/moesaic/

test: .venv/dev.stamp library
	$(CONFIGURE) -DMOESAIC_BUILD_TESTS=ON
	$(COMPILE)
	"$(BIN)/ctest" --test-dir $(BUILD) --output-on-failure
	"$(BIN)/python" -m pytest $(PYTEST_ARGS)

lint: .venv/dev.stamp
	clang-format --dry-run --Werror $(NATIVE_SOURCES)
	"$(BIN)/python" -m ruff format --check
	"$(BIN)/python" -m ruff check
	"$(BIN)/python" -m mypy
	$(CONFIGURE)
	find src -name '*.cpp' | xargs -n 1 -P $(JOBS) clang-tidy --quiet -p $(BUILD)

clean:
	rm -rf .venv build python/moesaic/libmoesaic_torch.so

.venv/tools.stamp:
	$(PYTHON) -m venv .venv
	$(PYTHON) scripts/share_torch.py "$(BIN)/python"
	$(PIP_INSTALL) --ignore-installed 'cmake>=3.25' ninja
	touch $@

.venv/package.stamp: .venv/tools.stamp pyproject.toml
	@echo "Installing the dependencies. PyTorch, if it is missing, is a large download."
	$(INSTALL_PACKAGE) . numpy # PyTorch warns without it
	touch $@

.venv/dev.stamp: .venv/package.stamp
	$(INSTALL_PACKAGE) '.[dev]'
	touch $@
