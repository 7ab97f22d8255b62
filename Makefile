# Each target sets up whatever it needs in .venv. PYTHON must be 3.11 or later.
PYTHON ?= python3
BIN := .venv/bin
export PATH := $(CURDIR)/$(BIN):$(PATH)
INSTALL := $(BIN)/uv pip install --quiet --python $(BIN)/python
# Modules are compiled on first import. Each of the tests' many processes would otherwise do that anew.
unexport PYTHONDONTWRITEBYTECODE

# With a driver, the frameworks' CUDA builds.
HAS_GPU := $(shell nvidia-smi -L >/dev/null 2>&1 && echo yes)
CUDA := $(if $(HAS_GPU),-cuda)

CELERY_TESTS := tests/unit/test_upstream.py tests/unit/test_plain_json.py $(addprefix tests/acceptance/,test_calls.py test_stored_results.py \
	test_chords_in_outages.py test_shortcut.py)

.PHONY: demo test test-slow test-all test-celery lint mutate bench card-check card-bundle programs

demo: .venv/demo.done .venv/redis.done
	$(BIN)/gpuworkers demo

test: SELECTION := -m 'not slow'
test-slow: SELECTION := -m slow
test test-slow test-all: .venv/compiled.done programs
	$(BIN)/pytest -n 5 --dist loadgroup --no-loadscope-reorder $(SELECTION) $(ARGS)

# The oldest Celery, kombu, redis-py and msgspec that are allowed, in an environment with no framework.
# `make test` has the newest.
test-celery: .venv/oldest.done .venv/redis.done
	.venv/oldest/bin/pytest -n 3 --dist loadgroup $(CELERY_TESTS) $(ARGS)

# mypy and import-linter read folders, so they get the tree as it is installed, with tasks/ inside.
lint: .venv/dev.done
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	rm -rf build/tree && mkdir -p build/tree
	cp -R gpuworkers benchmarks build/tree/ && cp -R tasks build/tree/gpuworkers/
	cd build/tree && ../../$(BIN)/mypy --config-file ../../pyproject.toml --cache-dir ../mypy gpuworkers benchmarks
	cd build/tree && ../../$(BIN)/lint-imports --no-cache ../../pyproject.toml

# Not in CI. Breaks the state machine in every small way, and fails if a break is neither noticed nor explained.
mutate: .venv/mutation.done
	PYTHONPATH=.venv/mutation $(BIN)/python -m tests.mutation $(ARGS)

bench: .venv/dev.done .venv/redis.done
	$(INSTALL) -e '.[bench]'
	$(BIN)/python -m benchmarks $(ARGS)

card-check: .venv/dev.done .venv/redis.done
	$(BIN)/python -m tests.card_check --out build/card-report $(ARGS)

card-bundle: .venv/dev.done .venv/redis.done
	$(BIN)/python -m tests.card_check.bundle $(ARGS)

programs: .venv/redis.done .venv/test-tools.done .venv/rmm.done .venv/stock-5.3.done .venv/stock-5.7.done

$(BIN)/uv:
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet uv

.venv/demo.done: pyproject.toml | $(BIN)/uv
	$(INSTALL) -e '.[tensorflow$(CUDA),flower]'
	touch $@

# With no card, PyTorch comes through pip, which honours a locally configured CPU build and so may spare 3 GB.
# OpenTelemetry's SDK is kept apart for the one test of it, since redis-py would import it in every process.
.venv/dev.done: pyproject.toml | $(BIN)/uv
	$(if $(HAS_GPU),,$(BIN)/pip install --quiet --no-compile torch==2.13.0)
	$(INSTALL) -e '.[dev$(CUDA)]'
	$(INSTALL) --target .venv/opentelemetry opentelemetry-sdk opentelemetry-instrumentation-celery
	touch $@

# The tests' first processes would otherwise each compile the same thousands of modules at once.
.venv/compiled.done: .venv/dev.done
	$(BIN)/python -c 'import jax, torch' & $(BIN)/python -c 'import keras' 2>/dev/null; wait
	touch $@

.venv/oldest.done: pyproject.toml | $(BIN)/uv
	$(BIN)/uv venv --quiet --clear --python $(BIN)/python .venv/oldest
	$(BIN)/uv pip install --quiet --python .venv/oldest/bin/python -e . celery==5.6.3 kombu==5.6.2 redis==6.4.0 \
		msgspec==0.19.0 django-celery-results hypothesis numpy pytest pytest-timeout pytest-xdist
	touch $@

# A caller that has this Celery, and no gpuworkers.
.venv/stock-%.done: | $(BIN)/uv
	$(BIN)/uv venv --quiet --clear --python $(BIN)/python .venv/stock-$*
	$(BIN)/uv pip install --quiet --python .venv/stock-$*/bin/python 'celery[redis]==$*.*' 'kombu==$*.*'
	touch $@

# Kept apart, since it brings plugins and packages that the tests should not see.
.venv/mutation.done: .venv/dev.done
	$(INSTALL) --target .venv/mutation mutmut==3.10.0
	touch $@

# Kept apart, so that only its own tests see its CUDA bindings. It has wheels only for Linux.
.venv/rmm.done: | $(BIN)/uv
	$(INSTALL) --target .venv/rmm "rmm-cu12==26.10.*; sys_platform == 'linux'"
	touch $@

.venv/redis.done: | $(BIN)/uv
	.ci/provide redis-server valkey-server
	touch $@

# After Redis, since apt-get runs only one at a time. Outside CI, a test skips if its program could not be had.
.venv/test-tools.done: Makefile | .venv/redis.done
	.ci/provide gcc
	.ci/provide rabbitmq-server
	for program in mediamtx actionlint docker-compose promtool systemd-analyze; do \
		.ci/provide $$program || test -z "$$CI" || exit; \
	done
	.ci/provide chromium chromium-browser google-chrome || test -z "$$CI"
	touch $@
