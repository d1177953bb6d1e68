BIN := .venv/bin
DEMO ?= demo
PACKAGES := flows serving evaluation training ranking features events workspace
# OpenMP's threads spin while they wait, so processes that share the cores get one thread each.
PARALLEL_PYTEST := OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses 2

.PHONY: install demo test test-slow test-services lint

install: .venv/installed

.venv/installed: pyproject.toml constraints.txt .python-version
	rm -rf .venv
	infra/install .venv --editable '.[dev]'
	$(BIN)/python -m compileall -q $(PACKAGES)
	mkdir -p .venv/typing && ln -sfn ../.. .venv/typing/morrow
	touch $@

demo: install
	$(BIN)/morrow demo $(DEMO)

test: install
	$(PARALLEL_PYTEST) --dist loadgroup -m 'not slow'

test-slow: install
	$(PARALLEL_PYTEST) --dist loadfile -m slow

test-services: install .tools/installed
	$(BIN)/pytest tests/services

# The test dependencies that Debian does not package.
.tools/installed: infra/tools.yaml
	@command -v micromamba >/dev/null || { echo "Install micromamba, which fetches the programs in $<." >&2; exit 2; }
	rm -rf .tools
	micromamba create --yes --quiet --override-channels --channel conda-forge --prefix "$(CURDIR)/.tools" --file $<
	touch $@

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	MYPYPATH=.venv/typing $(BIN)/mypy $(addprefix -p morrow.,$(PACKAGES))
	PYTHONPATH=.venv/typing $(BIN)/lint-imports
