PYTHON ?= python3
TORCH := torch==2.14.1 torchvision==0.29.1
PYTEST := -m pytest --numprocesses auto --maxprocesses 4
# What runs on the other systems and Pythons: the tests of what differs there, or `core`.
SUITE ?= differences
ELSEWHERE := $(PYTEST) @tests/$(SUITE).txt
NEWEST := 3.14
# mkdocs.yml makes a broken link or docstring an error.
MKDOCS := mkdocs build
# Or each of the suite's workers would compile the package anew.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test test-all test-windows test-posix test-newest test-oldest soak lint docs install-check bench

demo: .venv-demo/.demo
	.venv-demo/bin/python examples/train.py $(if $(FOLDER),"$(FOLDER)")

test: .venv/.test
	.venv/bin/python $(PYTEST) $(ARGS)

test-all:
	$(MAKE) test ARGS="--both-loops=all $(ARGS)"
	$(MAKE) test-posix test-newest test-windows SUITE=core

test-windows:
	PYTHON=$(PYTHON) bash .ci/wine $(ELSEWHERE) --timeout 600 -o faulthandler_timeout=500 $(ARGS)

test-posix: .venv-posix/.core
	.venv-posix/bin/python -c "from aloader.memory import linux; assert not linux.HAS_MEMFD"
	.venv-posix/bin/python $(ELSEWHERE) $(ARGS)

test-newest: .venv-newest/.core
	.venv-newest/bin/python $(ELSEWHERE) $(ARGS)

test-oldest: .venv-oldest/.oldest
	.venv-oldest/bin/python $(PYTEST) @tests/oldest.txt $(ARGS)

soak: .venv-core/.core
	.venv-core/bin/python -m tests.soak $(ARGS)

lint: .venv/.test .venv/.lint
	.venv/bin/ruff check .
	.venv/bin/ruff format --check .
	.venv/bin/mypy
	.venv/bin/$(MKDOCS)

docs: .venv-docs/.docs
	.venv-docs/bin/$(MKDOCS)
	@echo "Open build/site/index.html"

install-check: .venv/.test .venv/.lint
	bash .ci/install-check .venv/bin/python

bench: .venv-bench/.bench
	.venv-bench/bin/python -m benchmarks.throughput --chart docs/throughput.svg $(ARGS)
	for name in starting latency pauses overlap resume serving mixed_lengths files photos dali views \
			preparing packing speech stats_cost on_ray; do \
		.venv-bench/bin/python -m benchmarks.$$name || exit; \
	done

# The demo and the docs have environments of their own so that they don't wait for torch, and the
# benchmarks have one because a peer imports every framework that it finds.
install = test -x $(@D)/bin/python || $(PYTHON) -m venv $(@D); \
	$(@D)/bin/python -m pip install --quiet $(1) --editable ".[$(subst .,,$(@F))]" && touch $@

.venv-demo/.demo .venv-docs/.docs: pyproject.toml
	$(call install)

.venv/.test .venv/.lint .venv-bench/.bench: pyproject.toml
	$(call install,$(TORCH))

# The core suite needs no torch. A .pth file is run by every process of its environment.
install-core = $(1) -m venv --clear $(@D) && \
	$(@D)/bin/python -m pip install --quiet --editable . --requirement tests/core-requirements.txt

.venv-core/.core: pyproject.toml tests/core-requirements.txt
	$(call install-core,$(PYTHON))
	touch $@

.venv-newest/.core: pyproject.toml tests/core-requirements.txt
	python=$$(bash .ci/find-python $(NEWEST)) && $(call install-core,"$$python")
	touch $@

.venv-posix/.core: pyproject.toml tests/core-requirements.txt
	$(call install-core,$(PYTHON))
	site=$$(echo $(@D)/lib/python*/site-packages) && ln -s "$(CURDIR)/tests/as_macos.py" $$site && \
		echo "import as_macos" > $$site/as_macos.pth
	touch $@

# The extras at their floors, from wheels alone. The tests' own packages then have to fit in.
.venv-oldest/.oldest: export VIRTUAL_ENV := $(CURDIR)/.venv-oldest
.venv-oldest/.oldest: pyproject.toml tests/core-requirements.txt tests/oldest-requirements.txt
	$(PYTHON) -m venv --clear $(@D) && $(@D)/bin/python -m pip install --quiet uv
	$(@D)/bin/uv pip install --quiet --only-binary :all: --resolution lowest-direct --editable \
		".[aws,data,delta,demo,hub,images-cu12,jax,lightning,opencl,timm,transformers]"
	$(@D)/bin/uv pip freeze --exclude-editable > $(@D)/floors.txt
	$(@D)/bin/uv pip install --quiet --constraint $(@D)/floors.txt -r tests/oldest-requirements.txt
	touch $@
