export PYTHON ?= python3
BIN := .venv/bin

.PHONY: install run demo test lint compat lock

install: .venv/installed

run: install
	$(BIN)/gnusnode run

demo: install
	$(BIN)/python -m benchmarks.demo

test: lint
	$(BIN)/gnusnode model pull smollm2-135m
	$(BIN)/gnusnode model pull all-minilm
	$(BIN)/gnusnode model pull granite-4.0-350m
	@# A file stays on one worker, so its fixtures are made once. Each worker has one core.
	OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses 2 --dist loadfile

lint: .venv/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# Today's code against each earlier release. It needs the git history.
compat: .venv/installed-dev
	$(BIN)/python -m tests.system.released

# Pins whatever is installed in .venv. Upgrade there first.
lock:
	$(BIN)/python -m scripts.lock > constraints.txt

.venv/installed: pyproject.toml constraints.txt setup.py deploy/llama.cmake $(wildcard gnusnode/inference/model/kernels/c/*)
	deploy/build-tools.sh
	$(PYTHON) -m venv .venv
	@# By force, since pip takes any build of the same version for this one.
	wheel=$$(deploy/llama-wheel.sh) && $(BIN)/pip install --quiet --force-reinstall --no-deps "$$wheel"
	$(BIN)/pip install --quiet --constraint constraints.txt --editable .
	$(BIN)/python -m compileall -q gnusnode
	touch $@

.venv/installed-dev: .venv/installed
	deploy/install-training.sh
	$(BIN)/pip install --quiet --constraint constraints.txt --editable '.[dev]'
	# libp2p brings obsolete stubs that would hide trio's own types from mypy.
	rm -rf .venv/lib/*/site-packages/trio-stubs
	touch $@
