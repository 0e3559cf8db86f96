PYTHON ?= python3
BIN := .venv/bin
SAMPLES := pad_chains residual_cnn masked_transformer
OUT := build/demo

.PHONY: demo test lint clean

# Build each sample, convert it, run the generated module, and run its check.
demo: .venv/.installed
	@mkdir -p $(OUT)
	@set -e; for name in $(SAMPLES); do \
		echo "== $$name"; \
		$(BIN)/python -W ignore samples/$$name.py $(OUT)/$$name.pt; \
		$(BIN)/unjit convert $(OUT)/$$name.pt -o $(OUT)/$$name; \
		$(BIN)/python samples/run_converted.py $(OUT)/$$name; \
		$(BIN)/python $(OUT)/$$name/check.py $(OUT)/$$name.pt; \
	done
	@echo "Read the results in $(OUT)/*/model.py"

test: lint
	OMP_NUM_THREADS=1 $(BIN)/pytest -q -n auto --maxprocesses 4

lint: .venv/.installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

clean:
	rm -rf build dist

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/.installed: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install -q -e .
	@touch $@

.venv/.installed-dev: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install -q -e '.[dev]'
	@touch .venv/.installed $@
