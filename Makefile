# Each target makes .venv first, if it is missing or its pins have changed. ARGS goes to dkd or to pytest.
BIN := .venv/bin
READY := .venv/.ready
# With GPUs, dkd starts a rank on each. On a CPU, two ranks are quicker than one with all the threads.
RANKS = $(shell nvidia-smi -L >/dev/null 2>&1 || echo --ranks=2)

QUICK := tests/test_architecture.py tests/test_docs.py tests/test_interface.py tests/config tests/formats \
	tests/io/test_digests.py tests/io/test_lines.py tests/sdk/batching/test_packed.py tests/cache/test_reader.py \
	tests/training/test_plan.py tests/training/test_schedule.py \
	$(wildcard $(addprefix tests/tasks/*/test_,losses.py metrics.py network.py questions.py))

.PHONY: demo test quick lint venv

demo: $(READY)
	$(BIN)/dkd run translation/t5-demo $(RANKS) $(ARGS)

test: $(READY)
	$(BIN)/pytest --numprocesses=2 --dist=loadfile $(ARGS)

quick: $(READY)
	$(BIN)/pytest --numprocesses=2 --dist=loadfile $(QUICK) $(ARGS)

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

venv: $(READY)

$(READY): infra/requirements.txt infra/make-venv pyproject.toml
	infra/make-venv
	touch $@
