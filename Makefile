PYTHON ?= python3
DEVICE ?= cpu
BIN = .venv/bin

.PHONY: demo test lint

demo: .venv/plot.installed
	$(BIN)/python -m examples.demo --device $(DEVICE)

test: .venv/dev.installed
	$(BIN)/pytest --numprocesses 2 --dist worksteal --device $(DEVICE)

lint: .venv/dev.installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

.venv/%.installed: setup.cfg constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --constraint constraints.txt --editable ".[$*]"
	touch $@
