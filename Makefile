# make demo                run a serving step, check it and time it
# make test                run the C++ and Python tests; those that need a GPU skip without one
# make test-engines        test the vLLM and SGLang back ends in those engines (installs 13 GB)
# make test-wheel          build a wheel without the kernels, install it and run it
# make test-architectures  hold every architecture of transformers against eager attention
# make test-checkpoints    the same for pretrained BERT, ViT, Whisper and GPT-2 (downloads 1.5 GB)
# make lint                check format, C++ and types (needs the CUDA toolkit's headers)
# make memcheck            run a few GPU tests under compute-sanitizer
# make docs                build the manual and the API reference in build/docs (needs Doxygen)
#
# Each sets up what it needs. It uses python3 if that has the packages, and otherwise installs them
# in .venv. PYTHON names another interpreter, PAGEWARP_CUDA=OFF leaves out the kernels, and
# CMAKE_FLAGS and PYTEST_FLAGS are passed on.

SHELL := bash
BUILD := build/dev
SITE := build/site
VENV := .venv
ENGINES := vllm sglang
MODELS := test-architectures test-checkpoints

# The dependency groups of pyproject.toml that the goals need, and the modules that show them there.
checks := $(filter test $(MODELS) lint memcheck,$(MAKECMDGOALS))
groups := torch $(if $(filter test $(MODELS) memcheck,$(checks)),test)
modules := torch einops \
  $(if $(filter test,$(groups)),pytest xdist hypothesis transformers matplotlib rich)
probe := import importlib.metadata as m, importlib.util as u, sys; \
  sys.exit(not all(map(u.find_spec, sys.argv[1:])) \
  or [int(n) for n in m.version("torch").split(".")[:2]] < [2, 10])

ifndef PYTHON
  ifeq ($(shell python3 -c '$(probe)' $(modules) 2>/dev/null && echo yes),yes)
    PYTHON := python3
  else
    PYTHON := $(VENV)/bin/python
    setup += $(groups:%=$(VENV)/has-%)
  endif
endif

# A CMake that cannot read the presets is too old.
ifneq ($(shell (cmake --list-presets && ninja --version) >/dev/null 2>&1 && echo yes),yes)
  export PATH := $(abspath $(VENV))/bin:$(PATH)
  setup += $(VENV)/has-cmake
endif

RUN := PYTHONPATH=$(abspath $(SITE)) $(PYTHON)

.PHONY: demo test test-engines $(ENGINES:%=test-%) $(MODELS) test-wheel lint memcheck docs package configure
.NOTPARALLEL:

demo: package
	$(RUN) -m pagewarp.demo

test: package
	cmake --build $(BUILD)
	ctest --preset dev
	$(RUN) -m pytest -n auto --maxprocesses 8 --dist worksteal $(PYTEST_FLAGS)

# The library keeps to PyTorch's stable ABI, so it loads under the version that each engine pins.
test_engine = PYTHONPATH=$(abspath $(SITE)) OMP_NUM_THREADS=1 env -u PYTHONDONTWRITEBYTECODE \
  build/engines/$(1)/bin/python -m pytest tests/engines/test_$(1)_*.py $(PYTEST_FLAGS)

# Each engine's tests keep one core busy, so they run side by side. SGLang's report follows vLLM's.
test-engines: package $(ENGINES:%=build/engines/%/ready)
	$(call test_engine,sglang) > build/engines/sglang.log 2>&1 & sglang=$$!; \
	  $(call test_engine,vllm); failed=$$?; \
	  wait $$sglang || failed=1; cat build/engines/sglang.log; exit $$failed

$(ENGINES:%=test-%): test-%: package build/engines/%/ready
	$(call test_engine,$*)

# Some default configurations would download a backbone.
test-architectures: package
	HF_HUB_OFFLINE=1 OMP_NUM_THREADS=1 \
	  $(RUN) -m pytest tests/architectures/test_architectures.py -n auto -rx $(PYTEST_FLAGS)

test-checkpoints: package
	$(RUN) -m pytest tests/architectures/test_checkpoints.py $(PYTEST_FLAGS)

test-wheel: package $(VENV)/has-torch $(VENV)/has-wheel
	$(VENV)/bin/python -m pytest tests/wheel $(PYTEST_FLAGS)

# PyTorch's allocator would hide the end of each tensor inside a larger block.
memcheck: package
	PYTORCH_NO_CUDA_MEMORY_CACHING=1 PYTHONPATH=$(abspath $(SITE)) \
	  compute-sanitizer --error-exitcode 1 --report-api-errors no --kernel-name kns=pagewarp \
	  $(PYTHON) -m pytest -m 'gpu and memcheck' $(PYTEST_FLAGS)

lint: configure $(VENV)/has-lint
	git ls-files '*.c' '*.h' '*.cpp' '*.hpp' '*.cu' '*.cuh' \
	  | xargs $(VENV)/bin/clang-format --dry-run --Werror
	$(VENV)/bin/ruff check
	$(VENV)/bin/ruff format --check
	$(VENV)/bin/mypy --python-executable $(PYTHON)
	git ls-files '*.cpp' | xargs -n 1 -P "$$(nproc)" $(VENV)/bin/clang-tidy --quiet -p $(BUILD)

# MkDocs empties the folder, so Doxygen comes second.
docs: $(VENV)/has-docs
	$(VENV)/bin/mkdocs build
	doxygen docs/site/Doxyfile

# The same files as in the wheel, importable from $(SITE).
package: configure
	cmake --build $(BUILD) --target pagewarp_torch
	rm -rf $(SITE)
	cmake --install $(BUILD) --component python --prefix $(SITE) >/dev/null

# One tree serves every goal, so the kernels compile once. The demo does without GoogleTest.
configure: $(setup)
	cmake --preset dev -DPAGEWARP_PYTHON=ON -DPAGEWARP_TESTS=$(if $(checks),ON,OFF) \
	  $(PAGEWARP_CUDA:%=-DPAGEWARP_CUDA=%) \
	  -DPython_EXECUTABLE="$$($(PYTHON) -c 'import sys; print(sys.executable)')" $(CMAKE_FLAGS)

build/engines/%/ready: pyproject.toml tests/engines/excluded.txt $(VENV)/has-uv
	$(VENV)/bin/uv venv --quiet --clear --python $(VENV)/bin/python $(@D)
	$(VENV)/bin/uv pip install --quiet --python $(@D) --cache-dir build/engines/cache \
	  --group $* --excludes tests/engines/excluded.txt
	touch $@

.PRECIOUS: $(VENV)/has-%
$(VENV)/has-%: pyproject.toml | $(VENV)/ready
	$(VENV)/bin/python -m pip install --quiet --group $*
	touch $@

$(VENV)/ready:
	python3 -m venv $(VENV)
	$(VENV)/bin/python -m pip install --quiet 'pip>=25.1'
	touch $@
