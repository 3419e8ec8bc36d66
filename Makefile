PYTHON ?= python3
VENV ?= .venv
BIN := $(abspath $(VENV))/bin

BENCHMARKS ?= $(filter-out measure,$(basename $(notdir $(wildcard benchmarks/*.py))))

.PHONY: bench paddle-check gpu-check gpu-wheels software-gpu webgpu-check lab test test-slow test-lowest lint lint-js links layers types descriptors

lab: $(VENV)/.lab
	$(BIN)/jupyter lab $(if $(filter 0,$(shell id -u)),--allow-root) $(LAB_FLAGS) \
		--LabApp.default_url=/lab/tree/01-first-steps.ipynb notebooks/01-first-steps.ipynb

test: lint lint-js types
	OMP_NUM_THREADS=1 $(BIN)/pytest -n 2 --dist loadfile

test-slow: $(VENV)/.dev
	$(BIN)/pytest -m slow

# Runs the tests with each dependency at the floor that pyproject.toml gives it. TESTS picks some.
# torch stays at the version that the tests pin. The tests of the descriptor sets need a newer protobuf for protoc.
test-lowest: build/lowest/.installed
	OMP_NUM_THREADS=1 build/lowest/bin/pytest --ignore tests/runtime/test_descriptors.py $(TESTS)

build/lowest/.installed: pyproject.toml
	$(PYTHON) -m venv build/lowest
	sed -n '/^dependencies/,/^dev/p' $< | grep -v '^gpu\|^webgpu' | grep -oE '[a-z][a-z0-9_-]*>=[0-9.]+' | sed 's/>=/==/' \
		> build/lowest/floors.txt
	build/lowest/bin/pip install --quiet --no-compile -c build/lowest/floors.txt -e ".[ort,ops,image,examples]" \
		distributed filelock hypothesis nbclient notebook onnxscript "openvino==2026.5.*" playwright polygraphy pytest safetensors \
		torch==2.13.0 transformers
	touch $@

bench: $(VENV)/.dev
	set -e; for name in $(BENCHMARKS); do echo "## $$name"; $(BIN)/python -m benchmarks.$$name; done

lint: $(VENV)/.dev layers
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .

lint-js:
	@if command -v npm >/dev/null; then npm install --no-audit --no-fund --no-package-lock --silent && npm run --silent lint; \
	else echo "SKIPPED: the JS linter needs Node."; test -z "$$CI"; fi

# mypy and import-linter do not follow the folder mapping in pyproject.toml, so they get a tree of links.
links:
	@mkdir -p build/typing/opstep && find build/typing/opstep -xtype l -delete
	@ln -sf $(abspath $(wildcard debugger/*) runtime widgets) build/typing/opstep/

layers: $(VENV)/.dev links
	cd build/typing && $(BIN)/lint-imports ../../pyproject.toml --no-cache

types: $(VENV)/.dev links
	cd build/typing && $(BIN)/mypy --config-file ../../pyproject.toml --strict opstep

# Writes the descriptor set that lies beside each .proto file.
descriptors: $(VENV)/.dev
	for proto in $$(git ls-files '*.proto'); do \
		$(BIN)/python -m grpc_tools.protoc -I $$(dirname $$proto) -o $${proto%.proto}.binpb $$proto || exit 1; done

# Without make, or with another interpreter: python tests/gpu_check.py [BACKEND]. That installs nothing.
gpu-check: $(if $(GPU_PYTHON),,$(VENV)/.dev)
	$(or $(GPU_PYTHON),$(BIN)/python) tests/gpu_check.py $(BACKEND)

# Gathers in build/gpu-wheels what that check needs on a machine with no network, beside torch and ONNX Runtime.
GPU_WHEELS = $(PYTHON) -m pip download --quiet --dest build/gpu-wheels --only-binary=:all: \
	--python-version $(or $(GPU_PYTHON_VERSION),3.12) $(foreach tag,_2_28 2014,--platform manylinux$(tag)_$(or $(GPU_MACHINE),x86_64))
gpu-wheels:
	rm -rf build/gpu-wheels
	$(GPU_WHEELS) anywidget array-api-compat google-re2 graphviz hypothesis psutil pytest pyyaml tqdm
	$(GPU_WHEELS) --no-deps gguf

# Installs a software Vulkan device in the cache, with micromamba. The WebGPU tests are skipped without one.
software-gpu:
	$(PYTHON) -m tests.software_gpu

webgpu-check: $(VENV)/.dev
	$(BIN)/pytest -m slow tests/runtime/backends/test_webgpu_real_models.py

# Installs Paddle 2 and 3 in the cache, each in an environment of its own. MODELS picks some, by glob.
paddle-check: $(VENV)/.dev
	$(BIN)/python -m tests.runtime.dialects.paddle.check $(MODELS)

$(VENV)/pyvenv.cfg:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.lab: pyproject.toml | $(VENV)/pyvenv.cfg
	$(BIN)/pip install --quiet -e ".[examples]"
	touch $@

$(VENV)/.dev: pyproject.toml | $(VENV)/pyvenv.cfg
	$(BIN)/pip install --quiet -e ".[dev]"
	touch $@
