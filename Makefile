# Each target sets up the environment that it needs. PYTHON chooses the interpreter, which must be 3.11 or later.
NEW_ENOUGH := import sys; sys.exit(sys.version_info < (3, 11))
PYTHON ?= $(shell for p in python3 python3.11 python3.12 python3.13 python3.14; do \
	$$p -c '$(NEW_ENOUGH)' 2>/dev/null && echo $$p && break; done)

PORT ?= 8080

export MODEL

.PHONY: demo airflow test lint bench bench-convert bench-wide clean

demo: .venv-demo/with-airflow $(if $(MODEL),.venv-demo/with-judges)
	.venv-demo/bin/python -P dags/llama_demo/run.py .demo --model "$$MODEL"

airflow: .venv-demo/with-airflow
	.venv-demo/bin/python scripts/local_airflow.py .demo/local-airflow --port $(PORT)

test: .venv/with-dev
	.venv/bin/python -m pytest

lint: .venv/with-dev
	.venv/bin/ruff check .
	.venv/bin/ruff format --check .
	.venv/bin/mypy

bench: .venv/with-bench
	.venv/bin/python -m benchmarks.serializer $(ARGS)

bench-convert: .venv/with-bench
	.venv/bin/python -m benchmarks.conversion $(ARGS)

bench-wide: .venv/with-bench
	.venv/bin/python -m benchmarks.wide $(ARGS)

clean:
	rm -rf .venv .venv-demo .demo build dist *.egg-info

# <environment>/with-<extra> records that the extra is installed there.
define install
	$(if $(PYTHON),,$(error Python 3.11 or later is needed, and none was found. Name one with PYTHON=))
	test -x $(@D)/bin/pip || $(PYTHON) -m venv $(@D)
	$(@D)/bin/python -m pip install --quiet --constraint constraints.txt --editable '.[$*]'
	touch $@
endef

.venv/with-%: pyproject.toml constraints.txt
	$(install)

.venv-demo/with-%: pyproject.toml constraints.txt
	$(install)
