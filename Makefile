PYTHON_VERSION := $(strip $(shell cat .python-version))
# The interpreters to try, in order. `make PYTHON=/path/to/python` names one.
PYTHON ?= python$(PYTHON_VERSION) python3 python \
	"$$(pyenv prefix $(PYTHON_VERSION) 2>/dev/null)/bin/python" "$$(uv python find --system $(PYTHON_VERSION) 2>/dev/null)"
VENV ?= .venv
BIN := $(VENV)/bin
PIP_INSTALL := $(BIN)/python -m pip install --quiet --disable-pip-version-check
CHECK_VERSION := -c 'import sys; sys.exit("%d.%d" % sys.version_info[:2] != "$(PYTHON_VERSION)")' 2>/dev/null

.PHONY: train test test-suites lint bench install box2d check-venv

train: $(VENV)/.installed
	$(BIN)/python -m jaxpg.train $(ARGS)

test: install
	$(BIN)/python -m pytest --numprocesses auto --maxprocesses 8 --dist loadfile $(ARGS)

test-suites: $(VENV)/.installed-test $(VENV)/.installed-suites
	$(BIN)/python -m pytest --numprocesses auto --maxprocesses 4 --dist loadfile tests/suites $(ARGS)

lint: $(VENV)/.installed-test
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: $(VENV)/.installed-bench $(VENV)/.attempted-box2d
	$(BIN)/python -m benchmarks.throughput $(ARGS)

install: $(VENV)/.installed-test $(VENV)/.attempted-box2d

# box2d-py has no wheel for this Python. Its build needs a C++ compiler, and SWIG's launcher fails under build isolation.
box2d: $(VENV)/.installed
	$(PIP_INSTALL) setuptools swig
	PATH="$$(cd $(BIN) && pwd):$$PATH" $(PIP_INSTALL) --no-build-isolation --editable ".[box2d]"

$(VENV)/.attempted-box2d: | $(VENV)/.installed
	@$(MAKE) --no-print-directory box2d >$@ 2>&1 \
		|| echo "Box2D did not build (see $@); continuing without it. Install a C++ compiler and run: make box2d"

$(VENV)/.installed: pyproject.toml $(VENV)/pyvenv.cfg
	$(PIP_INSTALL) --editable .
	@touch $@

$(VENV)/.installed-%: pyproject.toml $(VENV)/pyvenv.cfg
	$(PIP_INSTALL) --editable ".[$*]"
	@touch $@ $(VENV)/.installed

# The recipe always runs, but changes the file only if the environment is missing or has another Python version.
$(VENV)/pyvenv.cfg: check-venv
	@if $(BIN)/python $(CHECK_VERSION); then \
		test -x $(BIN)/pip || $(BIN)/python -m ensurepip --default-pip >/dev/null; exit; \
	fi; \
	if [ ! -f $@ ] && [ -n "$$(ls -A $(VENV) 2>/dev/null)" ]; then \
		echo "$(VENV) exists and is not a virtual environment. Move it, or choose another: make VENV=DIRECTORY" >&2; exit 1; \
	fi; \
	for interpreter in $(PYTHON); do \
		if "$$interpreter" $(CHECK_VERSION); then \
			echo "Creating $(VENV) with $$interpreter"; "$$interpreter" -m venv --clear $(VENV); exit; \
		fi; \
	done; \
	echo "jaxpg needs Python $(PYTHON_VERSION), which was not found. Install it with 'uv python install $(PYTHON_VERSION)'," \
		"'pyenv install $(PYTHON_VERSION)' or from https://www.python.org/downloads/," \
		"or pass its path: make PYTHON=/path/to/python$(PYTHON_VERSION)" >&2; \
	exit 1
