# Each target sets up what it needs in .venv. `make PYTHON=python3.12 test` picks the interpreter.
PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
# `make test EXTRAS=all` also installs Ray, Dask, spaCy, Keras and the rest, whose tests otherwise skip.
EXTRAS ?= dev

.PHONY: demo demos install test lab clean

demo: $(VENV)/demo.installed
	$(BIN)/python demo_notebooks/run_demo.py

demos: $(VENV)/all.installed
	$(BIN)/python demo_notebooks/run_demo.py demo_notebooks/*.ipynb

install: $(VENV)/$(EXTRAS).installed

# A cluster needs the cores to itself. pytest's status 5 means that all of its tests were skipped.
test: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(BIN)/pytest -q -rs -n auto --maxprocesses 4 --dist loadfile --ignore tests/clusters
	$(BIN)/pytest -q -rs tests/clusters || [ $$? = 5 ]

lab: $(VENV)/demo.installed
	$(BIN)/jupyter lab demo_notebooks

clean:
	rm -rf $(VENV)

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/%.installed: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --disable-pip-version-check --editable '.[$*]'
	touch $@
