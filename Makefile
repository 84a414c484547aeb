PYTHON ?= python3
BIN := .venv/bin
FOLDER ?= tests/support/templates

.PHONY: install serve test test-all compat-check check wheel-check gpu-check templates-check chaos fuzz deploy-check image-check bench

install: .venv/installed

.venv/installed: pyproject.toml constraints.txt tests/packers.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --constraint constraints.txt --editable '.[dev]'
	$(BIN)/pip install --no-deps --upgrade --target .venv/packers --requirement tests/packers.txt
	touch $@

serve: install
	@exec $(BIN)/transom serve $(MODEL) $(OPTIONS)

test: install
	@.ci/valkey
	$(BIN)/pytest --numprocesses 2 --dist loadfile -m "not wide"

test-all: install
	@.ci/valkey
	$(BIN)/pytest --numprocesses 2 --dist loadfile

compat-check: install
	$(BIN)/pytest tests/compat

check: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-logo

wheel-check: install
	$(BIN)/python tests/check_wheel.py

gpu-check: install
	$(BIN)/python tests/check_gpu.py $(OPTIONS)

templates-check: install
	$(BIN)/python tests/check_templates.py $(FOLDER)

chaos: install
	$(BIN)/python tests/chaos.py $(OPTIONS)

fuzz: install
	$(BIN)/python tests/fuzz.py $(OPTIONS)

deploy-check: install
	.ci/tools
	PATH="$(CURDIR)/.tools/debian/usr/bin:$$PATH:$(CURDIR)/.tools/conda/bin" $(BIN)/pytest tests/deployment/test_*.py

image-check: install
	$(BIN)/python tests/check_image.py

bench: install
	PYTHONPATH=tests $(BIN)/python benchmarks/run.py $(OPTIONS)
