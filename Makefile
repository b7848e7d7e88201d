# Each target sets up the virtual environment it needs, so any of them works on a fresh clone.
PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test lint bench conformance clean

demo: .venv/installed
	$(BIN)/weldnn demo

test: lint
	$(BIN)/pytest --numprocesses auto

lint: .venv/installed-test
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports

# For example: make bench ARGS="networks --networks resnet18 --threads 1"
bench: .venv/installed-bench
	$(BIN)/python -m benchmarks $(ARGS)

# TensorFlow is large and pins its own dependencies, so it gets an environment of its own.
conformance: .venv-conformance/installed
	.venv-conformance/bin/pytest conformance/

clean:
	rm -rf .venv .venv-* build dist src/*.egg-info

.venv/installed: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --editable .
	touch $@

.venv/installed-%: .venv/installed
	$(BIN)/pip install --quiet --no-compile --editable ".[$*]"
	touch $@

.venv-conformance/installed: pyproject.toml
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/pip install --quiet --no-compile --editable . pytest hypothesis tensorflow-cpu
	touch $@
