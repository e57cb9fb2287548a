# Each target but gpu-check installs what it needs into VENV.
PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
PYTEST := $(BIN)/python -m pytest -n auto --maxprocesses 8 --dist loadgroup

# Tested versions exist for Python 3.8 and for 3.11 onwards; in between, pip chooses.
MINOR := $(shell $(PYTHON) -c 'import sys; print(sys.version_info[1])')
PINS := $(if $(filter 8,$(MINOR)),-r requirements-ipu.txt,$(if $(filter 9 10,$(MINOR)),,-r requirements.txt))
# An environment that is shared between checkouts must point at this one.
STAMP := $(VENV)/.installed-$(shell echo '$(CURDIR)' | cksum | cut -d' ' -f1)

.PHONY: demo install test test-long test-real gpu-check lint docs

demo: $(STAMP)
	$(BIN)/freezeframe train demo --overwrite
	$(BIN)/freezeframe index runs/demo shapes --out runs/demo-index --overwrite
	$(BIN)/freezeframe search runs/demo-index 'a red ring on a black background moves left' -k 3
	@echo 'To search in a browser: $(BIN)/freezeframe serve runs/demo-index'

install: $(STAMP)

test: $(STAMP)-test
	$(PYTEST) -m 'not (long or hub or shared or ipu)' $(ARGS)

# Random histories, kills and fuzzing, and the further cases of what `make test` checks once.
test-long: $(STAMP)-test
	$(PYTEST) -m 'long and not (hub or shared or ipu)' $(ARGS)

# These download pretrained models, or read real clips from ../shared.
test-real: $(STAMP)-test
	$(BIN)/python -m pytest -m 'hub or shared' $(ARGS)

# It uses VENV if there is one, or else PYTHON. DEVICE=cpu rehearses it, and WHEELS names a folder of missing packages.
DEVICE ?= cuda
gpu-check:
	$(or $(wildcard $(BIN)/python),$(PYTHON)) -m scripts.gpu_check --device $(DEVICE) $(if $(WHEELS),--wheels '$(WHEELS)') $(ARGS)

lint: $(STAMP)-lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

docs: $(STAMP)
	$(BIN)/python -m scripts.config_reference > docs/config.md

$(STAMP): pyproject.toml requirements.txt requirements-ipu.txt
	test -x $(BIN)/python || $(PYTHON) -m venv $(VENV)
	rm -f $(VENV)/.installed-*
	$(BIN)/python -m pip install --quiet 'pip>=23'
	$(BIN)/python -m pip install --quiet $(PINS) -e '.[serve]'
	touch $@

$(STAMP)-%: $(STAMP)
	$(BIN)/python -m pip install --quiet $(PINS) -e '.[$*]'
	touch $@
