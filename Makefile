PYTHON ?= $(shell command -v python3.11 || command -v python3)
BIN := .venv/bin
INSTALLED := .venv/.installed
LOCKS := lorapod/bootstrap/locks
# Turns locks into constraints without hashes, which an editable install cannot have. The first pin of a name wins.
PINS := awk -F '==' '/^[a-z]/ && !seen[$$1]++ { sub(/ \\$$/, ""); print }'
# Those that load no model and start no worker.
FAST := tests/core/test_results.py tests/data tests/config/test_presets.py tests/config/test_supported_keys.py \
	tests/config/test_job_file.py tests/config/test_request.py tests/run_state/test_fingerprint.py \
	tests/report/test_report.py tests/client/test_request_file.py tests/client/test_upload.py \
	tests/client/test_job_commands.py tests/client/test_runpod_requests.py tests/client/test_job_records.py \
	tests/client/test_home.py tests/client/test_pod_decisions.py tests/client/test_endpoint_decisions.py tests/pod \
	tests/project/test_docs.py tests/project/test_dependencies.py

.PHONY: install demo lint test test-fast test-all test-browser test-compiler test-stub-gpu test-bootstrap test-gpu

install: $(INSTALLED)

$(INSTALLED): pyproject.toml $(wildcard $(LOCKS)/*.txt)
	$(PYTHON) -m venv .venv
	$(PINS) $(LOCKS)/worker.txt $(LOCKS)/trainer.txt > .venv/pins.txt
	$(BIN)/python -m pip install --quiet --constraint .venv/pins.txt --editable '.[dev]'
	touch $@

demo: install
	$(BIN)/python -m lorapod.demo

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# Many tests wait for other processes, so three keep two cores busy.
test: lint
	$(BIN)/pytest --numprocesses 3 --dist worksteal

test-fast: install
	$(BIN)/ruff check .
	$(BIN)/pytest --numprocesses 2 $(FAST)

# The client's tests, in an environment of their own with a plain install. They also run on macOS and Windows.
.PHONY: test-client
test-client:
	$(PYTHON) -m venv --clear .venv/client
	.venv/client/bin/python -m pip install --quiet --editable . --requirement tests/client-requirements.txt
	.venv/client/bin/python -m pytest @tests/client-tests.txt

test-all: test
	$(BIN)/pytest --numprocesses 2 --dist worksteal -m 'long and not gpu and not compiler and not browser and not stub_gpu and not bootstrap'

test-browser: install
	$(BIN)/pytest --numprocesses 2 --dist worksteal -m browser tests/report tests/console

test-compiler: install
	$(BIN)/pytest -m compiler

test-stub-gpu: install
	$(BIN)/pytest --numprocesses 2 --maxschedchunk 1 -m stub_gpu tests/stub_gpu

test-bootstrap: install
	$(BIN)/pytest -m bootstrap tests/bootstrap

test-gpu: install
	PYTORCH_ALLOC_CONF=expandable_segments:True $(BIN)/pytest -m gpu
