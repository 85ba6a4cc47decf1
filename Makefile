PYTHON ?= python3
DEVICE ?= cpu
BIN = .venv/bin

.PHONY: demo quick test lint docs particles kalman

demo: .venv/plot.installed
	$(BIN)/python -m examples.demo --device $(DEVICE)

quick: .venv/dev.installed
	$(BIN)/pytest --numprocesses 2 --dist worksteal --device $(DEVICE) -m "not slow"

test: .venv/dev.installed
	$(BIN)/pytest --numprocesses 2 --dist worksteal --device $(DEVICE)

lint: .venv/dev.installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

docs: .venv/dev.installed
	$(BIN)/mkdocs build

# The benchmarks' baselines need other versions of numpy, so each has an environment of its own.
particles: .venv/particles/installed
kalman: .venv/kalman/installed
NEEDS_particles = particles==0.4
NEEDS_kalman = jax==0.10.2

.venv/%/installed:
	$(PYTHON) -m venv .venv/$*
	.venv/$*/bin/pip install --quiet $(NEEDS_$*)
	touch $@

.venv/%.installed: setup.cfg constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --constraint constraints.txt --editable ".[$*]"
	touch $@
