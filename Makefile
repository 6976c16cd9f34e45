PYTHON ?= python3
BIN := .venv/bin
READY := .venv/.installed

.PHONY: test test-system lint demo bench chaos fuzz clean

test: $(READY)
	$(BIN)/pytest -q -n 2

test-system: $(READY)
	$(BIN)/pytest -q -n 2 -m system

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

demo: $(READY)
	$(BIN)/tensorbroker train apex --env CartPole-v1 --actors 2 --out runs/demo

bench: $(READY)
	$(BIN)/python -m benchmarks $(ONLY)

chaos: $(READY)
	$(BIN)/python -m tests.chaos --kills 200

fuzz: $(READY)
	$(BIN)/pip install -q atheris
	$(BIN)/python -m tests.fuzz

clean:
	rm -rf .venv .peers runs

$(READY): pyproject.toml requirements-dev.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install -q -r requirements-dev.txt
	touch $@
