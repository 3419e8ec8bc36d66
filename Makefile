PYTHON ?= python3
VENV ?= .venv
BIN := $(abspath $(VENV))/bin

.PHONY: lab test lint lint-js types

lab: $(VENV)/.lab
	$(BIN)/jupyter lab $(if $(filter 0,$(shell id -u)),--allow-root) $(LAB_FLAGS) notebooks/01-first-steps.ipynb

test: lint lint-js types
	$(BIN)/pytest -n 2 --dist loadfile

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .

lint-js:
	@if command -v npm >/dev/null; then npm install --no-audit --no-fund --no-package-lock --silent && npm run --silent lint; \
	else echo "SKIPPED: the JS linter needs Node."; test -z "$$CI"; fi

# mypy does not follow the folder mapping in pyproject.toml, so it gets a tree of links.
types: $(VENV)/.dev
	@mkdir -p build/typing/opstep && find build/typing/opstep -xtype l -delete
	@ln -sf $(abspath $(wildcard debugger/*) runtime widgets) build/typing/opstep/
	cd build/typing && $(BIN)/mypy --config-file ../../pyproject.toml --strict opstep

$(VENV)/pyvenv.cfg:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.lab: pyproject.toml | $(VENV)/pyvenv.cfg
	$(BIN)/pip install --quiet -e ".[examples]"
	touch $@

$(VENV)/.dev: pyproject.toml | $(VENV)/pyvenv.cfg
	$(BIN)/pip install --quiet -e ".[dev]"
	touch $@
