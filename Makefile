PYTHON ?= python3
BIN := .venv/bin
PLATFORMS := linux darwin win32
# Compiling all of torch would be half of an install's time, so Python compiles and keeps only what is imported.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: test test-system lint demo bench chaos fuzz clean

test: .venv/.dev
	$(BIN)/pytest -q -n 2

test-system: .venv/.system
	$(BIN)/pytest -q -n 2 -m system -rsfE

lint: .venv/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/lint-imports
	$(BIN)/python -m tests.cycles
	printf '%s\n' $(PLATFORMS) | xargs -t -P 3 -I % $(BIN)/mypy --platform % --cache-dir .mypy_cache/%

demo: .venv/.demo
	$(BIN)/tensorbroker train apex --env CartPole-v1 --actors 2 --out runs/demo

bench: .venv/.system
	$(BIN)/python -m benchmarks $(ONLY)

chaos: .venv/.dev
	$(BIN)/python -m tests.chaos --kills 200
	$(BIN)/python -m tests.chaos --kills 50 --scenario combined
	$(BIN)/python -m tests.chaos --backups 20 --scenario combined

fuzz: .venv/.dev
	$(BIN)/pip install -q atheris
	$(BIN)/python -m tests.fuzz

clean:
	rm -rf .venv .peers .tools runs

# .venv/.NAME says that requirements-NAME.txt is installed. Each of those files includes the one before it.
.venv/.dev: requirements-demo.txt
.venv/.system: requirements-demo.txt requirements-dev.txt
.venv/.demo .venv/.dev .venv/.system: .venv/.%: requirements-%.txt pyproject.toml | $(BIN)/pip
	$(BIN)/pip install -q --no-compile -r $<
	touch $@

$(BIN)/pip:
	$(PYTHON) -m venv .venv
