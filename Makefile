PYTHON ?= python3
BIN := .venv/bin
INSTALLED := .venv/installed
ONE_THREAD := OMP_NUM_THREADS=1 OPENBLAS_NUM_THREADS=1

.PHONY: demo test lint docs installs oldest benchmark

$(INSTALLED): pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --constraint constraints.txt --editable ".[ax,examples,docs,dev]"
	touch $@

demo: $(INSTALLED)
	$(BIN)/python examples/sunspots.py

test: $(INSTALLED)
	$(ONE_THREAD) $(BIN)/pytest --numprocesses 2 --dist worksteal

lint: $(INSTALLED)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# From nothing each time, as sphinx-gallery would keep an example's result after the package had changed.
docs: $(INSTALLED)
	rm -rf build/html build/doctrees docs/api docs/gallery
	$(ONE_THREAD) $(BIN)/sphinx-build --quiet --fail-on-warning --doctree-dir build/doctrees docs build/html
	$(BIN)/pytest test/integration/check_site.py

installs: $(INSTALLED)
	$(ONE_THREAD) $(BIN)/pytest test/integration/check_installs.py

oldest: $(INSTALLED)
	rm -rf build/oldest
	$(BIN)/pip install --quiet --no-deps --target build/oldest \
		$$(sed -nE 's/^ *"(numpy|scipy|scikit-learn)>=([0-9.]+)",$$/\1==\2/p' pyproject.toml)
	$(ONE_THREAD) PYTHONPATH=$(CURDIR)/build/oldest $(BIN)/pytest $(ARGS)

# These two variables hold OpenBLAS to an older processor's routines.
benchmark: $(INSTALLED)
	env -u OPENBLAS_CORETYPE -u OPENBLAS_L2_SIZE $(BIN)/python examples/benchmarks/speed.py $(ARGS)
