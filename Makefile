PYTHON ?= python3
EXTRAS ?= dev
BIN := .venv/bin
PYTEST := $(BIN)/pytest --numprocesses auto --maxprocesses 8 --dist worksteal

# The tests start hundreds of interpreters, and each would compile the sources again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo install test test-all packages test-packages lint lock

demo:  ## Fetch a small model, compile it, check it, and time it beside ONNX Runtime
	$(MAKE) --no-print-directory install EXTRAS=demo
	$(BIN)/python examples/demo.py

install: .venv/installed-$(EXTRAS)

.venv/installed-$(EXTRAS): pyproject.toml requirements.lock
	test -x $(BIN)/python || $(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet $(PIP_FLAGS) --constraint requirements.lock --editable '.[$(EXTRAS)]'
	touch $@

test: install  ## Every case and every target, in some of their combinations
	$(PYTEST)

test-all: install  ## Every combination
	$(PYTEST) --all

packages: .venv/packages/installed  ## Other people's packages, for the switch. They go on top of the extras dev and examples

.venv/packages/installed: tests/packages/requirements.txt
	$(MAKE) --no-print-directory install EXTRAS=dev,redis,examples
	rm -rf $(@D)
	$(BIN)/python -m pip install --quiet --no-compile --no-deps --target $(@D) --requirement $<
	touch $@

test-packages: packages  ## sentence-transformers, optimum, chromadb, fastembed and rapidocr, under the switch
	PYTHONPATH=$(CURDIR)/.venv/packages $(BIN)/pytest --disable-plugin-autoload tests/packages/test_packages.py

node_modules/.package-lock.json: package-lock.json
	npm ci --silent --no-audit --no-fund

lint: install node_modules/.package-lock.json
	node_modules/.bin/eslint service/kernelgen_service/page
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy --strict

lock:  ## Pin what is installed now. Install every extra first.
	$(BIN)/python -m pip list --format freeze --exclude-editable --exclude pip --exclude setuptools \
		| sed 's/+.*//' > requirements.lock
