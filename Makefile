PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
# These tests are written for a CPU. Those in tests/gpu are run by `make gpu`.
PYTEST := CUDA_VISIBLE_DEVICES= OMP_NUM_THREADS=1 $(BIN)/python -m pytest --ignore tests/gpu \
	--numprocesses logical --maxprocesses 4 --dist worksteal
PIP_INSTALL = $(BIN)/python -m pip install --quiet $(PIP_FLAGS) --constraint constraints.txt --editable
GPU_OUT ?= runs/gpu
WHEELS ?= wheels
REAL ?= real
MODELS ?= minilm
LLAMA_CPP := CMAKE_ARGS="-DCMAKE_PROJECT_INCLUDE=$(CURDIR)/scripts/llama_cpp.cmake $(CMAKE_ARGS)"
# What evalkit and its tests need beyond a usual image with torch, transformers, SciPy and pytest.
SMALL_WHEELS := annotated-types antlr4-python3-runtime==4.9.3 cffi hydra-core hydra-joblib-launcher \
	jiwer llvmlite numba omegaconf pycparser pydantic pydantic-core rapidfuzz soundfile soxr torchao \
	typing-extensions typing-inspection webencodings

.PHONY: install install-gguf gguf-wheel demo test test-long test-all gpu gpu-models gpu-wheels lint

install: $(VENV)/.installed

$(VENV)/.installed: pyproject.toml constraints.txt
	test -x $(BIN)/python || $(PYTHON) -m venv $(VENV)
	$(PIP_INSTALL) '.[dev]'
	touch $(VENV)/.without-extras $@

$(VENV)/.without-extras: pyproject.toml constraints.txt
	test -x $(BIN)/python || $(PYTHON) -m venv $(VENV)
	$(PIP_INSTALL) .
	touch $@

# These compile llama.cpp, which takes minutes.
install-gguf: install
	$(LLAMA_CPP) $(PIP_INSTALL) '.[gguf]'

gguf-wheel:
	$(LLAMA_CPP) $(PYTHON) -m pip wheel --quiet --no-deps --constraint constraints.txt --wheel-dir $(WHEELS) llama-cpp-python

demo: $(VENV)/.without-extras
	$(BIN)/evalkit run limit=128 language=en variant=merge_silence+int8+lossless,drop_layers

test: install
	$(PYTEST) -m 'not slow and not long'

test-long: install
	$(PYTEST) -m 'long and not slow'

test-all: install-gguf
	$(PYTEST)

gpu:
	scripts/gpu.sh $(or $(wildcard $(BIN)/python),$(PYTHON)) $(GPU_OUT) $(PARTS)

gpu-models: $(VENV)/.without-extras
	$(BIN)/python benchmarks/gpu_real.py $(REAL) --pack $(MODELS)

gpu-wheels:
	$(PYTHON) -m pip wheel --quiet --no-deps --constraint constraints.txt --wheel-dir wheels $(SMALL_WHEELS)

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
