PYTHON ?= python3
BIN := .venv/bin
PIP := $(BIN)/python -m pip install --quiet --constraint constraints.txt

.PHONY: setup demo test lint

setup: .venv/installed

# torch goes in alone and first, so that no other package chooses its build. pip compiles no editable
# package, and where Python may not write bytecode every command would then start slowly.
.venv/installed: pyproject.toml constraints.txt
	test -x $(BIN)/python || $(PYTHON) -m venv .venv
	$(PIP) torch
	$(PIP) --editable '.[lean,ray,serve,train,triage,test]'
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
