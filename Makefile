PYTHON ?= python3
BIN := .venv/bin
# With BIN given, that environment is used as it is.
READY := $(if $(filter .venv/bin,$(BIN)),.venv/.ready)

.PHONY: install demo test test-slow test-cluster test-clients test-gpu bench-gpu gpu-check gpu-wheels lint check-pins format protos

install: $(READY)

.venv/.ready: pyproject.toml setup.py constraints.txt $(wildcard outrider/kernels/csrc/*)
	@$(PYTHON) -c 'import sys; sys.exit(not (3, 11) <= sys.version_info < (3, 15) and "Python 3.11 to 3.14 is needed: set PYTHON")'
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	rm -f outrider/kernels/*.so
	$(BIN)/pip install --constraint constraints.txt --editable '.[dev]'
	$(BIN)/pip install --constraint constraints.txt --no-deps trl  # the tests read its chat templates, and never import it
	touch $@

demo: $(READY)
	$(BIN)/outrider generate HuggingFaceTB/SmolLM2-1.7B-Instruct --draft HuggingFaceTB/SmolLM2-135M-Instruct \
		--quantization int8 --prompt "Write a Python function that checks whether a number is prime."

test: $(READY)
	$(BIN)/pytest --numprocesses 2 --dist loadfile --no-loadscope-reorder

test-slow: $(READY)
	$(BIN)/pytest -m slow

test-cluster: $(READY)
	$(BIN)/pytest -m cluster --exitfirst tests/deploy

CLIENTS := build/clients

$(CLIENTS)/.ready: tests/clients/requirements.txt tests/clients/package.json
	@node -e 'process.exit(+(parseInt(process.versions.node) < 22))' || { echo "Node.js 22 or newer is needed"; exit 1; }
	$(PYTHON) -m venv $(CLIENTS)/venv
	$(CLIENTS)/venv/bin/pip install --requirement tests/clients/requirements.txt
	cp tests/clients/package.json $(CLIENTS)
	npm install --prefix $(CLIENTS) --no-audit --no-fund
	touch $@

# The namespace has only loopback, so no client can reach its maker.
test-clients: $(READY) $(CLIENTS)/.ready
	OUTRIDER_CLIENTS=$(CLIENTS) unshare --map-root-user --net \
		sh -c 'ip link set lo up && $(BIN)/pytest tests/clients/check_clients.py'

test-gpu: $(READY)
	@$(BIN)/python -c 'import sys, torch; sys.exit(not torch.cuda.is_available() and "This needs a GPU and a CUDA build of torch")'
	$(BIN)/python -m pytest -rs tests/gpu
	$(BIN)/python -m pytest -rs tests/decoding/test_on_triton.py tests/cluster/placement tests/models/parallel

bench-gpu: $(READY)
	$(BIN)/python -m benchmarks.gpu_kernels
	$(BIN)/python -m benchmarks.gpu_round

# These two install nothing, so that they work on a host with no network. See docs/gpu.md.
CHECK_PYTHON := $(if $(wildcard $(BIN)/python),$(BIN)/python,$(PYTHON))
RESULTS := build/gpu-check

gpu-check:
	$(CHECK_PYTHON) -m benchmarks.gpu_check --results "$(RESULTS)" $(STEPS)

gpu-wheels:
	$(CHECK_PYTHON) -m benchmarks.gpu_check.wheels

lint: $(READY)
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(BIN)/python scripts/generate_protos.py --check

check-pins: $(READY)
	$(BIN)/python scripts/check_pins.py

format: $(READY)
	$(BIN)/ruff check --fix-only
	$(BIN)/ruff format

protos: $(READY)
	$(BIN)/python scripts/generate_protos.py
