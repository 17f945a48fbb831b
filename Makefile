# `make demo` and `make test` build their own environment in .venv. They need Python 3.11 or later.
PYTHON ?= python3
VENV ?= .venv
BIN := $(abspath $(VENV))/bin
# cuda12 or cuda13 if there is an NVIDIA driver. CUDA 13 has dropped the cards before Turing.
# On a login node, name the one that the compute nodes need: make demo CUDA=cuda13.
CUDA ?= $(shell nvidia-smi --query-gpu=driver_version,compute_cap --format=csv,noheader 2>/dev/null \
	| awk -F', ' 'NR == 1 && $$1 + 0 > 0 { print ($$1 + 0 >= 580 && $$2 + 0 >= 7.5) ? "cuda13" : "cuda12" }')
CUPY := $(addprefix $(VENV)/has-,$(filter cuda12 cuda13,$(CUDA)))
INSTALLER ?= $(BIN)/python -m pip install --quiet --no-compile
PYTEST := $(BIN)/pytest -q --durations 5
WORKERS := -n auto --maxprocesses 4 --dist worksteal
MAY_BE_EMPTY = $(if $(MARKS),|| test $$? = 5)  # pytest's status when MARKS leaves a run no test
export PATH := $(BIN):$(PATH)
# Modules are compiled when first imported, and the tests start hundreds of interpreters.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo quick test test-gpu test-gradients lint api docs wheel
.NOTPARALLEL:

demo: $(VENV)/has-mpi $(CUPY)
	$(BIN)/python benchmarks/demo.py

# For daily work: the library on the CPU, without the command, ranks, notebooks or SciPy's own suite.
quick: $(VENV)/has-test
	OPENBLAS_NUM_THREADS=1 $(BIN)/pytest -q $(WORKERS) \
		-m "not (gpu or ranks)" --ignore tests/api/test_collections.py tests/api tests/unit

# Ranks that race against timers get the machine to themselves, as do all ranks where there is a card to share.
ALONE := $(if $(CUPY),ranks,alone)
AND_MARKS = $(if $(MARKS), and ($(MARKS)))
test: export OPENBLAS_NUM_THREADS = 1
test: $(VENV)/has-test $(CUPY)
	$(PYTEST) --ignore tests/gradients $(WORKERS) -m "not $(ALONE)$(AND_MARKS)" $(MAY_BE_EMPTY)
	$(PYTEST) --ignore tests/gradients -m "$(ALONE)$(AND_MARKS)" $(MAY_BE_EMPTY)

# PyTorch and JAX are large, so only this target installs them, in their lowest versions.
test-gradients: export OPENBLAS_NUM_THREADS = 1
test-gradients: $(VENV)/has-test $(VENV)/has-frameworks
	TCSOLVE_TEST_FRAMEWORKS=required $(PYTEST) $(WORKERS) tests/gradients

ifeq ($(CUPY),)
# The simulator leaves out the slow tests, unless MARKS=slow asks for them.
test-gpu: $(VENV)/has-test $(VENV)/has-simulator
	GPUSIM_DEVICES=2 GPUSIM_MEMORY=12 tools/gpusim/run $(MAKE) test MARKS="gpu and ($(or $(MARKS),not slow))"
else
test-gpu: $(VENV)/has-test $(CUPY)
	$(BIN)/python -c "import tcsolve.device; tcsolve.device.gpu().require_libraries()"  # or every test would skip
	$(MAKE) test MARKS="gpu$(AND_MARKS)"
endif

lint: $(VENV)/has-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

api: $(VENV)/has-dev
	$(BIN)/python tools/api_page.py

docs: $(VENV)/has-dev
	$(BIN)/python tools/api_page.py --check
	$(BIN)/sphinx-build -q -W --keep-going docs site

wheel: $(VENV)/has-dev
	$(BIN)/python -m build --wheel

$(VENV)/has-%: pyproject.toml
	test -x $(BIN)/python || $(PYTHON) -m venv $(VENV)
	$(INSTALLER) --editable ".[$*]"
	touch $@ $(VENV)/has-mpi $(if $(filter dev,$*),$(VENV)/has-test)

$(VENV)/has-frameworks: tests/gradients/requirements.txt | $(VENV)/has-test
	$(INSTALLER) -r $<
	touch $@

# Each kind of CuPy has a stamp of its own, so that a .venv from a machine without a GPU gains one later.
# They share their files, and so exclude each other.
CUPIES := $(addprefix $(VENV)/has-,cuda12 cuda13 simulator)
$(CUPIES): $(VENV)/has-%: pyproject.toml tools/gpusim/requirements.txt | $(VENV)/has-mpi
	rm -f $(CUPIES)
	$(BIN)/python -m pip uninstall --quiet --quiet --yes cupy-cuda12x cupy-cuda13x nvidia-nccl-cu12 nvidia-nccl-cu13
	$(INSTALLER) $(if $(filter simulator,$*),-r tools/gpusim/requirements.txt,--editable ".[$*]")
	touch $@
