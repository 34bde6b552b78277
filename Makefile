# Each target sets up what it needs in .venv. `make PYTHON=python3.12 test` picks the interpreter.
PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
# `make suite EXTRAS=all` also installs Ray, Dask, spaCy, Keras and the rest, whose tests otherwise skip.
EXTRAS ?= dev
# Passed on to tests/run.py or JupyterLab, such as `--parts readers` or `--allow-root`.
OPTIONS ?=
INSTALL ?= $(BIN)/python -m pip install --quiet --disable-pip-version-check

.PHONY: demo demos lab install test lint suite browser test-colab test-old matrix bench clean

demo: $(VENV)/demo.installed
	$(BIN)/python demo_notebooks/run_demo.py

demos: $(VENV)/all.installed
	$(BIN)/python demo_notebooks/run_demo.py demo_notebooks/*.ipynb

lab: $(VENV)/demo.installed
	$(BIN)/jupyter lab demo_notebooks $(OPTIONS)

install: $(VENV)/$(EXTRAS).installed

test: install
	$(BIN)/python tests/run.py -m 'not slow' $(OPTIONS)

lint: install
	$(BIN)/python tests/run.py --parts lint

suite: install
	$(BIN)/python tests/run.py --without lint $(OPTIONS)

browser: install
	$(BIN)/python tests/run.py --parts browser $(OPTIONS)

test-colab:
	$(MAKE) suite VENV=.venv-colab EXTRAS=colab PYTHON=python3.13

test-old:
	$(MAKE) suite VENV=.venv-old EXTRAS=old PYTHON=python3.10

# The slice of benchmarks/matrix.py that CI runs.
matrix: $(VENV)/matrix.installed
	$(BIN)/python benchmarks/matrix.py --quick

# `make bench SECTIONS="guard readers"` runs only those.
bench: $(VENV)/bench.installed
	$(MAKE) install VENV=.venv-pandas2 EXTRAS=bench-old
	$(BIN)/python benchmarks/run.py $(SECTIONS)

clean:
	rm -rf .venv .venv-*

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/%.installed: pyproject.toml | $(BIN)/python
	$(INSTALL) --editable '.[$*]'
	touch $@
