# faiss-gpu has wheels only for Linux on x86-64.
FAISS ?= $(shell [ "$$(uname -sm)" = "Linux x86_64" ] && nvidia-smi -L >/dev/null 2>&1 && echo gpu || echo cpu)
# uv finds or downloads the interpreter in .python-version. Without a uv on PATH, pip installs one.
UV ?= $(shell command -v uv || echo .uv/bin/uv)
BIN := .venv/bin
READY := .venv/.ready-$(FAISS)
PYTEST := $(BIN)/pytest -n 2 --dist loadfile

export UV_SYSTEM_CERTS ?= 1

.PHONY: study test test-unit lint lab notebooks speed gpu api constraints

study: $(READY)  ## Run the demo study, to runs/demo/report.html
	$(BIN)/egokit run

test: $(READY)  ## Run every test, and check the notebooks' outputs
	$(PYTEST) --nbval --nbval-current-env

test-unit: $(READY)  ## Run the fast offline tests
	$(PYTEST) tests -m "not slow and not network"

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

lab: $(READY)  ## Open the notebooks in JupyterLab
	$(BIN)/jupyter lab notebooks/start.ipynb

speed: $(READY)  ## Time the main jobs beside their peers. ARGS=--help lists the options
	$(BIN)/python speed/run.py $(ARGS)

gpu: $(READY)  ## Run every GPU test and timing, to runs/gpu.json. ARGS=--small suits a CPU
	$(BIN)/python speed/run_gpu.py $(ARGS)

notebooks: $(READY)  ## Refresh the outputs that are committed with the notebooks
	ls notebooks/*/*.ipynb | OMP_NUM_THREADS=1 TQDM_DISABLE=1 xargs -P 2 -n 1 \
		$(BIN)/python scripts/refresh_notebook.py

api: $(READY)  ## Regenerate docs/api.md from the docstrings
	$(BIN)/python scripts/generate_api.py

constraints: | $(UV)  ## Pin the latest release of every library
	$(UV) pip compile pyproject.toml --quiet --upgrade --universal --extra cpu --extra dev \
		--no-annotate --no-header --output-file constraints.txt

.uv/bin/uv:
	python3 -m pip install --quiet --target .uv uv

# The environment is rebuilt, so that neither an older interpreter nor the other FAISS remains.
$(READY): .python-version pyproject.toml constraints.txt | $(UV)
	$(UV) venv --quiet --clear .venv
	$(UV) pip install --quiet --python .venv --compile-bytecode --constraint constraints.txt \
		--editable ".[$(FAISS),dev]"
	touch $@
