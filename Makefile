PYTHON ?= python3
TORCH := torch==2.13.0

.PHONY: demo test lint install-check bench

demo: .venv-demo/.demo
	.venv-demo/bin/python examples/train.py $(if $(FOLDER),"$(FOLDER)")

test: .venv/.test
	.venv/bin/python -m pytest $(ARGS)

lint: .venv/.test .venv/.lint
	.venv/bin/ruff check .
	.venv/bin/ruff format --check .
	.venv/bin/mypy

install-check: .venv/.lint
	bash .ci/install-check .venv/bin/python

bench: .venv/.bench
	.venv/bin/python -m benchmarks.throughput --chart docs/throughput.svg $(ARGS)
	.venv/bin/python -m benchmarks.latency

# The demo has an environment of its own, so that it doesn't wait for torch.
.venv-demo/.demo: pyproject.toml
	$(PYTHON) -m venv .venv-demo
	.venv-demo/bin/python -m pip install --quiet --editable ".[demo]"
	touch $@

.venv/.%: pyproject.toml
	test -x .venv/bin/python || $(PYTHON) -m venv .venv
	.venv/bin/python -m pip install --quiet $(TORCH) --editable ".[$*]"
	touch $@
