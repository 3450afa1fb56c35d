# Each target sets up what it needs, in a virtual environment under this folder.
PYTHON ?= python3
SOURCES := setup.py $(shell find dlpack_bridge include -name '*.[ch]')

# The demo's own environment also sees the system's packages, and so a PyTorch that is there.
DEMO_ENV := $(if $(wildcard .venv/.ready),.venv,.venv-demo)

.PHONY: demo quick test bench mutants scoreboard gpu

demo: $(DEMO_ENV)/.built
	$(DEMO_ENV)/bin/python examples/demo.py $(if $(IMAGE),"$(IMAGE)")

quick: .venv-quick/.built
	.venv-quick/bin/python -m pytest -q -n auto --maxprocesses 4 @tests/core.txt $(PYTEST_FLAGS)

test: .venv/.built
	.venv/bin/python -m pytest -n auto --maxprocesses 4 --dist loadfile $(PYTEST_FLAGS)

bench: .venv/.built
	.venv/bin/python -m pip install --quiet --requirement bench/requirements.txt
	status=0; for name in exchange casts frames trees functions kernels operators pairs relayout sharing storage width 'gpu --stand-in'; do \
		.venv/bin/python -m bench.$$name || status=1; done; exit $$status

mutants: .venv/.built
	.venv/bin/python -m tests.conformance.mutants

scoreboard: .venv/.built
	.venv/bin/python -m tests.conformance.pages docs/reference tests.conformance.with_nanobind:library

gpu:
	@$(PYTHON) bench/gpu_report.py

.venv/.ready: tests/requirements.txt
	$(PYTHON) -m venv .venv
	.venv/bin/python -m pip install --quiet --requirement $<
	touch $@

.venv/.built: .venv/.ready pyproject.toml $(SOURCES)
	.venv/bin/python -m pip install --quiet --editable .
	touch $@

.venv-quick/.built: pyproject.toml $(SOURCES)
	$(PYTHON) -m venv .venv-quick
	.venv-quick/bin/python -m pip install --quiet --editable . hypothesis pytest pytest-xdist
	touch $@

.venv-demo/.built: pyproject.toml $(SOURCES)
	$(PYTHON) -m venv --system-site-packages .venv-demo
	.venv-demo/bin/python -m pip install --quiet --editable '.[demo]'
	touch $@
