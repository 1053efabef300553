PYTHON ?= python3
EXTRAS ?= dev
BIN := .venv/bin

.PHONY: demo install test lint lock

demo: install  ## Build a kernel, check it, and time it beside NumPy
	$(BIN)/kernelgen bench examples/linear.json

install: .venv/installed-$(EXTRAS)

.venv/installed-$(EXTRAS): pyproject.toml requirements.lock
	test -x $(BIN)/python || $(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet --constraint requirements.lock --editable '.[$(EXTRAS)]'
	touch $@

test: install
	$(BIN)/pytest --numprocesses auto --maxprocesses 8 --dist worksteal

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy --strict

lock:  ## Pin what is installed now. Install every extra first.
	$(BIN)/python -m pip list --format freeze --exclude-editable --exclude pip --exclude setuptools \
		| sed 's/+.*//' > requirements.lock
