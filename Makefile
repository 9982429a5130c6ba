PYTHON ?= python3
BIN = .venv/bin
INSTALL = $(BIN)/pip install --quiet --disable-pip-version-check
SMOKE_TESTS = tests/examples/test_real_books.py tests/api/test_embedding.py

.PHONY: demo test test-all lint docs bench bench-all chaos model matrix smoke bytecode

demo: .venv/for-examples
	$(BIN)/python examples/books/demo.py

# Most tests wait on other processes, so more of them run at once than there are cores.
test: .venv/for-tests bytecode
	$(BIN)/pytest -n 4 --dist loadgroup

test-all: .venv/for-tests bytecode
	$(BIN)/pytest -n 4 --dist loadgroup --every-store --slow --model-examples 60

lint: .venv/for-tests
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-logo

bench: .venv/for-benchmarks bytecode
	$(BIN)/python -m benchmarks.release
	$(BIN)/python -m benchmarks.peers
	$(BIN)/python -m benchmarks.peers --latency

bench-all: bench
	for name in jobs spreading splits scaling allocation features overheads endurance dashboard \
		ends outages fairness workers database; do \
		$(BIN)/python -m benchmarks.$$name || exit; \
	done

docs: .venv/for-tests
	$(BIN)/mkdocs build

chaos: .venv/for-tests bytecode
	$(BIN)/python -m tests.chaos
	$(BIN)/python -m tests.chaos.database

# For example: make model SEED=7
model: .venv/for-tests
	$(BIN)/pytest tests/brokers/model --slow -n 3 --timeout 0 --model-examples 1000 --model-shrink \
		--model-seed $(or $(SEED),$(shell date +%s))

# For example: make matrix LEGS="3.14 windows" PDFS=/data/books
matrix: | $(BIN)/pip
	$(BIN)/python -m tests.matrix $(LEGS) --pytest="-n 4 $(if $(PDFS),--pdfs='$(PDFS)')"

smoke: | $(BIN)/pip
	$(BIN)/python -m tests.matrix 3.14 --pytest="-n 2 $(SMOKE_TESTS)"

# As an installation has it. Without, PYTHONDONTWRITEBYTECODE makes every worker compile Duto anew.
bytecode: | $(BIN)/pip
	$(BIN)/python -m compileall -q src

$(BIN)/pip:
	$(PYTHON) -m venv .venv

.venv/for-examples: pyproject.toml requirements-dev.txt | $(BIN)/pip
	$(INSTALL) -c requirements-dev.txt -r examples/requirements.txt -e .
	touch $@

.venv/for-tests: pyproject.toml requirements-dev.txt | $(BIN)/pip
	$(INSTALL) -r requirements-dev.txt -e .
	touch $@

.venv/for-benchmarks: benchmarks/requirements.txt .venv/for-tests
	$(INSTALL) -r benchmarks/requirements.txt
	touch $@
