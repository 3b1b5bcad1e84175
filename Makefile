PYTHON ?= python3
export PATH := $(CURDIR)/.venv/bin:$(PATH)
BIN := .venv/bin

.PHONY: demo test test-full contract chaos fuzz lint stubs promises

demo: .venv/torch,jax,tables.installed
	@$(BIN)/crossdock demo

test: .venv/dev.installed
	$(BIN)/pytest -q -n 2 --dist worksteal

# Adds the slowest tests, and those that need large outside tools. They fetch what they need into .tools/.
test-full: test
	$(BIN)/pytest -q -m full

# Checks that the engine at ENGINE_URL does what the router relies on. See docs/engines.md.
contract: .venv/dev.installed
	@test -n "$$ENGINE_URL" || { echo "Usage: make contract ENGINE_URL=http://HOST:PORT" >&2; exit 2; }
	$(BIN)/pytest -q -rfEx --tb=short tests/contract -k yours

# Injects FAULTS faults while jobs run, in an order that SEED fixes, and checks every result.
chaos: .venv/dev.installed
	FAULTS=$${FAULTS:-200} $(BIN)/pytest -q -s -m full --timeout 0 tests/chaos/test_random_faults.py tests/chaos/test_silent_loss.py

# `make test` runs the same tests on 100 seeded inputs each.
fuzz: .venv/dev.installed
	FUZZ_EXAMPLES=$${FUZZ_EXAMPLES:-200000} $(BIN)/pytest -q -n 2 --dist worksteal --timeout 0 tests/fuzz

lint: .venv/dev.installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	scripts/stubs --check

stubs: .venv/dev.installed
	scripts/stubs

# Adds new commands, policy keys, routes and protos to what later releases must keep.
promises: .venv/dev.installed
	RECORD_PROMISES=1 $(BIN)/pytest -q tests/promises

.venv/%.installed: pyproject.toml scripts/install
	@PYTHON="$(PYTHON)" scripts/install $*
	@touch $@
