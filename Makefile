PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test test-gpu test-lowest lint services models pretrain chaos bench
.DEFAULT_GOAL := demo

demo: .venv-demo/installed
	.venv-demo/bin/cityahead demo $(ARGS)

test: .venv/installed
	OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses 2 --dist loadfile --no-loadscope-reorder $(ARGS)

# Requires an NVIDIA GPU. --confcutdir skips the Kafka and Triton fixtures, which this environment cannot import.
test-gpu: .venv-gpu/installed
	.venv-gpu/bin/pytest --confcutdir=tests/gpu tests/gpu $(ARGS)

# A subset of the tests, with each direct dependency at the lower bound that pyproject.toml declares.
LOWEST_TESTS := tests/test_cli.py tests/test_formats.py tests/test_onnx_backend.py tests/test_triton.py \
	tests/recordings tests/dashboard/test_server.py tests/operations/test_probes.py \
	tests/test_every_job.py::test_kafka_and_triton_give_the_replays_predictions \
	tests/destination/test_network.py::test_train_replay_and_study_with_paper_preset
test-lowest: .venv-lowest/installed
	.venv-lowest/bin/cityahead --help >/dev/null
	.venv-lowest/bin/python -m pytest $(LOWEST_TESTS) $(ARGS)

lint: .venv/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache --no-logo

services: .venv/installed
	$(BIN)/python -m tests.services $(or $(REPO),model_repo)

chaos: .venv/installed
	$(BIN)/python -m tests.chaos.run $(ARGS)

bench: .venv/installed
	$(BIN)/python -m benchmarks.run $(ARGS)

pretrain: .venv/installed
	$(BIN)/python -m cityahead.training.pretrained $(ARGS)

# Retrains the bundled models; `make models JOBS=flow` does one. Each commit of them stays in the history.
JOBS ?= destination flow sensor motion
models: .venv/installed
	set -e; for job in $(JOBS); do \
	  rm -rf build/models/$$job; \
	  $(BIN)/cityahead train $$job --simulated --minutes $(or $(MINUTES),10) --repo build/models; \
	  rm -rf model_repo/$$job; mv build/models/$$job model_repo/; \
	done

.venv-demo/installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv-demo
	.venv-demo/bin/pip install --quiet --constraint constraints.txt --editable .
	touch $@

.venv/installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --constraint constraints.txt --editable '.[train,dev]'
	touch $@

# onnxruntime and onnxruntime-gpu install the same files, so the GPU package is installed again, last.
.venv-gpu/installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv-gpu
	.venv-gpu/bin/pip install --quiet --constraint constraints.txt --editable '.[train,gpu]' pytest pytest-timeout
	.venv-gpu/bin/pip install --quiet --constraint constraints.txt --force-reinstall --no-deps onnxruntime-gpu
	touch $@

# torch, which constraints.txt pins to its lower bound, and the test tools come from .venv through a .pth file.
SITE_PACKAGES := -c 'import sysconfig; print(sysconfig.get_path("purelib"))'
.venv-lowest/installed: .venv/installed
	$(BIN)/uv venv --quiet --clear --python $(BIN)/python .venv-lowest
	echo torch > .venv-lowest/excludes.txt
	$(BIN)/uv pip install --quiet --python .venv-lowest --resolution lowest-direct \
	  --excludes .venv-lowest/excludes.txt --editable '.[train,avro,msk,plot,postgres,protobuf]'
	$(BIN)/python $(SITE_PACKAGES) > "$$(.venv-lowest/bin/python $(SITE_PACKAGES))/test-tools.pth"
	touch $@
