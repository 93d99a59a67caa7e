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

bench: .venv-bench/.bench
	.venv-bench/bin/python -m benchmarks.throughput --chart docs/throughput.svg $(ARGS)
	for name in latency overlap resume serving; do .venv-bench/bin/python -m benchmarks.$$name || exit; done

# The demo has an environment of its own so that it doesn't wait for torch, and the benchmarks
# have one because a peer imports every framework that it finds.
install = test -x $(@D)/bin/python || $(PYTHON) -m venv $(@D); \
	$(@D)/bin/python -m pip install --quiet $(1) --editable ".[$(subst .,,$(@F))]" && touch $@

.venv-demo/.demo: pyproject.toml
	$(call install)

.venv/.test .venv/.lint .venv-bench/.bench: pyproject.toml
	$(call install,$(TORCH))
