PYTHON ?= python3
BIN := .venv/bin
PIP := $(BIN)/python -m pip install --quiet --no-compile --constraint constraints.txt

.PHONY: setup demo test test-oldest lint

setup: .venv/installed

# torch goes in alone and first, so that no other package chooses its build. Where Python may not write
# bytecode, every command starts slowly unless it is compiled here. pip would do so on one core, and not for an
# editable package. Like pip, this passes over files for another version of Python, which some packages ship.
.venv/installed: pyproject.toml constraints.txt
	test -x $(BIN)/python || $(PYTHON) -m venv .venv
	$(PIP) torch
	$(PIP) --editable '.[lean,qlora,ray,serve,train,triage,test]'
	$(BIN)/python -W ignore -m compileall -qq -j 0 .venv/lib || true
	$(BIN)/python -m compileall -q src
	touch $@

demo: setup
	$(BIN)/vouchrl demo

lint: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy --strict src
	$(BIN)/lint-imports

test: lint
	$(BIN)/pytest --numprocesses 2 --dist loadgroup

# The oldest supported TRL and transformers go in a folder of their own, which shadows those in .venv.
.venv/oldest/installed: .venv/installed Makefile
	rm -rf $(@D)
	$(BIN)/python -m pip install --quiet --no-deps --target $(@D) trl==1.17.1 transformers==5.22.0
	touch $@

test-oldest: .venv/oldest/installed
	PYTHONPATH=$(CURDIR)/.venv/oldest TEST_OLDEST_VERSIONS=1 $(BIN)/pytest --numprocesses 2 --dist loadgroup \
		$(addprefix tests/test_,drop_in.py gradients.py promises.py resume.py verify.py versions.py)
