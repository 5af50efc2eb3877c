# Every target sets up what it needs, in $(VENV).
PYTHON ?= python3
VENV ?= .venv
BIN := $(abspath $(VENV))/bin
SUITE ?= all
SEED ?= 0
SEEDS ?= 10000
ORDINARY := --ignore=tests/system -n auto --maxprocesses 4 --dist worksteal
QUICK := $(addprefix tests/, \
	$(addprefix api/test_,cases.py errors.py expression.py inputs.py notation.py) \
	kernels/test_kernels.py partition/test_plan_snapshots.py \
	ir/test_program_nodes.py ir/test_rewriting.py resume/test_stored_formats.py \
	$(addprefix storage/test_storage_,decoding.py hdf5.py journal.py regions.py))
export PATH := $(BIN):$(PATH)
# Modules are compiled as they are first used, and once for the tests' many processes.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test test-quick test-slow test-numbagg lint test-system test-install test-lowest test-newest bench fuzz

demo: $(VENV)/.has-core
	$(BIN)/python examples/demo_inputs.py demo
	$(BIN)/contractile einsum 'ik,kj->ij' demo/A.npy demo/B.zarr -o demo/C.zarr \
		--memory 500MB --overwrite --html demo/plan.html

test: $(VENV)/.has-dev
	$(BIN)/python -m pytest $(ORDINARY)

# For daily work: no worker processes, signals or measured memory.
test-quick: $(VENV)/.has-dev
	$(BIN)/python -m pytest $(ORDINARY) $(QUICK)

# Where numbagg is installed, importing Dask loads Numba, in each process that a test starts.
# So it lies apart.
test-numbagg: $(VENV)/.has-dev
	$(BIN)/uv pip install --quiet --no-deps --python $(BIN)/python --target $(VENV)/apart numbagg
	PYTHONPATH=$(VENV)/apart $(BIN)/python -m pytest $(ORDINARY) tests/xarray/test_xarray_calls.py

# The costly cases, such as calls on files several times the budget. `test` runs a sample.
test-slow: $(VENV)/.has-dev
	$(BIN)/python -m pytest $(ORDINARY) -m slow

# Generated code against the interpreter. SEED=N SEEDS=1 repeats one case.
fuzz: $(VENV)/.has-dev
	$(BIN)/python tests/fuzzing.py $(SEED) $(SEEDS)

lint: $(VENV)/.has-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# Network namespaces and a real Slurm: needs root.
test-system: $(VENV)/.has-dev
	$(BIN)/python -m pytest tests/system

# A built wheel and a git URL, each with no extras, outside the checkout.
test-install: $(VENV)/.has-dev
	$(BIN)/python -m pytest tests/check_install.py

test-lowest: $(VENV)/.has-uv
	$(call test-with,lowest,3.11,lowest-direct)

test-newest: $(VENV)/.has-uv
	$(call test-with,newest,3.12,highest,sparse)

bench: $(VENV)/.has-bench
	$(BIN)/python -m benchmarks $(SUITE)

# Arguments: a name, the Python (which pyenv, if in use, must be told), the resolution, and
# more packages. With `sparse` installed, importing Dask loads Numba, which is slow.
define test-with
	PYENV_VERSION=$(2) $(BIN)/uv venv --clear --python $(2) .venv-$(1)
	$(BIN)/uv pip install --python .venv-$(1) --resolution $(3) -e ".[test]" $(4)
	PATH="$(CURDIR)/.venv-$(1)/bin:$$PATH" python -m pytest $(ORDINARY)
endef

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.has-core: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet -e .
	touch $@

$(VENV)/.has-uv: | $(BIN)/python
	$(BIN)/python -m pip install --quiet uv
	touch $@

# uv takes seconds where pip takes minutes.
$(VENV)/.has-dev: pyproject.toml $(VENV)/.has-uv
	$(BIN)/uv pip install --quiet --python $(BIN)/python -e ".[dev]"
	touch $@

$(VENV)/.has-%: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --no-compile -e ".[$*]"
	touch $@
